"""The preset format, and reading files as plain data with line numbers."""
