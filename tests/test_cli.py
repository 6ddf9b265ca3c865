import json

import pytest
from support import python

from placement import Plan
from placement.cli import main
from placement.plan.sources import shipped_presets


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def call(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return call


@pytest.mark.parametrize("preset", shipped_presets())
def test_every_preset_is_plain_text_within_80_columns(run, preset):
    status, output, errors = run("plan", preset, "--budget", "900GiB")
    assert (status, errors) == (0, "") and "Fits" in output
    assert "?" not in output.replace("training?", "")  # That one asks about streaming.
    assert output.isascii() and "\x1b" not in output and max(map(len, output.splitlines())) <= 80
    assert preset in run("presets")[1]


def test_one_glance_shows_place_mode_what_learns_and_why(run):
    text = " ".join(run("plan", "sdxl-controlnet")[1].split())
    assert "train GPU train cpu eval cpu eval cpu eval GPU train learns all" in text
    assert "an adapter freezes the UNet" in text and "(train_adapter)" in text


def test_with_no_model_components_are_roles_and_sizes_are_null(run):
    result = json.loads(run("plan", "--train-unet", "--train-lora", "--json")[1])
    train = result["phases"]["train"]
    assert train["components"]["unet"]["trainable"] == "lora" and result["fits"] is None
    assert train["components"]["unet"]["parameters"] is None
    assert {v for phase in result["phases"].values() for v in phase["memory"].values()} == {None}


def test_flags_win_over_set_which_wins_over_the_file(run):
    sets = ["--set", "workload.batch_size=2", "--set", "flags.train_text_encoder=true"]
    sets += ["--set", "flags.cached_latents=true", "--set", "phases.sample=null"]
    status, output, _ = run(
        "plan", "sdxl-lora", "--no-cached-latents", "--no-unload-text-encoder", *sets, "--json"
    )
    result = json.loads(output)
    assert (status, result["workload"]["batch_size"], "sample" in result["phases"]) == (0, 2, False)
    assert result["phases"]["train"]["components"]["vae"]["device"] == "accelerator"


def test_a_plan_that_does_not_fit_exits_1(run):
    status, output, _ = run("plan", "flux-lora", "--budget", "24 GB", "--host-budget", "16gb")
    assert status == 1 and "GB is read as GiB" in output
    assert (
        "over on the device. Largest there: transformer weights" in output
        and "on the host" in output
    )
    assert "placement fit" in output.splitlines()[-1]
    assert "placement fit" not in run("plan", "flux-lora", "--budget", "900GB")[1]


def test_fit_prints_a_preset_that_fits_or_nothing(run, tmp_path):
    budgets = ["--budget", "12GB", "--host-budget", "32GB"]
    status, output, _ = run("fit", "flux-lora", *budgets)
    (tmp_path / "fitted.yaml").write_text(output)
    assert status == 0 and "The trainer must" not in output and "# - Stream" in output
    uncached = run("fit", "flux-lora", "--no-cached-latents", *budgets)[1]
    assert "# - Cache the latents. The trainer must" in uncached
    assert run("plan", tmp_path / "fitted.yaml", *budgets)[0] == 0
    assert (
        json.loads(run("fit", "flux-lora", *budgets, "--json")[1])["preset"]
        == Plan.load(tmp_path / "fitted.yaml").to_dict()
    )
    status, output, errors = run("fit", "flux-lora", "--budget", "2GB")
    assert (status, output) == (1, "") and "smallest budgets" in errors


@pytest.mark.parametrize("name", ["fitted.yaml", "fitted.json"])
def test_fit_writes_the_preset_that_it_prints(run, tmp_path, name):
    status, output, _ = run(
        "fit", "sdxl-lora", "--budget=8GB", "--json", "--output", tmp_path / name
    )
    assert status == 0 and Plan.load(tmp_path / name).to_dict() == json.loads(output)["preset"]
    status, _, errors = run("fit", tmp_path / name, "--budget=7GB", "--output", tmp_path / name)
    assert status == 2 and "not replaced" in errors


def test_users_text_stays_text(run, tmp_path):
    hostile = 'description="[red]x[/red] :smile: \\e[2J\\nmodel: sd15"'
    assert "[red]x[/red] :smile: \\x1b[2J\\nmodel" in run("plan", "sdxl-lora", "--set", hostile)[1]
    (tmp_path / "a.yaml").write_text(run("fit", "sdxl-lora", "--set", hostile, "--budget=9GB")[1])
    assert Plan.load(tmp_path / "a.yaml").model == "sdxl"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan sdxl-lroa", "Did you mean 'sdxl-lora'?"),
        ("plan --train-unte", "unknown flag '--train-unte'. Did you mean '--train-unet'?"),
        ("plan --set workload.batch=2", "--set: unknown key 'batch' in 'workload'. Did you mean"),
        ("plan --train-transformer", "Did you mean '--train-unet'?"),
        ("plan --set flags.train_transformer=true", "Did you mean 'train_unet'?"),
        ("plan --set stream_blocks=8", "Did you mean 'phases.<phase>.<component>.stream_blocks'?"),
        ("plan --set workload", "KEY=VALUE"),
        ("plan --set model=[", "--set:1:"),
        ("plan sdxl-lora --train-embedding", "--train-embedding: train_embedding needs"),
        ("plan --model sdlx", "--model: unknown model 'sdlx'"),
        ("plan --budget 24", "has no unit"),
        ("plan --budget 24GX", "unknown unit 'GX'"),
        ("plan --budget 0GB", "out of range"),
        ("plan --budget=-1GB", "out of range"),
        ("plan --host-budget 1,5GB", "not a size"),
        ("plan --html /no/such/folder/x.html", "No such file"),
        ("plan .", "cannot be read"),
        ("fit sdxl-lora", "needs --card, --budget or"),
        ("fit sdxl-lora --budget 8GB --ouput a.yaml", "Did you mean '--output'?"),
        ("fit sdxl-lora --budget 8GB --output a.toml", "a preset is YAML or JSON"),
        ("plan train.sh", "there is no file 'train.sh'"),
        ("fit --budget 8GB", "names no model"),
        ("audit no-such.log", "cannot be read"),
        ("paln", "invalid choice"),
        ("presets x", "unexpected argument"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(run, arguments, message):
    status, output, errors = run(*arguments.split())
    assert (status, output, errors.count("\n")) == (2, "", 1) and message in errors


@pytest.mark.parametrize("every", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_the_dry_run_imports_no_torch(every):
    script = f"""
import sys
from placement.cli import main
from placement.models.families import shipped_families
from placement.plan.sources import shipped_presets
for preset in list(shipped_presets())[::{every}]:
    assert main(["fit", preset, "--budget", "6GB"]) < 2
for family in shipped_families():
    assert main(["plan", "--model", family, "--train-unet", "--train-lora", "--card=h200"]) < 2
assert not {{"torch", "numpy", "diffusers"}} & set(sys.modules)
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    assert "flux-lora" in python("-m", "placement", "presets").stdout
