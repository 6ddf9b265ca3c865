"""The command's time from start to finish, beside importing torch, and the libraries' RAM."""

import functools
import subprocess
import sys

import harness

from placement.plan.sources import shipped_presets

PLANS = [f"plan {preset}" for preset in shipped_presets()]
COMMANDS = [*PLANS, "fit flux-lora --budget 12GB --host-budget 32GB"]
COMMANDS.append("fit qwen-image-lora --budget 8GB --host-budget 24GB")
COMMANDS.append("fit sdxl-full --card 3060 --host-budget 64GB")
IMPORTS = """
import accelerate, peft, psutil, torch, transformers
from diffusers import FluxPipeline, StableDiffusionXLPipeline
from placement import Placer
print(torch.__version__, psutil.Process().memory_info().rss >> 20)
"""


def call(*arguments):
    return functools.partial(subprocess.run, [sys.executable, *arguments], capture_output=True)


if __name__ == "__main__":
    calls = [call("-m", "placement", *command.split()) for command in COMMANDS]
    torch_time, *times = harness.seconds(call("-c", "import torch"), *calls, repeats=5)
    rows = [
        [f"`placement {command}`", f"{time:.2f}", f"{time / torch_time:.2f}"]
        for command, time in zip(COMMANDS, times, strict=True)
    ]
    headers = ["Command", "Seconds", f"Share of `import torch` ({torch_time:.2f} s)"]
    harness.table("The command (CPU)", headers, rows)
    resident = call("-c", IMPORTS)().stdout.decode().split()[-2:]
    harness.table("Python with the libraries imported", ["torch", "Resident MiB"], [resident])
