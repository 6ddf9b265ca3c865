import narrow
import pytest
import tiny
import torch
from peft import IA3Config, LoraConfig, get_peft_model, inject_adapter_in_model
from planning import estimate, model_of
from support import LORA, allocated, plan, state_of, step, trio

from placement import Placer, Plan, PlanError
from placement.estimate import catalog
from placement.estimate.dry_run import Budgets
from placement.plan.plan import config_of
from placement.search import plans
from placement.units import GIB


def dry_run(preset="sdxl-lora", budgets=None, **overrides):
    chosen = Plan.load(preset, **overrides)
    return estimate(chosen, budgets)


def memory_of(phase="train", **overrides):
    return dry_run(**overrides)["phases"][phase]["memory"]


SDXL_LORA = 23_224_320


def test_weights_gradients_and_optimizer_state():
    train = memory_of()
    assert train["weights"] == 2 * 2567463684 + 4 * SDXL_LORA
    assert (train["gradients"], train["optimizer"]) == (4 * SDXL_LORA, 8 * SDXL_LORA)
    assert train["peak"] == sum(
        train[k] for k in ("weights", "gradients", "optimizer", "activations")
    )
    assert memory_of(workload={"ema": True})["optimizer"] == 12 * SDXL_LORA
    assert (
        memory_of("denoise", phases={"denoise": {"optimizer": {"device": "cpu"}}})["optimizer"] == 0
    )


def test_under_ddp_there_are_buckets_and_what_learns_stays_on_the_device():
    assert memory_of(workload={"processes": 2})["gradients"] == 8 * SDXL_LORA
    assert memory_of("unload", workload={"processes": 2})["weights"] == 4 * SDXL_LORA


def test_kept_blocks_are_on_the_card_during_the_optimizers_step():
    def activations(vae):
        """With a high rank and a small image, the optimizer's step is the peak."""
        train = {"transformer": {"stream_blocks": 20}, "vae": {"device": vae}}
        workload = {"lora_rank": 1024, "resolution": 64, "frames": 1, "text_tokens": 8}
        memory = memory_of(preset="wan-lora", phases={"train": train}, workload=workload)
        return memory["activations"]

    assert activations("cpu") - activations("accelerator") == pytest.approx(2 * 92.9e6, rel=0.01)


def test_the_host_holds_parked_weights_and_kept_copies_but_not_released_ones():
    assert memory_of()["host"] == 2 * (2567463684 + 123060480 + 694659840 + 83653863) + 2 * 77 * 8
    released = memory_of(phases={"train": {"text_encoder": {"device": "released"}}})
    assert released["host"] == 2 * (2567463684 + 83653863)


@pytest.mark.parametrize("name", ["adamw8bit", "adafactor", "sgd"])
def test_optimizer_state_is_what_the_real_optimizer_keeps(name):
    import bitsandbytes as bnb

    make = {
        "adamw8bit": bnb.optim.AdamW8bit,
        "adafactor": torch.optim.Adafactor,
        "sgd": torch.optim.SGD,
    }
    parts, forward = trio(lora=False)
    placer = Placer(parts, plan("cpu", {"train_unet": True}, workload={"optimizer": name}))
    placer.apply("train")
    step(parts["unet"], forward, "cpu", optimizer := make[name](placer.trainable_parameters()))
    kept = [
        value.nbytes
        for state in optimizer.state.values()
        for key, value in state.items()
        if key != "step" and "qmap" not in key
    ]
    assert placer.explain().to_dict()["phases"]["train"]["memory"]["optimizer"] == sum(kept)


def test_explain_changes_nothing_and_agrees_with_the_dry_run_of_the_folder(device, tmp_path):
    found = narrow.specs("sd15")
    workload = {"resolution": 64, "lora_rank": 4}
    dtypes = {"frozen": "bf16", "trainable": "fp32"}
    chosen = plan(
        device, LORA, model=narrow.write_configs(tmp_path, found), dtypes=dtypes, workload=workload
    )
    placer, empty = narrow.make_placer(chosen, narrow.modules(found)), allocated()
    placer.apply("sample")
    before, generator = state_of(placer.components), torch.get_rng_state()
    explanation = placer.explain()
    assert state_of(placer.components) == before and torch.equal(generator, torch.get_rng_state())
    result = estimate(chosen)
    assert explanation.to_dict()["phases"] == result["phases"]
    count = sum(len([*m.parameters(), *m.buffers()]) for m in placer.components.values())
    assert 0 <= allocated() - empty - result["phases"]["sample"]["memory"]["weights"] < 512 * count
    assert "learns lora" in str(explanation) and "Largest tensors" in explanation._repr_html_()


def test_what_cannot_be_traced_is_null_with_the_reason():
    parts = {"unet": torch.nn.Linear(4, 4), "image_encoder": torch.nn.Linear(2, 2)}
    result = Placer(parts, plan("cpu", {}, workload={"resolution": 64})).explain().to_dict()
    train = result["phases"]["train"]
    assert (train["memory"]["weights"], train["memory"]["peak"]) == (80, None)
    assert train["components"]["image_encoder"]["device"] is None
    assert any("not a diffusers or transformers model" in note for note in result["notes"])


def test_a_hub_id_is_sized_from_its_config_files_alone(tmp_path, monkeypatch):
    import huggingface_hub

    asked = []
    folder = narrow.write_configs(tmp_path, {"vae": narrow.specs("sd15")["vae"]})
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *a, **k: asked.append((a, k)) or folder
    )
    assert list(model_of(Plan.from_dict({"model": "some/model"})).tables) == ["vae"]
    files = {file for _, options in asked for file in options["allow_patterns"]}
    assert files == {"model_index.json", "vae/config.json"}


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("flux-lora", {"workload": {"resolution": 1000}}, "multiples of 16. Use 992."),
        ("sd35-lora", {"workload": {"resolution": 4096}}, "position table ends at 3072"),
        ("wan-lora", {"workload": {"frames": 40}}, "Use 37."),
        ("sdxl-lora", {"workload": {"frames": 9}}, "makes images"),
        ("sdxl-lora", {"workload": {"lora_targets": "to_q,to_x"}}, "no layer with 'to_x'"),
        ("sdxl-lora", {"model": "sdlx"}, "unknown model 'sdlx'. Did you mean 'sdxl'"),
        ("sdxl-full", {"workload": {"quantize": {"unet": "nf4"}}}, "cannot learn"),
        ("sdxl-lora", {"phases": {"train": {"prior": {}}}}, "unknown component 'prior'"),
        ("flux-lora", {"phases": {"train": {"unet": {"stream_blocks": 58}}}}, "it has 57"),
    ],
)
def test_what_the_model_cannot_take(preset, overrides, message):
    with pytest.raises(PlanError, match=message):
        dry_run(preset, **overrides)


def test_a_budget_names_the_phase_the_excess_and_what_is_largest():
    result = dry_run(budgets=Budgets(8 * GIB))
    sample = result["phases"]["sample"]
    assert [name for name, phase in result["phases"].items() if not phase["fits"]] == ["sample"]
    assert (
        sample["over"][0]["by"]
        == sample["memory"]["peak"] + sample["memory"]["allowance"] - 8 * GIB
    )
    assert (result["fits"], sample["over"][0]["largest"]) == (False, "unet weights")
    assert dry_run()["fits"] is None and dry_run(budgets=Budgets(24 * GIB))["fits"] is True
    assert dry_run(budgets=Budgets(24 * GIB), model=None)["fits"] is None


@pytest.mark.parametrize(
    ("dtype", "method", "gib"),
    [("bf16", "none", 8.87), ("fp16", "none", 10.75), ("bf16", "fp8", 4.56), ("bf16", "nf4", 4.02)],
)
def test_t5s_wo_layers_are_fp32_under_fp16_alone_and_never_4_bit(dtype, method, gib):
    workload = {"quantize": {"text_encoder_2": method}}
    phases = dict.fromkeys(("cache_latents", "cache_text", "sample", "denoise", "decode"))
    chosen = Plan.load("flux-lora", dtypes={"frozen": dtype}, workload=workload, phases=phases)
    train = estimate(chosen)["phases"]["train"]
    assert train["components"]["text_encoder_2"]["weight_bytes"] / GIB == pytest.approx(gib, 0.002)


@pytest.mark.parametrize(("torch_version", "gib"), [((), 3.5), ((2, 13), 3.5), ((2, 14), 2.5)])
def test_decoding_is_sized_for_the_installed_torch(monkeypatch, torch_version, gib):
    monkeypatch.setattr(catalog, "installed", lambda package: torch_version)
    chosen = Plan.load("sdxl-lora")
    decode = estimate(chosen)["phases"]["decode"]
    assert decode["memory"]["activations"] / GIB == pytest.approx(gib, 0.002)


def fitted(preset, device, host=None, **overrides):
    chosen = Plan.load(preset, **overrides)
    budgets = Budgets(int(device * GIB), host and host * GIB)
    return plans.search_for(config_of(chosen), model_of(chosen), budgets).best()


@pytest.mark.parametrize(
    ("preset", "device", "host", "changes"),
    [
        ("sdxl-lora", 24, None, ["Release", "Release"]),
        ("sdxl-lora", 8, None, ["Sample", "Release"]),
        ("flux-lora", 80, 16, ["Release", "Release"]),
        ("flux-lora", 12, 32, ["Release", "Sample", "Stream"]),
        ("flux-lora", 12, 48, ["Sample", "Stream", "Release"]),
        ("flux-lora", 10, 28, ["Release", "Sample", "Stream", "Stream"]),
        ("flux-lora", 12, 16, ["Release", "Sample", "Stream", "Read"]),
    ],
)
def test_fit_makes_only_the_changes_that_are_needed(preset, device, host, changes):
    found = fitted(preset, device, host)
    assert [change.what.split()[0] for change in found.changes] == changes and found.result["fits"]
    kept = [
        (p.resolution, p.batch_size, p.lora_rank)
        for p in (found.plan.workload, Plan.load(preset).workload)
    ]
    assert kept[0] == kept[1]


def test_fit_streams_no_more_blocks_than_it_must():
    data = fitted("flux-lora", 24).plan.document.to_dict()
    data["phases"]["train"]["transformer"]["stream_blocks"] -= 1
    fewer = Plan.from_dict(data)
    beside_a_desktop = Budgets(24 * GIB - GIB // 2)
    assert not estimate(fewer, beside_a_desktop)["fits"]


def test_the_smallest_budget_does_fit():
    nearest = fitted("flux-lora", 2)
    assert not nearest.fits and fitted("flux-lora", nearest.needs[0] / GIB).fits
    assert not fitted("flux-lora", nearest.needs[0] / GIB - 0.02).fits


def test_fit_overrides_the_plans_own_counts_and_spares_train_what_only_sampling_needs():
    found = fitted("flux-lora", 12, phases={"denoise": {"transformer": {"stream_blocks": 5}}})
    assert found.fits and not found.is_lossy
    preview = {name: {"device": "accelerator"} for name in ("transformer", "text_encoder")}
    phases = fitted("flux-lora", 24, phases={"preview": preview}).result["phases"]
    counts = [phases[p]["components"]["transformer"]["stream_blocks"] for p in ("train", "preview")]
    assert 0 < counts[0] < counts[1]


def test_freezing_in_one_phase_frees_no_state_and_learning_in_eval_mode_is_training():
    frozen = {"sample": {"unet": {"trainable": "none"}}, "decode": {"unet": {"requires_grad": 0}}}
    phases = dry_run(phases=frozen)["phases"]
    assert phases["sample"]["memory"]["optimizer"] == 8 * SDXL_LORA
    assert phases["decode"]["components"]["unet"]["trainable"] == "lora"
    assert memory_of(phases={"train": {"unet": {"training": False}}}) == memory_of()


def test_a_plan_that_cannot_train_is_noted():
    notes = dry_run(phases={"train": {"unet": {"device": "cpu"}}})["notes"]
    assert notes == ["'unet' is needed at every step, but is cpu in train."]


@pytest.mark.parametrize("size", [12, 24])
def test_the_shipped_presets_fit_their_cards(size):
    assert dry_run(f"flux-lora-{size}gb", Budgets(size * GIB, 32 * GIB))["fits"]


def test_what_is_known_to_be_over_a_budget_does_not_fit_whatever_the_rest_is():
    result = dry_run("flux-lora", Budgets(16 * GIB, 4 * GIB), flags={"train_adapter": True})
    train = result["phases"]["train"]
    assert train["components"]["adapter"]["weight_bytes"] is None is train["memory"]["peak"]
    assert result["fits"] is False
    assert [(over["budget"], over["largest"]) for over in train["over"]] == [
        ("device", "transformer weights"),
        ("host", "transformer weights"),  # Its host copy.
    ]


def live_train_phase(unet, trainable):
    phases = {"train": {"unet": {"trainable": trainable}}}
    chosen = plan("cpu", {}, phases=phases, workload={"resolution": 64, "text_tokens": 8})
    result = Placer({"unet": unet}, chosen).explain().to_dict()
    return result["phases"]["train"]["memory"], result["notes"]


@pytest.mark.parametrize(
    ("usual", "wrapped"),
    [("*.lora_B.default.weight", "*.lora_B.style.weight"), ("*attn1*", "base_model.*attn1*")],
)
def test_a_trace_does_not_depend_on_what_peft_calls_the_parameters(usual, wrapped):
    config = LoraConfig(r=2, target_modules=["to_q", "to_v"])
    injected = inject_adapter_in_model(config, tiny.build(tiny.unet)[0])
    peft_model = get_peft_model(tiny.build(tiny.unet)[0], config, "style")
    expected, _ = live_train_phase(injected, usual)
    assert expected["activations"] and live_train_phase(peft_model, wrapped)[0] == expected


def test_learners_that_a_trace_cannot_rebuild_make_the_peak_unknown():
    config = IA3Config(target_modules=["to_v"], feedforward_modules=[])
    unet = inject_adapter_in_model(config, tiny.build(tiny.unet)[0])
    memory, notes = live_train_phase(unet, "lora")
    assert memory["peak"] is None and "what learns in it is not" in " ".join(notes)


def test_the_last_visitor_stays_beside_a_denoiser_that_ddp_keeps_on_the_card():
    def peak_of_sample(transformer):
        sample = {role: {"device": "on_demand"} for role in ("vae", "text_encoder")}
        phases = {"sample": sample | {"transformer": {"device": transformer}}}
        plan = Plan.load("flux-full", workload={"processes": 2}, phases=phases)
        return estimate(plan)["phases"]["sample"]["memory"]["peak"]

    assert peak_of_sample("on_demand") == peak_of_sample("accelerator")
