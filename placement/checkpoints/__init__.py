"""Where a model's files are, and what is in them. Nothing here imports torch."""
