"""examples/train_lora.py, unchanged, under both launchers."""

import os
import shutil
import signal
import subprocess
import sys
import time

import launching
import psutil
import pytest
import tiny_pipelines
from diffusers import FluxTransformer2DModel
from safetensors.torch import load_file
from support import ROOT, needs, python, same_bits

pytestmark = pytest.mark.slow


@pytest.fixture
def command(sim, tmp_path):
    needs("diffusers", 0, 36)  # To trace a checkpointed model, for `fit`.
    tiny_pipelines.flux().save_pretrained(tmp_path / "model")

    def command(output, steps, *options):
        sizes = ["--resolution=16", "--text-tokens=8", "--sample-steps=1", "--precision=fp32"]
        paths = [f"--model={tmp_path / 'model'}", f"--output={tmp_path / output}"]
        script = ["-m", "simdev", ROOT / "examples" / "train_lora.py"]
        return [*script, *sizes, *paths, f"--steps={steps}", "--batch-size=6", *options]

    return command


def ended_well(done):
    assert done.returncode == 0, done.stderr[-4000:]


def assert_same_update(found, expected, start):
    """Adam makes a whole step of a gradient that is only rounding, so a few values may differ."""
    error = sum((found[key] - expected[key]).square().sum() for key in expected)
    update = sum((expected[key] - start.get(key, 0)).square().sum() for key in expected)
    assert error < 1e-3 * update


def test_a_lora_under_accelerate_launch_is_that_of_one_process(command, tmp_path):
    ended_well(python(*command("one", 3)))
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    ended_well(python(*launcher, "--main_process_port=0", *command("two", 3)))
    loras = [load_file(tmp_path / n / "pytorch_lora_weights.safetensors") for n in ("two", "one")]
    assert_same_update(*({k: v for k, v in lora.items() if "lora_B" in k} for lora in loras), {})
    assert (tmp_path / "two" / "sample-3.png").exists()


def test_a_sharded_run_that_is_killed_resumes_on_any_number_of_ranks(command, tmp_path):
    def full(output, *options):
        return command(output, 6, "--full", "--parallel=shard", "--save-every=2", *options)

    def learnt(output):
        return FluxTransformer2DModel.from_pretrained(
            tmp_path / output / "transformer"
        ).state_dict()

    ended_well(launching.torchrun(2, *full("unbroken")))
    arguments = [*launching.TORCHRUN, "--standalone", "--nproc-per-node=2", *full("killed")]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=env) as launcher:
        while launcher.poll() is None and not (tmp_path / "killed" / "sample-3.png").exists():
            time.sleep(0.01)
        psutil.Process(launcher.pid).children()[-1].send_signal(signal.SIGKILL)
    assert launcher.returncode and not (tmp_path / "killed" / "transformer").exists()
    for ranks in (2, 3, 1):
        shutil.copytree(tmp_path / "killed", tmp_path / str(ranks))
        ended_well(launching.torchrun(ranks, *full(str(ranks), "--resume")))
    assert same_bits(learnt("2"), learnt("unbroken"))
    for other in ("3", "1"):
        assert_same_update(learnt(other), learnt("unbroken"), learnt("model"))
