"""Telling which model a job trains: from its checkpoint's header, its settings and its names."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from placement.checkpoints.model_folder import INDEX, is_hub_id
from placement.checkpoints.weight_names import is_checkpoint
from placement.formats.position import Position
from placement.jobs import models
from placement.jobs.job import Job


def choose_model(job: Job, key: str, families: Sequence[str], hint: str = "") -> str | None:
    """Set the plan's model, and return its shipped family if that can be told.

    `key` names the weights. `families` are those that the other settings leave possible, the
    likeliest first. `hint` has further words that may tell them apart. Names count only where
    `job.read_weights` has found no header that tells.
    """
    weights, at = job.settings.text(key), job.settings.find(key)[1]
    is_given_file = is_checkpoint(job.given_model or "")
    given = None if is_given_file else job.given_model
    if job.weights.families and not given:
        likely = [_by_header(job, families, at)]
    else:
        likely = _by_name(families, weights, hint)
    family = likely[0] if len(likely) == 1 else None
    is_folder = not is_given_file and _is_diffusers_folder(weights, job.path)
    if given:
        model = given
    elif is_folder or (not family and _is_repository(weights)):
        model = weights
    elif family:
        model = family
        _say_how(job, key, family)
    else:
        raise at.error(_not_known(likely, job.weights.fault))
    job.use_model(model)
    return models.shipped_family(model) or family


def _by_header(job: Job, families: Sequence[str], at: Position) -> str:
    """The settings choose among families of the same shapes. They may be for another size."""
    held = job.weights.families
    if agreed := [family for family in families or held if family in held]:
        return agreed[0]
    clash = f"{job.weights.path} holds {held[0]}, but the job is for {' or '.join(families)}"
    if models.denoiser_class(held[0]) not in map(models.denoiser_class, families):
        raise at.error(f"{clash}. Change one of the two.")
    job.mistakes.append(clash)
    return held[0]


def _by_name(families: Sequence[str], weights: str, hint: str) -> list[str]:
    if (exact := models.shipped_family(weights)) in families:
        return [str(exact)]
    for text in (hint, models.file_name(weights)):
        if named := models.named_in(text, families):
            return named
    return list(families)


def _say_how(job: Job, key: str, family: str) -> None:
    weights = job.settings.text(key)
    if job.weights.families:
        job.assumed.append(f"{job.weights.name} is {family}, by its header")
    elif weights and models.shipped_family(weights) != family:
        job.assumed.append(f"{key} is sized as {family}. --model overrides that")
    if job.weights.held and not job.weights.families:
        job.unaccounted.append(f"{job.weights.name} (its shapes are not those of {family})")


def _not_known(likely: Sequence[str], fault: str) -> str:
    if likely:
        choice = ", ".join(likely)
        message = f"the file does not say which model this is. Add --model with one of: {choice}."
    else:
        message = (
            "this model is not one of those that `placement models` lists. Add --model with its "
            "diffusers folder or its hub id."
        )
    return f"{message} Its checkpoint cannot tell: {fault}." if fault else message


def _is_diffusers_folder(weights: str, job_file: Path) -> bool:
    folders = [folder / os.path.expanduser(weights) for folder in (Path(), job_file.parent)]
    return bool(weights) and any(os.path.isfile(f / INDEX) for f in folders)


def _is_repository(weights: str) -> bool:
    """`models/base.safetensors` has the form of a hub id too."""
    return is_hub_id(weights) and not is_checkpoint(weights)
