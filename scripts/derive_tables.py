"""Derive the shipped tables from models built on the meta device.

    python scripts/derive_tables.py [--keep | --missing] [COMPONENT ...]

Each component of placement/estimate/catalog.json gets its tensors, and a polynomial for each call
that the plans below make of it. A polynomial is stored only if direct traces confirm it, at the
presets' sizes and at quite different ones. Otherwise the direct traces at the presets' sizes are
stored. Anything else is traced on the user's machine when first needed.

With --keep, polynomials that are already stored are checked, and not derived again. With
--missing they are not checked either, which is right only if the tracer has not changed for them.
"""

import gc
import itertools
import json
import sys
from collections import defaultdict

import attrs
from polynomials import derive

from placement import Plan
from placement.estimate import catalog, dry_run
from placement.estimate.tables.polynomials import STEADY_FRAMES, polynomial_key, runs_by_frame
from placement.estimate.tables.trace_settings import Trace, Usage, trace_key
from placement.estimate.tracing.describe import describe
from placement.estimate.tracing.trace import trace
from placement.policy.sources import shipped_presets

LORA = {"train_unet": True, "train_lora": True}
MIXED = {"frozen": "bf16", "trainable": "fp32"}
HALF = {"frozen": "bf16", "trainable": "bf16"}


def plans(family, components):
    """The plans that the command answers at once, with no torch."""
    everyday = [({}, None), (MIXED, "bf16")]
    cases = [(LORA, *pair, {}) for pair in (*everyday, (MIXED, None), (HALF, "bf16"))]
    cases += [({"train_unet": True}, *pair, {}) for pair in (*everyday, (HALF, None))]
    cases += [({}, *pair, {}) for pair in everyday]
    if "controlnet" in components:
        extras = [{"train_adapter": True}, {"train_embedding": True}]
        extras.append({**LORA, "train_text_encoder": True})
        cases += [(flags, *pair, {}) for flags in extras for pair in everyday]
    for method in ("fp8", "nf4"):
        cases.append((LORA, MIXED, "bf16", {"quantize": {"unet": method, "text_encoder": method}}))
    for (flags, dtypes, autocast, more), checkpointing, batch in itertools.product(
        cases, (False, True), (1, 2)
    ):
        workload = {"autocast": autocast, "gradient_checkpointing": checkpointing, **more}
        for frames in (1, 5, 9, 33) if family.startswith("wan") else (1,):
            workload |= {"batch_size": batch, "frames": frames}
            yield {"flags": flags, "dtypes": dtypes, "workload": dict(workload)}
    # Full fine-tunes whose gradients leave the device.
    for (dtypes, autocast), checkpointing, batch in itertools.product(
        (*everyday, (HALF, None)), (False, True), (1, 2)
    ):
        workload = {"autocast": autocast, "gradient_checkpointing": checkpointing}
        workload |= {"batch_size": batch, "gradient_accumulation": 2}
        for flag in ("train_unet", "train_adapter")[: 1 + ("controlnet" in components)]:
            yield {"flags": {flag: True}, "dtypes": dtypes, "workload": workload}
        phases = {"train": {"unet": {"stream_blocks": 3, "stream_trainable": True}}}
        yield {
            "flags": {"train_unet": True},
            "dtypes": dtypes,
            "workload": workload,
            "phases": phases,
        }
    # What `fit` tries on the shipped presets that train no LoRA.
    for method in ("fp8", "nf4") if "controlnet" in components else ():
        workload = {
            "autocast": "bf16",
            "gradient_checkpointing": True,
            "quantize": {"unet": method},
        }
        for flag in ("train_adapter", "train_embedding"):
            yield {"flags": {flag: True}, "dtypes": MIXED, "workload": workload}
        freeing = workload | {"gradient_accumulation": 2}
        yield {"flags": {"train_adapter": True}, "dtypes": MIXED, "workload": freeing}
    # Common departures from a shipped preset.
    usual = {"autocast": "bf16", "gradient_checkpointing": True}
    for more in ({"lora_dropout": 0.1}, {"quantize": {"text_encoder": "int8"}}):
        yield {"flags": LORA, "dtypes": MIXED | {"vae": "fp32"}, "workload": usual | more}
    yield {"flags": {**LORA, "train_text_encoder": True}, "dtypes": MIXED, "workload": usual}
    yield {"flags": LORA, "dtypes": MIXED, "workload": usual | {"vae_tiling": True}}
    # What an ai-toolkit job gives.
    for method in ("none", "fp8", "nf4"):
        workload = {"lora_targets": "all-linear", "gradient_checkpointing": True}
        workload["quantize"] = {"unet": method, "text_encoder": method}
        yield {"flags": LORA, "dtypes": MIXED, "workload": workload}


def preset_sizes(family):
    """The sizes in the family's first preset, if it has one."""
    for name in shipped_presets():
        plan = Plan.load(name)
        if plan.model == family:
            workload = plan.to_dict()["workload"]
            return {key: workload[key] for key in ("resolution", "frames") if key in workload}
    return {}


def wanted_calls(tables):
    """The calls that those plans make: by component, then by polynomial, settings and sizes."""
    calls = defaultdict(lambda: defaultdict(dict))

    class Asking(catalog.Model):
        def trace(self, name, settings, sizes):
            component = next(key for key, table in tables.items() if table is self.tables[name])
            calls[component][polynomial_key(settings, sizes)][sizes] = settings
            return Trace(Usage(0), Usage(0))

    for family, components in catalog.contents()["families"].items():
        sizes = preset_sizes(family)
        for data in plans(family, components):
            plan = Plan.from_dict(data | {"workload": sizes | data["workload"]})
            used = [name for name in components if name != "controlnet" or plan.flags.train_adapter]
            own = {name: tables[components[name]] for name in used}
            for is_new_torch in (False, True):
                dry_run.estimate(plan, Asking(own, channels_last_norm=is_new_torch))
    return calls


def other_sizes(table, settings, usual):
    """Sizes that have the same polynomial as the usual ones, and no value in common with them."""
    other = usual._replace(batch=1 if usual.batch == 1 else 3)
    if usual.height > 1:
        other = other._replace(height=48, width=88)
    if usual.tokens > 1:
        other = other._replace(tokens=40)
    if settings.lora:
        other = other._replace(rank=52)
    if not runs_by_frame(settings):
        return other._replace(frames=3 if table.geometry.video else 1)
    return other._replace(frames=min(usual.frames, STEADY_FRAMES))


def fill(table, calls, stored, check_stored=True):
    """Give a table its polynomials and traces. Return the largest error of a stored polynomial."""
    largest = 0
    # In this order, a video VAE's short clips come before the long ones that are built on them.
    for key, asked in sorted(calls.items()):
        if key in stored and not check_stored:
            table.polynomials[key] = stored[key]
            continue
        usual, settings = max(asked.items(), key=lambda call: call[0])
        if settings.tiling:
            for sizes in asked:
                found = trace(table.spec, table.rows, settings, sizes)
                table.traces[trace_key(settings, sizes)] = found
            continue
        checked = (usual, other_sizes(table, settings, usual))
        direct = {sizes: trace(table.spec, table.rows, settings, sizes) for sizes in checked}
        entry = dict(stored.get(key) or derive.derive(table, settings, usual))
        if direct[usual].reads_values:
            entry["reads_values"] = True
        entries = table.polynomials | {key: entry}
        error = max(derive.error(table, entries, settings, *pair) for pair in direct.items())
        if error <= derive.TOLERANCE:
            table.polynomials[key] = entry
            largest = max(largest, error)
            continue
        print(f"  {key}: the polynomial is {error:.1%} off, so direct traces are stored")
        for sizes in asked:
            found = direct.get(sizes) or trace(table.spec, table.rows, settings, sizes)
            table.traces[trace_key(settings, sizes)] = found
    return largest


def write(component, table):
    """One row or trace per line, so that a change shows in a diff."""

    def compact(value):
        return json.dumps(value, separators=(",", ":"))

    def lines(mapping):
        return ",".join(f"\n{compact(key)}:{compact(mapping[key])}" for key in sorted(mapping))

    data = table.to_json()
    parts = ['"rows":[' + ",".join(f"\n{compact(row)}" for row in data.pop("rows")) + "\n]"]
    parts += [f'"{name}":{{{lines(data.pop(name))}\n}}' for name in ("polynomials", "traces")]
    text = ",\n".join([compact(data).removesuffix("}"), *parts]) + "}\n"
    (catalog.TABLES / f"{component}.json").write_text(text)


def main(chosen, options):
    names = catalog.contents()["components"]
    tables = {name: describe(catalog.shipped_spec(name)) for name in names}
    calls = wanted_calls(tables)
    gc.freeze()  # Later collections then skip the libraries' objects.
    for component in chosen or names:
        table = attrs.evolve(tables[component], polynomials={}, traces={})
        stored = catalog.shipped_table(component).polynomials if options else {}
        error = fill(table, calls[component], stored, check_stored="--missing" not in options)
        write(component, table)
        print(
            f"{component}: {len(table.rows)} tensors, {len(table.polynomials)} polynomials within "
            f"{error:.2%}, {len(table.traces)} direct traces",
            flush=True,
        )


if __name__ == "__main__":
    given = {"--keep", "--missing"} & set(sys.argv)
    main([name for name in sys.argv[1:] if name not in given], given)
