import json

import pytest
from planning import notes_of

from placement import Plan, PlanError

STILLS = [{"id": "stills"}, {"id": "captions", "dataset_type": "text_embeds"}]


@pytest.fixture
def load(tmp_path):
    def load(family="flux", backends=STILLS, **options):
        (tmp_path / "multidatabackend.json").write_text(json.dumps(backends))
        job = {"model_family": family, "model_type": "lora", **options}
        (tmp_path / "config.json").write_text(json.dumps(job, indent=2))
        return Plan.load(tmp_path / "config.json")

    return load


@pytest.fixture
def read(load):
    return lambda *args, **options: load(*args, **options).to_dict()


def test_the_defaults_are_simpletuners(read):
    data = read()
    on = {flag for flag, is_on in data["flags"].items() if is_on}
    assert on == {"train_unet", "train_lora", "cached_latents", "unload_text_encoder"}
    assert data["dtypes"] == {"frozen": "bf16", "trainable": "bf16", "vae": "bf16"}
    workload = data["workload"]
    assert (workload["resolution"], workload["batch_size"], workload["lora_rank"]) == (1024, 4, 16)
    assert (workload["optimizer"], workload["sample_resolution"]) == ("adamw_bf16", 256)


def test_keys_with_dashes_and_numbers_in_quotes_read_as_plain_ones(tmp_path, read):
    plain = read(lora_rank=64, gradient_checkpointing=False)
    typed = {
        "--model_family": "FLUX",
        "--model_type": "lora",
        "--lora_rank": "64",
        "--gradient_checkpointing": "false",
        "--data_backend_config": "C:\\jobs\\multidatabackend.json",
    }
    (tmp_path / "config.json").write_text(json.dumps(typed))
    assert Plan.load(tmp_path / "config.json").to_dict() == plain


@pytest.mark.parametrize(
    ("family", "options", "model"),
    [
        ("flux", {"model_flavour": "kontext"}, "flux1-kontext"),
        ("flux2", {}, "flux2-klein-9b"),
        ("sd3", {"pretrained_model_name_or_path": "/m/sd3.5_large.safetensors"}, "sd35-large"),
        ("qwen_image", {"model_flavour": "edit-v2"}, "qwen-image-edit-2509"),
        ("wan", {}, "wan21-t2v-1.3b"),
        ("wan", {"model_flavour": "i2v-14b-2.2-low"}, "wan22-i2v-a14b"),
        ("ltxvideo2", {"model_flavour": "2.3-dev"}, "ltx-2.3"),
    ],
)
def test_the_family_comes_from_the_flavour_or_the_weights(read, family, options, model):
    assert read(family, **options)["model"] == model


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("kolors", {}, "config.json:2: 'kolors' is not one of the models"),
        ("ltxvideo2", {}, "the default flavour of ltxvideo2 is not one"),
        ("sd3", {"pretrained_model_name_or_path": "a.safetensors"}, "sd35-medium, sd35-large"),
        ("flux", {"base_model_precision": "int8"}, "as in int8-quanto"),
        ("flux", {"model_type": "full", "base_model_precision": "int8-quanto"}, "model_type"),
        ("flux", {"ramtorch": True, "musubi_blocks_to_swap": 4}, "Keep one"),
        ("flux", {"resolution_type": "area"}, "1024 means megapixels"),
        ("flux", {"validation_resolution": "1024 by 768"}, "1280x768"),
    ],
)
def test_what_cannot_run_or_cannot_be_told_is_named(read, family, options, message):
    with pytest.raises(PlanError, match=message):
        read(family, **options)


@pytest.mark.parametrize(
    ("dataset", "sizes"),
    [
        ({"resolution": 1.0, "resolution_type": "area"}, (992, 1, 4)),
        ({"resolution": "768", "train_batch_size": 2}, (768, 1, 2)),
        ({"resolution": 2048, "disabled": True}, (256, 1, 4)),
        ({"resolution": 480, "dataset_type": "video"}, (480, 73, 4)),
        ({"resolution": 480, "dataset_type": "video", "video": {"num_frames": 33}}, (480, 33, 4)),
    ],
)
def test_the_dataset_with_the_most_pixels_in_a_batch_gives_the_size(read, dataset, sizes):
    workload = read("wan", [{"resolution": 256}, dataset])["workload"]
    assert (workload["resolution"], workload["frames"], workload["batch_size"]) == sizes


@pytest.mark.parametrize(
    ("family", "options", "streamed"),
    [
        ("qwen_image", {"musubi_blocks_to_swap": 20}, 20),
        ("qwen_image", {"musubi_blocks_to_swap": 99}, 59),
        ("qwen_image", {"ramtorch": True, "ramtorch_transformer_percent": 50}, 30),
        ("qwen_image", {"enable_group_offload": True}, 60),
        # The last 38 of FLUX's 57 blocks are the light ones, with 45% of the weights.
        ("flux", {"musubi_blocks_to_swap": 38}, 25),
    ],
)
def test_each_way_of_offloading_has_its_own_counting(read, family, options, streamed):
    train = read(family, **options)["phases"]["train"]
    assert train["transformer"]["stream_blocks"] == streamed


def test_each_text_encoder_has_a_precision_of_its_own(read):
    data = read(base_model_precision="int8-quanto", text_encoder_2_precision="int4-quanto")
    expected = {"unet": "fp8", "text_encoder": "none", "text_encoder_2": "nf4"}
    assert data["workload"]["quantize"] == expected


def test_the_largest_sample_counts_and_none_is_made_when_they_are_off(read):
    data = read(validation_resolution="512,1280x768")
    assert data["workload"]["sample_resolution"] == [768, 1280]
    assert read(validation_disable=True)["phases"]["sample"] is None


def test_a_run_loads_one_of_wan_22s_experts(read):
    phases = read("wan", model_flavour="i2v-14b-2.2-high", validation_prompt="a boat")["phases"]
    assert {phases[name]["transformer_2"]["device"] for name in ("train", "sample")} == {"released"}


def test_what_a_plan_cannot_describe_is_listed_only_when_it_is_in_use(load):
    options = {"tread_config": {"routes": []}, "use_dora": False, "num_validation_images": 4}
    listed = notes_of(load(**options))
    assert "tread_config" in listed and "num_validation_images" in listed
    assert "use_dora" not in listed and "attention_mechanism" not in listed
