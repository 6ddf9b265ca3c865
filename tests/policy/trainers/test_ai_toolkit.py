import pytest
import yaml

from placement import Plan, PlanError
from placement.cli import main


def job(tmp_path, **sections):
    process = {"type": "sd_trainer", "train": {}, **sections}
    file = tmp_path / "job.yml"
    file.write_text(
        yaml.safe_dump({"job": "extension", "config": {"name": "x", "process": [process]}})
    )
    return file


def test_the_defaults_are_ai_toolkits(tmp_path):
    data = Plan.load(job(tmp_path)).to_dict()
    assert {flag for flag, on in data["flags"].items() if on} == {"train_unet", "cached_latents"}
    assert (data["model"], data["dtypes"]["frozen"]) == ("sd15", "fp32")
    assert data["workload"]["gradient_checkpointing"] and data["workload"]["resolution"] == 512


def test_a_lora_job_says_what_it_used_and_what_it_could_not(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RANK_FOR_JOB", "32")
    file = job(
        tmp_path,
        network={"linear": "${RANK_FOR_JOB}", "conv": 4},
        datasets=[
            {
                "cache_latents_to_disk": True,
                "resolution": [512, 1000],
                "cache_text_embeddings": True,
            }
        ],
        train={
            "dtype": "BF16",
            "optimizer": "automagic",
            "lr": "1e-4",
            "ema_config": {"use_ema": True},
        },
        model={"is_flux": True, "name_or_path": "black-forest-labs/FLUX.1-dev", "quantize": True},
    )
    plan = Plan.load(file)
    assert plan.model == "flux1-dev" and plan.flags.unload_text_encoder and plan.flags.train_lora
    assert (plan.workload.lora_rank, plan.workload.resolution, plan.workload.ema) == (
        32,
        (992, 992),
        True,
    )
    assert plan.workload.quantize == {"unet": "fp8", "text_encoder": "fp8"}
    assert main(["fit", str(file), "--budget", "24GB"]) == 0
    comments = " ".join(capsys.readouterr().out.replace("#", "").split())
    assert "From the job file: model.is_flux" in comments and "network.linear" in comments
    assert (
        "Not accounted for: network.conv" in comments
        and "'automagic' is counted as adamw" in comments
    )


@pytest.mark.parametrize(
    ("sections", "flag", "value"),
    [
        ({"datasets": [{"cache_latents": True}, {}]}, "cached_latents", False),
        ({"datasets": [{"cache_latents": True, "augmentations": [{}]}]}, "cached_latents", False),
        ({"model": {"is_xl": True, "refiner_name_or_path": "r"}}, "train_refiner", True),
        ({"adapter": {"type": "ip"}}, "train_adapter", False),
        ({"adapter": {"train": True}}, "train_adapter", True),
        ({"embedding": {}}, "train_embedding", True),
        ({"embedding": {}}, "train_unet", False),
    ],
)
def test_flags(tmp_path, sections, flag, value):
    assert getattr(Plan.load(job(tmp_path, **sections)).flags, flag) is value


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {"batch_size": 0}}, r"job.yml:\d+: 'workload.batch_size' must be"),
        ({"train": {"dtype": "${NOT_SET_ANYWHERE}"}}, "environment variable 'NOT_SET_ANYWHERE'"),
        ({"train": []}, "train' must be a mapping"),
        ({"datasets": "x"}, "must be a list"),
        ({"model": {"arch": "chroma"}}, "'chroma' needs a name_or_path"),
    ],
)
def test_what_is_wrong_or_missing_is_named(tmp_path, sections, message):
    with pytest.raises(PlanError, match=message):
        Plan.load(job(tmp_path, **sections))


def test_a_job_that_trains_nothing(tmp_path):
    (tmp_path / "job.yaml").write_text("job: generate\nconfig:\n  process: [{type: to_folder}]")
    with pytest.raises(PlanError, match=r"job\.yaml:3: no process has a 'train' section"):
        Plan.load(tmp_path / "job.yaml")
