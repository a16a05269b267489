"""Benchmark results, their history and verdicts."""
