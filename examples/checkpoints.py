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
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor

FILE, SHARDS, OLD_SHARDS = "checkpoint.pt", "checkpoint.shards", "checkpoint.shards.old"


def latest(output):
    found = [output / name for name in (FILE, SHARDS, OLD_SHARDS) if (output / name).exists()]
    return max(found, key=lambda path: path.stat().st_mtime, default=None)


def save(output, step, models, weights, optimizer):
    if any(isinstance(weight, DTensor) for weight in weights):
        _save_shards(output, _for_shards(step, models, weights, optimizer))
    elif RANK == 0:
        with (partial := output / "checkpoint.partial").open("wb") as stream:
            torch.save({"step": step, "weights": weights, "state": optimizer.state_dict()}, stream)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(output / FILE)


def _save_shards(output, state):
    dcp.save(state, checkpoint_id=(partial := output / f"{SHARDS}.partial"))
    if RANK == 0:
        if (output / SHARDS).exists():
            shutil.rmtree(output / OLD_SHARDS, ignore_errors=True)
            (output / SHARDS).rename(output / OLD_SHARDS)
        partial.rename(output / SHARDS)
        shutil.rmtree(output / OLD_SHARDS, ignore_errors=True)


def load(path, models, weights, optimizer):
    """Return how many steps it had done."""
    if path.is_dir():
        return _load_shards(path, models, weights, optimizer)
    saved = torch.load(path, map_location="cpu")
    if [each.shape for each in saved["weights"]] != [weight.shape for weight in weights]:
        sys.exit(f"{path}: is of another model, or differs in --full.")
    with torch.no_grad():
        for weight, values in zip(weights, saved["weights"], strict=True):
            weight.copy_(values)
    optimizer.load_state_dict(saved["state"])
    return saved["step"]


def _load_shards(path, models, weights, optimizer):
    saved = _for_shards(0, models, weights, optimizer)
    # A weight that has had no gradient has no state, as in Qwen-Image's last block.
    keys = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    states = saved["state"]["state"]
    for name, state in list(states.items()):
        if not any(f"state.state.{name}.{key}" in keys for key in state):
            del states[name]
    dcp.load(saved, checkpoint_id=path)
    lenient = StateDictOptions(strict=False)
    set_optimizer_state_dict(models, optimizer, saved["state"], options=lenient)
    return saved["step"]


def _for_shards(step, models, weights, optimizer):
    state = get_optimizer_state_dict(models, optimizer)
    return {"step": step, "weights": [weight.detach() for weight in weights], "state": state}
