import json

import pytest
from planning import notes_of

from placement import Plan, PlanError
from placement.cli import main
from placement.estimate.catalog import Model
from placement.formats import files
from placement.jobs import known, models
from placement.models.trace_settings import Trace, Usage

GIB = 1 << 30
LYCORIS = {"lora_type": "lycoris"}
STILLS = [{"id": "stills"}, {"id": "captions", "dataset_type": "text_embeds"}]


@pytest.fixture
def write(tmp_path):
    def write(family="flux", backends=STILLS, **options):
        (tmp_path / "multidatabackend.json").write_text(json.dumps(backends))
        job = {"model_family": family, "model_type": "lora", **options}
        (tmp_path / "config.json").write_text(json.dumps(job, indent=2))
        return tmp_path / "config.json"

    return write


@pytest.fixture
def load(write):
    return lambda *args, **options: Plan.load(write(*args, **options))


@pytest.fixture
def plan(write, capsys, monkeypatch):
    """A call that the shipped tables lack takes no memory here, so that nothing is traced."""
    monkeypatch.setattr(Model, "_direct", lambda *_: Trace(Usage(0), Usage(0)))

    def plan(*args, **options):
        main(["plan", str(write(*args, train_batch_size=1, **options)), "--json"])
        return json.loads(capsys.readouterr().out)

    return plan


@pytest.fixture
def memory(plan):
    return lambda phase, *args, **options: plan(*args, **options)["phases"][phase]["memory"]


@pytest.fixture
def offered(write):
    """Each step of each lever, as its edits."""

    def offered(*args, **options):
        path = write(*args, **options)
        job = known.read_job(path, *files.read_file(path), None, models.shipped_facts)
        return [change.data for lever in job.levers for change in lever.steps]

    return offered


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
        ("qwen_image", {"ramtorch": True, "ramtorch_transformer_percent": 50}, 30),
        ("qwen_image", {"enable_group_offload": True}, 60),
        # The first 19 of FLUX's 57 blocks have 54% of its linear layers.
        ("flux", {"ramtorch": True, "ramtorch_transformer_percent": 55}, 19),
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
    options = {"tread_config": {"routes": []}, "control": False, "num_validation_images": 4}
    listed = notes_of(load(**options))
    assert "tread_config" in listed and "num_validation_images" in listed
    assert "control" not in listed and "attention_mechanism" not in listed


@pytest.mark.parametrize(("family", "why"), [("flux", "saves nothing"), ("z_image", "crashes")])
def test_block_swap_is_not_counted_and_ramtorch_is_advised_in_its_place(load, offered, family, why):
    swapping = load(family, musubi_blocks_to_swap=20)
    assert "train" not in swapping.to_dict()["phases"] and why in notes_of(swapping)
    steps = offered(family, musubi_blocks_to_swap=20)
    assert {edits["musubi_blocks_to_swap"] for edits in steps if "ramtorch" in edits} == {0}
    assert not any(edits.get("musubi_blocks_to_swap") for edits in steps)


def test_the_whole_model_comes_to_the_card_unless_it_is_quantised_in_ram(memory, offered):
    int8 = {"base_model_precision": "int8-quanto"}
    assert memory("load", **int8)["peak"] > 22 * GIB
    assert {"quantize_via": "cpu"} in offered(**int8)
    in_ram = memory("load", **int8, quantize_via="cpu")
    assert (in_ram["peak"], round(in_ram["host"] / GIB)) == (0, 11)


def test_an_encoders_precision_makes_ramtorch_quantise_in_ram_too(offered):
    steps = offered(text_encoder_2_precision="int8-quanto")
    assert {edits.get("quantize_via") for edits in steps if "ramtorch" in edits} == {"cpu"}


def test_images_are_cached_four_at_a_time_beside_the_text_encoders(memory, offered):
    four, one = memory("cache_latents"), memory("cache_latents", vae_batch_size=1)
    assert four["weights"] > 9 * GIB
    assert four["activations"] == pytest.approx(4 * one["activations"], 0.05)
    assert {"vae_batch_size": 1} in offered()
    assert memory("cache_latents", backends=[{"vae_batch_size": 1}]) == one


def test_ramtorch_strands_some_of_its_layers_on_the_card(memory):
    train = memory("train", "z_image", ramtorch=True, lora_dropout=0)
    assert train["weights"] < GIB and train["activations"] > 3.69 * GIB


def test_an_encoder_in_ramtorch_copies_its_head_and_keeps_its_ram(plan):
    options = {"ramtorch": True, "ramtorch_text_encoder": True, "ramtorch_transformer_percent": 0}
    phases = plan("z_image", **options)["phases"]
    assert phases["cache_text"]["memory"]["peak"] > 4.5 * GIB
    assert phases["train"]["memory"]["host"] > 10 * GIB


def test_z_images_encoder_gets_a_head_of_its_own_once_it_is_quantised(memory):
    assert memory("cache_text", "z_image", text_encoder_1_precision="int8-quanto")["peak"] > 5 * GIB


def test_the_text_encoders_take_no_ram_in_training(memory):
    assert memory("train")["host"] < GIB


def test_a_sample_is_decoded_beside_the_denoiser(memory):
    assert memory("decode")["weights"] > 22 * GIB


@pytest.mark.parametrize("options", [LYCORIS, {"use_dora": True}, {"peft_lora_mode": "singlora"}])
def test_an_adapter_that_is_not_sized_gets_no_figure(memory, options):
    assert memory("train", **options)["peak"] is None


def test_lycoris_is_sized_from_its_own_file(tmp_path, plan):
    def train(**lycoris):
        (tmp_path / "lycoris_config.json").write_text(json.dumps(lycoris))
        return plan(**LYCORIS)["phases"]["train"]

    def learning(**preset):
        lokr = train(algo="lokr", factor=16, full_matrix=True, apply_preset=preset)
        return lokr["components"]["transformer"]["trainable_parameters"]

    attention = {"target_module": ["Attention"]}
    layers = 19 * 8 + 38 * 3
    assert learning(**attention) == layers * (16**2 + 192**2) < learning()
    finer = {"Attention": {"factor": 8}}
    assert learning(**attention, module_algo_map=finer) == layers * (8**2 + 384**2)
    assert train(algo="boft")["memory"]["peak"] is None
    mixed = {"module_algo_map": {"Attention": {"algo": "full"}}}
    assert train(algo="lokr", apply_preset=mixed)["memory"]["peak"] is None


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"base_model_precision": "nf4-bnb"}, "enable_group_offload"),
        ({"optimizer": "torch-adamw", "optimizer_config": "amsgrad=True"}, "optimizer"),
    ],
)
def test_what_would_crash_is_not_advised(offered, options, key):
    assert not any(key in edits for edits in offered(**options))
