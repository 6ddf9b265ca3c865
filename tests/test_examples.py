import pytest
import tiny_pipelines
import torch
import train_controlnet
import train_lora
import train_textual_inversion
from diffusers import ControlNetModel, DiffusionPipeline
from PIL import Image
from safetensors.torch import load_file
from support import ROOT, needs, python, same_bits

from placement.cli import main

SHORT = ["--steps", "2", "--sample-steps", "1", "--resolution", "16"]


@pytest.mark.parametrize("pipeline", [tiny_pipelines.stable_diffusion, tiny_pipelines.sdxl])
def test_the_lora_loads_and_releasing_gives_the_same_bits(device, tmp_path, pipeline):
    needs("diffusers", 0, 37)  # Older ones ignore `dtype=`, and so start the LoRA in fp32.
    pipeline().save_pretrained(model := tmp_path / "model")
    Image.new("RGBA", (40, 30), "red").save(tmp_path / "a.PNG")
    (tmp_path / "a.txt").write_text("a red thing", encoding="utf-8-sig")
    loras = []
    for name, more in (("whole", []), ("lazy", ["--release"])):
        paths = ["--model", model, "--images", tmp_path, "--output", tmp_path / name]
        train_lora.main([*SHORT, *map(str, paths), *more])
        loras.append(load_file(tmp_path / name / "pytorch_lora_weights.safetensors"))
        assert main(["audit", str(tmp_path / name / "memory.jsonl")]) == 0
    assert same_bits(*loras) and any(v.any() for key, v in loras[0].items() if "lora_B" in key)
    assert len({(tmp_path / name / "sample-1.png").read_bytes() for name in ("whole", "lazy")}) == 1
    pipe = DiffusionPipeline.from_pretrained(model)
    pipe.load_lora_weights(tmp_path / "whole")
    assert sum("lora_" in name for name, _ in pipe.unet.named_parameters()) == len(loras[0])


def test_the_lora_example_runs_with_no_accelerator_and_no_warning_of_ours(tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    result = python(ROOT / "examples" / "train_lora.py", *SHORT, cwd=tmp_path, env=hidden)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Saved") and "placement/" not in result.stderr


def test_textual_inversion(device, tmp_path):
    rows = []
    for rate in ("0", "0.01"):  # Each run seeds the new token's row in the same way.
        train_textual_inversion.main([*SHORT, "--output", str(tmp_path), "--learning-rate", rate])
        rows.append(load_file(tmp_path / "learned_embeds.safetensors")["<style>"].clone())
    # Each of Adam's two steps moves a value by up to the learning rate.
    assert 0.01 < (rows[1] - rows[0]).abs().max() < 0.021
    pipe = DiffusionPipeline.from_pretrained(tmp_path / "tiny-model")
    pipe.load_textual_inversion(str(tmp_path / "learned_embeds.safetensors"))
    token = pipe.tokenizer.convert_tokens_to_ids("<style>")
    assert same_bits(pipe.text_encoder.get_input_embeddings().weight[token], rows[1])


def test_controlnet(device, tmp_path):
    train_controlnet.main([*SHORT, "--output", str(tmp_path)])
    controlnet = ControlNetModel.from_pretrained(tmp_path / "controlnet")
    # These start at zero, so only learning can have changed them.
    outputs = [controlnet.controlnet_mid_block, *controlnet.controlnet_down_blocks]
    assert all(layer.weight.any() for layer in outputs)
    # This starts as the UNet's, and gets a gradient only through those, from the second step on.
    unet = DiffusionPipeline.from_pretrained(tmp_path / "tiny-model").unet
    assert 1e-5 < (controlnet.conv_in.weight - unet.conv_in.weight).abs().max() < 2e-4


def test_streamed_flux_under_accelerate_launch_resumes_to_the_same_bits(device, tmp_path):
    import train_flux_streamed
    from accelerate.state import AcceleratorState

    def arguments(folder, steps):
        return [
            *SHORT,
            "--text-tokens",
            "8",
            "--steps",
            str(steps),
            "--output",
            str(tmp_path / folder),
        ]

    for folder, steps in (("straight", 4), ("resumed", 2)):
        train_flux_streamed.main(arguments(folder, steps))
    AcceleratorState._reset_state(True)
    script = tmp_path / "launch.py"
    script.write_text(
        f"import sys, torch, simdev; sys.path.insert(0, {str(ROOT / 'examples')!r})\n"
        "torch.accelerator.is_available() or simdev.register()\n"
        "import train_flux_streamed; train_flux_streamed.main()"
    )
    launcher = ["-m", "accelerate.commands.launch", "--num_processes", "1"]
    result = python(*launcher, script, *arguments("resumed", 4), "--resume")
    assert result.returncode == 0, result.stderr[-4000:]
    loras = [
        torch.load(tmp_path / name / "state" / "lora.pt", "cpu") for name in ("straight", "resumed")
    ]
    assert same_bits(*loras) and (tmp_path / "straight" / "sample-2.png").exists()
