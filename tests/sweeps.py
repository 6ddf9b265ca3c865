"""The fastest plan by brute force: every mix of `fit`'s switches, with every count of blocks."""

import bisect
import itertools

from planning import model_of

from placement import Plan, PlanError
from placement.estimate import dry_run
from placement.estimate.cards import find_card
from placement.plan.plan import config_of
from placement.units import GIB


def seconds_of(plan, card, ram_gib):
    found = find_card(card, "card")
    budgets = dry_run.Budgets(found.memory, ram_gib * GIB, found)
    result = dry_run.estimate(config_of(plan), model_of(plan), budgets)
    return result["phases"]["train"]["cost"]["seconds"]["expected"]


def fastest(preset, card, ram_gib):
    """The least time of any plan that fits. Only `train` is held to the budgets, to be strict."""
    others = dict.fromkeys(("cache_latents", "cache_text", "sample", "denoise", "decode", "unload"))
    plan = Plan.load(preset, phases=others | {"train": {"text_encoder": {"device": "released"}}})
    config, model, found = config_of(plan), model_of(plan), find_card(card, "card")
    budgets = dry_run.Budgets(found.memory, ram_gib * GIB, found)
    blocks = (model.tables.get("unet") or model.tables["transformer"]).blocks
    is_full = not plan.flags.train_lora
    optimizers = [{}]
    if is_full:
        pairs = itertools.product((None, "cpu"), (False, True))
        optimizers = [{"device": device, "step_on_cpu": on_cpu} for device, on_cpu in pairs]

    def train_phase(checkpoints, offloads, optimizer, streamed, on_disk):
        state = {"stream_blocks": streamed, "disk_blocks": on_disk, "offload_activations": offloads}
        train = {"unet": state | {"stream_trainable": is_full}, "optimizer": optimizer}
        data = {"workload": {"gradient_checkpointing": checkpoints}, "phases": {"train": train}}
        return dry_run.estimate(config.amended(data), model, budgets)["phases"]["train"]

    def least_on_disk(*settings):
        """More on disk than the RAM needs is only slower."""
        counts = range(1 if is_full else settings[-1] + 1)
        return bisect.bisect(counts, False, key=lambda n: train_phase(*settings, n)["fits"])

    times = []
    for settings in itertools.product((False, True), (False, True), optimizers, range(blocks + 1)):
        try:
            phase = train_phase(*settings, 0)
            if [over["budget"] for over in phase["over"]] == ["host"] and not is_full:
                phase = train_phase(*settings, least_on_disk(*settings))
        except PlanError:
            continue
        if phase["fits"]:
            times.append(phase["cost"]["seconds"]["expected"])
    return min(times)
