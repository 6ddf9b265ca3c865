"""Several cards are seen wherever a job asks for them, and a sharded job gets no figure."""

import json

import pytest
from support import ROOT

from placement import Plan
from placement.cli import main

FLUX = (
    "flux_train_network.py --pretrained_model_name_or_path flux1-dev.sft --mixed_precision bf16 "
    "--network_module networks.lora_flux --network_dim 16 --network_train_unet_only"
)
FUSED = "sdxl_train.py --train_data_dir a --optimizer_type adafactor --fused_backward_pass"
TUNER = {"model_family": "flux", "model_type": "full", "validation_disable": True}
WINDOW = {"max_resolution": "1024", "sdxl": True, "LoRA_type": "Standard", "text_encoder_lr": 0}
TOOLKIT = (ROOT / "examples" / "jobs" / "ai-toolkit.yaml").read_text()
ZERO = "distributed_type: DEEPSPEED\nnum_processes: 12\ndeepspeed_config: {zero_stage: 3}"
FOUR = "distributed_type: MULTI_GPU\nnum_processes: 4\ndeepspeed_config: {}"


@pytest.fixture
def write(tmp_path):
    def write(files):
        """The first file is the job. A text alone is the launcher of a script."""
        files = {"train.sh": f"{files} {FLUX}"} if isinstance(files, str) else files
        for name, content in files.items():
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / name).write_text(text)
        return str(tmp_path / next(iter(files)))

    return write


@pytest.mark.parametrize(
    ("files", "processes"),
    [
        ("accelerate launch --multi_gpu --num_processes=2", 2),
        ("accelerate launch --multi_gpu --gpu_ids 0,1,2", 3),
        ("accelerate launch --num_processes 8 --num_machines 2", 4),
        ("CUDA_VISIBLE_DEVICES=0,1 accelerate launch", 2),
        ("CUDA_VISIBLE_DEVICES=0,1 accelerate launch --num_processes 1", 1),
        ("CUDA_VISIBLE_DEVICES=0,1 python", 1),
        ("torchrun --nnodes 2 --nproc-per-node 4", 4),
        ({"a.sh": f"accelerate launch --config_file 4.yaml {FLUX}", "4.yaml": FOUR}, 4),
        ({"a.sh": f"accelerate launch --num_processes 1 {FLUX}", "accelerate.yaml": ZERO}, 1),
        ({"job.yaml": TOOLKIT, "accelerate_config.yaml": FOUR}, 4),
        ({"job.yaml": TOOLKIT, "default_config.yaml": "distributed_type: 'NO'"}, 1),
        ({"config.json": TUNER, "config.env": "export TRAINING_NUM_PROCESSES=3"}, 3),
        ({"saved.json": {**WINDOW, "multi_gpu": True, "num_processes": 2}}, 2),
    ],
)
def test_plain_data_parallel_is_counted(write, files, processes):
    assert (Plan.load(write(files)).workload.processes or 1) == processes


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ("accelerate launch --use_deepspeed", "train.sh:1 asks for DeepSpeed"),
        ("accelerate launch --use_fsdp --num_processes 2", "asks for FSDP"),
        ("accelerate launch --config_file gone/zero3.yaml", "not found, asks for DeepSpeed"),
        ("deepspeed --num_gpus 1", "asks for DeepSpeed"),
        ("accelerate launch --multi_gpu", "not how many"),
        ("torchrun --nproc_per_node $(nvidia-smi -L | wc -l)", "not how many"),
        ({"a.sh": f"python {FLUX} --deepspeed --zero_stage 2"}, "asks for DeepSpeed"),
        ({"a.sh": f"torchrun --nproc_per_node 2 {FUSED}"}, "not sized for 2 cards"),
        ({"a.json": {**WINDOW, "extra_accelerate_launch_args": "--use_fsdp"}}, "asks for FSDP"),
        ({"config.json": {**TUNER, "fsdp_enable": True}}, "asks for FSDP"),
        ({"config.json": {**TUNER, "context_parallel_size": 2}}, "context parallelism"),
        (
            {
                "config.json": TUNER,
                "config.env": "export TRAINING_NUM_PROCESSES=12",
                "accelerate_config.yaml": ZERO,
            },
            "accelerate_config.yaml:1 asks for DeepSpeed",
        ),
    ],
)
def test_what_cannot_be_sized_gets_no_figure(write, capsys, files, cause):
    assert main(["fit", write(files), "--budget=32GB", "--preset", "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert (answer["job"]["fits"], answer["job"]["needs"], answer["preset"]) == (None, None, None)
    assert {size for p in answer["phases"].values() for size in p["memory"].values()} == {None}
    assert any(cause in note for note in answer["notes"])


def test_not_known_is_said_plainly(write, capsys, tmp_path):
    job, copy = write("accelerate launch --use_deepspeed"), tmp_path / "copy.sh"
    assert main(["fit", job, "--budget=12GiB", "--output", str(copy)]) == 1
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert first == "Whether this sd-scripts job fits 12.00 GiB on the device is not known."
    assert second.startswith("The memory is not known:") and not copy.exists()
    main(["plan", job, "--budget=12GiB"])
    assert capsys.readouterr().out.endswith("fits 12.00 GiB on the device is not known.\n")


def test_the_user_may_say_how_many(write, capsys):
    job = write({"a.sh": f"accelerate launch --multi_gpu {FLUX}", "accelerate.yaml": ZERO})
    assert main(["plan", job, "--budget=999GB", "--set", "workload.processes=2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["fits"]
