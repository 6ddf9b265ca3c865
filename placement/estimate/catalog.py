"""Finding a model's tables: shipped with the package, or derived from its configs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import attrs

from placement.checkpoints.model_folder import ModelFolder, ModelSpec
from placement.errors import PlanError
from placement.estimate import cache, stored
from placement.estimate.result import FamilyResult
from placement.models import polynomials, profiles
from placement.models.controlnet import controlnet_for
from placement.models.families import EXTRA_ROLES, find_family, shipped_families, shipped_table
from placement.models.table import BUFFER, Table
from placement.models.trace_settings import (
    NotTraced,
    Profile,
    Sizes,
    Trace,
    TraceSettings,
    trace_key,
)
from placement.plan.config import PlanConfig
from placement.plan.plan import Plan
from placement.plan.roles import DENOISERS, Roles
from placement.plan.sources import shipped_presets
from placement.version import installed

Progress = Callable[[str], None]


def has_channels_last_norm() -> bool:
    """Whether the installed torch has group norm for that layout on a GPU, as 2.14 has."""
    return installed("torch") >= (2, 14)


@attrs.frozen(eq=False)
class Model:
    """Each component's table, or `None` where its size is not known.

    A failed trace is remembered for as long as this object lives, which is one command or one
    call of `explain()`. One that succeeds stays in its table and in the cache on disk.
    """

    tables: Mapping[str, Table | None]
    progress: Progress = lambda message: None
    gpu: bool = True
    """Whether the device runs a GPU's kernels."""
    is_live: bool = False
    """Whether the tables were read off a Placer's modules."""
    roles: Roles = attrs.field(factory=Roles)
    guessed: Collection[str] = ()
    """The denoisers that only the plan's `roles` name, and that are sized as the model's own."""
    pipeline: str = ""
    """The name of its pipeline's class, if that is known."""
    processes: int | None = None
    """The size of the process group that live modules are in, if they are in one."""
    notes: Sequence[str] = ()
    """What a reader should know of how its checkpoints were read."""
    channels_last_norm: bool = attrs.field(factory=has_channels_last_norm)
    reuses_tiled_traces: bool = False
    """Whether a tiled VAE's trace stands in for smaller sizes, which would each be traced."""
    _failures: dict[tuple[str, str], str] = attrs.field(factory=dict, init=False)

    def trace(self, name: str, settings: TraceSettings, sizes: Sizes) -> Trace:
        """What one call of a component takes: as shipped, as cached, or else traced now."""
        if table := self.tables[name]:
            key = trace_key(settings, sizes)
            if known := table.traces.get(key) or polynomials.look_up(table, settings, sizes):
                return known
            may_reuse = settings.tiling and self.reuses_tiled_traces
            if may_reuse and (larger := list(_traced_at_larger_sizes(table, settings, sizes))):
                return min(larger, key=lambda trace: trace.resident.peak)
        return self._direct(name, settings, sizes)

    def profile(self, name: str, settings: TraceSettings, sizes: Sizes) -> Profile | None:
        """The work of that call: as shipped, or else from the trace that gave its bytes.

        Nothing is traced for this alone, so it never makes an estimate slow or in need of torch.
        """
        table = self.tables[name]
        if table is None:
            return None
        known = table.traces.get(trace_key(settings, sizes))
        return (known and known.profile) or profiles.nearest(table, settings, sizes)

    def _direct(self, name: str, settings: TraceSettings, sizes: Sizes) -> Trace:
        table, key = self.tables[name], trace_key(settings, sizes)
        if table is None or table.spec is None:
            raise NotTraced("it is not a diffusers or transformers model")
        if (name, key) in self._failures:
            raise NotTraced(self._failures[name, key])
        found = cache.load_trace(table.spec, key)
        if found is None:
            try:
                found = self._trace_now(name, table.spec, settings, sizes)
            except (NotTraced, PlanError) as cause:
                self._failures[name, key] = str(cause)
                raise NotTraced(str(cause)) from None
            cache.store_trace(table.spec, key, found)
        table.traces[key] = found
        return found

    def _trace_now(
        self, name: str, spec: ModelSpec, settings: TraceSettings, sizes: Sizes
    ) -> Trace:
        self.progress(f"Tracing {name} ({settings.task}) on the meta device")
        from placement.estimate.tracing.trace import trace

        # A live table has rows, such as its LoRA's, that a model built afresh has not.
        return trace(spec, derive(spec, name).rows, settings, sizes)


def _traced_at_larger_sizes(table: Table, settings: TraceSettings, sizes: Sizes) -> Iterator[Trace]:
    for key, trace in table.traces.items():
        own_settings, _, own_sizes = key.partition(" at ")
        pairs = zip(map(int, own_sizes.split("x")), sizes, strict=True)
        if own_settings == settings.key and all(own >= asked for own, asked in pairs):
            yield trace


def derive(spec: ModelSpec, name: str, progress: Progress = lambda message: None) -> Table:
    if (table := cache.load_table(spec)) is None:
        progress(f"Sizing {name} from its config")
        from placement.estimate.tracing.describe import describe

        try:
            table = describe(spec)
        except PlanError as error:
            raise PlanError(f"{name}: {error}") from None
        cache.store_table(spec, table)
    return table


def is_gpu(device: str) -> bool:
    """Whether a GPU's kernels run there, and not the CPU's. `auto` is taken for a GPU."""
    return device.partition(":")[0] in ("auto", "cuda", "xpu", "mps")


def find_model(
    plan: PlanConfig, progress: Progress = lambda message: None, bare: Model | None = None
) -> Model:
    """The plan's model, with the ControlNet, the refiner and the denoisers that the plan adds.

    `bare` is that model without them, if it has been found already.
    """
    flags, families, roles = plan.flags, shipped_families(), plan.roles
    tables: dict[str, Table | None]
    if plan.model is None:
        tables = dict.fromkeys(("vae", "unet", "text_encoder", "adapter", "refiner_unet"))
        return Model(tables | dict.fromkeys(dict(roles.declared)), roles=roles)
    model_file = stored.identified(plan)
    shipped = model_file.family if model_file else find_family(plan.model)
    family = shipped.components if shipped else {}
    if shipped:
        pipeline = shipped.pipeline
        tables = {name: shipped_table(key) for name, key in shipped.in_pipeline.items()}
    elif bare:
        tables, pipeline = dict(bare.tables), bare.pipeline
    else:
        try:
            folder = ModelFolder(plan.model, families)
            found, pipeline = folder.specs(), folder.pipeline
            tables = {name: derive(spec, name, progress) for name, spec in found.items()}
            for name, table in tables.items():
                tables[name] = table and stored.in_folder(folder, name, table)
        except PlanError as error:
            raise plan.position("model").error(str(error)) from None
    if flags.train_adapter and not roles.addressed("adapter", tables):
        unet = tables.get("unet")
        if family and "controlnet" in family:
            tables["controlnet"] = shipped_table(family["controlnet"])
        elif unet and unet.spec and unet.spec.class_name == "UNet2DConditionModel":
            tables["controlnet"] = derive(controlnet_for(unet.spec), "controlnet", progress)
        else:
            tables["adapter"] = None
    if flags.train_refiner and not roles.addressed("refiner_unet", tables):
        tables["refiner_unet"] = shipped_table(families["sdxl-refiner"].components["unet"])
    guessed = [name for name, role in roles.declared if role in DENOISERS and name not in tables]
    for name in guessed:  # Such as a teacher, which the trainer loads by itself.
        tables[name] = tables.get("unet") or tables.get("transformer")
    tables, notes = stored.with_files(plan, tables, model_file)
    gpu = is_gpu(plan.device)
    return Model(
        tables, progress, gpu, roles=roles, guessed=guessed, pipeline=pipeline, notes=notes
    )


def missing_roles(plan: PlanConfig, model: Model) -> dict[str, str]:
    """The usual role of each extra component that the plan says nothing of."""
    addressed = {name for phase in plan.phases for name in plan.overlays[phase]}
    extras = [name for name in model.tables if name in EXTRA_ROLES and name not in addressed]
    return {name: EXTRA_ROLES[name] for name in extras if model.roles.of(name) is None}


def list_families() -> dict[str, FamilyResult]:
    presets = {name: Plan.load(name).model for name in shipped_presets()}
    listed = {}
    for name, family in shipped_families().items():
        keys = family.in_pipeline
        listed[name] = FamilyResult(
            parameters={own: _count(shipped_table(key)) for own, key in keys.items()},
            presets=[preset for preset, model in presets.items() if model == name],
            hub_ids=list(family.hub),
        )
    return listed


def _count(table: Table) -> int:
    return sum(math.prod(row.shape) for row in table.rows if row.kind != BUFFER)
