"""Flags, states, plans and the files that hold them. Nothing here imports torch."""
