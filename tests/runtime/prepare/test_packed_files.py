"""Checkpoints in fp8 and GGUF stay packed, and compute as their unpacked weights do."""

import copy

import narrow
import pytest
import single_files
import tiny
import torch
from checkpoint_files import FP8, PACKINGS, write_gguf, write_packed
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from support import (
    add_adapter,
    add_lora,
    allocated,
    gradients_of,
    holds,
    late_copies,
    needs,
    plan,
    same_bits,
)

from placement import Placer, StateError

FORWARD = tiny.flux()[1]
WAYS = {
    "resident": {},
    "streamed": {"stream_blocks": 4},
    "from disk": {"stream_blocks": 4, "disk_blocks": 2},
}
WEIGHT = "transformer_blocks.0.attn.to_k.weight"


def load(model, file, device, state=(), prepare=add_lora, name="transformer", **keys):
    """`model` gives only its config."""
    folder = file.parent / "config"
    model.save_config(folder) if hasattr(model, "save_config") else model.save_pretrained(folder)
    chosen = plan(device, files={name: file}, phases={"train": {name: dict(state)}}, **keys)
    placer = Placer.from_pretrained(folder, chosen, prepare={name: prepare} if prepare else {})
    placer.apply("train")
    return placer, placer.components[name]


def packed_flux(tmp_path, packing):
    """A file with the maker's keys, and a plain model with the values that it stands for."""
    from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers

    model = tiny.build(tiny.flux)[0]
    file, values = write_packed(tmp_path / "flux", single_files.makers_state(model), packing)
    split, thirds = torch.split, (32, 32, 32, 128)
    with pytest.MonkeyPatch.context() as patch:  # The converter counts on FLUX's real width.
        patch.setattr(torch, "split", lambda tensor, _, dim: split(tensor, thirds, dim))
        model.load_state_dict(convert_flux_transformer_checkpoint_to_diffusers(values))
    return file, model


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("packing", PACKINGS)
def test_outputs_and_gradients_are_those_of_the_unpacked_weights(device, tmp_path, packing, way):
    file, expected = packed_flux(tmp_path, packing)
    with late_copies(device):
        placer, model = load(expected, file, device, WAYS[way])
        add_lora(expected).to(device)
        for _ in range(2):
            torch.testing.assert_close(
                FORWARD(model, device).cpu(), FORWARD(expected, device).cpu()
            )
            torch.testing.assert_close(
                *(gradients_of(m, FORWARD, device) for m in (model, expected))
            )
            with placer.phase("unload"), placer.phase({"unet": {"device": "released"}}):
                pass
    assert placer.check() == []


@pytest.mark.parametrize("packing", PACKINGS)
def test_they_stay_packed_also_until_backward_and_are_not_quantised_again(sim, tmp_path, packing):
    plain, forward = narrow.denoiser(
        "flux1-dev", attention_head_dim=128, axes_dims_rope=(16, 56, 56)
    )
    file, _ = write_packed(tmp_path / "flux", plain.state_dict(), packing)
    before = allocated()
    workload = {"apply": True, "quantize": {"unet": "nf4"}}
    placer, model = load(plain, file, sim, workload=workload)
    weights = allocated() - before
    assert weights == pytest.approx(file.stat().st_size, rel=0.1)
    said = placer.explain().to_dict()["phases"]["train"]["components"]["transformer"]
    assert said["weight_bytes"] == pytest.approx(weights, rel=0.05)
    output = forward(model, sim)
    assert output.requires_grad and allocated() - before - weights < weights / 2
    del output
    model.to(sim, torch.bfloat16).to("cpu").to(sim)
    assert allocated() - before <= weights and model.dtype == torch.bfloat16


@pytest.mark.parametrize("packing", ["scale by row", "Q8_0"])
def test_convolutions_under_autocast_and_checkpointing(device, tmp_path, packing):
    expected, forward = tiny.build(tiny.unet)
    file, values = write_packed(tmp_path / "unet", expected.state_dict(), packing)
    expected.load_state_dict(values)
    keys = {
        "dtypes": {"frozen": "bf16"},
        "workload": {"apply": True, "gradient_checkpointing": True},
    }
    _, model = load(
        expected, file, device, {"stream_blocks": 5, "disk_blocks": 3}, name="unet", **keys
    )
    add_lora(expected.bfloat16()).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(*(gradients_of(m, forward, device) for m in (model, expected)))
        with torch.inference_mode():
            torch.testing.assert_close(*(forward(m, device).cpu() for m in (model, expected)))


@pytest.mark.parametrize("name", ["t5-xxl", "qwen2.5-vl-7b", "flux2-dev-text_encoder"])
def test_a_gguf_encoder_streams_from_disk(device, tmp_path, name):
    needs("transformers", 5)
    expected = single_files.random_model(name)
    for weight in expected.parameters():  # Q8_0 holds these exactly, so no key has to be mapped.
        if weight.ndim > 1 and not weight.numel() % 32:
            weight.data = torch.randint(-127, 128, weight.shape) / 1024
            weight.data.view(-1, 32)[:, 0] = 127 / 1024
    architecture, state = single_files.llama_cpp_state(expected)
    file, _ = write_gguf(tmp_path / "encoder.gguf", state, "Q8_0", architecture)
    expected.config.architectures = [type(expected).__name__]
    state = {"device": "accelerator", "stream_blocks": 2, "disk_blocks": 2}
    _, model = load(expected, file, device, state, None, "text_encoder", flags={})
    ids = torch.tensor([[1, 5, 7, 2]], device=device)
    with torch.no_grad():
        torch.testing.assert_close(model(ids)[0].cpu(), expected.to(device)(ids)[0].cpu())
    if name == "qwen2.5-vl-7b":
        with pytest.raises(StateError, match="cannot look at images"):
            model.get_image_features(torch.ones(4, 4, device=device), torch.ones(1, 3))


@pytest.mark.parametrize("trainable", ["all", "*.to_k.base_layer.weight"])
def test_a_weight_that_learns_is_unpacked(device, tmp_path, trainable):
    file, expected = packed_flux(tmp_path, "weight_scale")
    prepare = None if trainable == "all" else lambda model: add_lora(model, ["to_k"])
    _, model = load(expected, file, device, {"trainable": trainable}, prepare)
    weight = next(p for name, p in model.named_parameters() if "blocks.0.attn.to_k" in name)
    assert type(weight) is torch.nn.Parameter and same_bits(
        weight.cpu(), expected.get_parameter(WEIGHT)
    )
    FORWARD(model, device).sum().backward()
    assert weight.grad.abs().sum() > 0


@pytest.mark.parametrize("way", WAYS)
def test_a_script_reads_saves_and_reloads_plain_values(device, tmp_path, way):
    file, expected = packed_flux(tmp_path, "scale_weight")
    _, model = load(expected, file, device, WAYS[way], None, flags={})
    model.save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "diffusion_pytorch_model.safetensors")
    assert same_bits(saved, dict(expected.state_dict()))
    torch.save(model.state_dict(), tmp_path / "state.pt")
    model.load_state_dict(torch.load(tmp_path / "state.pt"))
    for name, weight in model.named_parameters():
        assert same_bits(weight.detach().cpu(), saved[name])
    twin = copy.deepcopy(model).to("cpu").to(device)
    for each in (model, twin):
        torch.testing.assert_close(FORWARD(each, device).cpu(), FORWARD(expected, "cpu"))


def test_a_write_is_refused_and_changes_nothing(device, tmp_path):
    file, expected = packed_flux(tmp_path, "fp8")
    _, model = load(expected, file, device, prepare=add_adapter)
    weight = model.get_parameter(WEIGHT)
    for write in (
        lambda: weight.data.mul_(2),
        lambda: weight.data[0].zero_(),
        lambda: setattr(weight, "data", torch.zeros_like(weight)),
        lambda: copy.deepcopy(model).add_adapter(
            LoraConfig(r=2, target_modules=["add_k_proj"], init_lora_weights="pissa"), "b"
        ),
        lambda: torch.add(weight, 1, out=weight),
        lambda: model.load_state_dict({WEIGHT: torch.ones(32, 32)}, strict=False),
        model.fuse_lora,
        model.transformer_blocks[0].attn.to_q.merge,
    ):
        with pytest.raises(StateError, match=r"cannot be written|rounded away"):
            write()
    weight.data.copy_(weight.cpu())  # It changes nothing.
    add_adapter(expected)
    torch.testing.assert_close(FORWARD(model, device).cpu(), FORWARD(expected, "cpu"))


def test_a_compiled_block_takes_packed_weights(device, tmp_path):
    file, expected = packed_flux(tmp_path, "weight_scale")
    _, model = load(expected, file, device)
    model.single_transformer_blocks[0].compile(backend="aot_eager")
    add_lora(expected).to(device)
    with torch.compiler.set_stance("default"):
        torch.testing.assert_close(*(gradients_of(m, FORWARD, device) for m in (model, expected)))


def test_a_packed_table_that_is_no_layers_weight_is_unpacked_at_each_read(device, tmp_path):
    needs("diffusers", 0, 43)
    expected, forward = narrow.denoiser("krea2")
    file, values = write_packed(tmp_path / "krea", expected.state_dict(), "Q8_0")
    expected.load_state_dict(values)
    _, model = load(expected, file, device, {"stream_blocks": 1, "disk_blocks": 1}, None, flags={})
    for _ in range(2):
        torch.testing.assert_close(forward(model, device).cpu(), forward(expected, "cpu"))


def test_a_closed_placers_model_is_read_back_packed_when_it_is_moved(device, tmp_path):
    file, expected = packed_flux(tmp_path, "weight_scale")
    placer, model = load(expected, file, device, WAYS["from disk"], None, flags={})
    placer.close()
    torch.testing.assert_close(FORWARD(model.to(device), device).cpu(), FORWARD(expected, "cpu"))
    assert model.get_parameter(WEIGHT).qdata.device == device


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"weight.quant_state.bitsandbytes__nf4": torch.ones(2)}, "bitsandbytes' nf4"),
        ({"weight_scale": torch.ones(32, 2).to(FP8), "weight_scale_2": torch.ones(())}, "nvfp4"),
        ({"weight_scale_inv": torch.ones(1, 1)}, "a scale for each tile"),
        ({"weight_scale": torch.ones(32, 2)}, r"scales of shape \[32, 2\]"),
        ({"weight": torch.ones(32, 32, dtype=torch.int8), "weight_scale": torch.ones(())}, "int8"),
    ],
)
def test_another_packing_is_refused_by_name(tmp_path, extra, named):
    model = tiny.build(tiny.flux)[0]
    extra = {WEIGHT.replace("weight", key): value for key, value in extra.items()}
    save_file(model.state_dict() | extra, file := tmp_path / "other.safetensors")
    with pytest.raises(StateError, match=f"is quantised as .*{named}"):
        load(model, file, "cpu")


def test_diffusers_own_gguf_model_is_released_and_streamed_from_its_file(device, tmp_path):
    from diffusers import GGUFQuantizationConfig

    needs("diffusers", 0, 35)
    plain, forward = narrow.denoiser("qwen-image")
    state = plain.state_dict()
    file, _ = write_gguf(tmp_path / "qwen.gguf", state, "Q8_0", "qwen_image", reshapes=False)
    plain.save_config(tmp_path)
    options = {"config": str(tmp_path), "quantization_config": GGUFQuantizationConfig()}
    model, expected = (type(plain).from_single_file(str(file), **options) for _ in range(2))
    phases = {"train": {"unet": {"stream_blocks": 2, "disk_blocks": 2}}}
    placer = Placer({"unet": add_lora(model)}, plan(device, phases=phases), loaders={"unet": file})
    for phase in ("train", "unload", "train"):
        placer.apply(phase)
    add_lora(expected).to(device)
    assert same_bits(gradients_of(model, forward, device), gradients_of(expected, forward, device))
    assert not holds(model.transformer_blocks[1].attn.to_k.weight)
