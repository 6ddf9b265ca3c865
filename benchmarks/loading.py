"""Loading a 1.1 GB UNet, beside `from_pretrained().to(device)` and `load_state_dict`.

Each way runs in a fresh process with the file in the page cache. The time includes summing every
weight, since a memory-mapped load would otherwise seem free.
"""

import json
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
from diffusers import UNet2DConditionModel

from placement import Placer, Plan

DEVICE = harness.accelerator() if harness.REAL else torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def with_placement(folder, dtype):
    placer = Placer.from_pretrained(folder, Plan.from_dict({"dtypes": {"frozen": dtype}}))
    placer.apply("train")
    return placer.components["unet"]


def with_from_pretrained(folder, dtype):
    return UNet2DConditionModel.from_pretrained(folder / "unet", dtype=DTYPES[dtype]).to(DEVICE)


def with_load_state_dict(folder, dtype):
    model = UNet2DConditionModel.from_config(UNet2DConditionModel.load_config(folder / "unet"))
    model.load_state_dict(torch.load(folder / "weights.pt"))
    return model.to(DEVICE, DTYPES[dtype])


WAYS = {
    "placement": with_placement,
    "`from_pretrained().to()`": with_from_pretrained,
    "`load_state_dict`": with_load_state_dict,
}


def child(way, folder, dtype):
    torch.ones(2, device=DEVICE).sum().item()
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        weights = [p.detach() for p in WAYS[way](Path(folder), dtype).parameters()]
        sum(weight.view(torch.int16).max().item() for weight in weights)
        elapsed = time.perf_counter() - start
    finally:
        done.set()
    on_host = sum(weight.nbytes for weight in weights if weight.is_cpu)
    print(json.dumps([elapsed, max(*resident, process.memory_info().rss) - resident[0] - on_host]))


def write_model(folder):
    model = UNet2DConditionModel(block_out_channels=(192, 384, 704, 704), cross_attention_dim=768)
    model.save_pretrained(folder / "unet")
    torch.save(model.state_dict(), folder / "weights.pt")
    index = {"unet": ["diffusers", "UNet2DConditionModel"]}
    (folder / "model_index.json").write_text(json.dumps(index))
    return [p.nbytes for p in model.parameters()]


def main(repeats):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        sizes = write_model(Path(folder))
        for dtype in DTYPES:
            runs = {way: [] for way in WAYS}
            for way in list(WAYS) * repeats:
                command = [sys.executable, __file__, way, folder, dtype]
                done = subprocess.run(command, capture_output=True, text=True, check=True)
                runs[way].append(json.loads(done.stdout.splitlines()[-1]))
            times = {way: statistics.median(run[0] for run in found) for way, found in runs.items()}
            for way, found in runs.items():
                ratio, extra = times[way] / times["placement"], max(run[1] for run in found)
                rows.append([dtype, way, f"{times[way]:.2f}", f"{ratio:.2f}x", harness.mib(extra)])
    title = (
        f"Loading {harness.mib(sum(sizes))} MiB of fp32, largest tensor "
        f"{harness.mib(max(sizes))} MiB ({harness.describe(DEVICE)})"
    )
    headers = ["Loaded as", "Way", "Seconds", "Against placement", "Peak RAM beyond weights, MiB"]
    harness.table(title, headers, rows)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        child(*sys.argv[1:])
    else:
        main(repeats=1 if "--quick" in sys.argv else 3)
