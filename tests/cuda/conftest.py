import os
import tempfile
from pathlib import Path

import full_size
import pytest
import torch
from support import needs


@pytest.fixture(autouse=True)
def fresh_card():
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA: run scripts/test-cuda")
    # Deterministic mode fills every new tensor, and on the host that would take real RAM.
    torch.use_deterministic_algorithms(False)
    # cuBLAS keeps its workspaces, and with them whichever segments an earlier test cut them from.
    torch._C._cuda_clearCublasWorkspaces()
    full_size.flush()


@pytest.fixture
def null():
    """For tests that count launches, waits or pins."""
    if full_size.nullcuda is None:
        pytest.skip("needs the null device's counters")
    return full_size.nullcuda


@pytest.fixture
def zeros_folder():
    """For sparse files. On a disk, reading one fills the page cache, and takes 3 times as long."""
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=in_memory) as folder:
        yield Path(folder)


@pytest.fixture
def start(zeros_folder):
    """Start a full-size run, if this card and these libraries can hold it."""

    def start(plan):
        phases = full_size.predicted(plan).values()
        if plan.model.startswith(("qwen", "wan")) or any(m["peak"] is None for m in phases):
            needs("diffusers", 0, 36)
        weights = max(memory["host"] for memory in phases)  # They are all built on the device.
        need = max(weights, *(memory["peak"] + memory["allowance"] for memory in phases))
        if need > torch.cuda.mem_get_info()[1]:
            pytest.skip(f"needs a card of {need / full_size.GIB:.0f} GiB")
        return full_size.Run(plan, zeros_folder)

    return start
