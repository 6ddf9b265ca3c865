"""Released weights, which are read back when a script uses them."""

import copy
import io
import os
import weakref

import pytest
import tiny
import torch
from safetensors.torch import save_file
from support import QUANTISED, holds, plan, quantise, same_bits
from transformers import T5Config, T5EncoderModel

from placement import Placer, StateError
from placement.runtime.loading.read_back import ReadBack

RELEASED = {"train": {"text_encoder": {"device": "released"}}}


def t5():
    """Its token table is tied."""
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 3, "num_heads": 2}
    return T5EncoderModel(T5Config(vocab_size=50, **sizes))


@pytest.fixture(params=["released", "never loaded"])
def placed(request, device, tmp_path):
    t5().save_pretrained(folder := tmp_path / "encoder", max_shard_size="4KB")
    chosen = plan(device, {}, phases=RELEASED)
    if request.param == "released":
        placer = Placer({"text_encoder": T5EncoderModel.from_pretrained(folder)}, chosen)
    else:
        placer = Placer.from_pretrained(folder, chosen)
    placer.apply("train")
    return placer, placer.components["text_encoder"], folder


def values(model):
    return {key: value.cpu() for key, value in model.state_dict().items()}


def held(model):
    return {name for name, weight in model.named_parameters() if holds(weight)}


def test_saving_reads_a_shard_at_a_time_and_keeps_nothing(placed, tmp_path, monkeypatch):
    placer, model, _ = placed
    read, alive, most = ReadBack.read, weakref.WeakSet(), [0]

    def counting(reader, records):
        buffers = read(reader, records)
        alive.update(buffer.untyped_storage() for buffer in buffers.values())
        most[0] = max(most[0], sum(storage.nbytes() for storage in alive))
        return buffers

    monkeypatch.setattr(ReadBack, "read", counting)
    model.save_pretrained(tmp_path / "out", max_shard_size="4KB")
    assert same_bits(values(T5EncoderModel.from_pretrained(tmp_path / "out")), values(t5()))
    assert 0 < most[0] < sum(weight.nbytes for weight in model.parameters()) / 2
    placer.apply("train")
    assert held(model) == set()


def test_saving_over_its_own_checkpoint_loses_nothing(placed):
    placer, model, folder = placed
    model.save_pretrained(folder)  # This deletes the shards that it would be read from.
    assert same_bits(values(T5EncoderModel.from_pretrained(folder)), values(t5()))
    with placer.phase("cache_text"):
        assert same_bits(values(model), values(t5()))


def test_only_what_was_written_stays_in_ram(placed):
    placer, model, _ = placed
    expected = t5()
    for each in (model, expected):
        each.shared.weight.data[3].sum()
        each.state_dict()["encoder.final_layer_norm.weight"].mul_(2)
    for _ in range(2):
        with placer.phase("cache_text"):
            assert same_bits(values(model), values(expected))
        assert held(model) == {"encoder.final_layer_norm.weight"}


def test_a_state_dict_outlasts_a_trip_to_the_card(placed):
    placer, model, _ = placed
    state = model.state_dict()
    with placer.phase("cache_text"):
        assert same_bits({key: value.cpu() for key, value in state.items()}, values(t5()))
    assert same_bits({key: value.cpu() for key, value in state.items()}, values(t5()))


def test_a_checkpoint_that_has_changed_is_not_read(device, tmp_path):
    model = tiny.build(tiny.clip)[0]
    save_file(state := values(model), file := tmp_path / "clip.safetensors")
    Placer({"text_encoder": model}, loaders={"text_encoder": file}).apply(RELEASED["train"])
    save_file({key: value + 1 for key, value in state.items()}, file)
    with pytest.raises(StateError, match="has other values"):
        next(model.parameters()).sum()


def test_a_cast_before_the_first_load_reads_the_files_own_values(device, tmp_path):
    (vae := tiny.build(tiny.vae)[0]).save_pretrained(tmp_path)
    placer = Placer.from_pretrained(tmp_path, plan(device, {}, dtypes={"frozen": "bf16"}))
    model = placer.components["vae"].to(device, torch.float32)
    assert held(model) == set()
    with placer.phase("decode"):
        assert same_bits(values(model), values(vae))


def test_what_a_save_has_read_is_released_at_the_next_step(placed, tmp_path):
    _, model, _ = placed
    save_file(model.encoder.block.state_dict(), tmp_path / "blocks.safetensors")
    assert held(model)
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    assert held(model) == set()


def test_torch_save_over_its_own_file_loses_nothing(device, tmp_path):
    model = tiny.build(tiny.vae)[0]
    torch.save(expected := copy.deepcopy(values(model)), file := tmp_path / "vae.pt")
    Placer({"vae": model}, loaders={"vae": file}).apply({"vae": {"device": "released"}})
    torch.save(model.state_dict(), file)
    assert same_bits(dict(torch.load(file)), expected)


def test_a_hard_link_is_no_change_to_a_checkpoint(placed, tmp_path):
    _, model, folder = placed
    os.link(next(folder.glob("*.safetensors")), tmp_path / "link")
    assert same_bits(values(model), values(t5()))


def test_a_weight_is_read_twice_from_a_function(device):
    model, saved = t5(), values(t5())
    Placer({"text_encoder": model}, loaders={"text_encoder": lambda: saved}).apply(
        RELEASED["train"]
    )
    for _ in range(2):
        assert same_bits(model.shared.weight.data.sum().cpu(), saved["shared.weight"].sum())
    assert held(model) == set()


@pytest.mark.parametrize("kind", QUANTISED)
def test_a_model_that_the_user_quantised_is_saved_while_it_is_released(device, tmp_path, kind):
    def saved():
        torch.save(model.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
        tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
        return {key: t.dequantize() if hasattr(t, "qdata") else t for key, t in tensors.items()}

    (model := tiny.build(tiny.flux)[0]).save_pretrained(tmp_path)
    quantise(model, kind)
    expected = saved()
    Placer({"unet": model}, loaders={"unet": tmp_path}).apply({"unet": {"device": "released"}})
    model.to(device)
    assert same_bits(saved(), expected)
