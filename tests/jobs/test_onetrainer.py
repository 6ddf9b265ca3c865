import json

import pytest
from planning import notes_of

from placement import Plan, PlanError
from placement.cli import main
from placement.formats import files
from placement.jobs import known, models

FROZEN = {"train": False}
QWEN = {"model_type": "QWEN", "training_method": "LORA", "text_encoder": FROZEN}
FLUX = {**QWEN, "model_type": "FLUX_DEV_1", "text_encoder_2": FROZEN}
TUNE = {"model_type": "Z_IMAGE", "training_method": "FINE_TUNE", "train_dtype": "BFLOAT_16"}
BF16 = {"weight_dtype": "BFLOAT_16"}
HALF = {"offload_fraction": 0.5}
UNCHECKPOINTED = {**HALF, "gradient_checkpointing": False}
FUSED = {"optimizer": "ADAFACTOR", "fused_back_pass": True}
Z_LORA = {**TUNE, "training_method": "LORA", "transformer": BF16, "text_encoder": BF16}
TWO_CARDS = {"multi_gpu": True, "device_indexes": "0,1"}
OLD_OFFLOAD = {"gradient_checkpointing": "CPU_OFFLOADED", "layer_offload_fraction": 0.5}


@pytest.fixture
def write(tmp_path):
    def write(base, **settings):
        (tmp_path / "job.json").write_text(json.dumps({**base, **settings}, indent=1))
        return tmp_path / "job.json"

    return write


@pytest.fixture
def read(write):
    return lambda base, **settings: Plan.load(write(base, **settings)).to_dict()


@pytest.fixture
def notes(write):
    return lambda base, **settings: notes_of(Plan.load(write(base, **settings)))


@pytest.fixture
def ask(write, capsys):
    def ask(command, card, base, **settings):
        main([command, str(write(base, **settings)), "--budget", card, "--json"])
        return json.loads(capsys.readouterr().out)

    return ask


@pytest.fixture
def advise(ask):
    def advise(card, base, **settings):
        job = ask("fit", card, base, **settings)["job"]
        assert job["fits"]
        return {line["text"] for line in job["lines"]}

    return advise


@pytest.fixture
def offered(write):
    """Each step of each lever, as its edits."""

    def offered(base, **settings):
        path = write(base, **settings)
        job = known.read_job(path, *files.read_file(path), None, models.shipped_facts)
        return [change.data for lever in job.levers for change in lever.steps]

    return offered


def test_the_defaults_are_onetrainers(read):
    data = read({"base_model_name": "stable-diffusion-v1-5/stable-diffusion-v1-5"})
    on = {flag for flag, is_on in data["flags"].items() if is_on}
    assert on == {"train_unet", "train_text_encoder", "cached_latents"}
    assert set(data["dtypes"].values()) == {"fp32"}
    usual = {"resolution": 512, "batch_size": 1, "optimizer": "adamw", "autocast": "fp16"}
    usual |= {"gradient_checkpointing": True, "ema": False, "sample_resolution": 512}
    assert {key: data["workload"][key] for key in usual} == usual
    flux = read(FLUX)["workload"]
    assert (flux["lora_rank"], flux["text_tokens"], flux["sample_resolution"]) == (16, 77, 1024)


def test_the_transformers_file_tells_the_sizes_of_flux_2_apart(read):
    file = {"model_name": "D:\\models\\klein-9b-Q4_K.gguf", "weight_dtype": "GGUF"}
    data = read(QWEN, model_type="FLUX_2", transformer=file)
    assert data["model"] == "flux2-klein-9b"
    assert data["workload"]["quantize"]["transformer"] == "nf4"


@pytest.mark.parametrize(
    ("spelling", "method"), [("FLOAT_8", "fp8"), ("INT_W8A8", "fp8"), ("NFLOAT_4", "nf4")]
)
def test_the_rest_of_a_quantised_part_is_in_the_training_dtype(read, spelling, method):
    data = read(QWEN, transformer={"weight_dtype": spelling}, train_dtype="BFLOAT_16")
    assert data["workload"]["quantize"] == {"transformer": method, "text_encoder": "none"}
    assert (data["dtypes"]["transformer"], data["dtypes"]["trainable"]) == ("bf16", "fp32")


def test_an_encoder_in_8_bits_takes_one_16_bit_copy_of_its_head(write, capsys):
    def activations(weight_type):
        encoder = {**FROZEN, "weight_dtype": weight_type}
        parts = {"text_encoder": encoder, "transformer": BF16, "vae": BF16}
        main(["plan", str(write(QWEN, train_dtype="BFLOAT_16", **parts)), "--json"])
        return json.loads(capsys.readouterr().out)["phases"]["cache_text"]["memory"]["activations"]

    head = 152_064 * 3584  # The vocabulary and the width of Qwen2.5-VL.
    assert activations("FLOAT_8") - activations("BFLOAT_16") == pytest.approx(2 * head, 0.01)


def test_only_an_encoder_that_learns_stays_on_the_card(read):
    train = read(FLUX, text_encoder={})["phases"]["train"]
    assert train["text_encoder"] == {"device": "accelerator", "training": True, "trainable": "lora"}
    assert train["text_encoder_2"]["device"] == "cpu"
    assert read(TUNE, text_encoder={"train": True})["flags"]["unload_text_encoder"]
    omitted = read(FLUX, text_encoder_2={"include": False})["phases"]["cache_text"]
    assert omitted["text_encoder_2"]["device"] == "released"


@pytest.mark.parametrize(("fraction", "ring"), [(0.1, 56), (0.5, 32), (0.8, 13), (1, 2)])
def test_the_card_holds_a_ring_of_the_loaded_blocks_with_spare_room(read, fraction, ring):
    state = read(QWEN, transformer={"offload_fraction": fraction})["phases"]["train"]["transformer"]
    assert 60 - state["stream_blocks"] + 2 == ring


def test_qwen_image_fits_16_gb_in_fp8_with_half_of_it_offloaded(ask):
    job = {**QWEN, "train_dtype": "BFLOAT_16", "batch_size": 2, "resolution": "512"}
    job["transformer"] = {"weight_dtype": "FLOAT_8", **HALF}
    job["text_encoder"] = {"weight_dtype": "FLOAT_8", **FROZEN}
    assert ask("plan", "16GB", job, layer_filter="attn,img_mlp,txt_mlp")["fits"]


def test_fluxs_single_blocks_keep_their_inputs_on_the_card(read, offered):
    offloading = {"activation_offloading": True}
    assert read(QWEN, transformer=offloading)["phases"]["train"]["transformer"]
    assert "train" not in read(FLUX, transformer=offloading)["phases"]
    assert {"transformer.activation_offloading": True} in offered(QWEN)
    assert {"transformer.activation_offloading": True} not in offered(FLUX)


def test_z_images_encoder_has_a_language_head_beside_its_token_table(ask):
    encoder = ask("plan", "24GB", Z_LORA)["phases"]["cache_text"]["components"]["text_encoder"]
    head = 151_936 * 2560  # The vocabulary and the width of Qwen3.
    assert encoder["parameters"] == 4_022_468_096 + head


@pytest.mark.parametrize(
    ("settings", "targets"),
    [
        ({}, "all-linear"),
        ({"layer_filter": "img_mlp, attn.to_q"}, ["net.2", "proj", "to_q"]),
        ({"layer_filter": "attn.to_[kv]$", "layer_filter_regex": True}, ["to_k", "to_v"]),
        ({"layer_filter": "attn.to_[kv]$"}, "all-linear"),
        ({"layer_filter": "attn", "text_encoder": {"train": True}}, "all-linear"),
    ],
)
def test_the_lora_is_on_the_layers_that_the_filter_matches(read, settings, targets):
    expected = read(QWEN)["workload"]["lora_targets"] if targets == "all-linear" else targets
    assert read(QWEN, **settings)["workload"]["lora_targets"] == expected


def test_a_unets_convolutions_get_a_lora_too(ask):
    def learning(**settings):
        sdxl = {**FLUX, "model_type": "STABLE_DIFFUSION_XL_10_BASE", "sample_after_unit": "NEVER"}
        parts = dict.fromkeys(("text_encoder", "text_encoder_2"), FROZEN | BF16)
        train = ask("plan", "24GB", sdxl, unet=BF16, **parts, **settings)["phases"]["train"]
        return train["components"]["unet"]["trainable_parameters"]

    assert learning(layer_filter="conv_in") == 16 * (4 * 3 * 3 + 320)
    assert learning(layer_filter="attentions") < learning()


def test_a_lokr_is_sized_by_its_own_factors(ask):
    def learning(**settings):
        train = ask("plan", "24GB", Z_LORA, peft_type="LOKR", **settings)["phases"]["train"]
        return train["components"]["transformer"]["trainable_parameters"]

    assert learning(lora_rank=4) == learning(lora_rank=128)
    assert learning(lokr_full_matrix=True, lokr_decompose_factor=4) > 50 * learning()


@pytest.mark.parametrize(
    ("base", "settings", "cause"),
    [
        (Z_LORA, {"peft_type": "OFT_2"}, "OFT_2"),
        (Z_LORA, {"peft_type": "LOHA"}, "LOHA"),
        (Z_LORA, {"lora_decompose": True}, "DoRA"),
        (Z_LORA, {"peft_type": "LOKR", "lokr_weight_decompose": True}, "DoRA"),
        (Z_LORA, {"multi_gpu": True}, "device_indexes"),
        (TUNE, {**TWO_CARDS, "optimizer": FUSED}, "several cards"),
    ],
)
def test_what_cannot_be_sized_gets_no_figure(ask, base, settings, cause):
    result = ask("plan", "24GB", base, **settings)
    assert (result["fits"], result["phases"]["train"]["memory"]["peak"]) == (None, None)
    assert any("not known" in note and cause in note for note in result["notes"])


def test_the_cards_are_counted_only_with_multi_gpu(read):
    assert read(QWEN, **TWO_CARDS)["workload"]["processes"] == 2
    assert "processes" not in read(QWEN, device_indexes="0,1")["workload"]


@pytest.mark.parametrize("indexes", ["0", "0,1"])
def test_no_fused_back_pass_is_advised_to_cards_that_reduce_after_backward(offered, indexes):
    cards = {"multi_gpu": True, "device_indexes": indexes, "fused_gradient_reduce": False}
    assert any(edits.get("optimizer.fused_back_pass") for edits in offered(TUNE))
    assert not any(edits.get("optimizer.fused_back_pass") for edits in offered(TUNE, **cards))


def test_adam_8bit_keeps_32_bits_so_adamw_8bit_is_advised(read, offered):
    job = {**QWEN, "optimizer": {"optimizer": "ADAM_8BIT"}}
    assert read(job)["workload"]["optimizer"] == "adamw"
    [edits] = [edits for edits in offered(job) if "optimizer.optimizer" in edits]
    assert edits["optimizer.optimizer"] == "ADAMW_8BIT"
    assert (edits["optimizer.block_wise"], edits["optimizer.weight_decay"]) == (True, 0)


def test_adafactor_inherits_none_of_the_old_optimizers_arguments(offered):
    adam = {"optimizer": "ADAMW", "beta1": 0.9, "eps": 1e-8, "warmup_init": True}
    [edits] = [edits for edits in offered(TUNE, optimizer=adam) if "optimizer.optimizer" in edits]
    reset = [edits[f"optimizer.{name}"] for name in ("beta1", "eps", "warmup_init")]
    assert reset == [None, 1e-30, False]


def test_a_presets_fused_back_pass_is_in_the_optimizers_defaults(read):
    preset = {"optimizer": {"optimizer": "ADAFACTOR"}, "optimizer_defaults": {"ADAFACTOR": FUSED}}
    train = read(TUNE, **preset, transformer=HALF)["phases"]["train"]
    assert train["optimizer"]["step_in_backward"] and train["transformer"]["stream_trainable"]
    assert "train" not in read(TUNE, **preset, gradient_accumulation_steps=2)["phases"]


def test_offloading_takes_none_of_adams_state_off_the_card(read):
    train = read(TUNE, optimizer={"fused_back_pass": True}, transformer=HALF)["phases"]["train"]
    assert train == {"optimizer": {"step_in_backward": True}}


def test_only_the_options_that_the_optimizer_reads_are_listed(notes):
    saved = {"factored": True, "beta1": 0.9}
    assert "state's size" not in notes(QWEN, optimizer=saved)
    assert "optimizer.beta1 (" in notes(QWEN, optimizer={**saved, "optimizer": "ADAFACTOR"})
    assert "window takes optimizer_defaults" in notes(TUNE, optimizer=FUSED)


def test_the_first_files_have_no_version_and_no_sections(read):
    first = {"model_type": "STABLE_DIFFUSION_15", "train_text_encoder": False, "optimizer": "LION"}
    dtypes = {"weight_dtype": "BFLOAT_16", "unet_weight_dtype": "NONE"}
    data = read(first, **dtypes, vae_weight_dtype="FLOAT_32", gradient_checkpointing=False)
    assert (data["dtypes"]["unet"], data["dtypes"]["vae"]) == ("bf16", "fp32")
    assert data["workload"]["optimizer"] == "lion"
    assert not data["flags"]["train_text_encoder"]
    assert not data["workload"]["gradient_checkpointing"]


@pytest.mark.parametrize(("version", "section"), [(5, "prior"), (8, "prior"), (9, "transformer")])
def test_an_older_file_has_one_dtype_and_one_fraction_for_all_parts(read, version, section):
    old = {**QWEN, **OLD_OFFLOAD, "__version": version, section: {"weight_dtype": "NONE"}}
    data = read(old, weight_dtype="BFLOAT_16", dataloader_threads=1)
    train = data["phases"]["train"]
    assert train["transformer"] == {"stream_blocks": 30, "offload_activations": True}
    assert train["text_encoder"]["stream_blocks"] and data["dtypes"]["transformer"] == "bf16"
    assert "train" not in read(old, gradient_checkpointing="ON")["phases"]


def test_old_keys_count_only_in_old_files(read, notes):
    assert "train" not in read(QWEN, **OLD_OFFLOAD)["phases"]
    assert "layer_offload_fraction (OneTrainer reads it only" in notes(QWEN, **OLD_OFFLOAD)
    assert "lora_layers (" in notes({**TUNE, "__version": 7}, lora_layers="attn")
    assert "lora_layers" not in notes({**TUNE, "__version": 8}, lora_layers="attn")


@pytest.mark.parametrize(
    ("base", "settings", "message"),
    [
        (QWEN, {"model_type": "FLUX_2"}, "Add --model with one of: flux2-dev"),
        (QWEN, {"model_type": "SANA"}, "not one of those"),
        (QWEN, {"training_method": "EMBEDDING"}, "trains no embedding"),
        (QWEN, {"training_method": "FINE_TUNE_VAE"}, "cannot be sized"),
        (QWEN, {"train_dtype": "BFLOAT16"}, "unknown train_dtype .* BFLOAT_16"),
        (QWEN, {"transformer": {"offload_fraction": 50}}, "from 0 to 1"),
        (QWEN, {"transformer": UNCHECKPOINTED}, "only what it checkpoints"),
        (FLUX, {"transformer": UNCHECKPOINTED, "training_method": "EMBEDDING"}, "it checkpoints"),
        (QWEN, {"layer_filter": "(attn", "layer_filter_regex": True}, "regular expression"),
        (TUNE, {**TWO_CARDS, "fused_gradient_reduce": False, "optimizer": FUSED}, "multi_gpu"),
        (QWEN, {"text_encoder": HALF}, "Set dataloader_threads to 1"),
        (FLUX, {"text_encoder": HALF}, "Set dataloader_threads to 1"),
        (TUNE, {"transformer": {"weight_dtype": "FLOAT_8"}}, "cannot learn"),
        (TUNE, {"transformer": HALF}, "fused_back_pass"),
        (TUNE, {"transformer": HALF, "optimizer": {**FUSED, "optimizer": "LION"}}, "fused_back"),
        (TUNE, {"text_encoder": HALF, "dataloader_threads": 1}, "fused_back_pass"),
        (TUNE, {"model_type": "STABLE_DIFFUSION_15", "unet": HALF}, "fused_back_pass"),
        (TUNE, {"optimizer": {"fused_back_pass": True, "fused": True}}, "with optimizer.fused"),
        (
            {**TUNE, "transformer": HALF, "optimizer": FUSED},
            {"gradient_accumulation_steps": 2},
            "Set gradient_accumulation_steps to 1",
        ),
    ],
)
def test_what_cannot_run_or_cannot_be_told_is_named(read, base, settings, message):
    with pytest.raises(PlanError, match=message):
        read(base, **settings)


def test_the_largest_size_in_use_is_rounded_to_a_bucket(read):
    assert read(QWEN, resolution="512, 1000")["workload"]["resolution"] == 1024
    own = {"image": {"enable_resolution_override": True, "resolution_override": "1280x768"}}
    assert read(QWEN, concepts=[{}, own])["workload"]["resolution"] == [768, 1280]
    assert read(QWEN, concepts=[{}, {**own, "enabled": False}])["workload"]["resolution"] == 512


def test_samples_take_their_size_from_the_list_or_its_file(tmp_path, read):
    (tmp_path / "samples.json").write_text('[{"width": 720}, {"width": 4096, "enabled": false}]')
    assert read(QWEN)["workload"]["sample_resolution"] == [1024, 704]
    sd35 = read(QWEN, model_type="STABLE_DIFFUSION_35", base_model_name="sd3.5_large.safetensors")
    assert sd35["workload"]["sample_resolution"] == [1024, 720]
    assert read(QWEN, samples=[{}])["workload"]["sample_resolution"] == 512
    assert read(QWEN, samples=[])["phases"]["sample"] is None
    assert read(QWEN, sample_after_unit="NEVER")["phases"]["sample"] is None


def test_sampling_brings_one_part_at_a_time_and_leaves_the_optimizer(read):
    sample = read(QWEN, ema="CPU")["phases"]["sample"]
    assert {sample[role]["device"] for role in ("text_encoder", "unet", "vae")} == {"on_demand"}
    assert (sample["optimizer"]["device"], sample["ema"]["device"]) == ("accelerator", "cpu")


def test_fit_turns_off_what_cannot_go_with_a_fused_back_pass(advise):
    saved = {"optimizer": "ADAMW", "fused": True}
    job = {**TUNE, "optimizer": saved, "optimizer_defaults": {"ADAMW": saved}}
    lines = advise("48GB", job, transformer=BF16, text_encoder=BF16)
    for section in ("optimizer", "optimizer_defaults.ADAMW"):
        assert {f"{section}.fused_back_pass: true", f"{section}.fused: false"} <= lines


def test_fit_offloads_a_fine_tune_with_adafactor_which_the_window_keeps(advise):
    lines = advise("12GB", TUNE, transformer=BF16, text_encoder=BF16)
    assert any(line.startswith("transformer.offload_fraction") for line in lines)
    for section in ("optimizer", "optimizer_defaults.ADAFACTOR"):
        assert {f'{section}.optimizer: "ADAFACTOR"', f"{section}.fused_back_pass: true"} <= lines
