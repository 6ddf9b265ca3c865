"""Whatever writes a file keeps the old one until the new is whole, and spares the inputs."""

import contextlib
import io
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT

from placement import Placer, Plan, PlanError
from placement.checkpoints.model_folder import ModelSpec
from placement.cli import main
from placement.estimate import cache

RECORD = '{"label": "train", "pid": 1, "allocated": 0, "components": {}}\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A preset that extends another and names a model's folder, and a job with a dataset."""
    monkeypatch.chdir(tmp_path)
    for name in ("sd-scripts.toml", "sd-scripts-dataset.toml"):
        shutil.copy(ROOT / "examples" / "jobs" / name, name)
    Path("model/unet").mkdir(parents=True)
    Path("model/model_index.json").write_text("{}")
    Path("model/unet/config.json").write_text("{}")
    Path("base.html").write_text("extends: sd15-lora  # A preset may have any name.\n")
    Path("run.yaml").write_text("extends: base.html\nmodel: model\n")
    Path("on-a-job.yaml").write_text("extends: sd-scripts.toml\n")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@contextlib.contextmanager
def full_disk():
    """No file can grow past 16 bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def shell(line):
    line = line.replace("placement", f'"{sys.executable}" -m placement')
    return subprocess.run(line, shell=True, capture_output=True, text=True, timeout=120)


def is_refused(capsys, *arguments):
    status = main(list(arguments))
    output, errors = capsys.readouterr()
    return (status, output, errors.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("run.yaml", "model/../run.yaml"),
        ("run.yaml", "base.html"),
        ("run.yaml", "model/model_index.json"),
        ("run.yaml", "model/unet/config.json"),
        ("sd-scripts.toml", "sd-scripts.toml"),
        ("sd-scripts.toml", "sd-scripts-dataset.toml"),
        ("on-a-job.yaml", "sd-scripts-dataset.toml"),
    ],
)
def test_no_input_is_replaced(capsys, source, target, link):
    if link:
        link(target, target := "alias.html")
    before = contents()
    assert is_refused(capsys, "plan", source, "--html", target)
    assert is_refused(capsys, "fit", source, "--budget=12GB", "--html", target)
    with pytest.raises(PlanError, match="was read from it"):
        Plan.load(source, description="changed").save(target)
    assert contents() == before


def test_a_config_in_the_hubs_cache_is_not_replaced(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    blob = Path("hub/models--some--model/blobs/0a1b")
    blob.parent.mkdir(parents=True)
    blob.write_text("{}")
    with pytest.raises(PlanError, match="was read from it"):
        Plan.from_dict({"model": "some/model"}).save(blob)
    assert blob.read_text() == "{}"


def test_a_resumed_run_may_save_the_plan_that_it_loaded():
    Plan().save("saved.yaml")
    Plan.load("saved.yaml").save("saved.yaml")
    assert Path("saved.yaml").read_text() == "{version: 1}\n"


@pytest.mark.parametrize("target", ["sd-scripts.toml", "mistyped.toml", "notes", "alias.html"])
def test_the_page_replaces_only_a_page(capsys, target):
    Path("notes").write_text("mine")
    os.symlink("notes", "alias.html")
    before = contents()
    assert is_refused(capsys, "plan", "--html", target, "--budget", "12GB")
    assert contents() == before


@pytest.mark.parametrize("name", ["page.html", "page"])
def test_a_page_is_replaced_through_a_link_and_keeps_its_mode(name):
    os.symlink(name, "latest")
    assert main(["plan", "sd15-lora", "--html", "latest"]) == 0
    assert Path(name).stat().st_mode == Path("run.yaml").stat().st_mode
    os.chmod(name, 0o640)
    assert main(["plan", "sdxl-lora", "--html", "latest"]) == 0
    assert os.readlink("latest") == name and "sdxl" in Path(name).read_text()
    assert Path(name).stat().st_mode & 0o777 == 0o640


def test_a_failed_write_leaves_the_old_file_and_nothing_else(capsys, monkeypatch):
    monkeypatch.setenv("PLACEMENT_CACHE", "cache")
    main(["plan", "sd15-lora", "--html", "page.html"]), capsys.readouterr()
    Plan().save("saved.yaml")
    before = contents()
    with full_disk():
        assert is_refused(capsys, "plan", "sdxl-lora", "--html", "page.html")
        with pytest.raises(OSError, match=r"too large: 'saved\.yaml'"):
            Plan.load("sdxl-lora").save("saved.yaml")
        cache.store_trace(ModelSpec("diffusers", "AutoencoderKL", {}), "decode", [0] * 100)
    assert contents() == before


@pytest.mark.parametrize("redirection", ["| cat > out", "> out"])
def test_the_page_may_go_to_standard_output(redirection):
    shell(f"placement plan sd15-lora --json --html /dev/stdout {redirection}")
    page, _, rest = Path("out").read_text().partition("</html>")
    assert page.startswith("<!doctype html>") and json.loads(rest)["model"] == "sd15"


@pytest.mark.parametrize(
    "arguments",
    [
        *("plan sd15-lora", "plan sd15-lora --json", "fit sd15-lora --budget 8GB", "presets"),
        *("fit sd-scripts.toml --budget 80GB", "models", "audit log", "audit log --json", "-h"),
    ],
)
def test_every_command_says_when_its_output_cannot_be_written(capsys, arguments):
    Path("log").write_text(RECORD)
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        status = main(arguments.split())
    message = "standard output: cannot be written: No space left on device.\n"
    assert (status, capsys.readouterr().err) == (2, message)


@pytest.mark.parametrize(
    ("line", "lines"),
    [
        ("placement presets > /dev/full", 1),
        ("PYTHONUNBUFFERED=1 placement presets > /dev/full", 1),
        ("ulimit -f 1; PYTHONUNBUFFERED=1 placement presets > out", 1),
        ("placement presets >&-", 1),
        ("placement presets > /dev/full 2>&1", 0),
        ("placement plan no-such-preset 2>&-", 0),
    ],
)
def test_the_process_ends_with_status_2_and_no_traceback(line, lines):
    done = shell(line)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", lines)


def test_a_closed_stream_is_status_2():
    (closed := io.StringIO()).close()
    with contextlib.redirect_stdout(closed):
        assert main(["presets"]) == 2


@pytest.mark.parametrize("name", ["empty.yaml", "empty.json", "empty.toml"])
@pytest.mark.parametrize("content", [b"", b" \r\n\n", b"\xef\xbb\xbf", b"# to do\n"])
def test_an_empty_file_is_refused(capsys, name, content):
    Path(name).write_bytes(content)
    Path("child.yaml").write_text(f"extends: {name}\n")
    for arguments in (["plan", name], ["fit", name, "--budget=8GB"], ["audit", name]):
        assert is_refused(capsys, *arguments)
    with pytest.raises(PlanError, match=f"{name} is empty"):
        Plan.load("child.yaml")


def log_to(path):
    Placer({"vae": torch.nn.Linear(2, 2)}, Plan.from_flags("cpu"), log=path).apply("train")


@pytest.mark.parametrize("name", ["run.yaml", "lora.pt", "metadata.jsonl", "alias.log", "model"])
def test_the_memory_log_is_not_appended_to_another_kind_of_file(name):
    torch.save({"weight": torch.ones(2)}, "lora.pt")
    Path("metadata.jsonl").write_text('{"label": "a fox", "file_name": "1.png"}\n')
    os.symlink("run.yaml", "alias.log")
    before = contents()
    with pytest.raises(PlanError, match=name):
        log_to(name)
    assert contents() == before


@pytest.mark.parametrize(
    ("name", "old"), [("memory", ""), ("memory", RECORD[:-9]), ("train.log", "step 1\n")]
)
def test_a_log_is_continued(name, old):
    Path(name).write_text(old)
    log_to(name), log_to(name)
    text = Path(name).read_text()
    assert text.startswith(old) and text.removeprefix(old).count('"label": "train"') == 2
