"""Releasing weights, and reading them back from their files."""
