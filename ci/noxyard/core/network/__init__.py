"""Brings things from elsewhere: downloads, archives and repositories."""
