"""What a script has frozen, loaded or decided stands, and a quantised model can be saved."""

import narrow
import pytest
import tiny
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from diffusers import FluxTransformer2DModel
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from support import LORA, gradients_of, holds, needs, plan, same_bits, step
from torch import nn
from transformers import CLIPTextModel

from placement import Placer, StateError

MIXED = {"frozen": "bf16", "trainable": "fp32"}


def add_lora(model, name="default", **options):
    torch.manual_seed(1)
    config = LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False, **options)
    model.add_adapter(config, name)


def learning(model):
    return {name: p.detach().cpu() for name, p in model.named_parameters() if p.requires_grad}


@pytest.fixture
def folder(tmp_path):
    tiny.build(tiny.flux)[0].save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def prepared(folder, device, prepare, **keys):
    placer = Placer.from_pretrained(folder, plan(device, **keys), prepare={"transformer": prepare})
    placer.apply("train")
    return placer, placer.components["transformer"]


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("when", ["in prepare", "after train"])
def test_a_frozen_adapter_stays_frozen_until_the_script_thaws_it(device, folder, when):
    def freeze(model, is_frozen=True):
        for name, weight in model.named_parameters():
            if ".assistant." in name:
                weight.requires_grad_(not is_frozen)

    def prepare(model):
        add_lora(model, "assistant"), add_lora(model)
        model.set_adapters(["assistant", "default"])
        freeze(model, when == "in prepare")

    placer, model = prepared(folder, device, prepare)
    freeze(model)
    placer.apply({"transformer": {"trainable": "none"}})
    placer.apply("train")
    with placer.phase("sample"):
        model.set_adapters(["assistant", "default"])  # PEFT makes both learn.
    placer.apply("train")
    assert {name.split(".")[-2] for name in learning(model)} == {"default"} and placer.check() == []
    freeze(model, False)
    placer.apply("train")
    assert {name.split(".")[-2] for name in learning(model)} == {"default", "assistant"}


@pytest.mark.parametrize("option", [{}, {"bias": "all"}, {"modules_to_save": ["proj_out"]}])
@pytest.mark.parametrize("resumes", [False, True])
def test_what_learns_in_fp32_is_not_rounded_by_a_16_bit_load(device, folder, option, resumes):
    add_lora(plain := tiny.build(tiny.flux)[0], **option)
    with torch.no_grad():
        for name, weight in plain.named_parameters():
            if resumes and weight.requires_grad:
                weight.add_(0.001)
            elif "lora_" in name:  # PEFT draws these, and gives them the layer's dtype.
                weight.copy_(weight.bfloat16())

    def prepare(model):
        add_lora(model, **option)
        if resumes:
            set_peft_model_state_dict(model, get_peft_model_state_dict(plain))

    _, model = prepared(folder, device, prepare, dtypes=MIXED)
    assert same_bits(learning(model), learning(plain))
    assert model.x_embedder.weight.dtype == torch.bfloat16


def test_a_lora_file_that_diffusers_loads_in_prepare_is_not_rounded(device, folder, tmp_path):
    needs("diffusers", 0, 36)
    add_lora(plain := tiny.build(tiny.flux)[0])
    plain.save_lora_adapter(tmp_path)

    def prepare(model):
        options = {"weight_name": "pytorch_lora_weights.safetensors", "adapter_name": "default"}
        model.load_lora_adapter(tmp_path, prefix=None, low_cpu_mem_usage=True, **options)

    assert same_bits(learning(prepared(folder, device, prepare, dtypes=MIXED)[1]), learning(plain))


def test_a_prepare_that_returns_the_resized_table_keeps_its_encoder(device, tmp_path):
    tiny.build(tiny.clip)[0].save_pretrained(tmp_path)
    prepare = {"text_encoder": lambda model: model.resize_token_embeddings(60, mean_resizing=False)}
    placer = Placer.from_pretrained(tmp_path, plan(device, {}), prepare=prepare)
    placer.apply("train")
    encoder = placer.components["text_encoder"]
    assert encoder(torch.tensor([[0, 55, 49]], device=device)).last_hidden_state.shape == (1, 3, 16)


def test_an_optimizer_from_before_prepare_is_refused(device, folder):
    placer = Placer.from_pretrained(folder, plan(device), prepare={"transformer": add_lora})
    model = placer.components["transformer"]
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    placer.apply("train")
    with pytest.raises(StateError, match="built before `prepare`"):
        step(model, tiny.flux()[1], device, optimizer)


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


def test_an_encoders_checkpointing_recomputes_with_the_scale_of_its_forward(device):
    def gradients(is_placed):
        model, forward = tiny.build(tiny.clip, lora=True)
        layers = [layer for layer in model.modules() if hasattr(layer, "scale_layer")]
        if is_placed:
            flags = {"train_text_encoder": True, "train_lora": True}
            workload = {"apply": True, "gradient_checkpointing": True}
            Placer({"text_encoder": model}, plan(device, flags, workload=workload)).apply("train")

        def scaled(model, device):
            [layer.scale_layer(0.5) for layer in layers]
            output = forward(model, device)[..., :3]
            [layer.unscale_layer() for layer in layers]
            return output

        return gradients_of(model.to(device), scaled, device)

    assert same_bits(gradients(True), gradients(False))


def quantised(folder, card, method, name="transformer", flags=LORA, **state):
    pytest.importorskip("torchao" if method == "fp8" else "bitsandbytes")
    workload = {"apply": True, "quantize": {name: method}}
    chosen = plan(card, flags, workload=workload, phases={"train": {name: state}})
    prepare = {name: add_lora} if flags else {}
    placer = Placer.from_pretrained(folder, chosen, prepare=prepare)
    placer.apply("train")
    return placer, placer.components[name]


@pytest.mark.parametrize("method", ["fp8", "nf4", "int8"])
@pytest.mark.parametrize("blocks", [0, 4])
def test_accelerate_resumes_a_quantised_run_to_its_own_bits(
    device, folder, tmp_path, monkeypatch, method, blocks
):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))  # An old one knows no simulated one.

    def start():
        AcceleratorState._reset_state(True)
        accelerator = Accelerator()
        placer, model = quantised(folder, device, method, stream_blocks=blocks)
        model, optimizer = accelerator.prepare(
            model, torch.optim.AdamW(placer.trainable_parameters())
        )
        placer.attach(optimizer)
        return accelerator, model, lambda: step(model, tiny.flux()[1], device, optimizer)

    accelerator, first, train = start()
    train(), accelerator.save_state(tmp_path), train()
    accelerator, second, train = start()
    accelerator.load_state(tmp_path), train()
    AcceleratorState._reset_state(True)
    assert same_bits(learning(second), learning(first))


@pytest.mark.parametrize("method", ["fp8", "nf4", "int8"])
@pytest.mark.parametrize("where", ["accelerator", "released"])
@pytest.mark.parametrize("name", ["transformer", "text_encoder"])
def test_a_quantised_model_is_saved_as_the_plain_one_that_it_computes(
    device, tmp_path, method, where, name
):
    make, cls = (
        (tiny.flux, FluxTransformer2DModel) if name == "transformer" else (tiny.clip, CLIPTextModel)
    )
    (plain := tiny.build(make)[0]).save_pretrained(tmp_path / "in")
    _, model = quantised(tmp_path / "in", device, method, name, {}, device=where)
    model.save_pretrained(tmp_path / "out")
    saved = cls.from_pretrained(tmp_path / "out")
    errors = [
        (a - b).norm() / b.norm().clamp(min=1e-9)
        for a, b in zip(saved.parameters(), plain.parameters(), strict=True)
    ]
    assert 0 < max(errors) < {"fp8": 0.04, "nf4": 0.12, "int8": 0.01}[method]
    assert any(map(holds, model.parameters())) == (where != "released")


@pytest.mark.parametrize("method", ["fp8", "nf4"])
def test_other_plain_weights_are_quantised_as_they_load(device, folder, method):
    _, model = quantised(folder, device, method, flags={})
    other, forward = tiny.build(tiny.flux)
    model.load_state_dict(state := {key: value * 0.5 for key, value in other.state_dict().items()})
    other.load_state_dict(state)
    narrow.quantise(other, method)
    other.to(device)
    with torch.no_grad():
        assert same_bits(forward(model, device), forward(other, device))
    with pytest.raises(StateError, match="cannot be written to"):
        model.state_dict()["proj_out.weight"].zero_()


@pytest.mark.parametrize("method", ["fp8", "nf4"])
def test_what_would_lose_values_in_a_quantised_model_is_refused(device, folder, method):
    placer, model = quantised(folder, device, method)
    original = {file: file.read_bytes() for file in folder.iterdir()}
    with placer.phase("unload"):
        with pytest.raises(StateError, match="rounded away if it were merged"):
            model.fuse_lora()
        with pytest.raises(StateError, match="Save to another folder"):
            model.save_pretrained(folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == original


@pytest.mark.parametrize("blocks", [0, 4])
def test_an_fp8_model_runs_after_a_cast(device, folder, blocks):
    _, model = quantised(folder, device, "fp8", stream_blocks=blocks)
    forward = tiny.flux()[1]
    with torch.no_grad():
        expected = forward(model, device)
        model.to(torch.bfloat16).to(torch.float32)
        assert (forward(model, device) - expected).norm() < 0.02 * expected.norm()
        assert {weight.dtype for weight in model.bfloat16().parameters()} == {torch.bfloat16}
