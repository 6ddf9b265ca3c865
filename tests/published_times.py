"""Seconds per step that others measured on GPUs, and our model of each of those runs.

The figures are in published_times.csv, with their sources. Its grades are model-labelled: A is one
benchmark's rows in bf16, B has most settings stated, C has assumed ones, and Q is quantised.
"""

import csv
from pathlib import Path

import attrs
from planning import model_of

from placement import Plan
from placement.estimate import workloads
from placement.estimate.cards import find_card
from placement.estimate.habits import Habits, Swapping, Travel, Unpacker
from placement.estimate.memory.layout import lay_out
from placement.estimate.run import Run
from placement.estimate.time.clock import FITTED
from placement.estimate.time.cost import Step
from placement.plan.plan import config_of

ROWS = list(csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines()))
SWAPPING = {
    "swap": Swapping(travel=Travel.EXCHANGE, is_pageable=True),
    "h2d": Swapping(travel=Travel.RING),
    "ramtorch": Swapping(travel=Travel.BY_LAYER),
}
UNPACKERS = {"fp8-torchao": Unpacker.FP8_PRODUCTS, "fp8wo-torchao": None, "int8-torchao": None}


def kind_of(row):
    if row["offload"] != "none":
        return "swapped"
    return "plain" if row["precision"] == "bf16" else "quantised"


def is_well_described(row):
    return row["grade"] in "AB"


class PublishedRun:
    """One row's step. Where it names no optimizer or rank, it has a preset's."""

    def __init__(self, row):
        self.row, self.seconds = row, float(row["seconds"])
        self.card = find_card(row["card"], "card")
        plan = _plan_of(row)
        config, model = config_of(plan), model_of(plan)
        habits = Habits(keeps_host_copies=False, rounds_stochastically=False)
        habits = attrs.evolve(
            habits,
            unpacker=UNPACKERS.get(row["precision"], Unpacker.CAST),
            swapping={"transformer": SWAPPING.get(row["offload"], Swapping())},
        )
        run = Run(config, model, workloads.complete(config, model), habits)
        self.step = Step(
            run, lay_out(run, {"train": config.states("train", model.tables)})["train"]
        )

    def predicted(self, constants=FITTED):
        return self.step.cost(self.card, constants)[0]["seconds"]


def _plan_of(row):
    # The other trainers put a LoRA on every linear layer, and a LoKr is counted as one.
    on_attention = row["trainer"] in ("SimpleTuner", "diffusers") and row["family"] != "sdxl"
    method = {"bf16": "none", "fp16": "none", "nf4": "nf4"}.get(row["precision"], "fp8")
    workload = {
        "resolution": [int(row["height"]), int(row["width"])],
        "frames": int(row["frames"]),
        "batch_size": int(row["batch"]),
        "gradient_accumulation": int(row["accumulation"]),
        "text_tokens": int(row["text_tokens"]),
        "gradient_checkpointing": row["checkpointing"] == "1",
        "lora_rank": int(row["rank"] or 16),
        "lora_targets": "attention" if on_attention else "all-linear",
        "optimizer": row["optimizer"] or "adamw",
        "quantize": {"unet": method},
    }
    phases = {"train": {"unet": {"stream_blocks": int(row["blocks_swapped"])}}}
    preset = "ltx2-lora" if row["family"] == "ltx-2.3" else "flux-lora"
    return Plan.load(preset, model=row["family"], workload=workload, phases=phases)
