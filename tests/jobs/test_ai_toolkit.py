import json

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


def lora(tmp_path, arch, train=None, model=None, **sections):
    train = {"dtype": "bf16"} | (train or {})
    model = {"arch": arch} | (model or {})
    return job(tmp_path, network={"linear": 16}, train=train, model=model, **sections)


def dry_run(file, capsys):
    main(["plan", str(file), "--json"])
    return json.loads(capsys.readouterr().out)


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
    assert plan.workload.quantize == {"unet": "fp8", "text_encoder_2": "fp8"}
    assert main(["fit", str(file), "--budget", "24GB"]) == 0
    comments = " ".join(capsys.readouterr().out.replace("#", "").split())
    assert "From the job file: model.is_flux" in comments and "network.linear" in comments
    assert "Not accounted for: train.optimizer ('automagic' is counted as adamw8bit)" in comments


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
        ({"model": {"arch": "hidream"}}, "not one of those that `placement models` lists"),
    ],
)
def test_what_is_wrong_or_missing_is_named(tmp_path, sections, message):
    with pytest.raises(PlanError, match=message):
        Plan.load(job(tmp_path, **sections))


def test_a_job_that_trains_nothing(tmp_path):
    (tmp_path / "job.yaml").write_text("job: generate\nconfig:\n  process: [{type: to_folder}]")
    with pytest.raises(PlanError, match=r"job\.yaml:3: no process has a 'train' section"):
        Plan.load(tmp_path / "job.yaml")


def test_the_bare_process_of_its_ui_is_a_job(tmp_path):
    process = {"type": "diffusion_trainer", "model": {"arch": "sd15"}, "train": {"batch_size": "3"}}
    (tmp_path / "job.json").write_text(json.dumps(process))
    plan = Plan.load(tmp_path / "job.json")
    assert (plan.model, plan.workload.batch_size) == ("sd15", 3)


@pytest.mark.parametrize(
    ("arch", "weights", "family"),
    [
        ("sdxl", "D:\\models\\mine.safetensors", "sdxl"),
        ("wan21", "/elsewhere/Wan2.1-T2V-14B.safetensors", "wan21-t2v-14b"),
        ("wan21:1b", "/elsewhere/mine", "wan21-t2v-1.3b"),
        ("wan22_14b", "ai-toolkit/Wan2.2-T2V-A14B-Diffusers-bf16", "wan22-t2v-a14b"),
    ],
)
def test_the_family_is_known_without_the_weights(tmp_path, arch, weights, family):
    assert Plan.load(lora(tmp_path, arch, model={"name_or_path": weights})).model == family


def test_the_dataset_with_the_largest_batch_of_pixels_decides(tmp_path):
    datasets = [{"resolution": 768}, {"resolution": [256, 512], "batch_size": 4}]
    workload = Plan.load(lora(tmp_path, "flux", datasets=datasets)).workload
    assert (workload.batch_size, workload.resolution) == (4, (512, 512))


def test_control_images_count_for_an_edit_model(tmp_path):
    datasets = [{"control_path_1": "a", "control_path_2": "b"}]
    plan = Plan.load(lora(tmp_path, "qwen_image_edit_plus", datasets=datasets))
    assert plan.workload.control_images == 2


def test_samples_have_their_own_size(tmp_path):
    sample = {"width": 832, "height": 480, "num_frames": 33}
    workload = Plan.load(lora(tmp_path, "wan21", sample=sample, datasets=[{}])).to_dict()[
        "workload"
    ]
    assert (workload["sample_resolution"], workload["sample_frames"]) == ([480, 832], 33)
    assert (workload["resolution"], workload["frames"]) == (512, 1)


def test_with_cached_prompts_the_encoder_and_the_denoiser_sample_in_turn(tmp_path, capsys):
    file = lora(tmp_path, "qwen_image", {"cache_text_embeddings": True}, {"quantize": True})
    sample = dry_run(file, capsys)["phases"]["sample"]
    both = sum(sample["components"][n]["weight_bytes"] for n in ("transformer", "text_encoder"))
    assert sample["components"]["text_encoder"]["device"] == "on_demand"
    assert sample["memory"]["weights"] < both


def test_cached_prompts_leave_the_encoder_out_of_the_samples_peak(tmp_path, capsys):
    model = {"quantize": True, "layer_offloading": True}
    file = lora(tmp_path, "qwen_image", {"cache_text_embeddings": True}, model)
    peaks = {name: p["memory"]["peak"] for name, p in dry_run(file, capsys)["phases"].items()}
    assert peaks["sample"] < peaks["cache_text"]


# In bf16, from the counts of their parameters.
FLUX_BYTES, T5_BYTES, CLIP_BYTES = 2 * 11_901_408_320, 2 * 4_762_310_656, 2 * 123_060_480


@pytest.mark.parametrize(
    ("arch", "low_vram", "peak"),
    [
        ("flux", False, FLUX_BYTES),
        ("flux", True, FLUX_BYTES / 2 + T5_BYTES + CLIP_BYTES),
        ("flux_kontext", True, FLUX_BYTES),
    ],
)
def test_an_older_model_is_on_the_card_before_it_is_quantised(
    tmp_path, capsys, arch, low_vram, peak
):
    file = lora(tmp_path, arch, model={"quantize": True, "low_vram": low_vram})
    assert dry_run(file, capsys)["phases"]["load"]["memory"]["peak"] == pytest.approx(peak, 0.002)


@pytest.mark.parametrize("dropout", [0, 0.05])
def test_caching_captions_changes_the_results_if_they_vary(tmp_path, capsys, dropout):
    datasets = [{"caption_dropout_rate": 0.05, "token_dropout_rate": dropout, "resolution": 1024}]
    main(["fit", str(lora(tmp_path, "chroma", datasets=datasets)), "--budget", "28GB", "--json"])
    lines = {line["key"]: line for line in json.loads(capsys.readouterr().out)["job"]["lines"]}
    assert lines["train.cache_text_embeddings"]["changes_results"] == bool(dropout)


def test_low_vram_lets_wans_experts_take_turns(tmp_path):
    plan = Plan.load(lora(tmp_path, "wan22_14b", model={"low_vram": True}))
    assert plan.to_dict()["phases"]["train"]["unet"] == {"device": "on_demand"}


def test_a_share_of_the_layers_is_that_share_of_the_blocks(tmp_path, capsys):
    shares = {"layer_offloading_transformer_percent": "0.25"}
    file = lora(tmp_path, "qwen_image", model={"layer_offloading": True, **shares})
    components = dry_run(file, capsys)["phases"]["train"]["components"]
    assert components["transformer"]["stream_blocks"] == 15
    assert components["text_encoder"]["stream_blocks"] == components["text_encoder"]["blocks"]


@pytest.mark.parametrize(
    ("arch", "model", "dataset", "note"),
    [
        ("flux", {"layer_offloading": True}, {}, "ai-toolkit ignores it for this model"),
        ("sdxl", {"model_kwargs": {"shiny": 1}}, {}, "model.model_kwargs (shiny)"),
        ("sd15", {}, {"control_path": "a"}, "sized without control images"),
        ("wan21", {}, {"auto_frame_count": True}, "Assumed: clips of 81 frames"),
        ("qwen_image", {"quantize": True, "qtype": "uint3|a.st"}, {}, "'uint3' is counted as nf4"),
    ],
)
def test_what_cannot_be_described_is_listed(tmp_path, capsys, arch, model, dataset, note):
    notes = dry_run(lora(tmp_path, arch, model=model, datasets=[dataset]), capsys)["notes"]
    assert any(note in line for line in notes)
