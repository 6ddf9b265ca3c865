"""The dry run: each phase's memory. Only `tracing` and `live` import torch."""
