"""Derive the shipped tables from models built on the meta device.

    python scripts/derive_tables.py [--missing] [COMPONENT ...]

Each component of placement/estimate/catalog.json gets its tensors, and the traced terms of every
run that the plans below ask of it. Other runs are traced on the user's machine when first needed.
All components take about half an hour on one core; --missing keeps the runs already stored.
"""

import gc
import itertools
import json
import sys
from collections import defaultdict

from placement import Plan
from placement.estimate import catalog, memory
from placement.estimate.tracing.describe import describe
from placement.estimate.tracing.trace import trace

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
        for frames in (1, 5, 9, 13) if family.startswith("wan") else (1,):
            workload |= {"batch_size": batch, "frames": frames}
            yield {"flags": flags, "dtypes": dtypes, "workload": dict(workload)}
    # What `fit` tries on the shipped presets that train no LoRA.
    for method in ("fp8", "nf4") if "controlnet" in components else ():
        workload = {
            "autocast": "bf16",
            "gradient_checkpointing": True,
            "quantize": {"unet": method},
        }
        for flag in ("train_adapter", "train_embedding"):
            yield {"flags": {flag: True}, "dtypes": MIXED, "workload": workload}
    # Common departures from a shipped preset.
    usual = {"autocast": "bf16", "gradient_checkpointing": True}
    for more in ({"lora_dropout": 0.1}, {"quantize": {"text_encoder": "int8"}}):
        yield {"flags": LORA, "dtypes": MIXED | {"vae": "fp32"}, "workload": usual | more}
    yield {"flags": {**LORA, "train_text_encoder": True}, "dtypes": MIXED, "workload": usual}
    # What an ai-toolkit job gives.
    for method in ("none", "fp8", "nf4"):
        workload = {"lora_targets": "all-linear", "gradient_checkpointing": True}
        workload["quantize"] = {"unet": method, "text_encoder": method}
        yield {"flags": LORA, "dtypes": MIXED, "workload": workload}


def wanted_runs(tables):
    """The runs that those plans ask for, by the component's name in the catalogue."""
    runs = defaultdict(dict)

    class Asking(catalog.Model):
        def terms(self, name, run):
            component = next(key for key, table in tables.items() if table is self.tables[name])
            runs[component][run.key] = run
            return {"resident": {"peaks": [{}]}}

    for family, components in catalog.contents()["families"].items():
        for data in plans(family, components):
            plan = Plan.from_dict(data)
            used = [name for name in components if name != "controlnet" or plan.flags.train_adapter]
            memory.estimate(plan, Asking({name: tables[components[name]] for name in used}))
    return runs


def write(component, table):
    """One row or run per line, so that a change shows in a diff."""
    data = table.to_json()

    def compact(value):
        return json.dumps(value, separators=(",", ":"))

    rows = ",\n".join(map(compact, data.pop("rows")))
    terms = ",\n".join(f"{compact(k)}:{compact(v)}" for k, v in sorted(data.pop("terms").items()))
    text = f'{compact(data)[:-1]},\n"rows":[\n{rows}\n],\n"terms":{{\n{terms}\n}}}}\n'
    (catalog.TABLES / f"{component}.json").write_text(text)


def main(chosen, missing):
    names = catalog.contents()["components"]
    tables = {name: describe(catalog.shipped_spec(name)) for name in names}
    runs = wanted_runs(tables)
    gc.freeze()
    for component in chosen or names:
        table = tables[component]
        stored = catalog.shipped_table(component).terms if missing else {}
        for key, run in runs[component].items():
            table.terms[key] = stored.get(key) or trace(table.spec, run)
            if isinstance(table.terms[key], str):
                sys.exit(f"{component}, {key}: {table.terms[key]}")
        write(component, table)
        print(f"{component}: {len(table.rows)} tensors, {len(table.terms)} runs", flush=True)


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name != "--missing"], "--missing" in sys.argv)
