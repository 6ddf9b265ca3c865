"""Phases, presets, snapshots and the mapping of components."""

import gc
import weakref

import pytest
import simdev
import tiny
import tiny_pipelines
import torch
import transformers
from support import (
    LORA,
    add_lora,
    allocated,
    devices_of,
    hooks_on,
    needs,
    on,
    plan,
    same_bits,
    state_of,
    step,
    trio,
    values_of,
)
from torch import nn

from placement import Placer, Plan, PlanError, StateError, empty_preset
from placement import get_train_sd_device_state_preset as preset_for

THERE = {
    "train": {"unet"},
    "cache_latents": {"vae"},
    "cache_text": {"text_encoder"},
    "sample": {"unet", "vae", "text_encoder"},
    "denoise": {"unet"},
    "decode": {"vae"},
    "unload": set(),
}


@pytest.mark.parametrize("phase", THERE)
def test_each_phase_puts_its_components_on_the_device(device, phase):
    parts, _ = trio()
    Placer(parts, plan(device)).apply(phase)
    for name, module in parts.items():
        assert devices_of(module) == {device.type if name in THERE[phase] else "cpu"}
        # diffusers 0.32 gives every model the same activation modules.
        modes = {m.training for m in module.modules() if not isinstance(m, torch.nn.SiLU)}
        assert modes == {(phase, name) == ("train", "unet")}


def test_a_preset_dict_speaks_for_base_weights_and_leaves_lora_learning(device):
    parts, _ = trio()
    placer = Placer(parts)
    placer.apply(preset_for(device, train_unet=True, train_lora=True, train_refiner=True))
    lora = [p for name, p in parts["unet"].named_parameters() if "lora_" in name]
    assert list(map(id, placer.trainable_parameters())) == list(map(id, lora))
    assert all(p.requires_grad for p in parts["vae"].parameters())
    placer.apply(empty_preset)
    assert all(devices_of(module) == {"cpu"} for module in parts.values())


def test_a_pipeline_is_taken_as_it_is(device):
    pipe = tiny_pipelines.sdxl()
    placer = Placer(pipe, plan(device, {"train_text_encoder": True}))
    assert set(placer.components) == {"vae", "unet", "text_encoder", "text_encoder_2"}
    placer.apply("train")
    both = [*pipe.text_encoder.parameters(), *pipe.text_encoder_2.parameters()]
    assert list(map(id, placer.trainable_parameters("text_encoder"))) == list(map(id, both))
    assert placer.trainable_parameters("unet") == placer.trainable_parameters("adapter") == []


def test_a_name_overrides_its_role_and_a_list_is_one_component(device):
    first, second, third, loose = (tiny.build(tiny.clip)[0] for _ in range(4))
    parts = {"text_encoder": [first, second], "text_encoder_2": third, "image_encoder": loose}
    phase = {"text_encoder": on(device, training=False), "text_encoder_2": {"device": "cpu"}}
    Placer(parts).apply(phase)
    assert [devices_of(m) for m in (first, second, third, loose)] == [{device.type}] * 2 + [
        {"cpu"}
    ] * 2
    assert [m.training for m in (first, second, third, loose)] == [False, False, False, True]


def scramble(parts, device):
    for index, module in enumerate(parts["unet"].modules()):
        module.training = index % 3 == 0
    for index, parameter in enumerate(parts["unet"].parameters()):
        parameter.requires_grad = index % 2 == 0
    parts["unet"].mid_block.to(device)


def test_restore_is_exact_when_nested_and_after_an_exception(device):
    parts, _ = trio()
    placer = Placer(parts, plan(device))
    scramble(parts, device)
    outer = state_of(parts)
    with pytest.raises(KeyError), placer.phase("train"):
        inner = state_of(parts)
        with torch.inference_mode(), placer.phase("decode"), placer.phase("sample"):
            parts["text_encoder"].cpu().train().requires_grad_(True)
        assert state_of(parts) == inner != outer
        raise KeyError
    assert state_of(parts) == outer


def test_training_goes_on_after_a_phase_under_inference_mode(device):
    parts, forward = trio()
    placer = Placer(parts, plan(device))
    placer.apply("train")
    with torch.inference_mode():
        parts["unet"].table = torch.ones(4, device=device)
        with placer.phase("decode"):
            pass
    (forward(parts["unet"], device).sum() * parts["unet"].table).sum().backward()
    assert all(p.grad is not None for p in placer.trainable_parameters())


def test_snapshots_are_reusable_in_any_order_and_keep_nothing_alive(device):
    parts, _ = trio()
    placer = Placer(parts, plan(device))
    saved = {}
    for phase in ("train", "sample", "decode"):
        placer.apply(phase)
        saved[phase] = (placer.save(), state_of(parts))
    for phase in ("train", "decode", "train", "sample"):
        placer.restore(saved[phase][0])
        assert state_of(parts) == saved[phase][1]
    gone = weakref.ref(parts.pop("vae").decoder.conv_in.weight)
    del placer.components["vae"]
    gc.collect()
    assert gone() is None


def test_grad_mode(device):
    placer = Placer(trio()[0], plan(device))
    for phase, enabled in (("sample", False), ("train", True), ({"vae": {"training": True}}, True)):
        with placer.phase(phase):
            assert torch.is_grad_enabled() == enabled
    with torch.no_grad():
        placer.apply("train")
        assert not torch.is_grad_enabled()


def test_late_components_are_checked_cast_and_placed(device):
    parts, _ = trio()
    placer = Placer(parts, plan(device, dtypes={"frozen": "bf16"}))
    placer.apply("train")
    with pytest.raises(PlanError, match="'lora' matches no parameter"):
        placer.components["unet"] = tiny.build(tiny.unet)[0]
    assert placer.components["unet"] is parts["unet"]
    with placer.phase("sample"):
        placer.components["vae"] = vae = tiny.build(tiny.vae)[0].to(device)
    assert (vae.dtype, devices_of(vae), vae.training) == (torch.bfloat16, {"cpu"}, False)


def test_a_compile_wrapper_is_seen_through(device):
    unet, _ = tiny.build(tiny.unet)
    placer = Placer({"unet": torch.compile(unet)})
    placer.apply({"unet": on(device, trainable=["conv_in.*"])})
    assert list(map(id, placer.trainable_parameters())) == list(map(id, unet.conv_in.parameters()))


def test_a_lora_kept_outside_its_host_is_what_learns(device):
    parts, _ = trio(lora=False)
    parts["lora"] = network = torch.nn.Linear(4, 4)
    placer = Placer(parts, plan(device))
    placer.apply("train")
    assert list(map(id, placer.trainable_parameters())) == list(map(id, network.parameters()))
    assert devices_of(network) == {device.type}


def test_a_shared_tensor_learns_and_is_on_the_device_if_either_says_so(device):
    parts, _ = trio(lora=False)
    shared = parts["unet"].mid_block.attentions[0]
    parts["adapter"] = torch.nn.ModuleList([shared])
    frozen = {"device": "cpu", "trainable": "none", "training": False}
    Placer(parts).apply({"adapter": on(device, trainable="all", training=True), "unet": frozen})
    assert devices_of(shared) == {device.type} and shared.training
    assert all(p.requires_grad for p in shared.parameters())
    assert devices_of(parts["unet"].conv_in) == {"cpu"}


def test_external_components_are_never_moved(device):
    parts, _ = trio()
    placer = Placer(parts, plan(device, phases={"train": {"unet": {"device": "external"}}}))
    with placer.phase("sample"):
        assert devices_of(parts["unet"]) == {"cpu"} and not parts["unet"].training
        parts["unet"].to(device)
    assert devices_of(parts["unet"]) == {device.type}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, d: Placer(p, plan(d)).apply("smaple"), "unknown phase 'smaple'.*'sample'"),
        (lambda p, d: Placer(p).apply("train"), "has no plan"),
        (lambda p, d: Placer(p, plan(d, phases={"sample": None})).apply("sample"), "no phase"),
        (lambda p, d: Placer(p).apply({"unte": {}}), "unknown component 'unte'.*'unet'"),
        (lambda p, d: Placer(p).apply({"unet": {"devise": "cpu"}}), "'devise'.*'device'"),
        (lambda p, d: Placer(p).apply({"unet": {"trainable": ["*.to_x.*"]}}), "matches no"),
        (lambda p, d: Placer(p).apply({"vae": {"device": "released"}}), "loaders="),
        (lambda p, d: Placer(p, plan(d, {"train_adapter": True})), "makes 'adapter' learn"),
        (lambda p, d: Placer(p, plan(d, {"train_embedding": True})), "token_ids="),
        (lambda p, d: Placer(p, plan(d, dtypes={"prior": "bf16"})), "unknown component 'prior'"),
        (lambda p, d: Placer(p, loaders={"vea": "x"}), "'vea' in loaders"),
        (lambda p, d: Placer(p, token_ids={"text_encoder": "ab"}), "row numbers"),
        (lambda p, d: Placer(p).trainable_parameters("prior"), "unknown component"),
        (lambda p, d: Placer(p).attach(object()), "cannot attach"),
        (lambda p, d: Placer(p["unet"]), "a mapping such as"),
        (lambda p, d: Placer(p, "sdxl-lora"), "Plan.load"),
    ],
)
def test_bad_names_and_arguments_are_refused_before_anything_moves(device, call, message):
    parts, _ = trio()
    before = state_of(parts)
    with pytest.raises(PlanError, match=message):
        call(parts, device)
    assert state_of(parts) == before


def test_modules_that_cannot_comply(device):
    with torch.device("meta"):
        empty = torch.nn.Linear(2, 2)
    with pytest.raises(StateError, match=r"vae\.weight is on the meta device"):
        Placer({"vae": empty}).apply({"vae": on(device)})
    with pytest.raises(StateError, match="no device 'hpu:9'"):
        Placer({"vae": empty}, Plan.from_flags("hpu:9"))


@pytest.mark.parametrize("offloader", ["accelerate", "diffusers", "ai-toolkit"])
def test_another_offloader_is_named_and_nothing_moves(device, offloader):
    pipe = tiny_pipelines.stable_diffusion()
    add_lora(pipe.unet)
    placer = Placer(pipe, plan(device, LORA))
    if offloader == "accelerate":
        pipe.enable_model_cpu_offload(device=device)
    elif offloader == "ai-toolkit":
        pipe.vae._memory_manager = object()  # It marks the models whose layers it offloads so.
    else:
        needs("diffusers", 0, 33)
        pipe.vae.enable_group_offload(device, num_blocks_per_group=1)
    before = state_of(placer.components)
    with pytest.raises(StateError, match=f"'vae' is placed by {offloader}.*external"):
        placer.apply("sample")
    assert state_of(placer.components) == before


def test_nothing_is_patched(device):
    parts, _ = trio()
    owners = [torch.nn.Module, torch.Tensor, *parts["unet"].modules()]
    before = [set(vars(owner)) for owner in owners], torch.nn.Module.to, torch.get_rng_state()
    with Placer(parts, plan(device)).phase("train"):
        assert [set(vars(owner)) for owner in owners] == before[0]
    assert torch.nn.Module.to is before[1] and torch.equal(torch.get_rng_state(), before[2])


def test_a_component_replaced_inside_a_phase_learns_as_the_old_one_did(device):
    placer = Placer(trio()[0], plan(device))
    placer.apply("train")
    count = len(placer.trainable_parameters())
    with placer.phase("sample"):
        placer.components["unet"] = trio()[0]["unet"].requires_grad_(True)
    assert len(placer.trainable_parameters()) == count and placer.check() == []


def test_a_transformers_models_kernels_follow_its_mode(tmp_path):
    tiny.clip()[0].save_pretrained(tmp_path)
    ours, theirs = (transformers.CLIPTextModel.from_pretrained(tmp_path) for _ in range(2))
    if not getattr(ours, "use_kernels", False):
        pytest.skip("this transformers loads no hub kernels")
    with Placer({"text_encoder": ours}).phase({"text_encoder": {"training": True}}):
        assert ours.kernels_mode == theirs.train().kernels_mode
    assert ours.kernels_mode == theirs.eval().kernels_mode != theirs.train().kernels_mode


@pytest.mark.parametrize(
    ("phase", "meant"),
    [("training", "train"), ("sampling", "sample"), ("cache_latent", "cache_latents")],
)
def test_a_phase_that_looks_mistyped_is_warned_of(device, phase, meant):
    mistyped = plan(device, phases={phase: {"unet": {"device": "cpu"}}})
    with pytest.warns(
        UserWarning, match=f"'{phase}' is a new phase. Did you mean '{meant}'"
    ) as got:
        placer = Placer(trio()[0], mistyped)
    assert (
        got[0].filename == __file__ and str(got[0].message) in placer.explain().to_dict()["notes"]
    )


@pytest.mark.filterwarnings("error:.* is a new phase")
@pytest.mark.parametrize("phase", ["validate", "train_2", "cache_clip"])
def test_a_phase_of_ones_own_is_not_warned_of(device, phase):
    placer = Placer(trio()[0], plan(device, phases={phase: {"unet": {"device": "cpu"}}}))
    assert not any("new phase" in note for note in placer.explain().to_dict()["notes"])


def test_a_models_own_train_decides_its_modes(device):
    class FrozenNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            calls.append(mode)
            return self

    calls, model = [], nn.Sequential(FrozenNorm(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Dropout())
    placer = Placer({"unet": model}, plan(device, {"train_unet": True}))
    placer.apply("train")
    with placer.phase("sample"):
        assert not any(module.training for module in model.modules())
    assert [module.training for module in model.modules()] == [True, True, True, False, True]
    assert calls == [True, False, True] and placer.check() == []


def test_close_leaves_plain_modules_and_only_the_guards_of_released_ones(sim):
    parts, forward = trio()
    saved = {key: value.clone() for key, value in parts["text_encoder"].state_dict().items()}
    train = {
        "unet": {"stream_blocks": 4, "offload_activations": True},
        "text_encoder": {"device": "released"},
        "vae": {"device": "accelerator"},
    }
    empty, pinned = allocated(), simdev.pinned_bytes()
    chosen = plan(sim, phases={"train": train})
    placer = Placer(parts, chosen, loaders={"text_encoder": lambda: saved})
    for phase in ("train", "unload", "train"):
        placer.apply(phase)
    optimizer = torch.optim.AdamW(placer.trainable_parameters())
    placer.attach(optimizer)
    step(parts["unet"], forward, sim, optimizer)
    whole = {name: parts[name] for name in ("unet", "vae")}
    expected = values_of(whole)
    for _ in range(2):
        placer.close()
    assert same_bits(values_of(whole), expected) and placer.check() == []
    assert (devices_of(parts["unet"]), devices_of(parts["vae"])) == ({"cpu"}, {"sim"})
    assert hooks_on(parts["unet"]) == len(optimizer._optimizer_step_pre_hooks) == 0
    step(parts["unet"], forward, "cpu", optimizer)
    with pytest.raises(StateError, match="is released"):
        parts["text_encoder"](torch.ones(1, 2, dtype=int))
    assert same_bits(dict(parts["text_encoder"].state_dict()), saved)
    unet = parts["unet"]
    assert {type(weight) for weight in unet.parameters()} == {torch.nn.Parameter}
    assert not any("_apply" in vars(module) for module in unet.modules())
    del unet
    del optimizer, whole, parts["unet"], placer.components["unet"]
    assert allocated() > empty and simdev.pinned_bytes() == pinned  # The VAE's copy is gone.
