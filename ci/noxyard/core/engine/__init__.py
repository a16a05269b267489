"""Runs a plan: it decides which steps have to run, and takes them in order."""
