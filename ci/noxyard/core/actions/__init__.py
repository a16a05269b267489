"""Does the work of one step: resolves its paths, starts its process, and runs its action."""
