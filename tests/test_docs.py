"""The code in the README and the docs runs as it stands, on a tiny pipeline."""

import re
import shlex

import pytest
import tiny_pipelines
import torch
from accelerate.state import AcceleratorState
from support import ROOT

from placement import Plan
from placement.cli import main
from placement.policy.formats import schema

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python(device, tmp_path, code):
    pipe = tiny_pipelines.stable_diffusion()
    pipe.save_pretrained(tmp_path)
    names = {"pipe": pipe, "device": device, "folder": tmp_path, "network": torch.nn.Linear(2, 2)}
    names |= {name: lambda *_: None for name in ("encode_images", "encode_captions", "train_step")}
    try:
        exec(code, scope := names | {"loader": range(2), "torch": torch})
    finally:
        AcceleratorState._reset_state(True)
    assert scope["pipe"].unet.device == device


@pytest.mark.parametrize("code", blocks("yaml"))
def test_presets(tmp_path, code):
    (tmp_path / "plan.yaml").write_text(code)
    assert (
        Plan.load(tmp_path / "plan.yaml").model and main(["plan", str(tmp_path / "plan.yaml")]) == 0
    )


def test_commands():
    lines = [line for block in blocks("sh") for line in block.values[0].splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("placement ")
    ]
    assert len(commands) >= 3 and all(main(command) in (0, 1) for command in commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_key_of_the_schema_is_documented():
    text = (ROOT / "docs" / "presets.md").read_text()
    keys = [*schema.DOCUMENT.fields, *schema.FLAGS.fields, *schema.WORKLOAD.fields]
    assert [key for key in keys if key not in text] == []
