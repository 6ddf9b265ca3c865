"""Hooks that move weights or activations while a model runs."""
