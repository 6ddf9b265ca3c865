"""The shipped families, and the settings that only some of them need."""

import json

import huggingface_hub
import narrow
import pytest
import torch
from planning import estimate, model_of

from placement import Placer, Plan, PlanError, fit
from placement.cli import main
from placement.models.families import is_edit_pipeline, shipped_families


def activations(preset, phase="train", **overrides):
    return estimate(Plan.load(preset, **overrides))["phases"][phase]["memory"]["activations"]


def command(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    output, progress = capsys.readouterr()
    return json.loads(output), progress


USUAL = [
    "--set workload.quantize.unet=fp8 --set workload.lora_targets=all-linear",
    "--set workload.quantize.unet=nf4 --set workload.quantize.text_encoder=nf4 "
    "--set workload.lora_dropout=0.05 --set workload.batch_size=3 --set workload.resolution=768",
    "--no-train-lora --set dtypes.trainable=bf16",
]


@pytest.mark.parametrize("family", shipped_families())
def test_the_usual_settings_have_a_peak_in_every_phase_with_no_trace(capsys, family):
    for settings in USUAL:
        result, progress = command(
            capsys, "plan", "flux-lora", "--model", family, *settings.split()
        )
        assert progress == "" and all(p["memory"]["peak"] >= 0 for p in result["phases"].values())
        assert result["phases"]["train"]["memory"]["activations"] > 0
        assert result["phases"]["train"]["cost"]["flops"] > 0


def test_a_hub_id_of_a_shipped_family_needs_no_network(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    by_id = estimate(Plan.load("z-image-lora", model="tongyi-mai/Z-Image-Turbo"))
    assert by_id["phases"] == estimate(Plan.load("z-image-lora"))["phases"]
    ids = [hub_id.lower() for family in shipped_families().values() for hub_id in family.hub]
    assert len(set(ids)) == len(ids) >= len(shipped_families())


def test_a_folder_with_the_name_of_a_hub_id_is_taken_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    narrow.write_configs(tmp_path / "Qwen/Qwen-Image", {"vae": narrow.specs("sd15")["vae"]})
    assert list(model_of(Plan.from_dict({"model": "Qwen/Qwen-Image"})).tables) == ["vae"]


def test_a_control_image_costs_as_much_as_an_image_of_twice_the_area():
    twice = activations("flux-lora", workload={"resolution": [1024, 2048]})
    assert activations("flux-lora", model="flux1-kontext") == pytest.approx(twice, rel=0.001)
    assert activations("flux-kontext-lora", workload={"control_images": 0}) < 0.6 * twice
    assert activations("flux2-lora", workload={"control_images": 2}) > 2 * activations("flux2-lora")


def test_only_its_pipelines_name_makes_a_folder_or_a_live_model_an_edit_model(tmp_path):
    specs = narrow.specs("flux1-dev")
    folder = narrow.write_configs(tmp_path, {"transformer": specs["transformer"]})
    plan = Plan.from_dict({"model": folder, "device": "cpu", "workload": {"resolution": 64}})
    assert estimate(plan)["workload"]["control_images"] == 0
    index = json.loads((tmp_path / "model_index.json").read_text())
    index["_class_name"] = "FluxKontextPipeline"
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    assert estimate(plan)["workload"]["control_images"] == 1
    live = Placer(narrow.modules({"transformer": specs["transformer"]}), plan).explain()
    assert live.to_dict()["workload"]["control_images"] == 1
    assert not any(map(is_edit_pipeline, ["LEditsPPPipelineStableDiffusion", "DiffEditPipeline"]))


def test_samples_are_priced_at_their_own_size_and_the_rest_at_that_of_training():
    stills = {"resolution": 512, "frames": 1}
    both = stills | {"sample_resolution": "832x480", "sample_frames": 33}
    for phase in ("sample", "denoise", "decode"):
        assert activations("wan-lora", phase, workload=both) == activations("wan-lora", phase)
    for phase in ("train", "cache_latents"):
        expected = activations("wan-lora", phase, workload=stills)
        assert activations("wan-lora", phase, workload=both) == expected


@pytest.mark.parametrize(
    ("preset", "workload", "message"),
    [
        ("sdxl-lora", {"control_images": 1}, "takes no control images"),
        ("ltx2-lora", {"resolution": 720}, "multiples of 32. Use 704."),
        ("ltx2-lora", {"sample_frames": 45}, "multiple of 8. Use 41."),
        ("wan22-5b-lora", {"sample_resolution": [720, 1280]}, "multiples of 32"),
        ("flux-lora", {"sample_frames": 5}, "makes images"),
    ],
)
def test_what_a_family_cannot_take(preset, workload, message):
    with pytest.raises(PlanError, match=message):
        estimate(Plan.load(preset, workload=workload))


def test_attention_has_the_fused_projections_of_flux2s_single_blocks():
    width, fused, rank = 6144, 3 * 6144, 16
    double = 4 * (width + width)
    single = (width + 3 * width + 2 * fused) + (width + fused + width)
    train = estimate(Plan.load("flux2-lora"))["phases"]["train"]["components"]
    assert train["transformer"]["trainable_parameters"] == rank * (8 * double + 48 * single)


def test_extra_components_are_counted_with_roles_and_named_without(capsys):
    def weights(result):
        return [result["phases"][p]["memory"]["weights"] for p in ("cache_text", "decode")]

    preset = estimate(Plan.load("ltx2-lora"))
    expected = [2 * (12187325040 + 3172227584), 2 * (726105969 + 53248146 + 128537448)]
    assert weights(preset) == pytest.approx(expected, rel=0.005)
    assert weights(command(capsys, "plan", "flux-lora", "--model", "ltx-2.3")[0]) == weights(preset)
    without = estimate(Plan.load("flux-lora", model="ltx-2.3"))
    assert any("roles: {connectors: text_encoder}" in note for note in without["notes"])


def test_the_parts_for_sound_do_not_keep_the_vae_from_tiling():
    tiled = activations("ltx2-lora", "decode", workload={"vae_tiling": True})
    assert tiled < 0.8 * activations("ltx2-lora", "decode")


def test_an_encoder_beside_an_unknown_denoiser_reads_512_tokens():
    encoder = narrow.modules({"text_encoder": narrow.specs("z-image")["text_encoder"]})

    def cache_text(**workload):
        plan = Plan.from_dict({"device": "cpu", "workload": workload})
        placer = Placer({**encoder, "transformer": torch.nn.Linear(2, 2)}, plan)
        return placer.explain().to_dict()["phases"]["cache_text"]["memory"]["peak"]

    assert cache_text(text_tokens=256) < cache_text() == cache_text(text_tokens=512)


def test_z_image_fits_24_gb_as_it_is_and_12_gb_with_nothing_quantised(capsys):
    assert command(capsys, "plan", "z-image-lora", "--budget", "24GB")[0]["fits"]
    fitted = command(capsys, "fit", "z-image-lora", "--budget", "12GB")[0]
    assert fitted["fits"] and fitted["workload"]["quantize"] == {}


def test_the_list_of_models(capsys, monkeypatch):
    listed = command(capsys, "models")[0]
    assert listed["wan22-t2v-a14b"]["parameters"]["transformer_2"] == 14288491584
    assert listed["chroma"]["presets"] == ["chroma-lora"] and len(listed) == 21
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["models"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["z-image", "6.15", "4.02", "0.08", "19.1", "z-image-lora"] in rows


def test_control_images_do_not_shrink_with_the_sample():
    small = activations("flux-kontext-lora", "denoise", workload={"sample_resolution": 512})
    same_tokens = activations("flux-lora", "denoise", workload={"resolution": [512, 2560]})
    assert small == pytest.approx(same_tokens, rel=0.001)


def test_fit_warns_of_an_extra_component_with_no_role(caplog):
    fit(Plan.load("flux-lora", model="ltx-2.3"), "80GB", "128GB")
    assert "'connectors' has no role" in caplog.text


def folder_result(folder, specs, **workload):
    data = {
        "model": narrow.write_configs(folder, specs),
        "workload": {"resolution": 64, **workload},
    }
    result = estimate(Plan.from_dict(data | {"flags": {"cached_latents": True}}))
    return result["phases"]["denoise"]["memory"]["peak"], " ".join(result["notes"])


def test_with_no_vae_the_compression_is_the_usual_one_or_unknown(tmp_path):
    specs = narrow.specs("wan22-ti2v-5b")
    del specs["text_encoder"]
    expected, _ = folder_result(tmp_path / "whole", specs)
    peak, notes = folder_result(tmp_path / "alone", {"transformer": specs["transformer"]})
    assert peak == expected and "1/16 of an image's sides" in notes
    unet = narrow.specs("sd15")["unet"]
    odd = unet._replace(config=unet.config | {"in_channels": 6, "out_channels": 6})
    peak, notes = folder_result(tmp_path / "odd", {"unet": odd})
    assert peak is None and "there is no VAE" in notes


@pytest.mark.parametrize("size", ["big", 64.5, -4])
def test_a_config_with_no_number_for_a_size_gives_no_peak(tmp_path, size):
    unet = narrow.specs("sd15")["unet"]
    odd = unet._replace(config=unet.config | {"sample_size": size})
    peak, notes = folder_result(tmp_path, {"unet": odd})
    assert peak is None and "how 'unet' takes its latents is not known" in notes


def test_live_modules_are_explained_whatever_the_plans_model_is(tmp_path):
    (tmp_path / "model_index.json").write_text("{")
    plan = Plan.from_dict({"model": str(tmp_path), "device": "cpu"})
    result = Placer({"unet": torch.nn.Linear(4, 4)}, plan).explain().to_dict()
    assert result["phases"]["train"]["memory"]["weights"] == 80
