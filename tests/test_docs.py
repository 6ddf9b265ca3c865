"""Each page of the manual is followed from top to bottom, and must do what it says."""

import logging
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import families
import pytest
import tiny_pipelines
import torch
import train_lora
from accelerate.state import AcceleratorState
from fine_tuning import phases_for
from safetensors.torch import load_file
from support import ROOT, add_lora, devices_of, holds, nbytes, plan, python, same_bits

from placement import Placer
from placement.cli import main
from placement.plan import schema

PAGES = {page.name: page for page in sorted([*ROOT.glob("[CR]*.md"), *ROOT.glob("docs/*.md")])}


def blocks(page, language=r"\w+"):
    return re.findall(rf"```({language})\n(.*?)```", PAGES[page].read_text(), re.S)


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Follows a page beside the sample jobs. It yields the names after each Python block."""
    shutil.copytree(ROOT / "examples" / "jobs", tmp_path / "examples" / "jobs")
    monkeypatch.chdir(tmp_path)

    def run_command(line):
        command, _, target = line.partition(" > ")
        program, *arguments = shlex.split(command, comments=True)
        if program == "cat":
            return 0, Path(*arguments).read_text()
        capsys.readouterr()
        status, output = main(arguments), capsys.readouterr().out
        if target:
            Path(target).write_text(output)
        return status, output

    def run_session(text):
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.M):
            status, output = run_command(command)
            assert status == (1 if "Does not fit" in shown else 0)
            for part in shown.split("...\n"):
                assert " ".join(part.split()) in " ".join(output.split())

    def steps(page, **names):
        for language, code in blocks(page):
            if language == "python":
                exec(code, names)
                yield names
            elif language == "yaml":
                file = Path(re.match(r"# (\S+\.yaml)\n", code)[1])
                file.write_text(code)
                assert run_command(f"placement plan {file}")[0] == 0
            elif language == "console":
                run_session(code)
            elif language == "sh":
                for line in re.findall(r"^placement .*", code, re.M):
                    assert run_command(line)[0] == 0, line

    yield steps
    AcceleratorState._reset_state(True)
    logging.getLogger("placement").setLevel(logging.NOTSET)


def learning(module):
    return {name: p.detach().cpu() for name, p in module.named_parameters() if p.requires_grad}


def test_readme(device, follow):
    tiny_pipelines.flux().save_pretrained("model")
    args = SimpleNamespace(device=device, precision="bf16", resolution=16, text_tokens=8)
    trainer = {
        "add_lora": train_lora.add_lora,
        "encode_image": lambda pipe, image: families.Flux(pipe, args).encode_image(image),
        "encode_caption": lambda pipe, text: families.Flux(pipe, args).encode_caption(text),
        "loss_of": lambda pipe, *batch: families.Flux(pipe, args).loss(*batch, 0),
    }
    data = {"folder": "model", "size": 16, "images": [torch.ones(1, 3, 16, 16)], "captions": ["a"]}
    (names,) = follow("README.md", **trainer, **data)
    learnt = learning(names["pipe"].transformer)
    assert all("lora_" in name for name in learnt) and names["image"].size == (16, 16)
    assert any(tensor.any() for name, tensor in learnt.items() if "lora_B" in name)


def test_the_readmes_script_runs_on_the_simulated_device(sim, tmp_path):
    line = re.search(r"^scripts/simulate (\S+) (.*?) +#", PAGES["README.md"].read_text(), re.M)
    result = python("-m", "simdev", ROOT / line[1], *line[2].split(), "--steps", 2, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "sim:0/" in (tmp_path / "output" / "lora" / "memory.jsonl").read_text()


def test_getting_started_ends_with_the_same_lora_at_every_step_and_on_a_small_card(device, follow):
    loras, samples = [], []

    def collect(names):
        if names.pop("optimizer", None) is not None:
            loras.append(learning(names["pipe"].unet))
            samples.append(names.pop("sample").tobytes())

    for names in follow("getting-started.md"):
        collect(names)
    assert names["findings"] == []
    saved = load_file("my-lora/pytorch_lora_weights.safetensors")
    assert len(saved) == len(loras[0]) and all(tensor.any() for tensor in saved.values())
    # The tiny UNet has fewer blocks than the real one streams.
    small = 'Plan.load("small.yaml", phases={"train": {"unet": {"stream_blocks": 8}}})'
    script = blocks("getting-started.md", "python")[3][1]
    exec(script.replace("placement.fit(plan)", small), names)
    collect(names)
    assert devices_of(names["pipe"].unet) == {device.type, "cpu"}
    assert len(loras) == 4 and all(same_bits(lora, loras[0]) for lora in loras)
    assert len(set(samples)) == 1


def test_on_demand(device, follow):
    pipe = tiny_pipelines.stable_diffusion()
    add_lora(pipe.unet)
    (names,) = follow("on-demand.md", pipe=pipe)
    assert names["image"].size == (32, 32) and devices_of(pipe.vae) == {"cpu"}


def test_fitting(follow):
    (names,) = follow("fitting.md")
    assert names["plan"].workload.apply and not names["plan"].workload.quantize


def test_your_script(device, follow):
    pipe = tiny_pipelines.stable_diffusion()
    placer = Placer(pipe, plan(device, {"train_unet": True}, phases=phases_for("SH", 4)))
    placer.apply("train")
    placer.attach(optimizer := torch.optim.AdamW(placer.trainable_parameters()))
    for parameter in placer.trainable_parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    (names,) = follow("your-script.md", pipe=pipe, placer=placer, optimizer=optimizer)
    resumed = names["optimizer"].state_dict()["state"]
    assert names["optimizer"] is not optimizer
    assert same_bits(resumed, optimizer.state_dict()["state"])


def test_loading(device, follow):
    tiny_pipelines.stable_diffusion().save_pretrained("model")
    sizes = []
    for names in follow("loading.md", folder="model"):
        pipe = names["pipe"]
        assert pipe.unet.device == device and learning(pipe.unet)
        assert not any(map(holds, pipe.text_encoder.parameters()))
        sizes.append(nbytes(pipe.vae))
    assert sizes[0] > 0 and sizes[1] == 0  # Lazily, the VAE has not been needed yet.


def test_debugging(device, follow):
    *_, names = follow("debugging.md", pipe=tiny_pipelines.stable_diffusion())
    assert [(f.kind, f.component) for f in names["findings"] if f.kind != "optimizer"] == [
        ("drift", "unet")
    ]
    listed = set(re.findall(r"`(placement\.\w+(?: [\w ]+)?)`", PAGES["debugging.md"].read_text()))
    of_offloads = {name for name in listed if re.search(r" transformer\.|activations|visit", name)}
    assert names["ranges"] == listed - of_offloads


def test_api(device, follow):
    pipe = tiny_pipelines.stable_diffusion()
    list(follow("api.md", pipe=pipe, device=device))
    assert devices_of(pipe.unet) == {device.type} and devices_of(pipe.vae) == {"cpu"}
    assert pipe.unet.training and learning(pipe.unet) and not learning(pipe.text_encoder)


def test_from_diffusers(device, follow):
    tiny_pipelines.stable_diffusion().save_pretrained("model")
    (names,) = follow("from-diffusers.md", folder="model")
    pipe = names["pipe"]
    stepped = {id(p) for p in names["optimizer"].param_groups[0]["params"]}
    assert stepped == {id(p) for name, p in pipe.unet.named_parameters() if "lora_" in name}
    assert pipe.unet.training and devices_of(pipe.vae) == {device.type}


def test_from_ai_toolkit(device, follow):
    pipe, network = tiny_pipelines.stable_diffusion(), torch.nn.Linear(2, 2).requires_grad_(False)
    list(follow("from-ai-toolkit.md", pipe=pipe, device=device, network=network))
    assert devices_of(pipe.unet) == devices_of(network) == {device.type}
    assert len(learning(network)) == 2 and not learning(pipe.unet)


@pytest.mark.parametrize(
    "page",
    [
        "streaming",
        "full-fine-tunes",
        "presets",
        "command",
        "architecture",
        "models",
        "will-my-job-fit",
    ],
)
def test_the_pages_with_presets_and_commands_alone(follow, page):
    assert blocks(f"{page}.md", "yaml|sh|console") and list(follow(f"{page}.md")) == []


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_key_of_the_schema_is_documented():
    text = PAGES["presets.md"].read_text()
    keys = [*schema.DOCUMENT.fields, *schema.FLAGS.fields, *schema.WORKLOAD.fields]
    assert [key for key in keys if key not in text] == []
