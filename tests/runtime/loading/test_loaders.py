"""A loader uses the whole file that the model's library would read, or says what it cannot use."""

import json
import mmap
import os
import shutil
import zipfile

import pytest
import safetensors
import tiny
import torch
import transformers
from diffusers import AutoencoderKL, AutoencoderTiny
from safetensors.torch import load_file, save_file
from support import add_lora, late_copies, needs, plan, same_bits, values_of, watch_reads

from placement import Placer, PlanError, StateError
from placement.runtime.loading import pieces, weight_files

MAKERS = {"transformer": tiny.flux, "vae": tiny.vae, "text_encoder": tiny.clip}
FP8 = torch.float8_e4m3fn
LLM = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
LLM |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}


def fresh(name):
    return tiny.build(MAKERS[name])[0]


def trained(name):
    model = fresh(name)
    for parameter in model.parameters():
        parameter.data.add_(1)
    return model


def write_pipeline(folder, **models):
    index = {}
    for name, model in models.items():
        model.save_pretrained(folder / name)
        index[name] = [type(model).__module__.partition(".")[0], type(model).__name__]
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_pipeline(tmp_path / "model", **{name: fresh(name) for name in MAKERS})


def saved(state, file):
    save_file({key: value.contiguous().clone() for key, value in state.items()}, file)
    return file


def load(folder, name, keys=(), **options):
    placer = Placer.from_pretrained(folder, plan("cpu", {}, **dict(keys)), **options)
    placer.apply("sample")
    return placer.components[name]


def same_weights(model, expected):
    return same_bits(dict(model.state_dict()), dict(expected.state_dict()))


def assert_released_and_refilled(placer, name, expected):
    with placer.phase({name: {"device": "released"}}):
        sections = placer.measure("now")["components"][name].values()
        held = sum(sum(section.values()) for section in sections if isinstance(section, dict))
        assert held <= sum(buffer.nbytes for buffer in expected.buffers())
    assert same_weights(placer.components[name], expected)


# Which component a loader is for.


def test_a_role_names_the_loader_of_its_member(folder, tmp_path):
    (model := trained("transformer")).save_pretrained(checkpoint := tmp_path / "checkpoint")
    assert same_weights(load(folder, "transformer", loaders={"unet": checkpoint}), model)
    placer = Placer({"transformer": trained("transformer")}, loaders={"unet": checkpoint})
    assert_released_and_refilled(placer, "transformer", model)


def test_a_name_beats_its_role_and_a_role_of_several_is_refused(tmp_path):
    experts = dict.fromkeys(["transformer", "transformer_2"], fresh("transformer"))
    encoders = dict.fromkeys(["text_encoder", "text_encoder_2"], fresh("text_encoder"))
    folder = write_pipeline(tmp_path / "model", **experts, **encoders)
    new, old = trained("transformer").state_dict, fresh("transformer").state_dict
    for build in (lambda **o: Placer(experts, **o), lambda **o: load(folder, "vae", **o)):
        with pytest.raises(PlanError, match="'transformer' and 'transformer_2' have that role"):
            build(loaders={"unet": new})
    loaders = {"transformer": old, "unet": new, "text_encoder": trained("text_encoder").state_dict}
    placer = Placer.from_pretrained(folder, plan("cpu", {}), loaders=loaders)
    placer.apply("sample")
    for first, second in (experts, reversed(encoders)):
        kind = first.removesuffix("_2")
        assert same_weights(placer.components[first], fresh(kind))
        assert same_weights(placer.components[second], trained(kind))


def test_a_loader_under_another_name_of_the_role_is_not_ignored(tmp_path):
    folder = write_pipeline(tmp_path, unet=tiny.unet()[0])
    with pytest.raises(PlanError, match=r"'transformer' in loaders\. Did you mean 'unet'"):
        load(folder, "unet", loaders={"transformer": folder / "unet"})


# Which file it reads.


@pytest.mark.parametrize("name", ["transformer", "text_encoder"])
def test_the_file_is_the_one_that_the_models_library_reads(folder, tmp_path, name):
    trained(name).save_pretrained(checkpoint := tmp_path / "checkpoint", max_shard_size="20KB")
    shutil.copytree(folder / name, checkpoint, dirs_exist_ok=True)
    of_the_other = "model" if name == "transformer" else "diffusion_pytorch_model"
    saved(fresh("vae").state_dict(), checkpoint / f"{of_the_other}.safetensors")
    expected = type(fresh(name)).from_pretrained(checkpoint)
    assert same_weights(load(folder, name, loaders={name: checkpoint}), expected)
    model = type(expected).from_pretrained(checkpoint)
    assert_released_and_refilled(Placer({name: model}), name, expected)


def test_the_file_that_an_encoders_config_names_is_read(folder):
    home = folder / "text_encoder"
    config = json.loads((home / "config.json").read_text())
    (home / "config.json").write_text(
        json.dumps(config | {"transformers_weights": "b.safetensors"})
    )
    saved(trained("text_encoder").state_dict(), home / "b.safetensors")
    assert same_weights(load(folder, "text_encoder"), trained("text_encoder"))


@pytest.mark.parametrize("shards", ["10GB", "50KB"], ids=["overwritten", "shards beside it"])
def test_a_file_that_is_replaced_before_its_first_load_is_refused(folder, shards):
    placer = Placer.from_pretrained(folder, plan("cpu", {}))
    trained("transformer").save_pretrained(folder / "transformer", max_shard_size=shards)
    with pytest.raises(StateError, match="has changed since 'transformer' was built"):
        placer.apply("sample")


# What it does with the tensors.


def scaled(state, suffix):
    key = next(key for key in state if key.endswith(("to_q.weight", "q_proj.weight")))
    scale = state[key].abs().max() / 448
    return {key: (state[key] / scale).to(FP8), key.removesuffix("weight") + suffix: scale}


EXTRAS = {
    "weight_scales": lambda state: scaled(state, "weight_scales"),
    "lora_down": lambda state: {"lora_te_layers_0.lora_down.weight": torch.ones(2, 16)},
    r"\.2\.": lambda state: {
        k.replace(".1.", ".2.", 1): v for k, v in state.items() if "s.1." in k
    },
}


@pytest.mark.parametrize("name", ["transformer", "text_encoder"])
@pytest.mark.parametrize("extra", EXTRAS)
def test_a_tensor_that_would_matter_is_refused_by_name(folder, tmp_path, name, extra):
    (own,) = (folder / name).glob("*.safetensors")
    state = load_file(own)
    file = saved(state | EXTRAS[extra](state), tmp_path / "other.safetensors")
    for loader in (file, lambda: load_file(file)):
        with pytest.raises(StateError, match=f"'{name}' has no use for '[^']*{extra}"):
            Placer.from_pretrained(folder, plan("cpu", {}), loaders={name: loader})
    file.replace(own)
    with pytest.raises(StateError, match=f"has no use for '[^']*{extra}"):
        Placer.from_pretrained(folder, plan("cpu", {}))


def test_an_adapter_that_was_saved_with_the_weights_is_refused(folder, tmp_path):
    add_lora(fresh("transformer")).save_pretrained(tmp_path / "checkpoint")
    with pytest.raises(StateError, match=r"lora_A.*Merge the adapter"):
        load(folder, "transformer", loaders={"unet": tmp_path / "checkpoint"})
    (folder / "text_encoder" / "adapter_config.json").write_text("{}")
    with pytest.raises(PlanError, match="holds an adapter"):
        load(folder, "text_encoder")


def test_a_stray_tensor_passes_only_in_the_models_own_folder(folder, tmp_path, caplog):
    state = fresh("transformer").state_dict() | {"time_text_embed.stray": torch.ones(2)}
    file = saved(state, tmp_path / "other.safetensors")
    with pytest.raises(StateError, match=r"time_text_embed\.stray"):
        load(folder, "transformer", loaders={"unet": file})
    file.replace(folder / "transformer" / "diffusion_pytorch_model.safetensors")
    assert same_weights(load(folder, "transformer"), fresh("transformer"))


def whole_clip():
    text = fresh("text_encoder").config.to_dict() | {"hidden_act": "gelu"}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 32}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision)
    return transformers.CLIPModel(config), transformers.CLIPTextModel


def whole_t5():
    config = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    return transformers.T5ForConditionalGeneration(config), transformers.T5EncoderModel


def llm_with_a_head():
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**LLM)), transformers.Qwen3Model


@pytest.mark.parametrize("make", [whole_clip, whole_t5, llm_with_a_head])
def test_what_transformers_ignores_is_ignored(tmp_path, make):
    whole, encoder_class = make()
    whole.save_pretrained(checkpoint := tmp_path / "whole")
    file = checkpoint / "model.safetensors"
    # Older releases saved the tables that are computed now, and rounded them with the weights.
    tables = {name: buffer // 2 for name, buffer in whole.named_buffers()}
    saved(load_file(file) | {k: v for k, v in tables.items() if "original" not in k}, file)
    expected = encoder_class.from_pretrained(checkpoint)
    folder = write_pipeline(tmp_path / "model", text_encoder=expected)
    found = load(folder, "text_encoder", loaders={"text_encoder": checkpoint})
    ids = torch.tensor([[0, 5, 7]])
    assert same_bits(found(ids).last_hidden_state, expected(ids).last_hidden_state)


@pytest.mark.parametrize(
    ("others", "keys", "dtype"),
    [
        (FP8, {}, torch.float32),
        (torch.bfloat16, {}, torch.bfloat16),
        (torch.float32, {"dtypes": {"frozen": "bf16"}}, torch.bfloat16),
    ],
)
def test_plain_fp8_computes_in_the_dtype_of_the_rest(folder, tmp_path, others, keys, dtype):
    expected = fresh("transformer")
    state = {k: v.to(FP8 if v.ndim == 2 else others) for k, v in expected.state_dict().items()}
    expected.load_state_dict(state)
    loaders = {"unet": saved(state, tmp_path / "fp8.safetensors")}
    assert same_weights(load(folder, "transformer", keys, loaders=loaders), expected.to(dtype))


def test_packed_integers_are_refused(folder):
    state = {key: value.to(torch.int8) for key, value in fresh("vae").state_dict().items()}
    with pytest.raises(StateError, match=r"is packed as int8"):
        load(folder, "vae", loaders={"vae": lambda: state})


@pytest.mark.parametrize("loaded_as", ["Qwen3MoeForCausalLM", "Qwen3MoeModel"])
def test_the_experts_of_an_encoder_are_converted_a_weight_at_a_time(
    tmp_path, monkeypatch, loaded_as
):
    needs("transformers", 5)
    # With more than ten experts, their order as text is not their order.
    config = transformers.Qwen3MoeConfig(
        **LLM, num_experts=12, num_experts_per_tok=2, moe_intermediate_size=4
    )
    folder = write_pipeline(tmp_path, text_encoder=transformers.Qwen3MoeForCausalLM(config))
    index = {"text_encoder": ["transformers", loaded_as]}
    (folder / "model_index.json").write_text(json.dumps(index))
    expected = getattr(transformers, loaded_as).from_pretrained(folder / "text_encoder")
    reads = watch_reads(monkeypatch)
    placer = Placer.from_pretrained(folder, plan("cpu", {}))
    assert reads == []
    placer.apply("sample")
    assert same_weights(placer.components["text_encoder"], expected)
    assert len(reads) == len(set(reads))
    assert_released_and_refilled(placer, "text_encoder", expected)
    model = type(expected).from_pretrained(folder / "text_encoder")
    assert_released_and_refilled(Placer({"text_encoder": model}), "text_encoder", expected)


# Its config.


@pytest.mark.parametrize("file", ["", "diffusion_pytorch_model.safetensors"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, scaling_factor=0.5),
        lambda: AutoencoderTiny(scaling_factor=0.5),
    ],
    ids=["same class", "another class"],
)
def test_a_loader_brings_its_config_and_what_it_replaces_need_not_exist(
    folder, tmp_path, make, file
):
    (expected := make()).save_pretrained(tmp_path / "other")
    shutil.rmtree(folder / "vae")
    vae = load(folder, "vae", loaders={"vae": tmp_path / "other" / file})
    assert type(vae) is type(expected) and vae.config.scaling_factor == 0.5
    assert same_weights(vae, expected)


@pytest.mark.parametrize("name", ["vae", "text_encoder"])
def test_the_config_of_something_else_beside_a_file_is_not_taken(folder, tmp_path, name):
    file = saved(trained(name).state_dict(), tmp_path / "other.safetensors")
    for config in ('{"learning_rate": 1}', (folder / "transformer/config.json").read_text()):
        (tmp_path / "config.json").write_text(config)
        assert same_weights(load(folder, name, loaders={name: file}), trained(name))


def test_an_encoder_has_its_generation_config(tmp_path):
    model = llm_with_a_head()[0]
    model.generation_config.eos_token_id = [3, 4]
    folder = write_pipeline(tmp_path / "model", text_encoder=model)
    assert load(folder, "text_encoder").generation_config.eos_token_id == [3, 4]
    model.generation_config.eos_token_id = [5, 6]
    model.save_pretrained(other := tmp_path / "other")
    found = load(folder, "text_encoder", loaders={"text_encoder": other})
    assert found.generation_config.eos_token_id == [5, 6]


# How it reads.

WRITERS = {"a.safetensors": saved, "a.bin": torch.save}


@pytest.mark.parametrize("file", WRITERS)
def test_no_file_is_mapped(folder, tmp_path, monkeypatch, file):
    WRITERS[file](trained("vae").state_dict(), tmp_path / file)
    monkeypatch.delattr(mmap, "mmap")
    monkeypatch.delattr(safetensors, "safe_open")
    monkeypatch.setattr(torch.UntypedStorage, "from_file", None)
    assert same_weights(load(folder, "vae", loaders={"vae": tmp_path / file}), trained("vae"))


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize("damage", ["cut short", "replaced"])
def test_a_file_that_changes_while_it_is_open_is_refused(tmp_path, file, damage):
    WRITERS[file]({"weight": torch.ones(4096)}, path := tmp_path / file)
    entry = weight_files.open_weights(path).entries["weight"]
    earlier = entry.read()
    if damage == "cut short":
        os.truncate(path, 200)
    else:
        WRITERS[file]({"weight": torch.zeros(4096)}, tmp_path / "b")
        (tmp_path / "b").replace(path)
    with pytest.raises(StateError, match="cut short or changed"):
        entry.read()
    assert same_bits(earlier, torch.ones(4096))


@pytest.mark.parametrize("file", WRITERS)
def test_a_weight_is_read_in_pieces(device, folder, tmp_path, monkeypatch, file):
    WRITERS[file](trained("vae").state_dict(), tmp_path / file)
    monkeypatch.setattr(pieces, "_PIECE", 1000)
    reads = watch_reads(monkeypatch)
    for place in ("cpu", device):
        chosen = plan(place, {}, dtypes={"frozen": "bf16"})
        placer = Placer.from_pretrained(folder, chosen, loaders={"vae": tmp_path / file})
        with late_copies(device):
            placer.apply("decode")
        found = values_of({"vae": placer.components["vae"]})
        assert same_bits(found, values_of({"vae": trained("vae").bfloat16()}))
    assert max(extent.nbytes for extent in reads) == 1000


@pytest.mark.parametrize("form", ["plain", "legacy", zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_pickle_gives_what_torch_loads(tmp_path, form):
    flat = torch.arange(64.0)
    state = {"slice": flat[8:24].view(4, 4).t(), "all": flat, "none": flat[:0], "one": flat[5]}
    state |= {"half": torch.nn.Parameter(flat.bfloat16()), "fp8": flat.to(FP8), "bool": flat > 3}
    if form == "legacy":
        del state["fp8"]
    torch.save(state, file := tmp_path / "a.pt", _use_new_zipfile_serialization=form != "legacy")
    if isinstance(form, int):
        with zipfile.ZipFile(file) as old, zipfile.ZipFile(file := tmp_path / "b.pt", "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name), form)
    stored = weight_files.open_weights(file).entries
    assert same_bits({key: entry.read() for key, entry in stored.items()}, state)
