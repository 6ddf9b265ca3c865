"""Quantised weights, behind one interface. The rest of the package asks `registry.py`."""
