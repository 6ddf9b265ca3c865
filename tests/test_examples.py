import cards
import narrow
import pytest
import tiny_pipelines
import torch
import train_controlnet
import train_lora
import train_textual_inversion
from diffusers import ControlNetModel, DiffusionPipeline
from fine_tuning import phases_for
from PIL import Image
from planning import amended
from safetensors.torch import load_file
from support import ROOT, needs, python, same_bits

import placement
from placement.cli import main
from placement.estimate.result import largest_needs

SHORT = ["--steps", "2", "--sample-steps", "1", "--resolution", "16"]


def lora_in(folder):
    return {file.name: load_file(file) for file in folder.glob("*.safetensors")}


@pytest.mark.parametrize("pipeline", [tiny_pipelines.stable_diffusion, tiny_pipelines.sdxl])
def test_a_lora_from_a_folder_of_images_loads_in_diffusers(device, tmp_path, pipeline):
    needs("diffusers", 0, 36)  # To trace a checkpointed model, for `fit`.
    pipeline().save_pretrained(model := tmp_path / "model")
    Image.new("RGBA", (40, 30), "red").save(tmp_path / "a.PNG")
    (tmp_path / "a.txt").write_text("a red thing", encoding="utf-8-sig")
    paths = ["--model", model, "--images", tmp_path, "--output", output := tmp_path / "output"]
    train_lora.main([*SHORT, *map(str, paths)])
    (lora,) = lora_in(output).values()
    assert all(tensor.any() for tensor in lora.values()) and (output / "sample-2.png").exists()
    assert main(["audit", str(output / "memory.jsonl")]) == 0
    pipe = DiffusionPipeline.from_pretrained(model)
    pipe.load_lora_weights(output)
    assert sum("lora_" in name for name, _ in pipe.unet.named_parameters()) == len(lora)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd35-medium", "qwen-image", "two experts"])
def test_the_one_script_trains_the_other_families(device, tmp_path, capsys, family):
    needs("diffusers", 0, 36)
    if family == "two experts":
        pipe = tiny_pipelines.wan()
    else:
        pipe = narrow.pipeline(family, narrow.modules(narrow.specs(family)))
    pipe.save_pretrained(model := tmp_path / "model")
    options = ["--model", model, "--output", tmp_path, "--steps", 6, "--text-tokens", 40]
    train_lora.main([*SHORT, *map(str, options), "--precision", "fp32"])
    loras = lora_in(tmp_path)
    assert len(loras) == (2 if family == "two experts" else 1)
    for lora in loras.values():
        assert any(tensor.any() for key, tensor in lora.items() if "lora_B" in key)
    assert capsys.readouterr().out.startswith("Saved")  # So `check()` found nothing.


@pytest.mark.slow
def test_the_one_script_runs_on_every_card_that_fit_accepts(sim, tmp_path):
    needs("diffusers", 0, 36)
    runs = cards.at_five_budgets("flux1-dev", tmp_path, "--resolution", 64)
    assert runs[0].plan.to_dict().get("phases") is None and runs[-1].peak < 0.5 * runs[0].peak
    assert len({run.plan for run in runs}) == 5
    exact = [
        run for run in runs if not (run.plan.workload.quantize or run.plan.workload.vae_tiling)
    ]
    assert len(exact) >= 4
    for run in exact:
        assert same_bits(lora_in(run.output), lora_in(runs[0].output))
        assert len({(r.output / "sample-2.png").read_bytes() for r in (run, runs[0])}) == 1


@pytest.mark.slow
def test_a_full_fine_tune_on_a_card_a_third_of_the_size_has_the_same_bits(sim, tmp_path):
    needs("diffusers", 0, 36)
    model = tmp_path / "model"
    narrow.pipeline("flux1-dev", narrow.modules(narrow.specs("flux1-dev"))).save_pretrained(model)
    options = [*SHORT, "--text-tokens", 16, "--full", "--precision", "fp32"]
    roomy = cards.run_on(2**40, model, tmp_path / "roomy", options)
    budget = largest_needs(roomy.result)[0] - roomy.predicted * 2 // 3
    small = cards.run_on(budget, model, tmp_path / "small", options)
    assert small.plan.to_dict()["phases"]["train"]["transformer"]["stream_trainable"]
    file = "transformer/diffusion_pytorch_model.safetensors"
    start, *learnt = (load_file(folder / file) for folder in (model, roomy.output, small.output))
    assert same_bits(*learnt) and small.peak < roomy.peak / 3
    assert not any(torch.equal(start[key], learnt[0][key]) for key in start if "ff.net" in key)


FITTED = {
    "streamed": (["--tiny", "flux"], {"train": {"transformer": {"stream_blocks": 3}}}, {}),
    "nf4": (["--tiny", "flux"], {}, {"quantize": {"transformer": "nf4"}}),
    "sd": (["--precision", "fp32"], {"train": {"text_encoder": {"device": "released"}}}, {}),
    "full in bf16": (
        ["--tiny", "flux", "--full", "--learn-in", "bf16", "--optimizer", "adafactor"],
        phases_for("SH", 3),
        {},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FITTED)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(sim, tmp_path, monkeypatch, kind):
    options, phases, workload = FITTED[kind]
    changes = {"phases": phases, "workload": workload}
    monkeypatch.setattr(placement, "fit", lambda plan, *_: amended(plan, changes))

    def train(folder, steps, *more):
        more = [*more, "--steps", str(steps), "--output", str(tmp_path / folder)]
        train_lora.main([*SHORT, *options, *more])
        return torch.load(tmp_path / folder / "checkpoint.pt", "cpu")["weights"]

    expected, halfway = train("unbroken", 4), train("resumed", 2)
    assert same_bits(train("resumed", 4, "--resume"), expected)
    assert not all(map(torch.equal, halfway, expected))


@pytest.mark.slow
def test_the_lora_example_runs_with_no_accelerator_and_no_warning_of_ours(tmp_path):
    needs("diffusers", 0, 36)
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    result = python(ROOT / "examples" / "train_lora.py", *SHORT, cwd=tmp_path, env=hidden)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Saved") and "placement/" not in result.stderr


@pytest.mark.parametrize("option", [("--resolution", "36"), ("--device", "gpu")])
def test_a_bad_option_is_refused_before_any_work(tmp_path, capsys, option):
    with pytest.raises(SystemExit):
        train_lora.main([*option, "--output", str(tmp_path / "output")])
    assert f"{option[0]}: must be" in capsys.readouterr().err and not any(tmp_path.iterdir())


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


@pytest.mark.slow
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
