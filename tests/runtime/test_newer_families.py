"""The families from Chroma on, narrowed. Expected values come from plain modules on the device."""

import copy
import inspect
import json
import sys
from contextlib import nullcontext

import diffusers
import narrow
import PIL.Image
import pytest
import torch
import transformers
import yaml
from support import (
    LORA,
    ROOT,
    add_lora,
    allocated,
    devices_of,
    gradients_of,
    holds,
    hooks_on,
    late_copies,
    loss_of,
    plan,
    same_bits,
    streamed,
    values_of,
)

from placement import Placer, Plan, PlanError
from placement.runtime.modules.build import build

pytestmark = pytest.mark.skipif(
    not hasattr(diffusers, "Krea2Pipeline"), reason="this diffusers lacks the newer families"
)

# Each denoiser's and each encoder's stacks of blocks.
DENOISERS = {
    "chroma": [
        "transformer_blocks",
        "single_transformer_blocks",
        "distilled_guidance_layer.layers",
    ],
    "flux2-dev": ["transformer_blocks", "single_transformer_blocks"],
    "z-image": ["noise_refiner", "context_refiner", "layers"],
    "krea2": ["transformer_blocks", "text_fusion.layerwise_blocks", "text_fusion.refiner_blocks"],
    "wan22-i2v-a14b": ["blocks"],
    "wan22-ti2v-5b": ["blocks"],
    "ltx-2.3": ["transformer_blocks"],
}
ENCODERS = {
    ("flux2-dev", "text_encoder"): [
        "model.language_model.layers",
        "model.vision_tower.transformer.layers",
    ],
    ("flux2-klein-4b", "text_encoder"): ["model.layers"],
    ("z-image", "text_encoder"): ["layers"],
    ("krea2", "text_encoder"): [
        "language_model.layers",
        "visual.blocks",
        "visual.deepstack_merger_list",
    ],
    ("ltx-2.3", "text_encoder"): [
        "model.language_model.layers",
        "model.vision_tower.encoder.layers",
    ],
    ("ltx-2.3", "connectors"): [
        "video_connector.transformer_blocks",
        "audio_connector.transformer_blocks",
    ],
}
ROLES = yaml.safe_load((ROOT / "presets" / "ltx2-lora.yaml").read_text())["roles"]
ON_DEMAND = {role: {"device": "on_demand"} for role in ("text_encoder", "unet", "vae")}
RELEASED = {role: {"device": "released"} for role in ("text_encoder", "vae")}
CACHED_TEXT = {"unload_text_encoder": True}
TARGETS = ("to_q", "to_v", "to_qkv_mlp_proj")


@pytest.fixture
def without_ftfy(monkeypatch):
    """Wan's image-to-video pipeline cleans its prompt with a package that is not installed."""
    module = sys.modules[diffusers.WanImageToVideoPipeline.__module__]
    monkeypatch.setattr(module, "basic_clean", str.strip)


def modules_of(family):
    """Statistics and gates start at zero or one, which would hide a fault."""
    modules = narrow.modules(narrow.specs(family))
    for module in modules.values():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point() and tensor.min() == tensor.max():
                tensor.add_(torch.rand_like(tensor) / 4)
    return modules


def blocks_in(model, stacks):
    return [block for stack in stacks for block in model.get_submodule(stack)]


def waits_on_host(block):
    return all(p.is_cpu for name, p in block.named_parameters() if "lora_" not in name)


def is_here(module):
    """The first weight and the adapters never leave, and a released weight is empty."""
    weights = [p for name, p in module.named_parameters() if "lora_" not in name]
    return any(not weight.is_cpu for weight in weights[1:])


def sample(family, modules):
    """The pipeline's own call. It gives LTX's sound too."""
    pipe = narrow.pipeline(family, modules)
    known = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 2}
    known |= {"max_sequence_length": 8, "text_encoder_out_layers": narrow.TEXT_LAYERS}
    known |= {"spatio_temporal_guidance_blocks": [1], "output_type": "pt"}
    if "i2v-a14b" in family:
        known["image"] = PIL.Image.new("RGB", (32, 32), "red")
    taken = inspect.signature(pipe.__call__).parameters
    options = {key: value for key, value in known.items() if key in taken}
    outputs = pipe(prompt="a fox", generator=torch.Generator().manual_seed(0), **options)
    assert all(output.isfinite().all() for output in outputs.to_tuple())
    return [output.cpu() for output in outputs.to_tuple()]


def resident_sample(family, modules, device):
    return sample(family, {name: copy.deepcopy(each).to(device) for name, each in modules.items()})


def plan_for(family, device, flags=LORA, **keys):
    return plan(device, flags, roles=ROLES if family == "ltx-2.3" else {}, **keys)


def save(folder, family, modules):
    for name, module in modules.items():
        module.save_pretrained(folder / name)
    specs = narrow.specs(family)
    index = {name: [specs[name].library, specs[name].class_name] for name in modules}
    (folder / "model_index.json").write_text(json.dumps(index))


def add_lora_to(transformer):
    return add_lora(transformer, TARGETS)


def denoisers_in(modules):
    return [name for name in modules if name.startswith("transformer")]


def with_loras(modules):
    for name in denoisers_in(modules):
        add_lora_to(modules[name]).eval()
    return modules


def loaded(folder, modules):
    return {name: type(each).from_pretrained(folder / name) for name, each in modules.items()}


def peak_of(call):
    """Its result, and the most that the device held meanwhile."""
    allocated()
    torch.accelerator.reset_peak_memory_stats()
    return call(), torch.accelerator.max_memory_allocated()


@pytest.mark.parametrize(
    ("family", "offloads"),
    [*((family, False) for family in DENOISERS), ("z-image", True), ("ltx-2.3", True)],
)
def test_a_streamed_lora_step_gives_the_resident_bits_in_less_memory(device, family, offloads):
    model, forward = narrow.denoiser(family)
    add_lora_to(model).train().enable_gradient_checkpointing()
    before = allocated()

    def step(model):
        return peak_of(lambda: gradients_of(model, forward, device))

    expected, resident_peak = step(copy.deepcopy(model).to(device))
    blocks = blocks_in(model, DENOISERS[family])
    with late_copies(device):
        placer = streamed(model, device, len(blocks), offload_activations=offloads)
        for _ in range(2):  # The second prefetches, in the order that the first has shown.
            gradients, peak = step(model)
            assert same_bits(gradients, expected) and peak < resident_peak
    assert any(gradient.any() for gradient in expected) and all(map(waits_on_host, blocks))
    assert placer.check() == []
    placer.apply("unload")
    assert allocated() == before


@pytest.mark.parametrize("family", ["chroma", "z-image", "krea2", "ltx-2.3"])
def test_a_streamed_full_fine_tune_gives_the_resident_gradients(device, family):
    model, forward = narrow.denoiser(family)
    model.train().enable_gradient_checkpointing()
    resident = copy.deepcopy(model).to(device)
    loss_of(forward(resident, device)).backward()
    state = {"stream_blocks": len(blocks_in(model, DENOISERS[family])), "stream_trainable": True}
    chosen = plan(device, LORA | {"train_lora": False}, phases={"train": {"unet": state}})
    placer = Placer({"transformer": model}, chosen)
    with late_copies(device):
        placer.apply("train")
        loss_of(forward(model, device)).backward()
        placer.apply("unload")
    assert same_bits(values_of({"unet": model}), values_of({"unet": resident}))


def encode(model, device):
    mask = torch.ones(1, 8, dtype=torch.long, device=device)
    if isinstance(model, transformers.PreTrainedModel):
        tokens = torch.arange(8, device=device)[None]
        outputs = model(input_ids=tokens, attention_mask=mask, output_hidden_states=True)
        return [state.cpu() for state in outputs.hidden_states]
    states = torch.linspace(-1, 1, 8 * 160).view(1, 8, 160).to(device)
    return [output.cpu() for output in model(states, mask)]


@pytest.mark.parametrize(("family", "name"), ENCODERS)
def test_a_streamed_encoder_gives_the_resident_bits(device, family, name):
    model = build(narrow.specs(family)[name]).requires_grad_(False)
    before = allocated()
    expected = encode(copy.deepcopy(model).to(device), device)
    blocks = blocks_in(model, ENCODERS[family, name])
    phases = {"train": {name: {"stream_blocks": len(blocks)}}}
    placer = Placer({name: model}, plan_for(family, device, CACHED_TEXT, phases=phases))
    with late_copies(device), placer.phase("cache_text"):
        assert same_bits([encode(model, device), encode(model, device)], [expected] * 2)
        assert all(map(waits_on_host, blocks)) and model.device == device
        assert placer.check() == []
    assert allocated() == before


@pytest.mark.usefixtures("without_ftfy")
@pytest.mark.parametrize(
    ("family", "way"),
    [
        ("chroma", "parked"),
        ("flux2-dev", "released"),
        ("flux2-klein-4b", "lazy"),
        ("z-image", "released"),
        ("krea2", "lazy"),
        ("wan22-i2v-a14b", "parked"),
        ("wan22-ti2v-5b", "released"),
        ("ltx-2.3", "released"),
    ],
)
def test_a_pipeline_on_demand_gives_the_resident_bits(device, tmp_path, family, way):
    modules = modules_of(family)
    denoisers = denoisers_in(modules)
    if way != "parked":
        save(tmp_path, family, modules)
        modules = loaded(tmp_path, modules)
    with_loras(modules)
    before = allocated()
    expected = resident_sample(family, modules, device)
    train = {} if way == "parked" else RELEASED
    chosen = plan_for(family, device, phases={"train": train, "sample": ON_DEMAND})
    if way == "lazy":
        prepare = dict.fromkeys(denoisers, add_lora_to)
        placer = Placer.from_pretrained(tmp_path, chosen, prepare=prepare)
        modules = dict(placer.components)
    else:
        placer = Placer(modules, chosen)
    placer.apply("train")
    for _ in range(2):
        with late_copies(device), placer.phase("sample"):
            assert same_bits(sample(family, modules), expected)
            here = [name for name, module in modules.items() if is_here(module)]
            assert here == ["vocoder" if family == "ltx-2.3" else "vae"] and placer.check() == []
        for name in modules.keys() - denoisers:
            assert devices_of(modules[name]) == {"cpu"}
            assert any(holds(t) for t in modules[name].parameters()) == (way == "parked")
        assert placer.check() == []
    placer.apply("unload")
    assert allocated() == before


@pytest.mark.parametrize(
    "family",
    ["flux2-dev", "flux2-klein-4b", "z-image", "krea2", "chroma", "wan22-ti2v-5b", "ltx-2.3"],
)
def test_every_component_is_released_and_comes_back_exact(device, tmp_path, family):
    modules = modules_of(family)
    save(tmp_path, family, modules)
    modules = loaded(tmp_path, modules)
    expected = values_of(modules)
    placer = Placer(modules)
    with placer.phase({name: {"device": "released"} for name in modules}):
        assert not any(holds(p) for module in modules.values() for p in module.parameters())
        with placer.phase({name: {"device": str(device)} for name in modules}):
            assert same_bits(values_of(modules), expected)
    assert same_bits(values_of(modules), expected) and not any(map(hooks_on, modules.values()))


@pytest.mark.parametrize("way", ["loaded", "lazy"])
@pytest.mark.parametrize("family", ["z-image", "krea2"])
def test_an_encoder_that_was_saved_with_its_head_is_released(device, tmp_path, family, way):
    encoder = build(narrow.specs(family)["text_encoder"])
    with_head = {"z-image": "Qwen3ForCausalLM", "krea2": "Qwen3VLForConditionalGeneration"}[family]
    getattr(transformers, with_head)(encoder.config).save_pretrained(tmp_path / "text_encoder")
    index = {"text_encoder": ["transformers", type(encoder).__name__]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    parts = {"text_encoder": type(encoder).from_pretrained(tmp_path, subfolder="text_encoder")}
    expected = values_of(parts)
    chosen = plan(device, CACHED_TEXT, phases={"train": {"text_encoder": {"device": "released"}}})
    placer = Placer.from_pretrained(tmp_path, chosen) if way == "lazy" else Placer(parts, chosen)
    placer.apply("train")
    assert not any(holds(p) for p in placer.components["text_encoder"].parameters())
    with placer.phase("cache_text"):
        assert same_bits(values_of(placer.components), expected)


def test_an_encoder_with_a_tied_head_is_refilled_from_the_bare_models_checkpoint(tmp_path):
    encoder = build(narrow.specs("flux2-klein-4b")["text_encoder"])
    encoder.model.save_pretrained(tmp_path)
    parts = {"text_encoder": type(encoder).from_pretrained(tmp_path)}
    with Placer(parts).phase({"text_encoder": {"device": "released"}}):
        assert not any(holds(p) for p in parts["text_encoder"].parameters())
    assert same_bits(parts["text_encoder"].state_dict(), encoder.state_dict())


def moved(model, device):
    """A model's `to` leaves behind what an int8 weight that has not yet run keeps beside it."""
    for weight in model.to(device).parameters():
        if getattr(weight, "CB", None) is not None:
            weight.CB, weight.SCB = weight.data, weight.SCB.to(device)
    return model


@pytest.mark.parametrize(
    ("family", "method"), [("z-image", "fp8"), ("krea2", "int8"), ("ltx-2.3", "nf4")]
)
def test_an_applied_workload_streams_and_samples_on_demand(device, tmp_path, family, method):
    modules = modules_of(family)
    save(tmp_path, family, modules)
    workload = {"apply": True, "gradient_checkpointing": True, "vae_tiling": True}
    workload["quantize"] = {"unet": method, "text_encoder": method}
    phases = {"train": RELEASED | {"unet": {"stream_blocks": 4}}, "sample": ON_DEMAND}
    dtypes = {"frozen": "bf16", "trainable": "fp32"}
    chosen = plan_for(family, device, workload=workload, dtypes=dtypes, phases=phases)
    _, forward = narrow.denoiser(family)

    def run(parts, sampling):
        with torch.autocast(device.type, torch.bfloat16):
            gradients = gradients_of(parts["transformer"], forward, device)
            with sampling:
                return gradients, sample(family, parts)

    resident = with_loras(loaded(tmp_path, modules))
    Placer(resident, chosen)  # It only casts, quantises and turns the switches on.
    expected = run({name: moved(part, device) for name, part in resident.items()}, nullcontext())
    before = allocated()
    prepare = dict.fromkeys(denoisers_in(modules), add_lora_to)
    placer = Placer.from_pretrained(tmp_path, chosen, prepare=prepare)
    placer.apply("train")
    parts = placer.components
    assert same_bits(run(parts, placer.phase("sample")), expected)
    assert parts["vae"].use_tiling and parts["transformer"].is_gradient_checkpointing
    assert placer.check() == []
    placer.apply("unload")
    assert allocated() == before


def test_tiling_is_refused_and_missed_only_where_no_vae_can_tile(device):
    specs = narrow.specs("ltx-2.3")
    parts = {name: build(specs[name]) for name in ("audio_vae", "vocoder")}
    asked = {"vae_tiling": True}
    applying = plan_for("ltx-2.3", device, {}, workload=asked | {"apply": True})
    describing = plan_for("ltx-2.3", device, {}, workload=asked)
    with pytest.raises(PlanError, match=r"'audio_vae' .* cannot tile"):
        Placer(parts, applying)
    assert [f.component for f in Placer(parts, describing).check()] == ["audio_vae", "vocoder"]
    parts["vae"] = build(specs["vae"])
    assert [f.component for f in Placer(parts, describing).check()] == ["vae"]
    assert Placer(parts, applying).check() == [] and parts["vae"].use_tiling


def test_the_ltx_preset_loads_a_saved_pipeline_one_phase_at_a_time(device, tmp_path):
    modules = modules_of("ltx-2.3")
    narrow.pipeline("ltx-2.3", modules).save_pretrained(tmp_path)
    chosen = Plan.load("ltx2-lora", device=str(device))
    placer = Placer.from_pretrained(tmp_path, chosen, prepare={"transformer": add_lora_to})
    pipe = diffusers.LTX2Pipeline.from_pretrained(tmp_path, **placer.components)

    def read_so_far():
        return {name for name in modules if holds(next(pipe.components[name].parameters()))}

    assert read_so_far() == set()
    with placer.phase("cache_text"):
        assert read_so_far() == {"text_encoder", "connectors"}
        assert devices_of(pipe.connectors) == {device.type}
    with placer.phase("cache_latents"):
        assert read_so_far() == {"vae", "audio_vae", "vocoder"}
        for name in read_so_far():
            expected = [weight.bfloat16().to(device) for weight in modules[name].parameters()]
            assert same_bits(list(pipe.components[name].parameters()), expected)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_vocoder_that_the_plan_casts_runs_without_autocast(device, tmp_path, is_lazy):
    parts = {"vocoder": modules_of("ltx-2.3")["vocoder"]}
    save(tmp_path, "ltx-2.3", parts)
    mel = torch.linspace(-1, 1, 2 * 4 * 16).view(1, 2, 4, 16).to(device, torch.bfloat16)
    expected = copy.deepcopy(parts["vocoder"]).to(device, torch.bfloat16)(mel)
    phases = {"train": {"vae": {"device": "released"}}}
    chosen = plan_for("ltx-2.3", device, {}, dtypes={"frozen": "bf16"}, phases=phases)
    if is_lazy:
        placer = Placer.from_pretrained(tmp_path, chosen)
    else:
        placer = Placer(loaded(tmp_path, parts), chosen)
    placer.apply("train")
    with placer.phase("decode"):
        assert same_bits(placer.components["vocoder"](mel), expected)


def test_a_buffer_that_only_looks_like_a_filter_is_not_cast(device):
    positions = torch.nn.Identity()
    positions.register_buffer("filter", torch.rand(100, 1, 16))
    encoder = torch.nn.Sequential(torch.nn.Linear(16, 16), positions)
    Placer({"text_encoder": encoder}, plan_for("chroma", device, {}, dtypes={"frozen": "bf16"}))
    assert (encoder[0].weight.dtype, positions.filter.dtype) == (torch.bfloat16, torch.float32)
