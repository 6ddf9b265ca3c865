import json
from pathlib import Path

import pytest
from planning import notes_of

from placement import Plan, PlanError
from placement.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "jobs"
STILLS = '[[datasets]]\nimage_directory = "a"\n'
CLIPS = '[[datasets]]\nvideo_directory = "a"\n'
EXPERTS = {"task": "t2v-A14B", "dit_high_noise": "high.safetensors"}


@pytest.fixture
def write(tmp_path):
    def write(module, dataset=STILLS, **options):
        (tmp_path / "data.toml").write_text(dataset)
        usual = {"dit": "m/weights.safetensors", "dataset_config": "/far/away/data.toml"}
        usual["network_module"] = module and f"networks.{module}"
        lines = [f"{key} = {json.dumps(value)}" for key, value in {**usual, **options}.items()]
        (tmp_path / "job.toml").write_text("\n".join(lines))
        return tmp_path / "job.toml"

    return write


@pytest.fixture
def read(write):
    return lambda *args, **options: Plan.load(write(*args, **options)).to_dict()


def test_the_defaults_are_musubi_tuners(read):
    data = read("lora_wan")
    on = {flag for flag, is_on in data["flags"].items() if is_on}
    assert on == {"train_unet", "train_lora", "cached_latents", "unload_text_encoder"}
    assert data["model"] == "wan21-t2v-14b"
    assert data["dtypes"] == {"frozen": "bf16", "trainable": "fp32", "vae": "bf16"}
    workload = data["workload"]
    assert (workload["resolution"], workload["frames"], workload["lora_rank"]) == ([544, 960], 1, 4)
    assert not workload["gradient_checkpointing"] and data["phases"]["sample"] is None


@pytest.mark.parametrize(
    ("module", "options", "model"),
    [
        ("lora_wan", {"task": "t2v-1.3B"}, "wan21-t2v-1.3b"),
        ("loha", {"task": "i2v-A14B"}, "wan22-i2v-a14b"),
        ("lora_flux", {}, "flux1-kontext"),
        ("lora_flux_2", {}, "flux2-dev"),
        ("lokr", {"model_version": "klein-base-9b"}, "flux2-klein-9b"),
        ("lora_qwen_image", {}, "qwen-image"),
        ("lora_qwen_image", {"edit_plus": True}, "qwen-image-edit-2509"),
        ("lora_qwen_image", {"model_version": "Edit-2511"}, "qwen-image-edit-2509"),
        ("lora_krea2", {}, "krea2"),
        ("lora_zimage", {"dit": ""}, "z-image"),
        ("", {"dit": "C:\\m\\z_image_bf16.safetensors"}, "z-image"),
    ],
)
def test_the_family_comes_from_the_module_and_its_variant(read, module, options, model):
    assert read(module, **options)["model"] == model


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        ("", {}, "Add --model with one of: qwen-image, qwen-image-edit-2509, z-image"),
        ("lora", {}, "not one of those"),
        ("lora_wan", {"task": "i2v-14B"}, "not one of those"),
        ("", {"task": "t2v-14B"}, "needs a network_module"),
        ("lora_wan", {"fp8_scaled": True}, "needs fp8_base"),
        ("lora_krea2", {"fp8_base": True}, "needs fp8_scaled"),
        ("lora_wan", {**EXPERTS, "offload_inactive_dit": True, "blocks_to_swap": 4}, "Remove one"),
        ("lora_wan", {"dataset": "[general]"}, r"data.toml:1: .*\[\[datasets\]\]"),
        ("lora_wan", {"dataset": f'{CLIPS}target_frames = ["x"]'}, "data.toml:3: .*whole number"),
    ],
)
def test_what_cannot_run_or_cannot_be_told_is_named(read, module, options, message):
    with pytest.raises(PlanError, match=message):
        read(module, **options)


@pytest.mark.parametrize(
    ("module", "options", "most", "streamed"),
    [
        ("lora_wan", {}, 38, 38),
        ("lora_wan", {"task": "t2v-1.3B"}, 28, 28),
        ("lora_qwen_image", {}, 58, 58),
        ("lora_zimage", {}, 28, 28),
        ("lora_flux", {}, 34, 17 + 35),
        ("lora_flux_2", {}, 29, 6 + 44),
        ("lora_flux_2", {"model_version": "klein-4b"}, 13, 3 + 18),
        ("lora_flux_2", {"model_version": "klein-9b"}, 16, 6 + 18),
    ],
)
def test_each_model_has_its_own_counting_and_limit(read, module, options, most, streamed):
    data = read(module, **options, blocks_to_swap=most)
    assert data["phases"]["train"]["transformer"]["stream_blocks"] == streamed
    with pytest.raises(PlanError, match=f"at most {most}"):
        read(module, **options, blocks_to_swap=most + 1)


def test_wan_22_loads_a_second_expert_only_when_it_is_named(read):
    one = read("lora_wan", task="t2v-A14B", blocks_to_swap=20)["phases"]["train"]
    assert one["transformer_2"]["device"] == "released"
    both = read("lora_wan", **EXPERTS, blocks_to_swap=20)["phases"]["train"]
    assert both["transformer"]["stream_blocks"] == both["transformer_2"]["stream_blocks"] == 20
    in_turn = read("lora_wan", **EXPERTS, offload_inactive_dit=True)["phases"]["train"]
    assert in_turn["unet"]["device"] == "on_demand"


@pytest.mark.parametrize(
    ("dataset", "size", "frames"),
    [
        (f"[general]\nresolution = [832, 480]\n{CLIPS}target_frames = [1, 48, 25]", [480, 832], 45),
        (f'{CLIPS}frame_extraction = "full"', [544, 960], 129),
        (f'{CLIPS}frame_extraction = "full"\nmax_frames = 49', [544, 960], 49),
        (f"{STILLS}resolution = 1024\n{CLIPS}resolution = 256\ntarget_frames = [17]", 1024, 1),
    ],
)
def test_the_dataset_with_the_most_tokens_gives_the_size(read, dataset, size, frames):
    workload = read("lora_wan", dataset)["workload"]
    assert (workload["resolution"], workload["frames"]) == (size, frames)


def test_only_an_edit_model_takes_control_images(read):
    dataset = f'{STILLS}control_directory = "b"'
    assert read("lora_flux_2", dataset)["workload"]["control_images"] == 1
    assert "control_images" not in read("lora_qwen_image", dataset)["workload"]


def test_a_missing_dataset_file_is_named(write):
    notes = notes_of(Plan.load(write("lora_wan", dataset_config="gone.toml")))
    assert "Assumed: the sizes in gone.toml" in notes and "Assumed: one clip of 81 frames" in notes


def test_a_dataset_file_alone_asks_for_the_job():
    with pytest.raises(PlanError, match="give the job file"):
        Plan.load(EXAMPLES / "musubi-tuner-dataset.toml")


def test_fp8_and_full_bf16_each_apply_to_one_kind_of_training(read):
    options = {"model_version": "original", "fp8_base": True, "fp8_vl": True, "full_bf16": True}
    lora, full = read("lora_qwen_image", **options), read("", **options)
    assert lora["workload"]["quantize"] == {"unet": "fp8", "text_encoder": "fp8"}
    assert full["workload"]["quantize"] == {"text_encoder": "fp8"}
    assert (lora["dtypes"]["trainable"], full["dtypes"]["trainable"]) == ("fp32", "bf16")


def test_samples_have_the_size_of_their_prompts_and_need_no_text_encoder(tmp_path, read):
    (tmp_path / "p.txt").write_text("a boat\na quay --w 832 --f 33")
    data = read("lora_wan", sample_prompts="p.txt", sample_at_first=True)
    workload = data["workload"]
    assert (workload["sample_resolution"], workload["sample_frames"]) == ([256, 832], 33)
    assert data["phases"]["sample"]["text_encoder"]["device"] == "on_demand"
    assert data["phases"]["decode"]["unet"]["device"] == "accelerator"


def test_fit_trades_the_idle_expert_for_swapped_blocks(write, capsys):
    options = {**EXPERTS, "gradient_checkpointing": True, "offload_inactive_dit": True}
    assert main(["fit", str(write("lora_wan", **options)), "--budget", "24GB"]) == 0
    advice = capsys.readouterr().out
    assert "blocks_to_swap = " in advice and "offload_inactive_dit = false" in advice
