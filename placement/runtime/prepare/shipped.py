"""A model whose weights are in single files, and whose configs are the shipped ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from placement.checkpoints.model_folder import ModelFolder, ModelSpec
from placement.checkpoints.weight_names import is_checkpoint
from placement.errors import PlanError
from placement.models import model_files
from placement.models.families import Family, exact_specs, shipped_specs
from placement.models.model_files import ModelFile
from placement.plan.config import PlanConfig


def model_file_of(model: str, plan: PlanConfig) -> tuple[str, ModelFile] | None:
    """The checkpoint that is given in the place of a folder, or else as the plan's `model`."""
    file = next((each for each in (model, plan.model) if each and is_checkpoint(each)), None)
    if file is None:
        return None
    likely = plan.document.named_model if is_checkpoint(model) else model
    return file, model_files.identify(file, likely)


def require_same_denoiser(file: str, found: ModelFile, folder: ModelFolder) -> None:
    names = [name for name in found.components if name in ("unet", "transformer")]
    for name in names:
        wanted = shipped_specs()[found.family.components[name]].class_name
        if name not in folder.classes or folder.classes[name].class_name != wanted:
            raise PlanError(
                f"{file}: is a checkpoint of {found.family.name}, and {folder.model} is another "
                "kind of model. Give a checkpoint and a folder that belong together."
            )


def held_by(file: str, found: ModelFile, lacking: Collection[str]) -> dict[str, str]:
    """The file, by the name of each component that it holds among those `lacking` other weights."""
    if "transformer" in found.components and {"transformer", "transformer_2"} <= set(lacking):
        raise PlanError(
            f"{file}: holds one of the model's two experts, and does not say which. Give each its "
            "checkpoint under `files`: the one for high noise as 'transformer', and the one for "
            "low noise as 'transformer_2'."
        )
    return {
        name: file
        for name in lacking
        if name.replace("transformer_2", "transformer") in found.components
    }


def specs_for(
    family: Family, covered: Collection[str], own: Mapping[str, object]
) -> dict[str, ModelSpec]:
    """Each component that is to be built. `covered` has those that have a checkpoint."""
    specs = {name: spec for name, spec in exact_specs(family).items() if name not in own}
    if missing := [name for name in specs if name not in covered]:
        raise PlanError(
            f"{family.name} needs weights for {', '.join(map(repr, missing))}. Give each a "
            f"checkpoint under the plan's `files`, or leave it out with components={{"
            f"{missing[0]!r}: None}}. To download them instead, load {family.hub[0]!r}."
        )
    return specs
