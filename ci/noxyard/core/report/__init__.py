"""All that a user sees of a run: the console, the report files and the CI systems' dialects."""
