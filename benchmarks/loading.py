"""Loading a UNet and a part of FLUX, beside `from_pretrained().to(device)` and `load_state_dict`.

Each way runs in a fresh process. The time includes reading every weight, since a memory-mapped load
would otherwise seem free. Where the system can be told to, it also forgets the file first.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import harness
import psutil
import torch
from diffusers import FluxTransformer2DModel, UNet2DConditionModel

from placement import Placer, Plan

DEVICE = harness.accelerator() if harness.REAL else torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


MODELS = {
    "UNet": (
        UNet2DConditionModel,
        {"block_out_channels": (192, 384, 704, 704), "cross_attention_dim": 768},
    ),
    "5 blocks of FLUX": (FluxTransformer2DModel, {"num_layers": 1, "num_single_layers": 4}),
}


def with_placement(cls, folder, dtype):
    placer = Placer.from_pretrained(folder, Plan.from_dict({"dtypes": {"frozen": dtype}}))
    placer.apply("train")
    return next(iter(placer.components.values()))


def with_from_pretrained(cls, folder, dtype):
    return cls.from_pretrained(folder, dtype=DTYPES[dtype]).to(DEVICE)


def with_load_state_dict(cls, folder, dtype):
    model = cls.from_config(cls.load_config(folder))
    model.load_state_dict(torch.load(folder / "weights.pt"))
    return model.to(DEVICE, DTYPES[dtype])


WAYS = {
    "placement": with_placement,
    "`from_pretrained().to()`": with_from_pretrained,
    "`load_state_dict`": with_load_state_dict,
}


def child(way, name, folder, dtype):
    torch.ones(2, device=DEVICE).sum().item()
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        weights = [p.detach() for p in WAYS[way](MODELS[name][0], Path(folder), dtype).parameters()]
        sum(weight.view(torch.int16).max().item() for weight in weights)
        elapsed = time.perf_counter() - start
    finally:
        done.set()
    on_host = sum(weight.nbytes for weight in weights if weight.is_cpu)
    print(json.dumps([elapsed, max(*resident, process.memory_info().rss) - resident[0] - on_host]))


def write_model(name, folder):
    """Return its bytes and its number of tensors."""
    cls, config = MODELS[name]
    model = cls(**config)
    model.save_pretrained(folder)
    if name == "UNet":
        torch.save(model.state_dict(), folder / "weights.pt")
    sizes = [p.nbytes for p in model.parameters()]
    return sum(sizes), len(sizes)


def set_cache(folder, is_cached):
    for file in folder.iterdir():
        with file.open("rb") as stream:
            if is_cached:
                while stream.read(harness.MIB):
                    pass
            else:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(name, folder, dtype, is_cached, repeats):
    ways = list(WAYS) if name == "UNet" and is_cached else list(WAYS)[:2]
    runs = {way: [] for way in ways}
    for way in ways * repeats:
        set_cache(folder, is_cached)
        command = [sys.executable, __file__, way, name, folder, dtype]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        runs[way].append(json.loads(done.stdout.splitlines()[-1]))
    times = {way: statistics.median(run[0] for run in found) for way, found in runs.items()}
    for way, found in runs.items():
        ratio, extra = times[way] / times["placement"], max(run[1] for run in found)
        source = "cache" if is_cached else "disk"
        yield [dtype, source, way, f"{times[way]:.2f}", f"{ratio:.2f}x", harness.mib(extra)]


def main(is_quick):
    cases = [("fp32", True), ("bf16", True)]
    if hasattr(os, "posix_fadvise") and not is_quick:
        cases.append(("bf16", False))
    for name in list(MODELS)[:1] if is_quick else MODELS:
        rows = []
        with tempfile.TemporaryDirectory() as folder:
            nbytes, count = write_model(name, Path(folder))
            for dtype, is_cached in cases:
                rows += compare(name, Path(folder), dtype, is_cached, 1 if is_quick else 3)
        title = f"{name}: {harness.mib(nbytes)} MiB of fp32 in {count} tensors"
        headers = ["Loaded as", "From", "Way", "Seconds", "Against placement"]
        headers.append("Peak RAM beyond weights, MiB")
        harness.table(f"{title} ({harness.describe(DEVICE)})", headers, rows)


if __name__ == "__main__":
    if len(sys.argv) == 5:
        child(*sys.argv[1:])
    else:
        main(is_quick="--quick" in sys.argv)
