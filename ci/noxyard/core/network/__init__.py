"""Fetches files, archives and git repositories."""
