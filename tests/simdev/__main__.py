"""Run a Python script with the simulated device as its accelerator."""

import argparse
import runpy
import shutil
import sys
from pathlib import Path

import torch

import simdev

parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
parser.add_argument("script", type=Path)
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
args = parser.parse_args()
if not args.script.is_file():
    parser.error(f"there is no file {str(args.script)!r}")
if torch.accelerator.is_available():
    parser.error("this machine has a real accelerator. Run the script with .venv/bin/python")
if not shutil.which("c++"):
    parser.error("the simulated device needs a C++ compiler, such as g++")

simdev.register()
sys.argv = [str(args.script), *args.arguments]
sys.path[0] = str(args.script.resolve().parent)
runpy.run_path(str(args.script), run_name="__main__")
