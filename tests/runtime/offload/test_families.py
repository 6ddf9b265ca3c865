"""Each family, streamed and on demand. Expected values come from plain modules on the device."""

import copy
import inspect
import sys
from contextlib import nullcontext

import diffusers
import narrow
import PIL.Image
import pytest
import torch
import transformers
from support import (
    LORA,
    allocated,
    devices_of,
    gradients_of,
    holds,
    late_copies,
    loss_of,
    plan,
    same_bits,
    streamed,
    values_of,
)
from whole_families import (
    CACHED_TEXT,
    NEEDS_FAMILIES,
    RELEASED,
    add_lora_to,
    loaded,
    modules_of,
    plan_for,
    save,
)

from placement import Placer
from placement.runtime.modules.build import build

pytestmark = NEEDS_FAMILIES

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
ON_DEMAND = {role: {"device": "on_demand"} for role in ("text_encoder", "unet", "vae")}


@pytest.fixture
def without_ftfy(monkeypatch):
    """Wan's image-to-video pipeline cleans its prompt with a package that is not installed."""
    module = sys.modules[diffusers.WanImageToVideoPipeline.__module__]
    monkeypatch.setattr(module, "basic_clean", str.strip)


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


def denoisers_in(modules):
    return [name for name in modules if name.startswith("transformer")]


def with_loras(modules):
    for name in denoisers_in(modules):
        add_lora_to(modules[name]).eval()
    return modules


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


def moved(model, device):
    """A model's `to` leaves behind what an int8 weight that has not yet run keeps beside it."""
    for weight in model.to(device).parameters():
        if getattr(weight, "CB", None) is not None:
            weight.CB, weight.SCB = weight.data, weight.SCB.to(device)
    return model


@pytest.mark.slow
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
