"""Starts a command, on the host or in a container, and streams its output."""
