"""What a reader has to know of a model, and telling the shipped families from a file's name."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

import attrs

from placement.errors import PlanError
from placement.estimate import catalog, workloads
from placement.log import logger
from placement.models import model_files
from placement.models.families import EXTRA_ROLES, find_family, shipped_families
from placement.models.table import LINEAR, Table
from placement.plan.config import PlanConfig
from placement.plan.roles import Roles

# What people call the weights of the families that one trainer's setting can stand for.
_NAMES = {
    "sd15": r"(^|diffusion[-_]|sd[-_]?)v1[-_. ]?[45]|sd[-_ ]?1[-_. ]?[45]",
    "sdxl": r"(?<!x)xl(?![a-z])|sdxl|pony|illustrious|noobai",
    "sd35-medium": r"medium",
    "sd35-large": r"large",
    "flux1-kontext": r"kontext",
    "flux2-dev": r"dev",
    "flux2-klein-4b": r"(?<!\d)4b",
    "flux2-klein-9b": r"(?<!\d)9b",
    "wan21-t2v-1.3b": r"(?<!\d)1([._]3)?b",
    "wan21-t2v-14b": r"14b",
}


@attrs.frozen(kw_only=True)
class ModelFacts:
    """The defaults are for a model whose configs have not been read."""

    blocks: Mapping[str, int] = attrs.field(factory=dict)
    """How many repeated blocks each component has."""
    block_lists: Mapping[str, Mapping[str, Sequence[int]]] = attrs.field(factory=dict)
    """For each component, the indices of the blocks in each of its lists of them."""
    linears: Mapping[str, Sequence[str]] = attrs.field(factory=dict)
    """The names of each component's linear layers."""
    extra_roles: Mapping[str, str] = attrs.field(factory=dict)
    side_step: int = 32
    """The sides of its images are multiples of this."""
    frame_step: int | None = 4
    """Its clips have one frame more than a multiple of this. `None` if it makes no clips."""
    takes_control_images: bool = False
    can_tile: bool = False
    model: catalog.Model | None = attrs.field(default=None, eq=False)
    """What these were read from, so that it need not be sized again."""

    def members(self, key: str) -> list[str]:
        """The components that a role, or a component's name, addresses."""
        return Roles(tuple(self.extra_roles.items())).addressed(key, self.blocks)

    def table(self, name: str) -> Table | None:
        return self.model.tables.get(name) if self.model else None

    @property
    def denoiser(self) -> str:
        return "unet" if "unet" in self.blocks else "transformer"


LookUp = Callable[[str], ModelFacts]
"""From a shipped architecture's name, a folder or a hub id, to its facts."""


def shipped_facts(model: str) -> ModelFacts:
    return any_facts(model) if shipped_family(model) else ModelFacts()


def any_facts(model: str, progress: catalog.Progress = logger.info) -> ModelFacts:
    """A model that does not ship is sized from its configs."""
    try:
        found = catalog.find_model(PlanConfig.from_dict({"model": model}), progress)
    except PlanError:  # The estimate says so, with the line that names the model.
        return ModelFacts()
    tables = {name: table for name, table in found.tables.items() if table}
    extra_roles = {name: EXTRA_ROLES[name] for name in tables if name in EXTRA_ROLES}
    found = attrs.evolve(found, roles=Roles(tuple(extra_roles.items())))
    denoiser = workloads.denoiser_of(found)
    facts = ModelFacts(
        blocks={name: table.blocks for name, table in tables.items()},
        block_lists={name: _block_lists(table) for name, table in tables.items()},
        linears={name: _linears(table) for name, table in tables.items()},
        extra_roles=extra_roles,
        model=found,
        takes_control_images=denoiser is not None and denoiser.control_tokens is not None,
        can_tile=any(table.geometry.tile for table in tables.values()),
    )
    if steps := workloads.size_steps(found):
        return attrs.evolve(facts, side_step=steps[0], frame_step=steps[1])
    return facts


def _block_lists(table: Table) -> dict[str, list[int]]:
    a_weight_of = {row.block: row.name for row in table.rows if row.block >= 0}
    lists: dict[str, list[int]] = {}
    for block, name in sorted(a_weight_of.items()):
        lists.setdefault(re.split(r"\.\d", name)[0], []).append(block)
    return lists


def _linears(table: Table) -> list[str]:
    return [row.name.removesuffix(".weight") for row in table.rows if row.kind == LINEAR]


def shipped_family(model: str) -> str | None:
    family = find_family(model)
    return family.name if family else None


def file_name(path: str) -> str:
    """The last part of a path from any system."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def denoiser_class(family: str) -> str | None:
    spec = model_files.denoiser_of(shipped_families()[family]).spec
    return spec.class_name if spec else None


def named_in(text: str, families: Sequence[str]) -> list[str]:
    """Those of these families whose weights go by a word in this text."""
    return [f for f in families if f in _NAMES and re.search(_NAMES[f], text.lower())]
