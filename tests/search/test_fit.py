"""`placement.fit`. That its plans run within their budgets is in the examples' and CUDA's tests."""

import json
import logging
import pickle
import re
import types
from unittest import mock

import psutil
import pytest
import simdev
import tiny_pipelines
import yaml
from planning import estimate, model_of
from support import ROOT

from placement import Plan, PlanError, fit
from placement.cli import main
from placement.estimate import catalog, dry_run
from placement.plan.plan import config_of
from placement.plan.sources import shipped_presets
from placement.search import plan_levers, speed_levers
from placement.units import GIB

UNCACHED = {"cached_latents": False, "unload_text_encoder": False}


def fits(plan, device, host=None):
    budgets = dry_run.Budgets(int(device * GIB), host and int(host * GIB))
    return estimate(plan, budgets)["fits"]


def test_a_plan_that_fits_only_gains_apply():
    own = {"gradient_checkpointing": True}
    given = Plan.load("sdxl-full", flags=UNCACHED, workload=own)
    assert fit(given, "80 GB", 64 * GIB) == Plan.load(
        "sdxl-full", flags=UNCACHED, workload=own | {"apply": True}
    )


def test_a_presets_savings_are_undone_for_speed_and_the_users_own_stand():
    def streamed(plan):
        return plan.to_dict()["phases"]["train"]["transformer"]["stream_blocks"]

    preset = Plan.load("flux-lora-12gb")
    fitted = fit(preset, host_budget="64GB", card="h100")
    assert not fitted.workload.gradient_checkpointing and streamed(fitted) == 0
    kept = fit(Plan.from_dict(preset.to_dict()), host_budget="64GB", card="h100")
    assert kept.workload.gradient_checkpointing and streamed(kept) == streamed(preset)


@pytest.mark.parametrize(
    ("small", "plain", "options"),
    [
        ("sdxl-full-12gb", "sdxl-full", ["--card=h200", "--host-budget=256GB"]),
        ("qwen-image-lora-12gb", "qwen-image-lora", ["--card=4070", "--host-budget=64GB"]),
        ("qwen-image-lora-12gb", "qwen-image-lora", ["--card=h200"]),
    ],
)
def test_a_preset_for_a_small_machine_is_as_fast_on_a_large_one(capsys, small, plain, options):
    results = [dry_run_of(capsys, "fit", name, *options)[1] for name in (small, plain)]
    ours, least = (r["phases"]["train"]["cost"]["seconds"]["expected"] for r in results)
    assert ours <= 1.03 * least


def test_a_plan_whose_time_is_not_known_is_not_taken_for_the_fastest(capsys):
    result = dry_run_of(capsys, "fit", "sdxl-controlnet", "--card=h200")[1]
    assert "offload" not in str(result["preset"]) and result["phases"]["train"]["cost"]["seconds"]


def test_checkpointing_is_turned_on_only_where_it_beats_streaming_more():
    given = Plan.load("sdxl-lora", workload={"gradient_checkpointing": False})
    assert not fits(given, 12)
    quick, slow = (fit(given, None, "32GB", "3060", link_speed=s) for s in ("4.0x16", "3.0x1"))
    assert not quick.workload.gradient_checkpointing and "stream_blocks" in str(quick.to_dict())
    assert slow.workload.gradient_checkpointing and "stream_blocks" not in str(slow.to_dict())


def test_speed_takes_neither_a_desktops_share_nor_ram_that_may_not_be_there(capsys):
    unchecked = estimate(Plan.load("sd15-lora", workload={"gradient_checkpointing": False}))
    memory = unchecked["phases"]["train"]["memory"]
    budget = memory["peak"] + memory["allowance"] + GIB // 4
    memory = estimate(fit(Plan.load("sd15-lora"), budget, "32GB"))["phases"]["train"]["memory"]
    assert memory["peak"] + memory["allowance"] <= budget - GIB // 2
    options = ["fit", "flux-lora", "--card=4060"]
    assert dry_run_of(capsys, *options)[2] < 32 * GIB
    assert dry_run_of(capsys, *options, "--host-budget=128GB")[2] > 32 * GIB


def test_the_cpu_steps_streamed_blocks_only_where_that_is_faster():
    def is_on_cpu(link):
        plan = fit(Plan.load("sdxl-full"), None, "64GB", "3060", link_speed=link)
        return estimate(plan)["phases"]["train"]["step_on_cpu"]

    assert is_on_cpu("3.0x4") and not is_on_cpu("4.0x16")


def test_what_would_only_sit_in_ram_is_released(capsys):
    assert dry_run_of(capsys, "plan", "flux-lora")[2] > 31 * GIB
    _, result, host = dry_run_of(capsys, "fit", "flux-lora", "--budget=80GB", "--host-budget=256GB")
    assert host < GIB and result["phases"]["train"]["cost"]["disk_bytes"] == 0
    # A denoiser that makes way for each sample keeps its copy, which spares it the disk.
    options = ["--budget=24GB", "--host-budget=256GB", "--set=workload.gradient_checkpointing=true"]
    _, result, host = dry_run_of(capsys, "fit", "flux-lora", *options)
    assert 22 * GIB < host < 23 * GIB


@pytest.mark.parametrize("name", ["flux", "qwen-image", "wan-14b", "wan22-t2v", "flux2"])
def test_the_disk_is_used_before_anything_is_quantised(name):
    fitted = fit(Plan.load(f"{name}-lora"), "16GB", "16GB")
    assert fits(fitted, 16, 16) and not fitted.workload.quantize


def test_no_more_blocks_are_on_disk_than_the_ram_needs_and_the_reading_is_told(caplog):
    caplog.set_level(logging.INFO, "placement")
    data = fit(Plan.load("qwen-image-lora"), "16GB", "16GB").to_dict()
    assert re.search(r"A step reads up to [\d.]+ GiB from the disk", caplog.text)
    state = data["phases"]["train"]["transformer"]
    assert 0 < state["disk_blocks"] < state["stream_blocks"]
    state["disk_blocks"] -= 1
    assert not fits(Plan.from_dict(data), 16, 16)
    roomy = fit(Plan.load("qwen-image-lora"), "16GB", "64GB").to_dict()
    assert "disk_blocks" not in json.dumps(roomy)


@pytest.mark.parametrize(("device", "host"), [(24, 64), (8, 64), (12, 16)])
def test_it_keeps_every_phase_and_asks_nothing_of_the_trainer(device, host):
    given = Plan.load("flux-lora", flags=UNCACHED, workload={"gradient_checkpointing": False})
    if host == 16:  # Encoders that run in every step cannot be released.
        given = Plan.load("flux-lora")
    plan = fit(given, device * GIB, host * GIB)
    assert not fits(given, device, host) and fits(plan, device, host)
    assert plan.phases == given.phases and plan.flags == given.flags
    assert plan.workload.apply
    assert not any("optimizer" in states for states in plan.to_dict()["phases"].values())


def test_it_logs_its_changes_and_warns_of_those_that_alter_results(caplog):
    caplog.set_level(logging.INFO, "placement")
    fit(Plan.load("flux-lora"), "12GB", "32GB")
    assert "Stream" in caplog.text and "WARNING" not in caplog.text
    fit(Plan.load("sdxl-lora", workload={"resolution": 2048}), "8GB", "32GB")
    warnings = [
        r.getMessage()
        for r in caplog.records
        if r.levelno == logging.WARNING and r.name == "placement"
    ]
    assert warnings == ["fit: Tile the VAE, which changes the results"]


def test_the_defaults_are_the_total_memories_whatever_is_in_use(sim, monkeypatch):
    ram = types.SimpleNamespace(total=32 * GIB, available=GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)
    given = Plan.load("flux-lora", workload={"gradient_checkpointing": True})
    with simdev.capacity(12 * GIB):
        assert fit(given) == fit(given, "12GB", "32GB") != fit(given, "12GB", "16GB")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
        assert fit(given) == fit(given, "12GB", "16GB") != fit(given, "12GB", "32GB")
        ram.total = 2 * 26 * GIB  # Enough for 22.6 GiB each, if the allowance is taken once.
        assert fit(given) == fit(given, "12GB", "48GB")


def dry_run_of(capsys, *arguments):
    status = main([*arguments, "--json"])
    result = json.loads(capsys.readouterr().out)
    return status, result, max(phase["memory"]["host"] for phase in result["phases"].values())


@pytest.mark.parametrize(
    ("ram", "kept"), [(0.5, 0.25), (4, 2), (16, 2), (24, 3), (32, 4), (64, 6), (128, 10)]
)
def test_python_and_the_system_keep_a_part_of_the_ram(capsys, ram, kept):
    status, result, host = dry_run_of(capsys, "plan", "flux-lora", f"--host-budget={ram}GB")
    assert (result["host_budget"], result["host_allowance"]) == (ram * GIB, kept * GIB)
    excesses = [over["by"] for phase in result["phases"].values() for over in phase["over"]]
    assert max(excesses, default=0) == max(0, host - (ram - kept) * GIB)
    assert status == (ram < 64)


def test_a_plan_for_32_gb_leaves_the_system_room_and_says_so(capsys, tmp_path):
    arguments = ["flux-lora", "--budget=12GB", "--host-budget=32GB", f"--html={tmp_path / 'page'}"]
    status, result, host = dry_run_of(capsys, "fit", *arguments)
    assert status == 0 and host < 28 * GIB and not result["workload"]["quantize"]
    assert "the system is 4.00 GiB" in (tmp_path / "page").read_text()


def test_the_ram_that_a_job_is_said_to_need_is_a_budget_that_it_fits(capsys):
    job = str(ROOT / "examples" / "jobs" / "sd-scripts.toml")
    needs = dry_run_of(capsys, "fit", job, "--budget=80GB")[1]["job"]["host_needs"]
    status, _, host = dry_run_of(capsys, "plan", job, f"--host-budget={needs}B")
    assert status == 0 and needs > host + 2 * GIB
    assert main(["plan", job, f"--host-budget={needs - GIB // 50}B"]) == 1


def test_each_preset_fits_the_ram_that_it_names():
    claims = {}
    for name in shipped_presets():
        if claim := re.search(r"(\d+) GB card with (\d+) GB of RAM", Plan.load(name).description):
            claims[name] = fits(Plan.load(name), int(claim[1]), int(claim[2]))
    assert claims and all(claims.values()), claims


def test_two_experts_take_turns_before_either_streams():
    given = Plan.load("wan-lora", roles={"transformer_2": "unet"}, workload={"frames": 81})
    needs = estimate(given)["phases"]["train"]["memory"]
    plan = fit(given, needs["peak"] + needs["allowance"] - GIB, "64GB")
    train = plan.to_dict()["phases"]["train"]
    assert train["transformer"] == train["transformer_2"] == {"device": "on_demand"}


@pytest.mark.parametrize(("optimizer", "is_offered"), [("adamw", True), ("adamw8bit", False)])
def test_experts_whose_own_weights_learn_take_turns_only_with_the_trainers_help(
    optimizer, is_offered
):
    keys = {"flags": {"train_lora": False}, "workload": {"optimizer": optimizer}}
    given = Plan.load("wan-lora", roles={"transformer_2": "unet"}, **keys)
    start = estimate(given)
    levers = plan_levers.levers_for(config_of(given), model_of(given), start, may_ask_trainer=True)
    turns = [lever.steps[0] for lever in levers.free if "experts" in lever.steps[0].what]
    assert [change.duty.startswith("attach") for change in turns] == [True] * is_offered


def switches_in(plan):
    train = plan.to_dict()["phases"]["train"]
    streams = any(state.get("stream_trainable") for state in train.values())
    optimizer = train.get("optimizer", {})
    return "S" * streams + "H" * ("device" in optimizer) + "B" * ("step_in_backward" in optimizer)


@pytest.mark.parametrize(
    ("preset", "workload", "device", "expected"),
    [
        ("sdxl-full", {}, 32, "H"),
        ("sdxl-full", {}, 12, "SH"),
        ("sdxl-full", {"gradient_accumulation": 4}, 12, "SH"),
        ("sdxl-full", {"optimizer": "prodigy"}, 12, "S"),
        ("flux-full", {}, 8, "S"),
    ],
)
def test_a_full_fine_tune_gets_the_switches_that_leave_its_loop_unchanged(
    preset, workload, device, expected
):
    plan = fit(Plan.load(preset, workload=workload), device * GIB, 64 * GIB)
    assert switches_in(plan) == expected and fits(plan, device, 64) and not plan.workload.quantize


@pytest.mark.slow
def test_only_the_command_steps_in_backward(capsys):
    with pytest.raises(PlanError, match="neither accumulate gradients nor clip"):
        fit(Plan.load("flux-full"), "12GB", "32GB")
    arguments = ["fit", "flux-full", "--budget", "12GB", "--host-budget", "32GB"]
    assert main(arguments) == 0
    assert {"S", "B"} <= set(switches_in(Plan.from_dict(yaml.safe_load(capsys.readouterr().out))))
    assert main([*arguments, "--set", "workload.gradient_accumulation=2"]) == 1


def test_8_bit_adamw_is_stepped_on_the_card_where_the_cpu_cannot(monkeypatch):
    monkeypatch.setattr(speed_levers, "installed", lambda _: (0, 49))
    plan = Plan.load("sdxl-full", workload={"optimizer": "adamw8bit", "gradient_accumulation": 4})
    fitted = fit(plan, "12GB", "64GB", link_speed="3.0x1")
    assert switches_in(fitted) in ("S", "SH") and "step_on_cpu" not in str(fitted.to_dict())


def test_it_says_when_fp16_is_what_keeps_a_full_fine_tune_from_fitting():
    with pytest.raises(PlanError, match=r"stream_trainable would need less, .* fp16.* Use bf16"):
        fit(Plan.load("sdxl-full", workload={"autocast": "fp16"}), "12GB", "64GB")


def test_it_tiles_only_if_it_must_and_before_it_quantises():
    roomy, tight = (fit(Plan.load("qwen-image-lora"), size, "64GB") for size in ("8GB", "5.5GB"))
    assert not roomy.workload.vae_tiling and tight.workload.vae_tiling
    assert not tight.workload.quantize


def test_when_nothing_fits_the_error_gives_budgets_that_do_and_what_the_trainer_could_do():
    given = Plan.load("sdxl-lora", flags=UNCACHED)
    with pytest.raises(PlanError, match="nothing fits") as caught:
        fit(given, "2GB", "64GB")
    device, host = re.search(
        r"would: (.*?) on the device, with (.*?) on", str(caught.value)
    ).groups()
    assert fit(given, device, host).workload.apply
    assert str(caught.value).count("over on the device") == 1
    assert "Cache the latents: compute them once" in str(caught.value)


def test_when_nothing_fits_the_largest_sizes_that_would_are_named():
    def attempt(**sizes):
        workload = {"resolution": 1024, "frames": 49, "batch_size": 4} | sizes
        no_vae = dict.fromkeys(("sample", "decode", "cache_latents"))  # Tiles would be traced.
        return fit(Plan.load("wan-lora", workload=workload, phases=no_vae), "24GB", "64GB")

    with pytest.raises(PlanError, match="largest sizes") as caught:
        attempt()
    for key, pattern, step in (
        ("resolution", r"resolution of (\d+)x", 64),
        ("frames", r"(\d+) frames", 4),
        ("batch_size", r"batch of (\d+)", 1),
    ):
        largest = int(re.search(pattern, str(caught.value))[1])
        assert fits(attempt(**{key: largest}), 24, 64)
        with pytest.raises(PlanError, match="nothing fits"):
            attempt(**{key: largest + step})


@pytest.mark.parametrize("budget", [12, 0, -GIB, True, float("nan"), "12", "12 parsecs", [GIB]])
def test_a_budget_that_is_no_size_is_refused(budget):
    for key in ("budget", "host_budget"):
        with pytest.raises(PlanError, match=f"^{key}: "):
            fit(Plan.load("sd15-lora"), **{"budget": "8GB", key: budget})


def test_what_is_no_plan_or_has_no_model_is_refused():
    with pytest.raises(PlanError, match=r"Use Plan\.load"):
        fit("flux-lora")
    with pytest.raises(PlanError, match="model"):
        fit(Plan.from_flags(train_unet=True), "8GB")


def test_a_few_more_streamed_blocks_leave_a_desktop_half_a_gib(capsys):
    assert main(["fit", "qwen-image-lora", "--budget", "16GB", "--json"]) == 0
    phases = json.loads(capsys.readouterr().out)["phases"].values()
    needs = max(phase["memory"]["peak"] + phase["memory"]["allowance"] for phase in phases)
    assert 15 * 2**30 < needs <= 15.5 * 2**30


def test_room_for_a_desktop_gives_the_trainer_no_duty(capsys):
    options = ["--budget", "6.5GB", "--set", "flags.cached_latents=false", "--json"]
    assert main(["fit", "flux-lora", *options]) == 0
    assert not json.loads(capsys.readouterr().out)["preset"]["flags"]["cached_latents"]


@pytest.mark.parametrize("card", [12, 16])
def test_nothing_is_quantised_where_streaming_is_enough(card):
    fitted = fit(Plan.load("qwen-image-lora"), f"{card}GB", "32GB")
    assert not fitted.workload.quantize and fits(fitted, card, 32)


@pytest.mark.slow
def test_the_least_ram_that_is_named_has_fewer_blocks_streamed_than_the_preset():
    plan = Plan.load("sdxl-full-12gb")
    with pytest.raises(PlanError, match="nothing fits") as refusal:
        fit(plan, "24GB", "16GB")
    ram = float(re.search(r"with ([\d.]+) GiB on the host", str(refusal.value))[1])
    assert not fits(plan, 24, ram)
    assert fits(fit(plan, "24GB", f"{ram}GB"), 24, ram)


def test_the_quantised_choice_is_shown_where_it_is_much_faster(capsys):
    def fitted(*options):
        assert main(["fit", "qwen-image-lora", "--card=4080", "--json", *options]) == 0
        result = json.loads(capsys.readouterr().out)
        choices = [note for note in result["notes"] if note.startswith("Another choice")]
        return result["phases"]["train"]["cost"]["seconds"]["expected"], choices

    lossless, [choice] = fitted("--host-budget=16GB")
    quantised, choices = fitted("--host-budget=16GB", *re.search("add `(.*?)`", choice)[1].split())
    assert 1.5 * quantised <= lossless and choices == []
    assert fitted("--host-budget=64GB")[1] == []


def test_a_jobs_own_model_is_sized_by_fit_and_the_command_and_not_by_load(tmp_path, capsys):
    pipe = tiny_pipelines.flux()
    pipe.save_pretrained(tmp_path / "model")
    blocks = len(pipe.transformer.transformer_blocks) + len(
        pipe.transformer.single_transformer_blocks
    )
    model = {"name_or_path": str(tmp_path / "model"), "arch": "flux2", "layer_offloading": True}
    model["layer_offloading_text_encoder_percent"] = 0
    train = {"disable_sampling": True}
    job = {"model": model, "train": train, "network": {}, "datasets": [{"resolution": 32}]}
    (file := tmp_path / "job.json").write_text(json.dumps(job))

    plan = pickle.loads(pickle.dumps(Plan.load(file, workload={"text_tokens": 8})))
    assert "train" not in plan.to_dict()["phases"]
    fitted = fit(plan, "8GB", "32GB")
    assert fitted.to_dict()["phases"]["train"]["transformer"] == {"stream_blocks": blocks}
    assert fitted.workload.text_tokens == 8
    with mock.patch.object(catalog, "derive", wraps=catalog.derive) as derive:
        result = dry_run_of(capsys, "plan", str(file), "--set", "workload.text_tokens=8")[1]
    sized = [call.args[1] for call in derive.call_args_list if call.args[2:]]
    assert sized.count("transformer") == 1
    assert result["phases"]["train"]["components"]["transformer"]["stream_blocks"] == blocks
