"""What `check()`, `measure()` and an out-of-memory error say about a live run."""
