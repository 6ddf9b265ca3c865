"""Stepping an optimizer block by block: in backward, or with its state on the host."""
