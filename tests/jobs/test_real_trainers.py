"""What the real trainers were seen to do. Each figure is from a run on the null CUDA device."""

import itertools

import pytest
from job_files import advice, ask, gib, kohya_job, toolkit_job

from placement import Plan, PlanError
from placement.estimate.catalog import Model
from placement.units import GIB

USUAL = {"mixed_precision": "bf16", "sdpa": True, "gradient_checkpointing": True}
USUAL |= {"optimizer_type": "adamw8bit", "network_dim": 16}
WAN = USUAL | {"dit": "wan.safetensors", "network_module": "networks.lora_wan", "task": "t2v-14B"}
KREA = USUAL | {"dit": "raw.safetensors", "network_module": "networks.lora_krea2"}
KREA |= {"fp8_base": True, "fp8_scaled": True}
KONTEXT = USUAL | {"dit": "kontext.safetensors", "network_module": "networks.lora_flux"}
QWEN = USUAL | {"dit": "qwen.safetensors", "network_module": "networks.lora_qwen_image"}
SDXL = USUAL | {"pretrained_model_name_or_path": "sd_xl_base_1.0.safetensors"}
SDXL_LORA = SDXL | {"network_module": "networks.lora", "cache_latents": True}
FLUX = USUAL | {"pretrained_model_name_or_path": "flux1-dev.safetensors", "ae": "ae.safetensors"}
FLUX |= {"network_module": "networks.lora_flux", "cache_latents": True}
CLIP = {"size": [832, 480]}
PROMPT = "a harbour --w 1024 --h 1024"
WAN_BLOCK = 2 * 351_394_304 / GIB
"""Its parameters in 16 bits."""


@pytest.fixture(autouse=True)
def nothing_is_traced(monkeypatch):
    def fail(self, name, settings, sizes):
        pytest.fail(f"{name} has no shipped answer to: {settings.key}")

    monkeypatch.setattr(Model, "_direct", fail)


@pytest.mark.parametrize(
    ("options", "blocks"), [(WAN, 40), (WAN | {"task": "t2v-1.3B"}, 30), (QWEN, 60)]
)
def test_two_blocks_always_stay_on_the_card(tmp_path, options, blocks):
    fits, lines = advice(kohya_job(tmp_path, options, size=2048), "2GB")
    assert not fits and lines["blocks_to_swap"] <= blocks - 2
    with pytest.raises(PlanError, match=f"at most {blocks - 2}"):
        Plan.load(kohya_job(tmp_path, options | {"blocks_to_swap": blocks - 1}))


def test_a_swapped_block_saves_all_its_bytes_unless_there_is_a_ring(tmp_path):
    def peak(**more):
        return gib(ask("plan", kohya_job(tmp_path, WAN | more)), "train")

    assert peak() - peak(blocks_to_swap=1) == pytest.approx(WAN_BLOCK, rel=0.001)
    ring = {"blocks_to_swap": 10, "block_swap_h2d_only": True, "block_swap_ring_size": 3}
    assert peak() - peak(**ring) == pytest.approx(7 * WAN_BLOCK, rel=0.001)


def test_swapping_is_advised_only_with_checkpointing(tmp_path):
    _, lines = advice(kohya_job(tmp_path, WAN | {"gradient_checkpointing": False}, 256), "24GB")
    assert lines["blocks_to_swap"] and lines["gradient_checkpointing"]


def test_wans_samples_are_decoded_in_fp32(tmp_path):
    small = WAN | {"task": "t2v-1.3B"}
    job = kohya_job(tmp_path, small, **CLIP, frames=33, prompt="a cat --w 832 --h 480 --f 33")
    answer = ask("plan", job, "--budget", "12GB")
    assert gib(answer, "decode") == pytest.approx(9.53, rel=0.03)
    assert answer["phases"]["decode"]["fits"] is False


@pytest.mark.parametrize(
    ("task", "frames", "budget"), [("t2v-14B", 41, "16GB"), ("t2v-A14B", 81, "24GB")]
)
def test_long_clips_fit_with_no_change_to_the_results(tmp_path, task, frames, budget):
    fits, lines = advice(kohya_job(tmp_path, WAN | {"task": task}, **CLIP, frames=frames), budget)
    assert fits and "fp8_base" not in lines
    assert lines.get("force_v2_1_time_embedding", False) == (task == "t2v-A14B")


def test_wan_22_embeds_the_time_for_each_token(tmp_path):
    def peak(**more):
        job = kohya_job(tmp_path, WAN | {"task": "t2v-A14B"} | more, **CLIP, frames=33)
        return gib(ask("plan", job), "train")

    six_in_fp32 = 9 * 52 * 30 * 5120 * 6 * 4 / GIB
    extra = peak() - peak(force_v2_1_time_embedding=True)
    assert 2 * six_in_fp32 < extra < 2.5 * six_in_fp32


def test_wan_cast_to_fp8_is_on_the_card_twice_while_it_loads(tmp_path):
    options = WAN | {"fp8_base": True}
    assert gib(ask("plan", kohya_job(tmp_path, options)), "load") == pytest.approx(39.9, rel=0.01)
    assert advice(kohya_job(tmp_path, options), "24GB") == (True, {"blocks_to_swap": 1})
    ready = options | {"dit": "wan_fp8_e4m3fn.safetensors"}
    assert advice(kohya_job(tmp_path, ready), "24GB") == (True, {})


def test_only_a_captions_own_tokens_are_counted(tmp_path):
    job = kohya_job(tmp_path, KREA | {"blocks_to_swap": 26, "network_dim": 32})
    usual, longest = ask("plan", job), ask("plan", job, "--set", "workload.text_tokens=512")
    assert gib(longest, "train") > gib(usual, "train") + 1
    assert "captions of up to 256 tokens" in " ".join(usual["notes"])


def test_captions_that_the_card_cannot_cache_are_cached_on_the_cpu(tmp_path):
    answer = ask("fit", kohya_job(tmp_path, QWEN, 512), "--budget", "8GB")
    assert answer["job"]["fits"] and "--device cpu" in answer["job"]["caching_flags"][0]
    assert not any(line["changes_results"] for line in answer["job"]["lines"])
    # The trainer itself encodes the samples' prompts, on the card.
    _, lines = advice(kohya_job(tmp_path, QWEN, 512, prompt="a cat"), "12GB")
    assert lines["fp8_vl"]


def test_a_batch_that_the_card_cannot_cache_is_cached_one_by_one(tmp_path):
    z_image = QWEN | {"network_module": "networks.lora_zimage"}
    answer = ask("fit", kohya_job(tmp_path, z_image, batch=4), "--budget", "12GB")
    assert answer["job"]["fits"] and "--batch_size 1" in answer["notes"][0]


CACHE_THEN_TRAIN = """python qwen_image_cache_text_encoder_outputs.py --text_encoder t{}
python qwen_image_train_network.py --dit q --network_module networks.lora_qwen_image --sdpa
"""


@pytest.mark.parametrize(("given", "then"), [("", " --device cpu"), (" --fp8_vl", " --fp8_vl")])
def test_a_copy_gives_the_caching_command_the_flag_that_it_needs(tmp_path, given, then):
    (tmp_path / "run.sh").write_text(CACHE_THEN_TRAIN.format(given))
    ask("fit", tmp_path / "run.sh", "--budget", "12GB", "--output", str(tmp_path / "copy.sh"))
    first, _ = (tmp_path / "copy.sh").read_text().splitlines()
    assert first == CACHE_THEN_TRAIN.format(then).splitlines()[0]


def test_a_notebooks_command_is_read_with_accelerates_variables(tmp_path):
    command = "!accelerate launch sdxl_train.py --dataset_config data.toml --sdpa"
    (tmp_path / "cell.sh").write_text(f"export ACCELERATE_USE_DEEPSPEED=true\n{command}\n")
    answer = ask("plan", tmp_path / "cell.sh", "--budget", "80GB")
    assert answer["fits"] is None and "DeepSpeed" in " ".join(answer["notes"])


def test_swapped_blocks_that_learn_are_sized_only_with_adafactor(tmp_path):
    fine_tune = {key: value for key, value in FLUX.items() if key != "network_module"}
    fine_tune |= {"blockwise_fused_optimizers": True, "cache_text_encoder_outputs": True}
    fits, lines = advice(kohya_job(tmp_path, fine_tune), "16GB")
    assert not fits and "blocks_to_swap" not in lines
    assert advice(kohya_job(tmp_path, fine_tune | {"blocks_to_swap": 33}), "16GB")[0] is None


def test_weighted_captions_rule_out_their_cache_in_a_fine_tune(tmp_path):
    _, lines = advice(kohya_job(tmp_path, SDXL | {"weighted_captions": True}), "8GB")
    assert lines["cache_text_encoder_outputs"] and lines["weighted_captions"] is False


def test_a_pair_that_sd_scripts_stops_at_is_pointed_out(tmp_path):
    notes = ask("plan", kohya_job(tmp_path, SDXL_LORA | {"color_aug": True}))["notes"]
    assert any(n.startswith("Mend this") and "color_aug beside cached" in n for n in notes)


def test_a_job_needs_ram_for_python_and_the_system_at_least(tmp_path):
    answer = ask("fit", kohya_job(tmp_path, WAN), "--budget", "80GB")
    assert 2 * GIB < answer["job"]["host_needs"] < 3 * GIB


def test_wans_encoder_is_quantised_as_its_denoiser_is(tmp_path):
    model = {"arch": "wan21", "quantize": True, "qtype_te": "uint4"}
    assert Plan.load(toolkit_job(tmp_path, model)).workload.quantize["text_encoder"] == "fp8"


def test_lycoris_is_never_advised_to_build_on_weights_in_fp8(tmp_path):
    lokr = {"network_module": "lycoris.kohya", "network_args": ["algo=lokr"]}
    assert "fp8_base" not in advice(kohya_job(tmp_path, SDXL_LORA | lokr), "6GB")[1]


@pytest.mark.parametrize(
    ("arguments", "low", "high"),
    [(["algo=full", "preset=attn-mlp"], 260e6, 270e6), (["algo=lokr", "factor=6"], 20e6, 50e6)],
)
def test_lycoris_is_sized_by_its_algorithm_and_not_its_rank(tmp_path, arguments, low, high):
    options = SDXL_LORA | {"network_module": "lycoris.kohya", "network_dim": 100_000}
    job = kohya_job(tmp_path, options | {"network_args": arguments}, 512)
    unet = ask("plan", job, "--model", "sd15")["phases"]["train"]["components"]["unet"]
    assert low < unet["trainable_parameters"] < high


def test_kontext_is_never_told_to_use_its_broken_fp8_t5(tmp_path):
    _, lines = advice(kohya_job(tmp_path, KONTEXT, 512, prompt="a cat"), "8GB")
    assert "fp8_t5" not in lines
    with pytest.raises(PlanError, match="crashes on fp8_t5"):
        Plan.load(kohya_job(tmp_path, KONTEXT | {"fp8_t5": True}, prompt="a cat"))


def test_swapping_blocks_gives_up_the_turbo_model(tmp_path):
    job = kohya_job(tmp_path, KREA | {"turbo_dit": "turbo.safetensors"}, prompt=PROMPT)
    _, lines = advice(job, "16GB")
    assert lines["blocks_to_swap"] and lines["turbo_dit"] == ""


def test_the_8_bit_optimizer_gets_only_the_arguments_that_it_takes(tmp_path):
    given = {"optimizer_type": "AdamW", "optimizer_args": ["fused=True", "weight_decay=0.1"]}
    _, lines = advice(kohya_job(tmp_path, SDXL_LORA | given | {"network_dim": 256}), "8GB")
    assert (lines["optimizer_type"], lines["optimizer_args"]) == ("AdamW8bit", ["weight_decay=0.1"])
    train = {"optimizer": "adamw", "optimizer_params": {"fused": True, "eps": 1e-6}}
    job = toolkit_job(tmp_path, {"arch": "sdxl"}, train, {"linear": 256})
    assert advice(job, "8GB")[1]["train.optimizer_params"] == {"eps": 1e-6}


def test_an_optimizer_that_finds_its_own_rate_is_not_replaced(tmp_path):
    _, lines = advice(kohya_job(tmp_path, SDXL | {"optimizer_type": "Prodigy"}), "12GB")
    assert "optimizer_type" not in lines


def test_sd_scripts_loads_sdxl_in_fp32(tmp_path):
    answer = ask("plan", kohya_job(tmp_path, SDXL_LORA))
    assert gib(answer, "load", "host") == pytest.approx(12.92, rel=0.002)


def test_flux_in_fp8_is_first_read_in_16_bits(tmp_path):
    job = kohya_job(tmp_path, FLUX | {"fp8_base": True})
    answer = ask("plan", job, "--budget", "24GB", "--host-budget", "24GB")
    assert gib(answer, "load", "host") == pytest.approx(2 * 11_901_408_320 / GIB, rel=0.001)
    assert answer["fits"] is False and answer["phases"]["train"]["fits"]
    assert any("loads the model" in note and "RAM" in note for note in answer["notes"])


def test_what_is_on_the_card_takes_no_ram(tmp_path):
    assert ask("plan", kohya_job(tmp_path, WAN), "--host-budget", "8GB")["fits"]


def test_every_process_takes_its_own_ram(tmp_path):
    job = kohya_job(tmp_path, SDXL_LORA)
    one, two = ask("plan", job), ask("plan", job, "--set", "workload.processes=2")
    assert gib(two, "load", "host") == 2 * gib(one, "load", "host")


def test_ai_toolkit_has_the_denoiser_and_the_encoder_on_the_card_together(tmp_path):
    job = toolkit_job(tmp_path, {"arch": "zimage"}, {"cache_text_embeddings": True})
    answer = ask("plan", job, "--budget", "20GB")
    assert gib(answer, "load") == pytest.approx(19.44, rel=0.01) and answer["fits"] is False
    _, lines = advice(job, "20GB")
    assert lines["model.layer_offloading_transformer_percent"] == 0
    assert 0 < lines["model.layer_offloading_text_encoder_percent"] < 0.5


def test_ai_toolkit_pins_each_layer_rounded_up(tmp_path):
    model = {"arch": "qwen_image", "quantize": True, "layer_offloading": True}
    model["layer_offloading_transformer_percent"] = 0.6
    answer = ask("plan", toolkit_job(tmp_path, model, {"cache_text_embeddings": True}))
    assert gib(answer, "train", "host") > 43.7


def test_klein_comes_to_the_card_whole_unless_it_is_quantised(tmp_path):
    job = toolkit_job(tmp_path, {"arch": "flux2_klein_9b", "low_vram": True}, size=512)
    fits, lines = advice(job, "16GB")
    assert fits and lines["model.quantize"]


@pytest.mark.parametrize(
    "options",
    [
        {"network_module": "networks.oft"},
        {"network_module": "lycoris.kohya", "network_args": ["algo=boft"]},
        {"network_module": "lycoris.kohya", "network_args": ["algo=lokr", "preset=mine.toml"]},
    ],
)
def test_an_adapter_that_is_not_sized_gets_no_figure(tmp_path, options):
    answer = ask("plan", kohya_job(tmp_path, SDXL_LORA | options), "--budget", "80GB")
    assert answer["fits"] is None and answer["phases"]["train"]["memory"]["peak"] is None


def test_a_number_in_network_args_that_is_none_is_named(tmp_path):
    with pytest.raises(PlanError, match=r"job.toml:\d+: .* whole number as conv_dim, not 'big'"):
        Plan.load(kohya_job(tmp_path, SDXL_LORA | {"network_args": ["conv_dim=big"]}))


def test_plain_attention_is_counted_and_advised_against(tmp_path):
    job = kohya_job(tmp_path, SDXL_LORA | {"sdpa": False}, batch=4)
    assert advice(job, "16GB") == (True, {"sdpa": True})


EVERYDAY = [
    SDXL_LORA,
    SDXL_LORA | {"full_bf16": True, "network_dropout": 0.1},
    SDXL_LORA | {"pretrained_model_name_or_path": "v1-5-pruned.safetensors"},
    SDXL | {"train_text_encoder": True},
    FLUX,
    FLUX | {"model_type": "chroma"},
]


@pytest.mark.parametrize(("options", "batch"), list(zip(EVERYDAY, itertools.cycle((1, 2)))))
def test_everyday_jobs_are_fitted_from_the_shipped_tables(tmp_path, options, batch):
    options = options | {"gradient_checkpointing": False}
    job = kohya_job(tmp_path, options, batch=batch, prompt=PROMPT)
    assert advice(job, "6GB")[1]["gradient_checkpointing"]
