"""Writing small jobs of other trainers, and asking the command about them."""

import contextlib
import io
import json

import tomlkit
import yaml

from placement.cli import main
from placement.units import GIB


def kohya_job(folder, options, size=1024, frames=1, batch=1, prompt=None):
    """A job of sd-scripts or musubi-tuner, with its dataset's file and any sample's."""
    dataset = {"resolution": size, "batch_size": batch}
    if "dit" not in options:
        dataset["subsets"] = [{"image_dir": "images"}]
    elif frames > 1:
        dataset |= {"video_directory": "clips", "target_frames": [frames]}
    else:
        dataset["image_directory"] = "images"
    (folder / "data.toml").write_text(tomlkit.dumps({"datasets": [dataset]}))
    options = {"dataset_config": "data.toml", **options}
    if prompt:
        (folder / "prompts.txt").write_text(prompt)
        options |= {"sample_prompts": "prompts.txt", "sample_every_n_steps": 2}
    (folder / "job.toml").write_text(tomlkit.dumps(options))
    return folder / "job.toml"


def toolkit_job(folder, model, train=None, network=None, size=1024, samples=False):
    usual = {"dtype": "bf16", "optimizer": "adamw8bit", "disable_sampling": not samples}
    process = {
        "type": "sd_trainer",
        "model": model,
        "network": network or {"type": "lora", "linear": 16},
        "datasets": [{"folder_path": "images", "resolution": [size], "cache_latents": True}],
        "train": usual | (train or {}),
        "sample": {"width": 1024, "height": 1024},
    }
    job = {"job": "extension", "config": {"name": "mine", "process": [process]}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def ask(command, job, *arguments):
    """The command's JSON. It must come from the shipped tables, so nothing may be traced."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        main([command, str(job), "--json", *arguments])
    assert not err.getvalue(), err.getvalue()
    return json.loads(out.getvalue())


def gib(answer, phase, figure="peak"):
    return answer["phases"][phase]["memory"][figure] / GIB


def advice(job, budget, *arguments):
    """Whether the job can be made to fit, and with which values."""
    answer = ask("fit", job, "--budget", budget, *arguments)["job"]
    return answer["fits"], {line["key"]: line["value"] for line in answer["lines"]}
