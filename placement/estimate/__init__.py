"""Architectures, memory per phase and fitting a budget. Only `tracing` imports torch."""
