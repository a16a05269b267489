"""`--on`: runs a call on an ssh host, and brings its results back."""
