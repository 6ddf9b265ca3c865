"""Bytes and devices: host buffers, copies and fingerprints. Nothing here knows of modules."""
