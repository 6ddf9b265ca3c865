import gc
import json
import os
import weakref

import pytest
import simdev
import tiny
import torch
from safetensors.torch import save_file
from support import (
    QUANTISED,
    add_lora,
    allocated,
    holds,
    hooks_on,
    late_copies,
    on,
    plan,
    quantised_flux,
    same_bits,
    state_of,
    values_of,
)

from placement import Placer, PlanError, StateError
from placement.runtime.loading import refill

GONE = {"text_encoder": {"device": "released"}}


def held_bytes(placer, name):
    sections = placer.measure("now")["components"][name].values()
    return sum(
        size for section in sections if isinstance(section, dict) for size in section.values()
    )


def lora_bytes(model):
    return sum(p.nbytes for name, p in model.named_parameters() if "lora_" in name)


@pytest.fixture
def clip(tmp_path):
    model, forward = tiny.build(tiny.clip)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    return model.eval(), forward, tmp_path / "model.safetensors"


@pytest.mark.parametrize("source", ["floats", "own state dict"])
@pytest.mark.parametrize("kind", ["plain", *QUANTISED])
def test_each_kind_of_weight_under_lora(device, tmp_path, kind, source):
    model, forward = quantised_flux(kind)
    saved = (tiny.build(tiny.flux)[0] if source == "floats" else model).state_dict()
    saved = {key: value.clone() for key, value in saved.items() if "lora_" not in key}
    placer = Placer({"unet": model}, loaders={"unet": lambda: saved})
    with placer.phase({"unet": on(device)}):
        expected = forward(model, device).cpu()
    empty, objects = allocated(), list(map(id, model.parameters()))
    scales = sum(buffer.nbytes for buffer in model.buffers()) * (source == "floats")
    with late_copies(device):
        for start in ("cpu", device, device):
            placer.apply({"unet": on(start)})
            placer.apply({"unet": {"device": "released"}})
            assert allocated() == empty and held_bytes(placer, "unet") == lora_bytes(model) + scales
            with placer.phase({"unet": on(device)}):
                assert same_bits(forward(model, device).cpu(), expected)
    assert list(map(id, model.parameters())) == objects


def test_the_pretrained_t5_encoder_from_its_own_files(device):
    from huggingface_hub import snapshot_download
    from transformers import T5EncoderModel

    try:
        patterns = ["config.json", "model.safetensors"]
        folder = snapshot_download("google-t5/t5-small", allow_patterns=patterns)
    except OSError as error:
        pytest.skip(f"the hub did not give google-t5/t5-small: {error}")
    model = add_lora(T5EncoderModel.from_pretrained(folder), ["q", "v"])
    dtypes = {"frozen": "bf16"}
    placer = Placer(
        {"text_encoder": model}, plan(device, {}, dtypes=dtypes), loaders={"text_encoder": folder}
    )
    expected = values_of(placer.components)
    placer.apply("cache_text")
    placer.apply(GONE)
    assert held_bytes(placer, "text_encoder") == lora_bytes(model)
    placer.apply("cache_text")
    assert same_bits(values_of(placer.components), expected)
    assert model.shared.weight is model.encoder.embed_tokens.weight


def test_the_bytes_go_whoever_refers_to_the_module(sim, clip):
    model, forward, file = clip
    keepers = [[model], lambda: model, list(model.parameters())]
    expected, pinned, empty = forward(model, "cpu").detach(), simdev.pinned_bytes(), allocated()
    storages = [weakref.ref(p.untyped_storage()) for p in model.parameters()]
    chosen = plan(sim, {}, phases={"train": GONE})
    placer = Placer({"text_encoder": model}, chosen, loaders={"text_encoder": file})
    placer.apply("cache_text")
    placer.apply({"text_encoder": {"device": "cpu"}})
    placer.apply("train")
    for _ in range(20):
        with placer.phase("cache_text"):
            assert same_bits(forward(keepers[1](), sim).cpu(), expected)
    gc.collect()
    assert not any(ref() for ref in storages) and not any(holds(p) for p in keepers[2])
    assert (allocated(), simdev.pinned_bytes()) == (empty, pinned)


def test_a_released_component_refuses_to_run(clip):
    model, forward, file = clip
    Placer({"text_encoder": model}, loaders={"text_encoder": file}).apply(GONE)
    inner = tiny.text_model(model).final_layer_norm
    for use in (lambda: forward(model, "cpu"), lambda: inner(torch.ones(16))):
        with pytest.raises(StateError, match="'text_encoder' is released"):
            use()
    Placer({"text_encoder": model}).apply({"text_encoder": {"device": "cpu"}})
    assert forward(model, "cpu").isfinite().all() and not hooks_on(inner)


def test_changed_weights_and_added_tokens_are_parked(device, clip):
    model, _, file = clip
    model.resize_token_embeddings(52, mean_resizing=False)
    placer = Placer({"text_encoder": model}, loaders={"text_encoder": file})
    placer.apply(GONE)
    placer.apply({"text_encoder": on(device)})
    tiny.text_model(model).final_layer_norm.weight.data[3] = 9
    expected = values_of(placer.components)
    placer.apply(GONE)
    kept = {name.removeprefix("text_model.") for name, p in model.named_parameters() if holds(p)}
    assert kept == {"final_layer_norm.weight", "embeddings.token_embedding.weight"}
    placer.apply({"text_encoder": on(device)})
    assert same_bits(values_of(placer.components), expected)


def test_another_models_checkpoint_releases_nothing_of_value_and_warns(clip):
    other = tiny.clip()[0]
    expected = values_of({"text_encoder": other})
    placer = Placer({"text_encoder": other}, loaders={"text_encoder": clip[2]})
    with pytest.warns(UserWarning, match="right checkpoint"), placer.phase(GONE):
        pass
    assert same_bits(values_of(placer.components), expected)


FORMATS = {
    "folder": lambda model, folder: model.save_pretrained(folder),
    "sharded": lambda model, folder: model.save_pretrained(folder, max_shard_size="20KB"),
    "variant": lambda model, folder: model.save_pretrained(folder, variant="fp16"),
    "sharded variant": lambda m, f: m.save_pretrained(f, variant="fp16", max_shard_size="20KB"),
    "bin": lambda model, folder: torch.save(model.state_dict(), folder / "pytorch_model.bin"),
    "pt": lambda model, folder: torch.save({"state_dict": model.state_dict()}, folder / "x.pt"),
}


@pytest.mark.parametrize("make", [tiny.clip, tiny.vae])
@pytest.mark.parametrize("form", FORMATS)
def test_checkpoint_formats(tmp_path, form, make):
    model, _ = tiny.build(make)
    FORMATS[form](model, tmp_path)
    placer = Placer({"text_encoder": model}, loaders={"text_encoder": str(tmp_path)})
    expected = values_of(placer.components)
    with placer.phase(GONE):
        assert not any(holds(p) for p in model.parameters())
    assert same_bits(values_of(placer.components), expected)


@pytest.mark.parametrize("make", [tiny.clip, tiny.vae])
def test_checkpoints_with_the_key_names_of_older_libraries(make):
    model, _ = tiny.build(make)
    for module in model.modules():
        module._from_deprecated_attn_block = hasattr(module, "to_q")
    old = {
        "text_model." * (make is tiny.clip)
        + key.removeprefix("text_model.").replace("to_q", "query"): value.clone()
        for key, value in model.state_dict().items()
    }
    Placer({"text_encoder": model}, loaders={"text_encoder": lambda: old}).apply(GONE)
    assert not any(holds(p) for p in model.parameters())


KEY = next(key for key in tiny.clip()[0].state_dict() if key.endswith("final_layer_norm.weight"))


def rewrite(change):
    def damage(file, weights):
        change(weights)
        save_file(weights, file)

    return damage


DAMAGE = {
    "missing": (lambda file, _: file.unlink(), "cannot be read"),
    "truncated": (lambda file, _: os.truncate(file, 3000), "truncated"),
    "no key": (rewrite(lambda weights: weights.pop(KEY)), KEY),
    "shape": (rewrite(lambda weights: weights.update({KEY: torch.ones(3)})), KEY),
    "values": (rewrite(lambda weights: weights[KEY].add_(1)), KEY),
}


@pytest.mark.parametrize(
    ("damage", "when"),
    [
        (n, when)
        for n in DAMAGE
        for when in ("before", "after")
        if (n, when) != ("values", "before")
    ],
)
def test_a_bad_checkpoint_is_named_and_the_state_stays(device, clip, damage, when):
    model, _, file = clip
    good, weights = file.read_bytes(), {k: v.clone() for k, v in model.state_dict().items()}
    parts = {"text_encoder": model, "vae": torch.nn.Linear(2, 2)}
    expected, placer = values_of(parts), Placer(parts, loaders={"text_encoder": file})
    with placer.phase(GONE):
        pass
    there = {"text_encoder": on(device), "vae": on(device)}
    placer.apply(GONE if when == "after" else there)
    before = state_of(parts)
    DAMAGE[damage][0](file, weights)
    with pytest.raises(StateError, match=f"model.safetensors: .*{DAMAGE[damage][1]}"):
        placer.apply(there if when == "after" else GONE)
    assert state_of(parts) == before
    file.write_bytes(good)
    placer.apply(there)
    assert same_bits(values_of(parts), expected)


def test_a_missing_shard_and_a_pickle_with_code_are_refused(tmp_path, clip):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {KEY: "part-2.safetensors"}}))
    torch.save({"call": os.getcwd}, tmp_path / "code.pt")
    for file, message in (
        (index, f"part-2.safetensors: is missing.*{KEY}"),
        (tmp_path / "code.pt", "more than weights"),
    ):
        with pytest.raises(StateError, match=message):
            Placer({"text_encoder": clip[0]}, loaders={"text_encoder": file}).apply(GONE)


def test_refilled_weights_do_not_follow_the_file(clip):
    model, _, file = clip
    placer = Placer({"text_encoder": model}, loaders={"text_encoder": file})
    expected = values_of(placer.components)
    with placer.phase(GONE):
        pass
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert same_bits(values_of(placer.components), expected)


def test_a_loader_that_reads_the_component_itself_is_refused(clip):
    model = clip[0]
    with pytest.raises(PlanError, match="own state_dict"):
        Placer({"text_encoder": model}, loaders={"text_encoder": model.state_dict}).apply(GONE)
    assert all(holds(p) for p in model.parameters())


def test_what_is_replaced_or_assigned_while_released_is_kept(device, clip, monkeypatch):
    model, forward, file = clip
    monkeypatch.chdir(file.parent)
    placer = Placer({"text_encoder": model}, loaders={"text_encoder": file.name})
    with torch.device(device):
        placer.apply(GONE)
    monkeypatch.chdir("..")
    tiny.text_model(model).final_layer_norm = torch.nn.LayerNorm(16)
    (bias := tiny.text_model(model).encoder.layers[0].mlp.fc2.bias).data = torch.ones(16)
    placer.apply({"text_encoder": on(device)})
    assert forward(model, device).isfinite().all() and (bias == 1).all()


@pytest.mark.parametrize("keep_vars", [False, True], ids=["buffers", "parameters too"])
def test_a_loaders_own_tensors_are_never_emptied(device, keep_vars):
    model, saved = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4).state_dict(keep_vars=keep_vars)
    expected = {key: value.detach().clone() for key, value in saved.items()}
    placer = Placer({"text_encoder": model}, loaders={"text_encoder": lambda: saved})
    model.load_state_dict(saved, assign=True)
    model.register_buffer("own", own := torch.ones(2), persistent=False)
    placer.apply({"text_encoder": on(device)})
    assert saved["running_var"].is_cpu and model.own is own
    with placer.phase(GONE):
        assert same_bits(dict(saved), expected) and not holds(model.running_var)
    assert same_bits({key: value.cpu() for key, value in model.state_dict().items()}, expected)


def test_a_quantiser_that_raises_is_no_match(device, monkeypatch):
    from optimum import quanto

    def changed(tensor):
        raise AssertionError("it is never called rightly")

    model, forward = quantised_flux("quanto-int8")
    saved, expected = tiny.build(tiny.flux)[0].state_dict(), forward(model, "cpu")
    monkeypatch.setattr(quanto, "quantize_weight", changed)
    placer = Placer({"text_encoder": model}, loaders={"text_encoder": lambda: saved})
    with pytest.warns(UserWarning, match="parked on the host"), placer.phase(GONE):
        pass
    assert same_bits(forward(model, "cpu"), expected)


def test_an_index_with_the_variant_after_the_format(tmp_path):
    model, _ = tiny.build(tiny.vae)
    FORMATS["sharded variant"](model, tmp_path)
    (index,) = tmp_path.glob("*.index.*")
    index.rename(tmp_path / "diffusion_pytorch_model.safetensors.fp16.index.json")
    Placer({"text_encoder": model}, loaders={"text_encoder": tmp_path}).apply(GONE)
    assert not any(holds(p) for p in model.parameters())


def test_a_file_that_is_larger_than_ram(tmp_path):
    model, size = torch.nn.Embedding.from_pretrained(torch.zeros(4, 4)), 1 << 40
    header = {
        "weight": {"dtype": "F32", "shape": [4, 4], "data_offsets": [0, 64]},
        "other": {"dtype": "U8", "shape": [size], "data_offsets": [64, 64 + size]},
    }
    text = json.dumps(header).encode().ljust(256)
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + 256 + 64 + size)  # It takes no room on the disk.
    with Placer({"text_encoder": model}, loaders={"text_encoder": tmp_path}).phase(GONE):
        assert not holds(model.weight)
    (tmp_path / "model.safetensors").unlink()
    assert same_bits(model.weight.data, torch.zeros(4, 4))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_refill_goes_up_from_pinned_memory_in_pieces(sim, monkeypatch, transposed):
    monkeypatch.setattr(refill, "_LARGEST_STAGE", 4096, raising=False)
    saved = torch.nn.Sequential(*(torch.nn.Linear(50, 70) for _ in range(3))).state_dict()
    model = torch.nn.Sequential(*(torch.nn.Linear(50, 70) for _ in range(3)))
    model.load_state_dict(saved)
    model.bfloat16()
    if transposed:
        model[1].weight.data = model[1].weight.data.t().contiguous().t()
    expected = values_of({"text_encoder": model})
    placer = Placer({"text_encoder": model}, loaders={"text_encoder": lambda: saved})
    placer.apply(GONE)
    with simdev.deferred_copies(), simdev.traffic() as seen:
        placer.apply({"text_encoder": on(sim)})
    assert seen.h2d_pinned_bytes == seen.h2d_bytes == 2 * 3 * 51 * 70
    assert same_bits(values_of(placer.components), expected)


def test_a_refill_that_fills_the_device_is_checked_on_the_host(sim, clip):
    model, _, file = clip
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    placer, floor = Placer({"text_encoder": model}, loaders={"text_encoder": file}), allocated()
    placer.apply({"text_encoder": on(sim)})
    with simdev.capacity(allocated()):
        with placer.phase(GONE):
            assert allocated() == floor
        assert same_bits({key: value.cpu() for key, value in model.state_dict().items()}, weights)
        placer.apply(GONE)
        DAMAGE["values"][0](file, weights)
        with pytest.raises(StateError, match="has other values"):
            placer.apply({"text_encoder": on(sim)})
