"""Building models on the meta device, and tracing what they allocate."""
