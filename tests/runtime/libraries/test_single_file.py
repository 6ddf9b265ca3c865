"""A file with the maker's, ComfyUI's or llama.cpp's keys gives the weights of the model."""

import functools
import gc
import time
import weakref

import pytest
import single_files
import torch
from narrow import write_configs
from safetensors.torch import save_file
from single_files import ALL_IN_ONE, llama_cpp_state, makers_state, prefixed
from support import add_lora, needs

from placement import Placer, Plan
from placement.errors import PlanError, StateError
from placement.models.families import shipped_families, shipped_specs
from placement.runtime.libraries.checkpoint_keys import current_keys
from placement.runtime.libraries.single_file.layouts import Layouts
from placement.runtime.modules.build import build

FLUX = "flux1-dev-transformer"
UNET = "model.diffusion_model."
# Each of these has the class and the structure of another.
ALIKE = ["flux2-klein-9b-transformer", "flux2-klein-9b-text_encoder", "sd15-vae"]
ALIKE += ["wan-14b-i2v-transformer", "wan22-ti2v-5b-transformer", "wan21-1.3b-transformer"]
ALIKE += ["flux2-klein-4b-transformer", "sd35-large-transformer"]
COMPONENTS = [name for name in shipped_specs() if name not in ALIKE]
BUNDLED = {shipped_families()[f].components[c] for f, parts in ALL_IN_ONE.items() for c in parts}
LANGUAGE_MODELS = [name for name in COMPONENTS if name.endswith(("text_encoder", "-7b"))]


@functools.cache
def model_of(name):
    """Shared between tests, so never changed."""
    if name in LANGUAGE_MODELS:
        needs("transformers", 5)
    try:
        return single_files.random_model(name)
    except PlanError as error:
        if "has no class" not in str(error) and name != "wan22-ti2v-5b-vae":
            raise
        pytest.skip(str(error))


def shapes_of(state):
    return {key: tuple(tensor.shape) for key, tensor in state.items()}


def arrange(model, state, architecture=None):
    return Layouts.of(model).arrange(shapes_of(state), architecture)


def read(weight, state):
    pieces = [
        state[view.key].contiguous().as_strided(view.shape, view.stride, view.offset).flatten()
        for view in weight.views
    ]
    values = torch.cat(pieces).view(weight.shape) if pieces else torch.zeros(weight.shape)
    return weight.finish(values) if weight.finish else values


def load(model, state, architecture=None):
    """The model's weights that a file gives, the names of those it lacks, and its unused keys."""
    layout = arrange(model, state, architecture)
    tensors = state if layout is None else {key: read(w, state) for key, w in layout.items()}
    keys = current_keys(model, tensors) | {key: key for key in tensors}
    own = model.state_dict(keep_vars=True)
    weights = {name: tensors[key] for name, key in keys.items() if name in own}
    given = {id(own[name]) for name in weights}
    missing = [name for name, tensor in own.items() if id(tensor) not in given]
    return weights, missing, sorted(tensors.keys() - {keys[name] for name in weights})


def differing(weights, model):
    own = model.state_dict()
    return [name for name, tensor in weights.items() if not torch.equal(tensor, own[name])]


def assert_gives(model, state):
    weights, missing, unused = load(model, state)
    assert (differing(weights, model), missing, unused) == ([], [], [])


def saved(state, folder):
    save_file({key: t.contiguous() for key, t in state.items()}, folder / "file.safetensors")
    return folder / "file.safetensors"


def loaded_by_a_placer(name, file):
    """The state dict of a component whose folder has only its config."""
    folder = write_configs(file.parent / name, {"transformer": single_files.spec_of(name)})
    plan = Plan.from_dict({"device": "cpu", "phases": {"use": {"transformer": {"device": "cpu"}}}})
    placer = Placer.from_pretrained(folder, plan, loaders={"transformer": file})
    placer.apply("use")
    return placer.components["transformer"].state_dict()


def assert_a_placer_loads(name, model, file):
    weights = loaded_by_a_placer(name, file)
    assert (weights.keys(), differing(weights, model)) == (model.state_dict().keys(), [])


@pytest.mark.parametrize("name", [name for name in COMPONENTS if name not in BUNDLED])
def test_the_makers_file_gives_every_weight(name, tmp_path):
    if name == "wan22-ti2v-5b-vae":
        needs("diffusers", 0, 35)
    if name in ("wan-vae", "qwen-image-vae"):
        needs("diffusers", 0, 33)
    model = model_of(name)
    assert_a_placer_loads(name, model, saved(makers_state(model), tmp_path))


def assert_same_as_from_single_file(model, state, folder):
    model.save_config(folder)
    theirs = type(model).from_single_file(dict(state), config=str(folder), local_files_only=True)
    weights, missing, _ = load(model, state)
    assert (differing(weights, theirs), missing) == ([], [])


@pytest.mark.parametrize(
    "name",
    "sdxl-unet sd15-controlnet vae-16 wan-vae sd35-medium-transformer "
    "flux2-dev-transformer wan-14b-transformer z-image-transformer krea2-transformer".split(),
)
def test_the_weights_are_those_of_from_single_file(name, tmp_path):
    state = makers_state(model_of(name))
    state = prefixed(UNET, state) if name == "sdxl-unet" else state
    assert_same_as_from_single_file(model_of(name), state, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [FLUX, "chroma-transformer"])
def test_flux_at_its_real_width_is_that_of_from_single_file(name, tmp_path):
    model_of(name)
    wide = {"num_attention_heads": 24, "attention_head_dim": 128, "axes_dims_rope": [16, 56, 56]}
    model = single_files.random_model(name, **wide, num_layers=1, num_single_layers=1)
    assert_same_as_from_single_file(model, makers_state(model), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_specs())
def test_every_shipped_component_is_found_at_full_size(name):
    model_of(name)
    with torch.device("meta"):
        model = build(shipped_specs()[name])
        weights, missing, unused = load(model, prefixed("a.prefix.", makers_state(model)))
    assert (missing, unused) == ([], [])
    assert shapes_of(weights).items() <= shapes_of(model.state_dict()).items()


@pytest.mark.parametrize("family", ALL_IN_ONE)
def test_an_all_in_one_file_gives_each_component_and_no_key_of_another(family, tmp_path):
    def make(name):
        return single_files.random_model(name) if name == "clip-l-projection" else model_of(name)

    models, state = single_files.all_in_one(family, make)
    file = saved(state, tmp_path)
    for component, model in models.items():
        assert_a_placer_loads(shipped_families()[family].components[component], model, file)


def test_a_placer_gives_the_identity_to_a_clip_l_file_of_its_own(tmp_path):
    state = makers_state(model_of("clip-l-projection"))
    del state["text_projection.weight"]
    weights = loaded_by_a_placer("clip-l-projection", saved(state, tmp_path))
    assert torch.equal(weights["text_projection.weight"], torch.eye(64))


@pytest.mark.parametrize("prefix", ["diffusion_model.", "transformer.", "any.other.0.name."])
def test_any_prefix_is_found(prefix):
    model = model_of(FLUX)
    assert_gives(model, prefixed(prefix, makers_state(model)))
    assert_gives(model, prefixed(prefix, model.state_dict()))


@pytest.mark.parametrize("name", ["wan-14b-transformer", "ltx-2.3-vae"])
def test_diffusers_names_are_not_taken_for_the_makers_that_are_spelt_the_same(name):
    model = model_of(name)
    assert arrange(model, model.state_dict()) is None
    assert_gives(model, prefixed(UNET, model.state_dict()))


@pytest.mark.parametrize("name", [FLUX, "chroma-transformer", "flux2-dev-transformer"])
def test_flux_may_call_its_norms_weight(name):
    state = makers_state(model_of(name))
    assert_gives(model_of(name), {k.replace(".scale", ".weight"): t for k, t in state.items()})


def test_a_component_with_no_prefix_is_told_from_its_neighbours():
    vae = prefixed("vae.", makers_state(model_of("vae-16")))
    assert_gives(model_of(FLUX), makers_state(model_of(FLUX)) | vae)


def test_dimensions_of_size_one_may_be_missing():
    model = model_of("vae-16")
    assert_gives(model, {key: tensor.squeeze() for key, tensor in makers_state(model).items()})


def test_only_clip_l_gets_the_identity_and_only_if_it_has_no_projection():
    clip_l, clip_g = model_of("clip-l-projection"), model_of("clip-g")
    key = "text_projection.weight"
    state = makers_state(clip_l)
    weights = load(clip_l, prefixed("clip.", state | {"vision_model.weight": torch.ones(1)}))[0]
    assert torch.equal(weights[key], state.pop(key))
    assert torch.equal(load(clip_l, state)[0][key], torch.eye(64))
    state = makers_state(clip_g)
    projection = state.pop(key)
    assert load(clip_g, state)[1] == [key]
    assert_gives(clip_g, state | {"text_projection": projection.T})


@pytest.mark.parametrize("name", ["t5-xxl", "umt5-xxl", *LANGUAGE_MODELS])
def test_llama_cpps_names_give_all_but_the_vision_tower(name):
    pytest.importorskip("gguf")
    model = model_of(name)
    architecture, state = llama_cpp_state(model)
    weights, missing, unused = load(model, state, architecture)
    optional = Layouts.of(model).optional_parts
    assert missing == [key for key in model.state_dict() if key.startswith(optional)]
    assert unused == []
    # Adding one to Gemma's norms rounds them.
    tolerance = 1e-6 if architecture == "gemma3" else 0
    own = {key: model.state_dict()[key] for key in weights}
    torch.testing.assert_close(weights, own, rtol=0, atol=tolerance)
    assert arrange(model, state, "an-unknown-architecture") is None


def test_llama_cpps_order_of_rows_is_undone_as_transformers_undoes_it():
    pytest.importorskip("gguf")
    model = model_of("flux2-dev-text_encoder")
    from transformers.modeling_gguf_pytorch_utils import LlamaTensorProcessor

    _, state = llama_cpp_state(model)
    weights = load(model, state, "mistral3")[0]
    processor = LlamaTensorProcessor(model.config.text_config.to_dict())
    for layer in "qkv":
        key = f"blk.1.attn_{layer}.weight"
        theirs = torch.from_numpy(processor.process(state[key].numpy(), key).weights)
        ours = weights[f"model.language_model.layers.1.self_attn.{layer}_proj.weight"]
        assert torch.equal(ours, theirs)


def test_a_block_too_many_in_a_gguf_file_is_named_as_a_block():
    pytest.importorskip("gguf")
    model = model_of("z-image-text_encoder")
    architecture, state = llama_cpp_state(model)
    state |= {"blk.4.attn_q.weight": torch.ones(1), "blk.0.new.weight": torch.ones(1)}
    unused = load(model, state, architecture)[2]
    assert unused == ["layers.0.new.weight", "layers.4.self_attn.q_proj.weight"]


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        (FLUX, f"{UNET}controlnet_blocks.0.weight"),
        (FLUX, f"{UNET}double_blocks.2.img_attn.proj.weight"),
        (FLUX, f"{UNET}double_blocks.{10**12}.img_attn.proj.weight"),
        (FLUX, f"{UNET}x_embedder.weight"),
        (FLUX, "lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight"),
        (FLUX, "transformer.transformer_blocks.0.attn.to_q.lora_A.weight"),
        ("flux2-dev-transformer", f"{UNET}double_blocks.0.img_attn.qkv.lora_A.weight"),
        ("wan-14b-transformer", f"{UNET}blocks.0.attn1.to_q.weight"),
        ("vae-16", f"{UNET}encoder.extra.weight"),
        (FLUX, f"{UNET}vae.weight"),
    ],
)
def test_a_key_of_the_component_that_nothing_takes_is_kept(name, extra):
    model = model_of(name)
    state = prefixed(UNET, makers_state(model)) | {extra: torch.ones(3, 3)}
    layout = arrange(model, state) or {}
    keys = {view.key for weight in layout.values() for view in weight.views}
    assert keys == state.keys()
    assert len(load(model, state)[2]) == 1


def test_another_components_adapter_is_left_out():
    model = model_of("vae-16")
    lora = {"lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight": torch.ones(1)}
    assert_gives(model, prefixed("vae.", makers_state(model)) | lora)


def test_a_tensor_that_a_converter_takes_only_a_part_of_is_kept():
    model = model_of("vae-16")
    key = "encoder.mid.attn_1.q.weight"
    assert load(model, makers_state(model) | {key: torch.ones(32, 32, 3, 3)})[2] == [key]


def test_an_incomplete_file_still_gives_the_rest():
    state = makers_state(model_of(FLUX))
    del state["single_blocks.1.linear1.bias"], state["final_layer.adaLN_modulation.1.bias"]
    weights, missing, unused = load(model_of(FLUX), state)
    assert (differing(weights, model_of(FLUX)), len(missing), unused) == ([], 5, [])


@pytest.mark.parametrize("first", ["", "first."])
def test_two_parts_that_fit_equally_well_are_refused(first):
    state = makers_state(model_of(FLUX))
    with pytest.raises(StateError, match=rf"'{first}\*' and '{UNET}\*' fit a FluxTransformer2D"):
        arrange(model_of(FLUX), prefixed(first, state) | prefixed(UNET, state))


def test_the_moving_average_is_no_rival():
    state = makers_state(model_of(FLUX))
    average = {key: tensor + 1 for key, tensor in state.items()}
    assert_gives(model_of(FLUX), prefixed("model_ema.", average) | prefixed("model.", state))


@pytest.mark.parametrize(
    ("compute", "words"),
    [
        (lambda tensor: tensor * 2, "mul"),
        (lambda tensor: tensor.neg_(), "neg_"),
        (lambda tensor: torch.cat([tensor, tensor], 1), "cat along dimension 1"),
        (lambda tensor: torch.cat([tensor, tensor])[1:], "slice of joined"),
        (lambda tensor: tensor.t().reshape(-1), "copy in another order"),
    ],
)
def test_a_converter_that_computes_is_refused_by_name(compute, words, monkeypatch):
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    def convert(checkpoint, config):
        return {"x_embedder.weight": compute(checkpoint["img_in.weight"])}

    entry = SINGLE_FILE_LOADABLE_CLASSES["FluxTransformer2DModel"]
    monkeypatch.setitem(entry, "checkpoint_mapping_fn", convert)
    with pytest.raises(StateError, match=words):
        arrange(model_of(FLUX), makers_state(model_of(FLUX)))


@pytest.mark.parametrize(
    "make_keys",
    [
        list,
        lambda: [f"{UNET}input_blocks.x{i}.weight" for i in range(100_000)],
        lambda: [f"{'a.' * 50_000}{i}" for i in range(100)],
        lambda: [f"input_blocks.{'9' * 5000}.{i}" for i in range(100)],
    ],
    ids=["none", "many", "deep", "huge numbers"],
)
def test_absurd_keys_match_nothing_and_take_no_time(make_keys):
    layouts, shapes = Layouts.of(model_of("sd15-unet")), dict.fromkeys(make_keys(), (1,))
    start = time.process_time()
    assert layouts.arrange(shapes) is None
    assert time.process_time() - start < 5


def test_a_converter_is_stopped_once_most_of_what_it_asks_for_is_missing():
    far_block = {"double_blocks.999.img_attn.proj.weight": torch.ones(1)}
    assert arrange(model_of(FLUX), makers_state(model_of(FLUX)) | far_block) is None


def test_a_file_of_another_model_matches_nothing():
    assert arrange(model_of("t5-xxl"), makers_state(model_of(FLUX))) is None
    assert Layouts.of(torch.nn.Linear(1, 1)) is None


def test_layouts_need_neither_the_live_model_nor_random_numbers():
    model = single_files.random_model(FLUX)
    names, shapes = model.state_dict().keys(), shapes_of(makers_state(model))
    add_lora(model)
    random_state = torch.get_rng_state()
    layouts, alive = Layouts.of(model), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert layouts.arrange(shapes).keys() == names
    assert torch.equal(torch.get_rng_state(), random_state)
