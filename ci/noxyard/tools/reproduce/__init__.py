"""Runs a recorded run again, which may be a stranger's."""
