"""The work of one step: its paths, its process, and what each kind of step does."""
