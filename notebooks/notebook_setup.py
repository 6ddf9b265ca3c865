"""Gives the notebooks a device and the examples' tiny pipelines, on any machine."""

import os
import shutil
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "tests"), str(ROOT / "examples")]
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)


def find_device():
    """The real accelerator, else the simulated one, else the CPU, where nothing has to move."""
    if not torch.accelerator.is_available() and shutil.which("c++") and shutil.which("ninja"):
        import simdev

        simdev.register()
    found = torch.accelerator.current_accelerator(check_available=True)
    return torch.device(found.type, 0) if found else torch.device("cpu")
