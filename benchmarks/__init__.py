"""Each module here prints a table in docs/performance.md."""
