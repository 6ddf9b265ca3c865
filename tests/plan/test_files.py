"""Preset files as people save them, and as they get them wrong."""

import json
import sysconfig
from pathlib import Path

import pytest
import yaml
from support import ROOT, python

from placement import Plan, PlanError

STORED = Path(__file__).with_name("version-1") / "every-key.yaml"
CLEAN = STORED.read_text(encoding="utf-8")


def test_a_version_1_file_opens_whole():
    written = yaml.safe_load(CLEAN)
    del written["extends"]
    assert Plan.load(STORED).to_dict() == written


def spelt(*pairs):
    text = CLEAN
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text.encode()


VARIANTS = {
    "bom.yaml": CLEAN.encode("utf-8-sig"),
    "utf16.yaml": CLEAN.encode("utf-16"),
    "crlf.yml": spelt(("\n", "\r\n")),
    "booleans.yaml": spelt(("ema: true", "ema: 'Yes'"), ("true", "True"), ("false", "no")),
    "dtypes.yaml": spelt(
        ("frozen: bf16", "frozen: BF16"), ("bf16", "bfloat16"), ("fp32", "torch.float32")
    ),
    "size.yaml": spelt(("[768, 1024]", "1024x768")),
    "quoted.yaml": spelt(("rank: 8", "rank: '8'"), ("size: 2", "size: 2.0"), ("77", "077")),
    "case.YAML": spelt(("cuda:1", "CUDA:1"), ("workload", "Workload"), ("adamw8bit", "AdamW8bit")),
    "with spaces é.yaml": CLEAN.encode(),
    "tabs.json": json.dumps(yaml.safe_load(CLEAN), indent="\t").encode("utf-8-sig"),
    "anchors.yaml": spelt(("{device: cpu}", "{<<: &host {device: cpu}}")),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_clean_files_plan(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / name).write_bytes(VARIANTS[name])
    assert Plan.load(f"~/{name}") == Plan.load(STORED)


@pytest.mark.parametrize("name", ["run.json", "run.yaml"])
def test_an_emoji_in_a_name_survives_saving(tmp_path, name):
    plan = Plan.from_dict(
        {"description": "🎨", "phases": {"preview 🎨": {"🐱": {"device": "cpu"}}}}
    )
    plan.save(tmp_path / name)
    assert Plan.load(tmp_path / name) == plan


def test_presets_are_found_by_a_python_that_was_started_in_the_clone():
    # With -S the editable install is not seen, as if the package had been installed plainly.
    code = "from placement import Plan; print(Plan.load('sd15-lora').model)"
    done = python("-S", "-c", code, cwd=ROOT, env={"PYTHONPATH": sysconfig.get_path("purelib")})
    assert done.stdout == "sd15\n", done.stderr


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
MISTAKES = [
    ("model: sdxl\nflgas: {}", ":2: unknown key 'flgas'. Did you mean 'flags'?"),
    ("batch_size: 2", ":1: unknown key 'batch_size'. Did you mean 'workload.batch_size'?"),
    (
        "flags:\n  train_unte: true",
        ":2: unknown flag 'train_unte' in 'flags'. Did you mean 'train_unet'?",
    ),
    ("flags: {train_decorator: true}", ":1: unknown flag 'train_decorator'"),
    (
        "phases:\n  train:\n    text_encodr: {}",
        ":3: unknown component 'text_encodr' in phase 'train'. Did you mean 'text_encoder'?",
    ),
    ("phases:\n  smaple: null", ":2: unknown phase 'smaple'. Did you mean 'sample'?"),
    ("phases: {train: null}", ":1: 'train' cannot be removed"),
    ("phases: {a: {optimizer: {training: true}}}", ":1: unknown key 'training'"),
    ("phases: {a: {unet: {trainable: lroa}}}", "unknown selector 'lroa'. Did you mean 'lora'?"),
    ("phases: {a: {unet: {trainable: all, requires_grad: true}}}", "has both 'trainable'"),
    ("\nextends: sdxl-lroa", ":2: unknown preset 'sdxl-lroa'. Did you mean 'sdxl-lora'?"),
    ("extends: run.yaml", ":1: 'extends' goes round in a cycle: run.yaml -> run.yaml."),
    ("extends: gone.yaml", ":1: there is no file"),
    ("dtypes: {frozen: bf61}", "unknown dtype 'bf61'. Did you mean 'bf16'?"),
    ("device: gpu", ":1: unknown device 'gpu'. Use 'auto' for whichever GPU there is, or torch's"),
    ("phases: {a: {vae: {device: 'GPU:0'}}}", "Use 'accelerator' for whichever GPU there is"),
    ('\ndescription: "\\UFFFFFFFF"', ":2: this \\U escape is no character"),
    ('description: "\\U00110000"', ":1: this \\U escape is no character"),
    (f"a: &a {'x' * 150_000}\nb: [{'*a,' * 19_000}]", "past the limit of 1,048,576 characters"),
    (f"a: &a {{? {'x' * 150_000} : 1}}\nb: [{'*a,' * 9_000}]", "limit of 1,048,576 characters"),
    ("device: cdua:0", ":1: unknown device 'cdua:0'. Did you mean 'cuda'?"),
    (
        "workload: {batch_size: 0}",
        "'workload.batch_size' must be a whole number from 1 to 4096, not 0.",
    ),
    ("workload: {batch_size: true}", "must be a whole number"),
    ("workload: {resolution: [1, 2, 3]}", "one number or [height, width]"),
    ("workload: {optimizer: adamx}", "unknown optimizer 'adamx'. Did you mean 'adamw'?"),
    ("flags: [train_unet]", "'flags' must be a mapping"),
    ("- a", "As a preset, line 1: a preset must be a mapping"),
    ("name: x\nsteps: 1\nlr: 2", "unknown format. It is not a preset, nor a job for any of ai-"),
    ("model: a\nmodel: b", ":2: duplicate key 'model'"),
    ("model: a\nModel: b", ":2: duplicate key 'Model'"),
    ("shiny: 1\nversion: 2", ":2: version 2 is newer"),
    ("flags:\n\ttrain_unet: true", ":2: YAML does not allow a tab here"),
    ("model: [", ":1: while parsing"),
    ("model: !!python/object/apply:os.getcwd []", "a preset is data"),
    ("flags:\n  unload_text_encoder: true\n  train_embedding: true", ":3: train_embedding needs"),
    ("flags: {train_lora: true}", ":1: train_lora has nowhere to learn"),
    ("\ndescription: café x".encode("cp1252"), ":2: not UTF-8 text"),
    ("\n\nmodel: a\x01", ":3: a control character"),
    pytest.param("a: " + "[" * 5000, "nested deeper than the limit of 32", id="deep"),
    pytest.param(LAUGHS, "expands past the limit", id="aliases"),
    pytest.param("a: &a [*a]", "expands past the limit", id="recursive"),
    pytest.param("#" * 300_000, "larger than the limit of 256 KiB", id="large"),
    pytest.param("version: " + "9" * 5000, "not a valid int", id="digits"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=lambda value: repr(value[:40]))
def test_a_mistake_gets_one_line_with_the_file_and_the_cause(tmp_path, content, message):
    file = tmp_path / "run.yaml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(PlanError) as caught:
        Plan.load(file)
    text = str(caught.value)
    assert text.startswith(str(file)) and message in text and "\n" not in text


def test_a_heading_with_nothing_under_it_changes_nothing(tmp_path):
    text = "$schema: s.json\nextends: sdxl-lora\nworkload:\n  # ema: true\ndtypes:\n"
    (tmp_path / "run.yaml").write_text(text)
    assert Plan.load(tmp_path / "run.yaml") == Plan.load("sdxl-lora")
