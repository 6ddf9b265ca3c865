"""What the benchmarks share: the device, shaped models, a byte meter and Markdown tables.

Times are taken on a real accelerator or on the CPU. The simulated device gives bytes alone.
"""

import gc
import statistics
import sys
import time
import weakref
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import narrow
import simdev

from placement.runtime.modules.build import build

REAL = torch.accelerator.is_available()
MIB = 1 << 20


def accelerator():
    if not REAL:
        return simdev.register()
    return torch.device(torch.accelerator.current_accelerator().type, 0)


def describe(device):
    if device.type == "cpu":
        return "CPU"
    if device.type == "sim":
        return "simulated device"
    return getattr(torch.get_device_module(device), "get_device_name", lambda: device.type)()


def shaped(family, width):
    """A family at its full depth, with `width` sixty-fourths of its channels."""
    narrowed = dict(narrow.NARROWED)
    narrowed["sdxl-unet"] = narrowed["sdxl-unet"] | {
        "block_out_channels": [8 * width, 16 * width, 32 * width],
        "transformer_layers_per_block": [1, 2, 10],
        "layers_per_block": 2,
    }
    depth = {"num_layers": 19, "num_single_layers": 38, "num_attention_heads": max(1, width // 3)}
    narrowed["flux1-dev-transformer"] = narrowed["flux1-dev-transformer"] | depth
    narrowed["t5-xxl"] = narrowed["t5-xxl"] | {"num_layers": 24, "d_ff": 160 * width}
    torch.manual_seed(0)
    return {name: build(spec) for name, spec in narrow.specs(family, narrowed).items()}


def seconds(*calls, repeats=7):
    """The median time of each call. They take turns, so that noise falls on all alike."""
    times = [[] for _ in calls]
    for _ in range(repeats):
        for call, found in zip(calls, times, strict=True):
            gc.collect()
            start = time.perf_counter()
            call()
            if REAL:
                torch.accelerator.synchronize()
            found.append(time.perf_counter() - start)
    return [statistics.median(found) for found in times]


class Meter(TorchDispatchMode):
    """Counts bytes copied each way, and the host storages that are made while it is on."""

    def __init__(self):
        super().__init__()
        self.up = self.down = self.host = self.host_peak = 0

    def reset(self):
        self.up, self.down, self.host_peak = 0, 0, self.host
        torch.accelerator.reset_peak_memory_stats()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("copy_", "_to_copy"):
            source = args[name == "copy_"]
            self.up += source.nbytes * (source.is_cpu and not result.is_cpu)
            self.down += source.nbytes * (result.is_cpu and not source.is_cpu)
        if name in ("empty", "empty_like", "_to_copy", "_pin_memory") and result.is_cpu:
            size = result.untyped_storage().nbytes()
            self.host += size
            self.host_peak = max(self.host_peak, self.host)
            weakref.finalize(result.untyped_storage(), self._free, size)
        return result

    def _free(self, size):
        self.host -= size


def pinned_bandwidth(device):
    """Bytes per second of one large pinned upload."""
    host = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
    there = torch.empty_like(host, device=device)
    return len(host) / seconds(lambda: there.copy_(host, non_blocking=True))[0]


def mib(size):
    return f"{size / MIB:.2f}"


def table(title, headers, rows):
    print(f"\n### {title}\n")
    for cells in (headers, ["---"] * len(headers), *rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
