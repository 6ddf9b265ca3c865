"""The shipped preset files."""
