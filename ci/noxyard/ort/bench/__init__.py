"""Runs benchmarks, stores their results, and judges each run against its history."""
