"""A step's time: against published ones, and as a plan's or a job's settings change it."""

import json
import statistics

import pytest
from published_times import ROWS, PublishedRun, is_well_described, kind_of

from placement.cli import main
from placement.units import GIB


def planned(capsys, *arguments):
    main(["plan", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def cost_of(capsys, *arguments):
    return planned(capsys, *arguments)["phases"]["train"]["cost"]


def test_the_published_times_of_plain_runs_are_met():
    """benchmarks/step_times.py does the same with each family left out of the fit."""
    runs = [PublishedRun(row) for row in ROWS if is_well_described(row) and kind_of(row) == "plain"]
    said = [(run.predicted(), run.seconds) for run in runs]
    ratios = [ours["expected"] / theirs for ours, theirs in said]
    assert statistics.median(abs(ratio - 1) for ratio in ratios) <= 0.2
    assert min(ratios) >= 0.5 and max(ratios) <= 2
    assert sum(ours["low"] <= theirs <= ours["high"] for ours, theirs in said) >= 0.75 * len(runs)
    assert all(ours["high"] <= 2.5 * ours["low"] for ours, _ in said)


@pytest.mark.parametrize(
    ("arguments", "bound"),
    [
        (["flux-lora-12gb", "--card=3060"], "compute"),
        (["sd15-lora", "--card=h100"], "launches"),
        (["flux-lora-12gb", "--card=4090", "--link-speed=3.0x4"], "link"),
        (["qwen-image-lora-12gb", "--card=4090"], "disk"),
        (["sdxl-full-12gb", "--card=4090", "--set=phases.train.optimizer.step_on_cpu=true"], "cpu"),
    ],
)
def test_a_step_is_bound_by_its_busiest_part_and_takes_no_less_than_any(capsys, arguments, bound):
    result = planned(capsys, *arguments)
    cost, card = result["phases"]["train"]["cost"], result["card"]
    assert cost["bound_by"] == bound
    floors = [cost["flops"] / card["flops"], cost["disk_bytes"] / card["disk_speed"]]
    floors += [cost[key] / card["link_speed"] for key in ("upload_bytes", "download_bytes")]
    assert cost["seconds"]["expected"] >= max(floors)


def test_copies_hide_behind_a_slow_card_unless_nothing_may_be_pinned(capsys):
    def seconds(*arguments):
        return cost_of(capsys, *arguments, "--card=3060")["seconds"]["expected"]

    resident, streamed = seconds("flux-lora"), seconds("flux-lora-12gb")
    assert resident <= streamed < 1.02 * resident
    assert seconds("flux-lora-12gb", "--set=pinned_memory=false") > resident + 3


def test_each_batch_of_a_step_and_unpacking_take_time(capsys):
    def seconds(*settings):
        return cost_of(capsys, "flux-lora", "--card=4090", *settings)["seconds"]["expected"]

    plain = seconds()
    assert seconds("--set=workload.gradient_accumulation=4") == pytest.approx(4 * plain, rel=0.02)
    nf4, fp8 = (seconds(f"--set=workload.quantize.unet={method}") for method in ("nf4", "fp8"))
    assert plain < nf4 < fp8


def test_a_model_in_fp32_is_no_faster_than_the_cards_fp32_rating(capsys):
    cost = cost_of(capsys, "--model=flux1-dev", "--train-unet", "--train-lora", "--card=h100")
    assert cost["seconds"]["expected"] > cost["flops"] / 67e12


def test_a_job_swaps_as_its_trainer_does(capsys, tmp_path):
    """musubi-tuner's ring uploads 3.11 GiB for this job, as counted on the null CUDA device."""
    job = tmp_path / "train.sh"

    small = ["--set=workload.resolution=256", "--set=workload.frames=1"]

    def cost(flags):
        job.write_text(
            "accelerate launch wan_train_network.py --task t2v-1.3B --dit wan.safetensors --sdpa "
            "--mixed_precision bf16 --network_module networks.lora_wan --gradient_checkpointing "
            f"--blocks_to_swap 20 {flags}"
        )
        return cost_of(capsys, job, "--card=5090", "--link-speed=4.0x8", *small)

    ring = cost("--block_swap_h2d_only --use_pinned_memory_for_block_swap")
    pinned, pageable = cost("--use_pinned_memory_for_block_swap"), cost("")
    assert (round(ring["upload_bytes"] / GIB, 2), ring["download_bytes"]) == (3.11, 0)
    assert pinned["upload_bytes"] == pinned["download_bytes"] == ring["upload_bytes"] * 40 // 36
    seconds = [each["seconds"]["expected"] for each in (ring, pinned, pageable)]
    assert seconds[0] < seconds[1] < seconds[2]


@pytest.mark.parametrize(
    ("lines", "steps"),
    [
        ("max_train_steps = 7200", 7200),
        ("max_train_steps = 7200\nmax_train_epochs = 3", None),
        ('max_train_steps = "many"', None),
    ],
)
def test_a_job_that_says_its_steps_gets_its_hours(capsys, tmp_path, lines, steps):
    job = tmp_path / "job.toml"
    start = 'pretrained_model_name_or_path = "sdxl"\nnetwork_module = "networks.lora"\nsdpa = true'
    job.write_text(f"{start}\n{lines}\n")
    result = planned(capsys, job, "--card=3060")
    assert result["workload"]["steps"] == steps
    main(["fit", str(job), "--card=h100"])
    assert ("7,200 steps take about" in capsys.readouterr().out) == bool(steps)
    main(["plan", str(job), "--card=3060"])
    hours = 2 * result["phases"]["train"]["cost"]["seconds"]["expected"]
    said = " ".join(capsys.readouterr().out.split())
    assert (f"about {hours:.2g}" in said and " hours (" in said) == bool(steps)


def test_the_hours_of_several_resolutions_are_their_mean(capsys, tmp_path):
    def hours(*sides):
        process = {"model": {"name_or_path": "flux1-dev", "is_flux": True}, "network": {}}
        process |= {"train": {"steps": 2000, "dtype": "bf16"}, "datasets": [{"resolution": sides}]}
        (job := tmp_path / "job.json").write_text(json.dumps(process))
        return cost_of(capsys, job, "--card=4090")["hours"]["expected"]

    assert hours(512, 1024, 768) == pytest.approx(statistics.mean(map(hours, (512, 768, 1024))))
