"""Saving a run and resuming it, on any number of ranks. Each replaces the last only when whole.

Weights that every rank has whole go into one file. Sharded ones go into a folder, through
torch.distributed.checkpoint. Either kind resumes in either way.
"""

import os
import shutil
import sys

import torch
import torch.distributed.checkpoint as dcp
from common import RANK
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor

FILE, FOLDERS = "checkpoint.pt", "checkpoint-[0-9]*"


def latest(output):
    """A folder has its metadata only once every rank has written its shards."""
    whole = [file.parent for file in output.glob(f"{FOLDERS}/.metadata")] or output.glob(FILE)
    return max(whole, key=lambda path: path.stat().st_mtime, default=None)


def save(output, step, models, weights, optimizer):
    if any(isinstance(weight, DTensor) for weight in weights):
        saved = output / f"checkpoint-{step}"
        dcp.save(_for_shards(step, models, weights, optimizer), checkpoint_id=saved)
    elif RANK == 0:
        saved, partial = output / FILE, output / "checkpoint.partial"
        with partial.open("wb") as stream:
            torch.save({"step": step, "weights": weights, "state": optimizer.state_dict()}, stream)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(saved)
    if RANK == 0:
        for old in {*output.glob(FOLDERS), *output.glob(FILE)} - {saved}:
            shutil.rmtree(old) if old.is_dir() else old.unlink()


def load(path, models, weights, optimizer):
    """Return how many steps it had done."""
    if path.is_dir():
        saved = _for_shards(0, models, weights, optimizer)
        dcp.load(saved, checkpoint_id=path)
        set_optimizer_state_dict(models, optimizer, saved["state"])
        return saved["step"]
    saved = torch.load(path, map_location="cpu")
    if [each.shape for each in saved["weights"]] != [weight.shape for weight in weights]:
        sys.exit(f"{path}: is of another model, or differs in --full.")
    with torch.no_grad():
        for weight, values in zip(weights, saved["weights"], strict=True):
            weight.copy_(values)
    optimizer.load_state_dict(saved["state"])
    return saved["step"]


def _for_shards(step, models, weights, optimizer):
    state = get_optimizer_state_dict(models, optimizer)
    return {"step": step, "weights": [weight.detach() for weight in weights], "state": state}
