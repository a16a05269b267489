"""Searches for the release or the commit at which a session's result changes."""
