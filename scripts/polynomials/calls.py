"""The calls that the shipped tables answer: those of the plans that people usually make."""

import itertools
from collections import defaultdict

import attrs

from placement import Plan
from placement.estimate import catalog, dry_run
from placement.models.families import EXTRA_ROLES, shipped_families
from placement.models.polynomials import STEADY_FRAMES, polynomial_key, runs_by_frame
from placement.models.table import VAE
from placement.models.trace_settings import Trace, Usage
from placement.plan.config import PlanConfig
from placement.plan.plan import config_of
from placement.plan.sources import shipped_presets
from polynomials.jobs import everyday_jobs

LORA = {"train_unet": True, "train_lora": True}
FULL = {"train_unet": True}
MIXED = {"frozen": "bf16", "trainable": "fp32"}
HALF = {"frozen": "bf16", "trainable": "bf16"}
EVERYDAY = [({}, None), (MIXED, "bf16")]
"""Dtypes and autocast: of a plan that says nothing, and of the presets."""


def _plan(flags, dtypes, autocast, checkpointing=True, phases=None, **workload):
    workload |= {"autocast": autocast, "gradient_checkpointing": checkpointing}
    return {"flags": flags, "dtypes": dtypes, "workload": workload, "phases": phases or {}}


def _quantised(method):
    return {"quantize": {"unet": method, "text_encoder": method}}


def _in_any_case(has_controlnet):
    """Flags, dtypes, autocast and the rest, each with and without checkpointing."""
    cases = [(LORA, *pair, {}) for pair in (*EVERYDAY, (MIXED, None), (HALF, "bf16"))]
    cases += [(LORA, MIXED, "bf16", _quantised(method)) for method in ("fp8", "nf4")]
    cases += [(LORA, MIXED, "bf16", {"lora_targets": "all-linear"})]
    cases += [(LORA, MIXED, "bf16", {"lora_dropout": 0.1})]
    cases += [({}, *pair, {}) for pair in EVERYDAY]
    # A full fine-tune, and one whose gradients leave the device.
    streamed = {"train": {"unet": {"stream_blocks": 3, "stream_trainable": True}}}
    for pair in (*EVERYDAY, (HALF, None), (HALF, "bf16")):
        cases += [(FULL, *pair, {}), (FULL, *pair, {"gradient_accumulation": 2})]
        cases += [(FULL, *pair, {"gradient_accumulation": 2, "phases": streamed})]
    for pair in EVERYDAY if has_controlnet else ():
        cases += [({"train_adapter": True}, *pair, {}), ({"train_embedding": True}, *pair, {})]
        cases += [({**LORA, "train_text_encoder": True}, *pair, {})]
    for pair in (*EVERYDAY, (HALF, None)) if has_controlnet else ():
        cases += [({"train_adapter": True}, *pair, {"gradient_accumulation": 2})]
    for (flags, dtypes, autocast, more), checkpointing in itertools.product(cases, (False, True)):
        yield _plan(flags, dtypes, autocast, checkpointing, **more)


def _checkpointed_loras():
    """Every mix of the usual settings. Without autocast, they are those of an ai-toolkit job."""
    ways = [("bf16", "attention"), ("bf16", "all-linear"), (None, "all-linear")]
    for (autocast, targets), method, dropout in itertools.product(
        ways, ("none", "fp8", "nf4"), (0, 0.1)
    ):
        more = {"lora_targets": targets, "lora_dropout": dropout, **_quantised(method)}
        yield _plan(LORA, MIXED, autocast, **more)
    # The LoRAs in 16 bits that SimpleTuner and OneTrainer have.
    for (targets, dropout), method in itertools.product(
        (("attention", 0.1), ("attention", 0), ("all-linear", 0)), ("none", "fp8", "nf4")
    ):
        more = {"lora_targets": targets, "lora_dropout": dropout, "quantize": {"unet": method}}
        yield _plan(LORA, HALF, "bf16", **more)


def _departures(has_controlnet):
    """From a shipped preset: the common ones, and those that `fit` tries."""
    yield _plan(LORA, MIXED | {"vae": "fp32"}, "bf16", quantize={"text_encoder": "int8"})
    yield _plan({**LORA, "train_text_encoder": True}, MIXED, "bf16")
    yield _plan(LORA, MIXED, "bf16", vae_tiling=True)
    yield _plan(LORA, MIXED, None, vae_tiling=True, lora_targets="all-linear")
    for method in ("fp8", "nf4") if has_controlnet else ():
        more = {"quantize": {"unet": method}}
        yield _plan({"train_embedding": True}, MIXED, "bf16", **more)
        for count in (1, 2):
            yield _plan({"train_adapter": True}, MIXED, "bf16", gradient_accumulation=count, **more)


def plans(has_controlnet):
    for data in (*_in_any_case(has_controlnet), *_checkpointed_loras()):
        for batch in (1, 2):
            yield data | {"workload": data["workload"] | {"batch_size": batch}}
    yield from _departures(has_controlnet)


def _preset_sizes(family):
    """The sizes in the family's first preset, if it has one."""
    for name in shipped_presets():
        plan = Plan.load(name)
        if plan.model == family:
            workload = plan.to_dict()["workload"]
            keys = ("resolution", "frames", "control_images")
            return {key: workload[key] for key in keys if key in workload}
    return {}


def _variants(geometry, settings, sizes):
    """A call, and for a VAE those of other torch releases and of clips of other lengths."""
    if settings.task == "decode" and geometry.kind == VAE and not geometry.video:
        return [(attrs.evolve(settings, channels_last_norm=on), sizes) for on in (False, True)]
    if runs_by_frame(settings) and sizes.frames > 1 and not settings.tiling:
        lengths = {*range(1, STEADY_FRAMES + 1), sizes.frames}
        return [(settings, sizes._replace(frames=frames)) for frames in lengths]
    return [(settings, sizes)]


def wanted_calls(families, tables):
    """The calls that these families make: by component, then by polynomial, sizes and settings."""
    calls = defaultdict(lambda: defaultdict(dict))

    class Asking(catalog.Model):
        def trace(self, name, settings, sizes):
            table = self.tables[name]
            component = next(key for key in tables if tables[key] is table)
            for settings_of, sizes_of in _variants(table.geometry, settings, sizes):
                calls[component][polynomial_key(settings_of, sizes_of)][sizes_of] = settings_of
            return Trace(Usage(0), Usage(0))

    for family in families:
        components = shipped_families()[family].components
        roles = {name: role for name, role in EXTRA_ROLES.items() if name in components}
        sizes = _preset_sizes(family)
        if not sizes and tables[components["vae"]].geometry.video:
            sizes = _usual_clip(tables, components)
        for data in plans("controlnet" in components):
            plan = Plan.from_dict(data | {"roles": roles, "workload": sizes | data["workload"]})
            used = [name for name in components if name != "controlnet" or plan.flags.train_adapter]
            own = {name: tables[components[name]] for name in used}
            config = config_of(plan)
            dry_run.estimate(config, Asking(own, roles=config.roles))
        for job in everyday_jobs(family):
            config = PlanConfig.of(job.document())
            own = {name: tables[key] for name, key in components.items() if name != "controlnet"}
            dry_run.estimate(config, Asking(own, roles=config.roles), habits=job.habits)
    return calls


def _usual_clip(tables, components):
    denoiser = tables[components.get("transformer") or components["unet"]].geometry
    return (
        {"frames": 8 * tables[components["vae"]].geometry.frame_scale + 1} if denoiser.video else {}
    )
