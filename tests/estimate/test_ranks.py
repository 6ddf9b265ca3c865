"""Estimates under `parallel`, against arithmetic on FLUX's published sizes."""

import json

import attrs
import pytest
from planning import estimate, model_of
from support import ROOT

from placement import Plan, PlanError
from placement.cli import main
from placement.estimate import dry_run
from placement.estimate.cards import find_card, with_network
from placement.estimate.dry_run import Budgets, with_parallel_chosen
from placement.models.table import Stored
from placement.plan.plan import config_of
from placement.units import GIB, MIB

WIDTH = 3072
# In bf16, with biases and the norms of queries and keys.
DOUBLE = 2 * (36 * WIDTH**2 + 30 * WIDTH + 4 * 128)
SINGLE = 2 * (15 * WIDTH**2 + 11 * WIDTH + 2 * 128)
BLOCKS = 19 * DOUBLE + 38 * SINGLE
FLUX = 2 * 11_901_408_320
OUTSIDE = FLUX - BLOCKS
LORA = 4 * (19 * 4 + 38 * 3) * 2 * 16 * WIDTH
CARD = find_card("4090", "")


def plan_of(preset, way, ranks, denoiser=None, **workload):
    train = {"transformer": denoiser or {}, "text_encoder": {"device": "released"}}
    train["vae"] = {"device": "released"}
    workload["processes"] = ranks
    return Plan.load(preset, parallel=way, workload=workload, phases={"train": train})


def train_of(*arguments, card=None, **workload):
    return estimate(plan_of(*arguments, **workload), Budgets(card=card))["phases"]["train"]


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_a_rank_holds_its_share_of_the_blocks_and_all_of_the_rest(ranks):
    own = BLOCKS // ranks + OUTSIDE
    train = train_of("flux-full", "shard", ranks, optimizer="adamw")
    memory = train["memory"]
    assert (memory["weights"], memory["gradients"], memory["optimizer"]) == (own, own, 2 * own)
    assert train["components"]["transformer"]["weight_bytes"] == FLUX
    lora = train_of("flux-lora", "shard", ranks)["memory"]
    assert (lora["weights"], lora["gradients"]) == (own + LORA, LORA)
    # The block that runs, the one that is being gathered, and the last one's whole gradients.
    assert memory["activations"] > 3 * DOUBLE and lora["activations"] > 2 * DOUBLE


def test_rows_that_do_not_divide_are_padded():
    """Of 3 ranks, each has 43 of a norm's 128 values."""
    padding = 2 * (19 * 4 + 38 * 2)
    weights = train_of("flux-full", "shard", 3)["memory"]["weights"]
    assert weights == (BLOCKS + padding) // 3 + OUTSIDE


def test_the_scales_of_nf4_stay_whole():
    values = (19 * 36 + 38 * 15) * WIDTH**2
    nf4 = {"quantize": {"transformer": "nf4"}}
    one, four = (train_of("flux-lora", "shard", n, **nf4)["memory"]["weights"] for n in (1, 4))
    assert one - four == values // 2 * 3 // 4


def test_a_machine_holds_frozen_weights_once_and_learners_for_each_replica():
    def host(preset, way, ranks, **workload):
        denoiser = {"stream_blocks": 57, "stream_trainable": preset == "flux-full"}
        return train_of(preset, way, ranks, denoiser, optimizer="sgd", **workload)["memory"]["host"]

    staging = 2 * 41 * 16 * MIB  # Two of the larger blocks, in whole chunks.
    assert host("flux-lora", "replicate", 4) == BLOCKS + 4 * staging
    assert host("flux-lora", "replicate", 64) == BLOCKS + 8 * staging
    assert host("flux-lora", "replicate", 4, processes_per_machine=1) == FLUX  # With copies.
    assert host("flux-full", "replicate", 4) == 4 * 2 * BLOCKS
    assert host("flux-full", "shard", 4) == 2 * BLOCKS
    assert host("flux-full", "shard", 16) == BLOCKS


def test_the_allowances_have_nccl_and_the_python_of_each_rank():
    one, four = (estimate(plan_of("flux-lora", "shard", n), Budgets(host=32 * GIB)) for n in (1, 4))
    assert four["host_allowance"] - one["host_allowance"] == 3 * GIB
    idle = [result["phases"]["unload"]["memory"]["allowance"] for result in (one, four)]
    assert idle[1] - idle[0] == 512 * MIB


@pytest.mark.parametrize("preset", ["flux-lora", "flux-full"])
@pytest.mark.parametrize("streamed", [0, 57])
@pytest.mark.parametrize("way", ["replicate", "shard"])
def test_more_cards_need_no_more_on_each_but_for_the_collectives(preset, streamed, way):
    denoiser = {"stream_blocks": streamed, "stream_trainable": preset == "flux-full"}
    one = estimate(plan_of(preset, way, 1, denoiser))["phases"]
    # DDP's buckets are there from the forward on. FSDP2 has three blocks in flight.
    buffers = one["train"]["memory"]["gradients"] + 32 * MIB if way == "replicate" else 3 * DOUBLE
    for ranks in (2, 64):
        for name, phase in estimate(plan_of(preset, way, ranks, denoiser))["phases"].items():
            extra = buffers if name == "train" or way == "shard" else 0
            assert phase["memory"]["peak"] <= one[name]["memory"]["peak"] + extra, name


def test_a_step_sends_what_its_rings_pass_on():
    def sent(*arguments, **workload):
        return train_of(*arguments, **workload)["cost"]["communication_bytes"]

    assert sent("flux-lora", "replicate", 1) == 0
    assert sent("flux-lora", "replicate", 4) == 2 * LORA * 3 // 4
    assert sent("flux-full", "replicate", 4, gradient_accumulation=2) == 2 * 2 * FLUX * 3 // 4
    assert sent("flux-lora", "shard", 4) == (2 * BLOCKS + 2 * LORA) * 3 // 4
    by_rows = (3 * BLOCKS + 2 * OUTSIDE) * 3 // 4
    assert sent("flux-full", "shard", 4, optimizer="adamw") == by_rows
    assert sent("flux-full", "shard", 4) == by_rows + 2 * BLOCKS * 3 // 4


def test_the_slowest_hop_sets_the_pace():
    h100 = find_card("h100", "")
    within, across = (train_of("flux-lora", "shard", n, card=h100)["cost"] for n in (8, 16))
    assert (within["bound_by"], across["bound_by"]) == ("compute", "network")
    for card, speed in ((h100, 12.5e9), (with_network(h100, "10Gbit", ""), 1.25e9)):
        seconds = train_of("flux-lora", "shard", 16, card=card)["cost"]["seconds"]["expected"]
        assert seconds == pytest.approx(2 * BLOCKS * 15 / 16 / speed, rel=0.03)


def test_shared_blocks_come_from_the_cache_and_not_from_the_disk():
    cost = train_of("flux-lora", "replicate", 2, {"stream_blocks": 57}, card=CARD)["cost"]
    assert (cost["bound_by"], cost["disk_bytes"]) == ("cache", 0)
    assert cost["seconds"]["expected"] == pytest.approx(2 * BLOCKS / 5e9, rel=0.05)


@pytest.mark.parametrize(
    ("preset", "ranks", "gib", "workload", "way"),
    [
        ("flux-lora", 4, 80, {}, "replicate"),
        ("flux-lora", 4, 24, {}, "shard"),
        ("flux-lora", 4, None, {}, "replicate"),
        ("flux-lora", 1, 24, {}, "auto"),
        ("flux-lora", 4, 8, {"quantize": {"transformer": "fp8"}}, "replicate"),
        ("flux-full-24gb", 4, None, {}, "shard"),
    ],
)
def test_auto_replicates_where_that_fits(preset, ranks, gib, workload, way):
    plan, budgets = plan_of(preset, "auto", ranks, **workload), Budgets(gib and gib * GIB)
    assert with_parallel_chosen(config_of(plan), model_of(plan), budgets).parallel == way
    assert estimate(plan, budgets)["parallel"] == (way if ranks > 1 else None)


def test_a_model_in_a_packed_file_is_never_sharded():
    plan = config_of(plan_of("flux-lora", "auto", 4))
    model = model_of(Plan(plan))
    table = model.tables["transformer"]
    rows = [row._replace(stored=Stored("Q8_0", row.numel)) for row in table.rows]
    packed = attrs.evolve(table, rows=rows)
    model = attrs.evolve(model, tables={**model.tables, "transformer": packed})
    assert with_parallel_chosen(plan, model, Budgets(8 * GIB)).parallel == "replicate"
    with pytest.raises(PlanError, match="'transformer' has weights in Q8_0"):
        dry_run.estimate(plan.amended({"parallel": "shard"}), model)


def test_the_command_says_whose_figures_they_are_and_which_are_arithmetic(capsys):
    def said(ranks, *options):
        main(["plan", "flux-full", f"--set=workload.processes={ranks}", "--card=4090", *options])
        return " ".join(capsys.readouterr().out.split())

    text = said(16, "--set=parallel=auto", "--network-speed=25Gbit")
    for words in ("parallel: shard", "one rank's card", "one machine with 8 of the 16 ranks"):
        assert words in text
    assert "arithmetic alone. So do the peaks for 16 ranks" in text
    assert "3.12 GB/s between machines" in text
    assert "So do the peaks" not in said(8, "--set=parallel=auto")
    own = json.loads(said(8, "--json"))
    assert own["parallel"] is None and any("`parallel: auto`" in note for note in own["notes"])
    assert own["phases"]["train"]["memory"]["gradients"] == 2 * FLUX


def test_another_trainers_job_is_not_sharded(capsys):
    def result(*options):
        job = ROOT / "examples" / "jobs" / "sd-scripts.toml"
        main(["plan", str(job), "--set=workload.processes=2", "--json", *options])
        return json.loads(capsys.readouterr().out)

    plain, asked = result(), result("--set=parallel=shard")
    assert asked["phases"] == plain["phases"] and asked["parallel"] is None
    assert "is for a Placer" in "".join(set(asked["notes"]) - set(plain["notes"]))


@pytest.mark.parametrize(
    ("text", "speed"), [("100Gbit", 12.5e9), ("10 Gbps", 1.25e9), ("1GbE", 125e6), ("3GB/s", 3e9)]
)
def test_a_network_is_given_in_bits_or_bytes(text, speed):
    assert with_network(CARD, text, "").network == speed


@pytest.mark.parametrize("text", ["0Gbit", "fast", "10Gb"])
def test_a_network_that_is_no_speed_is_refused(text):
    with pytest.raises(PlanError, match="--network-speed"):
        with_network(CARD, text, "--network-speed")


def test_an_ema_stays_beside_its_shards_while_they_learn():
    def phases(preset, way):
        parked = {"ema": {"device": "cpu"}}
        plan = Plan.load(
            preset,
            parallel=way,
            workload={"processes": 8, "optimizer": "adamw", "ema": True},
            phases={"train": parked, "sample": parked | {"optimizer": {"device": "cpu"}}},
        )
        found = estimate(plan)["phases"]
        return [found[name]["memory"]["optimizer"] for name in ("train", "sample")]

    assert phases("flux-full", "shard") == [3 * (BLOCKS // 8 + OUTSIDE), 0]
    assert phases("flux-full", "replicate") == [2 * FLUX, 0]
    assert phases("flux-lora", "shard") == [2 * LORA, 0]
