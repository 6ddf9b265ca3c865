"""Seeing several cards, DeepSpeed or FSDP: in the launcher, the job's keys, or a file beside it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs

from placement.errors import PlanError, quote
from placement.formats import files
from placement.formats.position import Position
from placement.formats.shells import dialects
from placement.jobs.forms import env, options
from placement.jobs.forms.form import Launch
from placement.jobs.job import Job, find_path
from placement.jobs.settings import Settings

MAX_BESIDE = 8
_SHARDING = {
    **dict.fromkeys(("deepspeed", "use_deepspeed", "deepspeed_config"), "DeepSpeed"),
    **dict.fromkeys(("use_fsdp", "fsdp_enable"), "FSDP"),
    "use_megatron_lm": "Megatron-LM",
}
_TYPES = {"deepspeed": "DeepSpeed", "fsdp": "FSDP", "megatron_lm": "Megatron-LM"}
_PER_MACHINE = ("nproc_per_node", "num_gpus")
_ACCELERATE_FILE = r"(.*accel.*|default_config|.*(deepspeed|zero|fsdp|multi.?gpu).*)\.ya?ml"
_WITH_KEYS = ("SimpleTuner", "sd-scripts", "musubi-tuner")
_WAY_OUT = "Add --set workload.processes=N"


@attrs.frozen
class Cards:
    """What one place says. What it leaves open is `None`, or empty."""

    origin: str
    processes: int | None = None
    """On all the machines."""
    machines: int | None = None
    listed: int | None = None
    """How many cards it names. accelerate starts a process on each, unless it is told a number."""
    are_several: bool = False
    """Whether it asks for several, be their number known or not."""
    sharding: str = ""


def read(job: Job, launch: Launch, processes_given: bool) -> tuple[int | None, list[str]]:
    """Return the processes on one machine, if there are several, and the notes on that.

    With `processes_given`, the user has said how many, and no file merely beside the job counts.
    """
    said = list(_said(job, launch))
    counted = processes_given or any(cards.processes for cards in said[:1] if launch.program)
    names_file = any(_config_name(each) for each in (launch.options, _own_keys(job)))
    if launch.program in ("", "accelerate") and not (counted or names_file):
        said += _beside(job)
    if sharded := next((cards for cards in said if cards.sharding), None):
        job.cannot_size(
            f"{sharded.origin} asks for {sharded.sharding}, and what that leaves on each card "
            "is not sized"
        )
        return None, []
    if processes_given:
        return None, []
    return _count(job, said)


def _count(job: Job, said: list[Cards]) -> tuple[int | None, list[str]]:
    machines = next((cards.machines for cards in said if cards.machines), 1)
    for cards in said:
        if cards.processes:
            total = cards.processes
            break
    else:
        cards = next((each for each in said if each.listed), Cards(""))
        total = (cards.listed or 0) * machines
    several = next((each for each in said if each.are_several), None)
    if several and not total:
        job.cannot_size(f"{several.origin} asks for several cards, and not how many. {_WAY_OUT}")
    if total < 2:
        return None, []
    each = max(1, total // machines)
    where = f", {each} to a machine" if machines > 1 else ""
    return each, [
        f"The job runs as {total} processes ({cards.origin}){where}, each with the whole model on "
        "a card of its own. The device's figures are for one card."
    ]


def _said(job: Job, launch: Launch) -> Iterator[Cards]:
    """What wins comes first."""
    if launch.options and launch.program != "python":
        cards = _stated(launch.options)
        if launch.program == "deepspeed":
            cards = attrs.evolve(cards, sharding="DeepSpeed")
        elif launch.program == "torchrun":  # It starts one process, whatever the cards.
            cards = attrs.evolve(cards, listed=cards.listed if cards.are_several else None)
        yield cards
    sources = [launch.options, _own_keys(job)]
    if job.trainer.name == "SimpleTuner":
        sources += _env_files(job)
    for settings in filter(None, sources):
        if settings is not launch.options:
            yield _stated(settings)
        if typed := settings.find("accelerate_extra_args")[0]:
            extra = {each.name: options.value_of(each) for each in options.in_text(str(typed))}
            origin = settings.find("accelerate_extra_args")[1].origin
            yield _stated(Settings(extra, Position({(): origin})))
        yield from _named_file(job, settings)


def _own_keys(job: Job) -> Settings | None:
    """A `config_file` among them is the trainer's, and not accelerate's."""
    if job.trainer.name not in _WITH_KEYS:
        return None
    return attrs.evolve(job.settings, edits={**job.settings.edits, "config_file": None})


def _stated(settings: Settings) -> Cards:
    cards = Cards(settings.at.origin)
    kind = str(settings.data.get("distributed_type", "")).lower()
    for key in ("gpu_ids", "accelerate_visible_devices", "cuda_visible_devices"):
        if not cards.listed and re.fullmatch(r"[\d\s,\[\]']+", ids := str(_plain(settings, key))):
            cards = attrs.evolve(cards, listed=len(re.findall(r"\d+", ids)))
    machines = _number(settings, "num_machines") or _number(settings, "nnodes")
    is_multi = kind.startswith("multi_") or _is_on(settings, "multi_gpu")
    cards = attrs.evolve(cards, machines=machines, are_several=is_multi or (machines or 1) > 1)
    for key in ("num_processes", *_PER_MACHINE):
        if _is_on(settings, key) and kind not in ("no", "false"):
            count = _number(settings, key)
            total = count and count * ((machines or 1) if key in _PER_MACHINE else 1)
            origin = _origin(settings, key)
            cards = attrs.evolve(cards, origin=origin, processes=total, are_several=total != 1)
    if kind in _TYPES:
        origin = _origin(settings, "distributed_type")
        return attrs.evolve(cards, origin=origin, sharding=_TYPES[kind])
    if kind in ("no", "false"):
        return attrs.evolve(cards, processes=1)
    for key, sharding in _SHARDING.items():
        if not kind and _is_on(settings, key):
            return attrs.evolve(cards, origin=_origin(settings, key), sharding=sharding)
    if (_number(settings, "context_parallel_size") or 1) > 1:
        origin = _origin(settings, "context_parallel_size")
        return attrs.evolve(cards, origin=origin, sharding="context parallelism")
    return cards


def _plain(settings: Settings, key: str) -> object:
    """A value that cannot be worked out is no error here, as it only makes a count unknown."""
    try:
        return settings.find(key)[0]
    except PlanError:
        return "unknown"


def _is_on(settings: Settings, key: str) -> bool:
    return _plain(settings, key) == "unknown" or settings.is_on(key)


def _number(settings: Settings, key: str) -> int | None:
    number = re.fullmatch(r"\s*([1-9]\d{0,3})(\.0)?\s*", str(_plain(settings, key)))
    return int(number[1]) if number else None


def _origin(settings: Settings, key: str) -> str:
    try:
        return settings.find(key)[1].origin
    except PlanError:
        return (settings.at / key).origin


def _config_name(settings: Settings | None) -> str:
    keys = ("config_file", "accelerate_config")
    return next((str(_plain(settings, k)) for k in keys if settings and _is_on(settings, k)), "")


def _named_file(job: Job, settings: Settings) -> Iterator[Cards]:
    if not (name := _config_name(settings)):
        return
    if path := find_path(name, job.path):
        job.inputs.append(path.resolve())
        data, origins = files.read_file(path)
        if isinstance(data, Mapping):
            yield _stated(Settings(data, Position(origins)))
        return
    base = re.split(r"[/\\]", name)[-1].lower()
    origin = f"{quote(name)}, which was not found,"
    if re.search(r"deepspeed|zero|fsdp|(^|_)ds[_\d.]", base):
        yield Cards(origin, sharding="FSDP" if "fsdp" in base else "DeepSpeed")
    elif re.search(r"multi|ddp|[2-9].?gpu", base):
        yield Cards(origin, are_several=True)
    else:
        job.assumed.append(
            f"accelerate's {origin} asks for neither several cards nor DeepSpeed. Put a copy of it "
            "beside the job file"
        )


def _env_files(job: Job) -> Iterator[Settings]:
    """SimpleTuner loads `config/config.env`, and over it the one in a job's own folder there."""
    folder = Path(os.path.abspath(job.path)).parent
    above = [folder.parent / env.NAME] if folder.parent.name == "config" else []
    for path in (job.path.parent / env.NAME, *above):
        if path.is_file() and not env.is_env(job.path):
            job.inputs.append(path.resolve())
            content = files.read_bytes(path)
            if content.strip():
                yield env.settings_of(dialects.follow(path, content)[0])[0]


def _beside(job: Job) -> list[Cards]:
    """accelerate's settings in the job's folder. Nothing proves that the job is run with them."""
    paths: list[Path] = []
    with contextlib.suppress(OSError):
        paths = [p for p in job.path.parent.iterdir() if re.fullmatch(_ACCELERATE_FILE, p.name)]
    found = []
    for path in sorted(filter(Path.is_file, paths))[:MAX_BESIDE]:
        with contextlib.suppress(PlanError):  # It may be anything.
            data, origins = files.read_file(path)
            if isinstance(data, Mapping) and "distributed_type" in data:
                job.inputs.append(path.resolve())
                found.append(_stated(Settings(data, Position(origins))))
    if any(cards.sharding or cards.are_several for cards in found):
        job.assumed.append(
            f"the job is run with accelerate's settings in its folder. If it is not: {_WAY_OUT}"
        )
    if len({cards.processes for cards in found}) > 1:
        found = [attrs.evolve(cards, processes=None, listed=None) for cards in found]
    return found
