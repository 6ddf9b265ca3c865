"""Tensors that are off the card, and that behave to a script as if they were on it."""
