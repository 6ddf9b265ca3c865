"""Turning one trace into polynomials in the sizes. Only `derive_tables.py` uses this."""
