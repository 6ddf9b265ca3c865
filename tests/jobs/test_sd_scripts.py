import json
from pathlib import Path

import pytest
from planning import notes_of

from placement import Plan, PlanError
from placement.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "jobs"
WEIGHTS = "pretrained_model_name_or_path"
COMMON = {"mixed_precision": "bf16", "resolution": "1024,1024", "gradient_checkpointing": True}
FULL_FLUX = {**COMMON, WEIGHTS: "flux1-dev.safetensors", "ae": "ae.sft", "t5xxl": "m/t5.sft"}
FLUX = {**FULL_FLUX, "network_module": "networks.lora_flux", "network_train_unet_only": True}
FULL_SDXL = {**COMMON, WEIGHTS: "D:\\models\\sd_xl_base_1.0.safetensors", "sdpa": True}
SDXL = {**FULL_SDXL, "network_module": "networks.lora"}
SD15 = {**COMMON, WEIGHTS: "v1-5-pruned.ckpt"}
SD3 = {**COMMON, WEIGHTS: "sd3.5_medium.safetensors", "network_module": "networks.lora_sd3"}
FUSED = {"optimizer_type": "Adafactor", "fused_backward_pass": True}
CACHE = "cache_text_encoder_outputs"


@pytest.fixture
def write(tmp_path):
    def write(base, dataset=None, **options):
        if dataset is not None:
            (tmp_path / "data.toml").write_text(dataset)
            options["dataset_config"] = "C:\\kohya\\data.toml"
        lines = [f"{key} = {json.dumps(value)}" for key, value in {**base, **options}.items()]
        (tmp_path / "job.toml").write_text("\n".join(lines))
        return tmp_path / "job.toml"

    return write


@pytest.fixture
def read(write):
    return lambda *args, **options: Plan.load(write(*args, **options)).to_dict()


def output(capsys, *arguments):
    main(list(map(str, arguments)))
    return " ".join(capsys.readouterr().out.replace("#", "").split())


def notes(file):
    return notes_of(Plan.load(file))


@pytest.mark.parametrize("arguments", [[], ["weight_decay=0.01"], ["a=1"] * 5])
def test_advice_replaces_a_list_of_any_length(write, capsys, arguments):
    file = write(FULL_SDXL, optimizer_args=arguments)
    assert 'optimizer_args = ["relative_step=False"' in output(capsys, "fit", file, "--budget=12GB")


def test_images_are_cached_in_batches_of_their_own(write, capsys):
    def peak(**options):
        main(["plan", str(write(FLUX, **options)), "--json"])
        return json.loads(capsys.readouterr().out)["phases"]["cache_latents"]["memory"]["peak"]

    assert peak(train_batch_size=4) == peak() < peak(vae_batch_size=4) / 3


def test_a_checkpoints_own_version_does_not_make_it_sd15(read):
    with pytest.raises(PlanError, match="--model with one of: sd15, sdxl"):
        read({**SDXL, WEIGHTS: "harbourMix_v14.safetensors"})


def test_the_defaults_are_those_of_train_network(read):
    data = read({WEIGHTS: "v1-5.ckpt", "network_module": "networks.lora", "resolution": 512})
    on = {flag for flag, is_on in data["flags"].items() if is_on}
    assert on == {"train_unet", "train_text_encoder", "train_lora"}
    assert data["dtypes"] == {"frozen": "fp32", "trainable": "fp32"}
    workload = data["workload"]
    assert (workload["lora_rank"], workload["batch_size"], workload["optimizer"]) == (4, 1, "adamw")
    assert not workload["gradient_checkpointing"] and data["phases"]["sample"] is None


@pytest.mark.parametrize(
    ("options", "model"),
    [
        (FULL_FLUX, "flux1-dev"),
        ({**FLUX, "model_type": "chroma"}, "chroma"),
        (SD3, "sd35-medium"),
        ({WEIGHTS: "sd3.5_large.safetensors"}, "sd35-large"),
        (SDXL, "sdxl"),
        (SD15, "sd15"),
        ({WEIGHTS: "mine.safetensors", CACHE: True}, "sdxl"),
        ({WEIGHTS: "runwayml/stable-diffusion-v1-5"}, "sd15"),
    ],
)
def test_the_family_comes_from_the_keys_and_the_file_names(read, options, model):
    assert read(options)["model"] == model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({WEIGHTS: "models/mine.safetensors"}, "Add --model with one of: sd15, sdxl"),
        ({**SD3, WEIGHTS: "mine.safetensors"}, "one of: sd35-large, sd35-medium"),
        ({**FLUX, "network_module": "networks.lora_lumina"}, "not one of those"),
        ({**SD15, "v2": True}, "not one of those"),
        ({**FLUX, "blocks_to_swap": 36}, r"job.toml:\d+: .* at most 35"),
        ({**SD3, "blocks_to_swap": 23}, "at most 22"),
        ({**FLUX, "blocks_to_swap": 8, "cpu_offload_checkpointing": True}, "Remove one"),
        ({**FLUX, "mixed_precision": "no", "fp8_base": True}, "needs mixed_precision"),
        ({**FLUX, "full_fp16": True}, 'needs mixed_precision = "fp16"'),
        ({**SDXL, CACHE: True}, "text encoder that learns"),
        ({**FULL_SDXL, "fused_backward_pass": True}, "only with optimizer_type"),
        ({**FULL_SDXL, "cond_emb_dim": 32}, "LLLite"),
        ({**FLUX, "resolution": "1,2,3"}, "a width and a height"),
        ({**FLUX, "network_dim": "many"}, "network_dim' must be a whole number"),
        ({**FLUX, "train_batch_size": 0}, "train_batch_size' must be a whole number"),
    ],
)
def test_what_cannot_run_or_cannot_be_told_is_named(read, options, message):
    with pytest.raises(PlanError, match=message):
        read(options)


@pytest.mark.parametrize(
    ("options", "streamed"),
    [
        ({**FLUX, "blocks_to_swap": 18}, 9 + 18),
        ({**FLUX, "blocks_to_swap": "35"}, 17 + 36),
        ({**FLUX, "split_mode": True}, 9 + 18),
        ({**SD3, "blocks_to_swap": 22}, 22),
        ({**FULL_FLUX, **FUSED, "double_blocks_to_swap": 6, "single_blocks_to_swap": 4}, 4 + 8),
    ],
)
def test_blocks_are_swapped_in_its_own_counting(read, options, streamed):
    transformer = read(options)["phases"]["train"]["transformer"]
    assert transformer["stream_blocks"] == streamed
    assert transformer.get("stream_trainable", False) == ("network_module" not in options)


def test_a_fine_tune_swaps_only_beside_a_fused_step(write):
    file = write(FULL_FLUX, blocks_to_swap=8)
    assert "train" not in Plan.load(file).to_dict()["phases"]
    assert "Not accounted for: blocks_to_swap" in notes(file)


def test_clip_learns_while_t5_is_cached(read):
    data = read(FLUX, network_train_unet_only=False, cache_text_encoder_outputs_to_disk=True)
    assert data["flags"]["train_text_encoder"] and not data["flags"]["unload_text_encoder"]
    assert data["phases"]["train"]["text_encoder_2"] == {"trainable": "none", "device": "cpu"}


@pytest.mark.parametrize(
    ("options", "learns"),
    [
        (SD15, True),
        ({**SD15, "stop_text_encoder_training": -1}, False),
        ({**SD15, "in_json": "captions.json"}, False),
        (FULL_SDXL, False),
        ({**FULL_SDXL, "train_text_encoder": True}, True),
        ({**FULL_FLUX, "train_text_encoder": True}, False),
        ({**FLUX, "model_type": "chroma", "network_train_unet_only": False}, False),
    ],
)
def test_whether_the_text_encoder_learns(read, options, learns):
    assert read(options)["flags"]["train_text_encoder"] is learns


@pytest.mark.parametrize(
    ("options", "quantised"),
    [
        ({"fp8_base": True}, {"unet", "text_encoder"}),
        ({"fp8_base": True, "fp8_base_unet": True}, {"unet"}),
        ({"fp8_base": True, CACHE: True}, {"unet"}),
        ({"fp8_base": True, CACHE: True, "t5xxl": "t5_fp8.sft"}, {"unet", "text_encoder_2"}),
    ],
)
def test_t5_is_cached_in_8_bits_only_from_an_8_bit_file(read, options, quantised):
    assert read(FLUX, **options)["workload"]["quantize"] == dict.fromkeys(quantised, "fp8")


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        (FULL_FLUX, "bf16"),
        (FULL_SDXL, "fp32"),
        ({**FULL_SDXL, "full_bf16": True}, "bf16"),
        ({**SD15, "full_bf16": True}, "fp32"),
        ({**FLUX, "full_bf16": True}, "bf16"),
    ],
)
def test_the_dtype_of_what_learns(read, options, dtype):
    assert read(options)["dtypes"]["trainable"] == dtype


def test_a_dataset_overrides_general_which_overrides_the_job(read):
    general = "[general]\nresolution = [768, 512]\n"
    workload = read(FLUX, f"{general}[[datasets]]", train_batch_size=3)["workload"]
    assert (workload["resolution"], workload["batch_size"]) == ([512, 768], 3)
    two = f"{general}[[datasets]]\n[[datasets]]\nresolution = 512\nbatch_size = 8"
    workload = read(FLUX, two, train_batch_size=3)["workload"]
    assert (workload["resolution"], workload["batch_size"]) == (512, 8)


def test_a_missing_dataset_file_is_named(write):
    text = notes(write(FLUX, dataset_config="gone.toml", resolution=""))
    assert "Assumed: the sizes in gone.toml" in text and "Assumed: images of 1024 pixels" in text


def test_a_dataset_file_alone_asks_for_the_job():
    with pytest.raises(PlanError, match="give the job file"):
        Plan.load(EXAMPLES / "sd-scripts-dataset.toml")


def test_the_guis_empty_values_and_tables_change_nothing(write, read):
    clean = read(FLUX)
    empty = {"vae": "", "network_args": [], "blocks_to_swap": 0, "dataset_config": ""}
    file = write(FLUX, **empty, optimizer_type="", sample_prompts="", network_dropout=0)
    lines = file.read_text().splitlines()
    file.write_text("\r\n".join(["\ufeff[first]", *lines[:4], "[second]", *lines[4:]]))
    assert Plan.load(file).to_dict() == clean


@pytest.mark.parametrize(
    ("name", "text", "size"),
    [
        ("p.txt", "# a --w 2048\na boat\na quay --w 1216 --H 832 --s 20", [832, 1216]),
        ("p.txt", "a boat", 512),
        ("p.toml", "[prompt]\nwidth = 768\n[[prompt.subset]]\nheight = 640", [640, 768]),
        ("p.json", '["a boat --w 640", {"height": 1024}]', [1024, 512]),
    ],
)
def test_the_largest_prompt_gives_the_sample_size(tmp_path, read, name, text, size):
    (tmp_path / name).write_text(text)
    data = read(FLUX, sample_prompts=name, sample_every_n_epochs=1)
    assert data["workload"]["sample_resolution"] == size
    assert read(FLUX, sample_prompts=name, sample_every_n_epochs=0)["phases"]["sample"] is None


def test_what_a_plan_cannot_describe_is_listed(write):
    options = {"network_args": ["block_dims=8", "conv_alpha=1"], "max_token_length": 225}
    text = notes(write(SDXL, **options, blocks_to_swap=4, optimizer_type="PagedLion"))
    for part in ("network_args (block_dims)", "max_token_length", "blocks_to_swap"):
        assert part in text


def test_fit_does_not_cache_what_the_dataset_file_shuffles(write, capsys):
    options = {**FLUX, "cache_latents": True, "shuffle_caption": True}
    advice = output(capsys, "fit", write(options), "--budget", "12GB")
    assert f"{CACHE} = true" in advice and "shuffle_caption = false" in advice
    dataset = "[[datasets]]\n[[datasets.subsets]]\nshuffle_caption = true"
    assert f"{CACHE} = true" not in output(
        capsys, "fit", write(options, dataset), "--budget", "24GB"
    )
