"""How fast blocks come from a file that is not cached, beside a plain read of the same file.

It needs Linux, and writes 5 GiB to the folder of temporary files. On a machine with no GPU, run
`tests/nullcuda/run python benchmarks/disk.py`: that device takes no time over an upload or a
product, so what is timed is the disk and the host.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness  # isort: skip
import full_size
import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from harness import MIB
from torch import nn

import placement

WIDTH = 4096
BLOCK = 2 * WIDTH * WIDTH * 2
COUNTS = (8, 80)
REPEATS = 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, x):
        return x + self.down(self.up(x))


class Stack(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, count):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(count))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


def write_model(folder, count):
    """Every byte of the weights is written, so the file has no holes."""
    with torch.device("meta"):
        model = Stack(count).bfloat16()
    model.save_config(folder)
    file = full_size.write_zeros(folder / "model.safetensors", model.state_dict())
    noise = os.urandom(BLOCK)
    with file.open("r+b") as stream:
        stream.seek(-count * BLOCK, os.SEEK_END)
        for _ in range(count):
            stream.write(noise)
        os.fsync(stream.fileno())
    return file


def cold(file, work):
    """The seconds that `work` takes once the system has forgotten the file."""
    with file.open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    work()
    torch.accelerator.synchronize()
    return time.perf_counter() - start


def measure(folder, count):
    file, buffer = write_model(folder, count), bytearray(16 * MIB)
    sys.modules["diffusers"].Stack = Stack  # Only the libraries' own classes are built.
    state = {"stream_blocks": count, "disk_blocks": count}
    plan = placement.Plan.from_dict({"phases": {"train": {"transformer": state}}})
    placer = placement.Placer.from_pretrained(folder, plan)
    placer.apply("train")
    x = torch.ones(1, WIDTH, dtype=torch.bfloat16, device=harness.accelerator())

    def read_plainly():
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass

    def forward():
        placer.components["transformer"](x)

    with full_size.watching_ram() as ram, torch.no_grad():
        runs = [(cold(file, read_plainly), cold(file, forward)) for _ in range(REPEATS)]
    plain, streamed = map(statistics.median, zip(*runs, strict=True))
    sizes = [f"{count * BLOCK / 2**30:.1f}", f"{plain:.2f}", f"{streamed:.2f}"]
    return [count, *sizes, f"{plain / streamed:.0%}", f"{max(ram) / MIB:,.0f}"]


def main():
    rows = []
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, folder, str(count)]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
        rows.append(json.loads(done.stdout.splitlines()[-1]))
    headers = ["Blocks", "GiB", "Plain read, s", "Forward, s", "Speed against the plain read"]
    harness.table("Every block from the disk", [*headers, "The process's RAM, MiB"], rows)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(measure(Path(sys.argv[1]), int(sys.argv[2]))))
    else:
        main()
