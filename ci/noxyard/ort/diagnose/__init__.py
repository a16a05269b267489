"""Runs a user's own model, and compares two wheels on it."""
