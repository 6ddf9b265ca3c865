"""Each page of the manual is followed from top to bottom, and must do what it says."""

import logging
import re
import runpy
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import families
import pytest
import single_files
import tiny_pipelines
import torch
import train_lora
from accelerate.state import AcceleratorState
from checkpoint_files import write_sparse
from diffusers import StableDiffusionPipeline
from fine_tuning import phases_for
from safetensors.torch import load_file
from support import ROOT, add_lora, devices_of, holds, nbytes, plan, python, same_bits

import placement
from placement import Placer, Plan
from placement.cli import main
from placement.models.families import shipped_families, shipped_specs
from placement.plan import schema
from placement.runtime.modules.build import build

PAGES = {page.name: page for page in sorted([*ROOT.glob("[CR]*.md"), *ROOT.glob("docs/*.md")])}
WRITER = runpy.run_path(str(ROOT / "benchmarks" / "write_page.py"))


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


def dtypes_of(module):
    return {(p.requires_grad, p.dtype) for p in module.parameters()}


@pytest.fixture
def flux_trainer(device, follow):
    """The names that a page leaves to its reader's FLUX script, with a tiny model in `folder`."""
    tiny_pipelines.flux().save_pretrained("model")
    args = SimpleNamespace(device=device, precision="bf16", resolution=16, text_tokens=8)
    return {
        "add_lora": train_lora.add_lora,
        "encode_image": lambda pipe, image: families.Flux(pipe, args).encode_image(image),
        "encode_caption": lambda pipe, text: families.Flux(pipe, args).encode_caption(text),
        "loss_of": lambda pipe, *batch: families.Flux(pipe, args).loss(*batch, 0),
        "folder": "model",
        "size": 16,
        "images": [torch.ones(1, 3, 16, 16)],
        "captions": ["a"],
    }


def test_readme(follow, flux_trainer):
    (names,) = follow("README.md", **flux_trainer)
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


def test_files(follow):
    keys = shipped_families()["flux1-dev"].components
    for file, name, kind in (
        ("flux1-dev-fp8", "transformer", "F8_E4M3"),
        ("clip_l", "text_encoder", "F16"),
        ("t5xxl_fp8_e4m3fn", "text_encoder_2", "F8_E4M3"),
        ("ae", "vae", "F32"),
    ):
        with torch.device("meta"):
            state = single_files.makers_state(build(shipped_specs()[keys[name]]))
        write_sparse(
            Path(f"{file}.safetensors"), {key: (kind, t.shape) for key, t in state.items()}
        )
    (names,) = follow("files.md", add_lora=add_lora)
    sizes = names["placer"].explain().to_dict()["phases"]["train"]["components"]
    assert sizes["transformer"]["weight_bytes"] == pytest.approx(11.9e9, rel=0.02)


def test_offloading(device, follow):
    tiny_pipelines.stable_diffusion().save_pretrained("model")
    pipe = StableDiffusionPipeline.from_pretrained("model")
    add_lora(pipe.unet)
    steps = follow("offloading.md", pipe=pipe, folder="model")

    names = next(steps)  # On demand.
    assert names["image"].size == (32, 32) and devices_of(pipe.vae) == {"cpu"}

    next(steps)  # Released.
    assert not any(map(holds, pipe.text_encoder.parameters())) and nbytes(pipe.vae) > 0

    (names,) = steps  # Loaded when needed, which the VAE has not been.
    pipe = names["pipe"]
    assert pipe.unet.device == device and learning(pipe.unet)
    assert not any(map(holds, pipe.text_encoder.parameters())) and nbytes(pipe.vae) == 0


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


def test_debugging(device, follow):
    *_, names = follow("debugging.md", pipe=tiny_pipelines.stable_diffusion())
    assert [(f.kind, f.component) for f in names["findings"] if f.kind != "optimizer"] == [
        ("drift", "unet")
    ]
    listed = set(re.findall(r"`(placement\.\w+(?: [\w ]+)?)`", PAGES["debugging.md"].read_text()))
    of_offloads = {name for name in listed if re.search(r" transformer\.|activations|visit", name)}
    assert names["ranges"] == listed - of_offloads


def test_reference(device, follow):
    pipe = tiny_pipelines.stable_diffusion()
    list(follow("reference.md", pipe=pipe, device=device))
    assert devices_of(pipe.unet) == {device.type} and devices_of(pipe.vae) == {"cpu"}
    assert pipe.unet.training and learning(pipe.unet) and not learning(pipe.text_encoder)


def on_a_small_card(plan):
    """What `fit` would choose, if the tiny model were large."""
    train = {"text_encoder": {"device": "released"}, "unet": {"stream_blocks": 5}}
    sample = {role: {"device": "on_demand"} for role in ("text_encoder", "unet", "vae")}
    return Plan.from_dict(plan.to_dict() | {"phases": {"train": train, "sample": sample}})


@pytest.mark.parametrize("fit", [placement.fit, on_a_small_card])
def test_porting(device, follow, flux_trainer, monkeypatch, fit):
    monkeypatch.setattr(placement, "fit", fit)
    network, helper = torch.nn.Linear(2, 2).requires_grad_(False), tiny_pipelines.flux()

    def loss_of(transformer, *batch):
        helper.transformer = transformer
        return flux_trainer["loss_of"](helper, *batch)

    own = {"loss_of": loss_of, "device": device, "make_network": lambda transformer: network}
    steps = follow("porting.md", **flux_trainer | own)

    names = next(steps)  # From diffusers.
    transformer = names["pipe"].transformer
    lora = [p for name, p in transformer.named_parameters() if "lora_" in name]
    assert set(map(id, names["optimizer"].param_groups[0]["params"])) == set(map(id, lora))
    assert dtypes_of(transformer) == {(True, torch.float32), (False, torch.bfloat16)}
    saved = load_file("lora/pytorch_lora_weights.safetensors")
    assert len(saved) == len(lora) and all(tensor.any() for tensor in saved.values())
    assert transformer.training and names.pop("image").size == (16, 16)
    assert names["findings"] == []

    (names,) = steps  # From ai-toolkit.
    transformer = names["pipe"].transformer
    assert devices_of(transformer) == devices_of(network) == {device.type}
    assert dtypes_of(transformer) == {(False, torch.bfloat16)} and len(learning(network)) == 2
    assert names["image"].size == (16, 16)


@pytest.mark.parametrize(
    "page", ["full-fine-tunes", "presets", "architecture", "estimates", "time", "will-my-job-fit"]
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


def test_the_readme_lists_every_page():
    table = PAGES["README.md"].read_text().partition("## The manual")[2]
    listed = {Path(path).name for path in re.findall(r"\]\((\S+\.md)\)", table)}
    assert set(PAGES) - listed == {"README.md"}


def test_the_measurements_page_has_a_section_for_each_benchmark():
    sections, page = WRITER["SECTIONS"], PAGES["measurements.md"].read_text()
    found = re.findall(r"<!-- begin (\w+) -->\n(.*?)<!-- end \1 -->", page, re.S)
    assert [name for name, _ in found] == list(sections)
    assert page.count("<!--") == 2 * len(sections)
    for name, text in found:
        assert text.startswith(f"`{sections[name].command}`, on {sections[name].device},")
    scripts = {ROOT / section.script.split()[0] for section in sections.values()}
    assert all(script.is_file() for script in scripts)
    others = {file.stem for file in set(ROOT.glob("benchmarks/*.py")) - scripts}
    assert others == {"harness", "report", "timed_steps", "write_page"}  # That one needs a GPU.


def test_a_benchmark_rewrites_only_its_own_section():
    page = "Method\n<!-- begin a -->\nold\n<!-- end a -->\n<!-- begin b -->\nold\n<!-- end b -->\n"
    assert WRITER["replace_section"](page, "a", r"new \1") == page.replace("old", r"new \1", 1)
    with pytest.raises(SystemExit, match="has no section 'c'"):
        WRITER["replace_section"](page, "c", "new")
