"""What kohya's two trainers, sd-scripts and musubi-tuner, have in common.

A job of either is a set of command-line options. A TOML file of them does not name its script.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from placement.errors import PlanError
from placement.formats import files
from placement.formats.position import Position
from placement.jobs.job import Job
from placement.jobs.optimizers import ADAM_8_BIT_ARGUMENTS, finds_own_rate
from placement.jobs.settings import Edits, Settings
from placement.plan.schema import DTYPE
from placement.plan.state import Place
from placement.plan.values import Choice, Integer, Resolution, wrong_type
from placement.search.levers import Price

MOST = 4096
POSITIVE = Integer(1, MOST)
SCHEDULE = ("sample_at_first", "sample_every_n_steps", "sample_every_n_epochs")

_PRECISION = Choice(
    "precision",
    ("no", "fp16", "bf16"),
    {**dict.fromkeys(("none", "false"), "no"), "float16": "fp16", "bfloat16": "bf16"},
)
_ARGS_WITH_STATE = ("beta1", "momentum", "amsgrad", "slice_p", "factored")
_UNACCOUNTED = {
    "dim_from_weights": "the rank is taken from network_dim, and not from that file",
    "xformers": "attention is counted as PyTorch's own, which takes about as much",
}

Scope = tuple[Settings, str]
"""A file, and the path of a table in it with its last dot. The top of the file is ""."""


def has_any(whole: Settings, keys: Sequence[str]) -> bool:
    """Whether the file has one of these options, in whichever table."""
    if not whole.holds_options:
        return False
    options = whole.flattened()
    return any(options.find(key)[0] is not None for key in keys)


def those_on(settings: Settings, off: Edits) -> Edits:
    """Of these edits that turn settings off, the ones that the job needs."""
    return {key: value for key, value in off.items() if settings.is_on(key)}


def refuse(job: Job, key: str, cause: str) -> PlanError:
    """The error for a job that the trainer itself would stop at."""
    return job.settings.find(key)[1].error(f"{job.trainer.name} {cause}.")


class _Size:
    """One side, or a width and a height: `1024`, `[832, 480]` or `"832,480"`."""

    def parse(self, value: Any, at: Position) -> tuple[int, int]:
        """Return the height and the width."""
        sides = re.split("[,xX]", value.strip(" []()")) if isinstance(value, str) else value
        if not isinstance(sides, list):
            sides = [sides]
        if len(sides) not in (1, 2):
            raise wrong_type(value, at, "one number, or a width and a height")
        return Resolution.side.parse(sides[-1], at), Resolution.side.parse(sides[0], at)


SIZE = _Size()


def dataset_scopes(job: Job) -> list[list[Scope]]:
    """For each dataset, the tables in which its settings are looked for, the nearest first."""
    file = job.other_file("dataset_config")
    if file is None:
        return []
    if not (datasets := file.items("datasets")):
        raise file.at.error("a dataset file needs at least one [[datasets]] table.")
    return [[(file, f"{dataset}."), (file, "general.")] for dataset in datasets]


def nearest(scopes: Sequence[Scope], key: str) -> tuple[Settings, str]:
    """The first of these tables that has a key, or else the last, and the key's path there."""
    for settings, table in scopes:
        if settings.find(table + key)[0] is not None:
            break
    return settings, table + key


def inherited(scopes: Sequence[Scope], key: str, kind: Any, default: Any = None) -> Any:
    settings, path = nearest(scopes, key)
    return settings.get(path, kind, default)


@attrs.frozen
class Load:
    """The largest batch of one dataset. Its buckets have other shapes, and no more pixels."""

    batch: int
    size: tuple[int, int]
    frames: int = 1
    controls: int = 0

    @property
    def pixels(self) -> int:
        latent_frames = (self.frames + 3) // 4
        return self.batch * math.prod(self.size) * (latent_frames + self.controls)


def set_heaviest(job: Job, loads: Sequence[Load]) -> Load:
    load = max(loads, key=lambda load: load.pixels)
    job.put("workload.batch_size", load.batch)
    job.set_size(*load.size, load.frames)
    return load


def mixed_precision(job: Job, default: str) -> str:
    """Set the autocast, and return the dtype in which the job computes."""
    precision = job.settings.get("mixed_precision", _PRECISION, default)
    if precision == "no":
        return "fp32"
    job.put("workload.autocast", precision)
    return str(precision)


def vae_dtype(settings: Settings, default: str) -> str:
    return str(settings.get("vae_dtype", DTYPE, default))


def arguments(settings: Settings, key: str) -> dict[str, str]:
    """A list such as `network_args`, whose items are "name=value"."""
    pairs = [settings.text(item).partition("=") for item in settings.one_or_more(key)]
    return {name.strip(): value.strip() for name, _, value in pairs if name}


def read_step(job: Job, optimizer: str) -> None:
    settings = job.settings
    job.set_optimizer("optimizer_type", optimizer)
    if names := [n for n in arguments(settings, "optimizer_args") if n in _ARGS_WITH_STATE]:
        job.unaccounted.append(f"optimizer_args ({', '.join(names)} may change its state's size)")
    job.put("workload.gradient_checkpointing", settings.flag("gradient_checkpointing"))
    if (batches := settings.count("gradient_accumulation_steps", 1)) > 1:
        job.put("workload.gradient_accumulation", batches)
    job.set_steps("max_train_steps", epochs="max_train_epochs")
    job.list_unaccounted(_UNACCOUNTED)


def step_in_backward(job: Job, key: str) -> bool:
    """Describe a fused step where a plan can, and return whether it could."""
    workload = job.data["workload"]
    if key == "fused_backward_pass" and workload["optimizer"] != "adafactor":
        raise refuse(job, key, f'can use {key} only with optimizer_type = "Adafactor"')
    is_plain = workload.get("autocast") != "fp16" and "gradient_accumulation" not in workload
    if not is_plain or workload["optimizer"] == "prodigy":
        job.unaccounted.append(
            f"{key} (with fp16, accumulation or Prodigy, all the gradients are counted)"
        )
        return False
    job.put("phases.train.optimizer.step_in_backward", True)
    return True


def offer_smaller_optimizer(job: Job, can_fuse: bool, beside: Edits) -> None:
    """`beside` has the edits that a new `optimizer_type` needs."""
    workload = job.data["workload"]
    if finds_own_rate(job.settings.text("optimizer_type")):
        return
    if workload["optimizer"] == "adamw":
        edits = {"optimizer_type": "AdamW8bit", **beside}
        given = arguments(job.settings, "optimizer_args")
        if given.keys() - ADAM_8_BIT_ARGUMENTS:
            edits["optimizer_args"] = [
                f"{k}={v}" for k, v in given.items() if k in ADAM_8_BIT_ARGUMENTS
            ]
        job.offer("Store the optimizer's state in 8 bits", edits, price=Price.RESULTS)
    if can_fuse and workload.get("autocast") != "fp16" and "gradient_accumulation" not in workload:
        edits = {"fused_backward_pass": True}
        if workload["optimizer"] != "adafactor":
            # Left to itself, Adafactor ignores the job's learning rate.
            own_rate = ["relative_step=False", "scale_parameter=False", "warmup_init=False"]
            edits |= {"optimizer_type": "Adafactor", "optimizer_args": own_rate, **beside}
        what = "Update each weight as soon as its gradient is known, with Adafactor"
        job.offer(what, edits, price=Price.RESULTS)


def read_sampling(job: Job, default_side: int) -> bool:
    """Set the size of the largest sample, and return whether the job makes any."""
    settings = job.settings
    scheduled = [key for key in SCHEDULE if settings.is_on(key) and settings.has(key)]
    if not scheduled or not (name := settings.text("sample_prompts")):
        job.never_samples()
        return False
    defaults = {"height": default_side, "width": default_side, "frame_count": 1}
    if settings.prompts:
        prompts = [_sizes_in(line) for line in settings.prompts.splitlines() if line[:1] != "#"]
    elif name.lower().endswith((".toml", ".json")):
        prompts = _structured_prompts(job.other_file("sample_prompts"), defaults)
    else:
        prompts = _text_prompts(job.find_file("sample_prompts"))
    if sizes := [list({**defaults, **prompt}.values()) for prompt in prompts]:
        job.set_sample_size(*max(sizes, key=math.prod))
    return True


def sample_from_cached_prompts(job: Job, encoder: str, denoiser: str = Place.ACCELERATOR) -> None:
    """The prompts are encoded before training, and the denoiser stays while the VAE decodes."""
    job.cache_prompts(encoder)
    job.sample_in_turn("vae")
    job.put("phases.decode.unet.device", denoiser)


def _text_prompts(path: Path | None) -> list[dict[str, int]]:
    if path is None:
        return []
    text = files.read_bytes(path).decode("utf-8-sig", "replace")
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
    return [_sizes_in(line) for line in lines]


def _sizes_in(prompt: str) -> dict[str, int]:
    """A line such as "a harbour --w 832 --h 480 --f 33"."""
    keys = {"w": "width", "h": "height", "f": "frame_count"}
    options = re.findall(r" --([whf]) ([0-9]{1,9})", prompt, re.IGNORECASE)
    return {keys[letter.lower()]: int(number) for letter, number in options}


def _structured_prompts(file: Settings | None, keys: Mapping[str, int]) -> list[dict[str, int]]:
    """JSON has a list of prompts. TOML has them as subsets of a table of what they share."""
    if file is None:
        return []
    is_list = isinstance(file.data, list)
    prompts = []
    for item in file.items("" if is_list else "prompt.subset"):
        if isinstance(file.find(item)[0], str):
            prompts.append(_sizes_in(file.text(item)))
            continue
        scopes = [(file, f"{item}.")] if is_list else [(file, f"{item}."), (file, "prompt.")]
        prompts.append({key: inherited(scopes, key, POSITIVE, keys[key]) for key in keys})
    return prompts
