"""Each family at full size under CUDA's allocator: a LoRA's training peak, and its VAE's peaks.

    tests/nullcuda/run python benchmarks/families.py [FAMILY ...]

The sizes are those of the family's preset. Without checkpointing, several fit on no single card.
"""

import sys

import harness  # isort: skip
import full_size
import torch
from full_size import GIB

from placement.models.families import shipped_families


def cells(said, measured):
    error = f"{said / measured - 1:+.1%}"
    if not full_size.is_within_tolerance(said, measured):
        error = f"**{error}**"
    return [f"{measured / GIB:.2f}", error]


def row(family):
    with full_size.any_size():
        peaks = full_size.training_peaks(family) | full_size.vae_peaks(family)
    found = [f"`{family}`"]
    for name in ("checkpointed", "plain", "cache_latents", "decode"):
        found += cells(*peaks[name])
    return found


if __name__ == "__main__":
    headers = ["Family", "Training, checkpointed", "Error", "Training, not checkpointed", "Error"]
    headers += ["VAE encode", "Error", "VAE decode", "Error"]
    title = f"Peaks by family, in GiB ({torch.cuda.get_device_name()}, torch {torch.__version__})"
    harness.table(title, headers, map(row, sys.argv[1:] or shipped_families()))
    print("\nAn error in bold is more than 3% and more than 0.15 GiB.")
