"""A checkpoint that a job names is read from its header, and loaded as that job's trainer does."""

import json
import math
import os

import pytest
from checkpoint_files import write_sparse
from job_files import advice, ask, gib, kohya_job, toolkit_job
from support import python

from placement import Plan
from placement.cli import main
from placement.models import model_files
from placement.models.families import shipped_families, shipped_table
from placement.models.table import BUFFER
from placement.units import GIB

WAN = {"dit": "a.safetensors", "network_module": "networks.lora_wan", "mixed_precision": "bf16"}
SMALL_WAN = {**WAN, "task": "t2v-1.3B"}
WEIGHTS = "pretrained_model_name_or_path"
SD = {WEIGHTS: "a.safetensors", "network_module": "networks.lora", "mixed_precision": "bf16"}
FLUX = {
    **SD,
    "network_module": "networks.lora_flux",
    "network_train_unet_only": True,
    "cache_text_encoder_outputs": True,
    "fp8_base": True,
}
KLEIN, WAN_1_3B = "flux2-klein-4b", "wan21-t2v-1.3b"


def shapes(family, *components):
    keys = shipped_families()[family].components
    return {
        f"{name}.{row.name}": row.shape
        for name in components or ["transformer"]
        for row in shipped_table(keys[name]).rows
        if row.kind != BUFFER
    }


def sparse(file, family, kind="BF16", *components, scaled=False):
    tensors = {key: (kind, shape) for key, shape in shapes(family, *components).items()}
    if scaled:
        weights = [key for key in tensors if key.endswith(".weight")]
        tensors |= {f"{key}_scale": ("F32", ()) for key in weights}
    return write_sparse(file, tensors)


def sparse_gguf(file, family):
    """Its matrices are in Q5_0, which has 22 bytes for every 32 values."""
    gguf = pytest.importorskip("gguf")
    writer, size = gguf.GGUFWriter(file, "flux"), 0
    for index, shape in enumerate(shapes(family).values()):
        is_packed = len(shape) == 2
        kind = gguf.GGMLQuantizationType["Q5_0" if is_packed else "F32"]
        nbytes = math.prod(shape) // 32 * 22 if is_packed else 4 * math.prod(shape)
        writer.add_tensor_info(f"t.{index}", shape, "float32", nbytes, kind)
        size += nbytes + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(file, file.stat().st_size + size + 32)
    return file


def json_job(folder, **settings):
    (folder / "job.json").write_text(json.dumps(settings))
    return folder / "job.json"


def onetrainer(folder, file, dtype="BFLOAT_16"):
    parts = {part: {"weight_dtype": "BFLOAT_16"} for part in ("text_encoder", "vae")}
    parts["transformer"] = {"model_name": file, "weight_dtype": dtype}
    usual = {"model_type": "FLUX_2", "training_method": "LORA", "train_dtype": "BFLOAT_16"}
    return json_job(folder, **usual, **parts)


def simpletuner(folder, file):
    return json_job(folder, model_family="flux2", model_type="lora", **{WEIGHTS: file})


JOBS = {
    "musubi": lambda folder, file: kohya_job(folder, {**SMALL_WAN, "dit": file}),
    "sd-scripts": lambda folder, file: kohya_job(folder, {**SD, WEIGHTS: file}),
    "ai-toolkit": lambda folder, file: toolkit_job(folder, {"arch": "wan21", "name_or_path": file}),
    "OneTrainer": onetrainer,
    "SimpleTuner": simpletuner,
}
MISNAMED = {
    "musubi": ("wan_14b_fp8", WAN_1_3B),
    "sd-scripts": ("sd3_xl", "sd15"),
    "ai-toolkit": ("wan_1.3b", "wan21-t2v-14b"),
    "OneTrainer": ("klein_9b", KLEIN),
    "SimpleTuner": ("klein_9b", KLEIN),
}


def misnamed(folder, trainer, kind="BF16"):
    name, family = MISNAMED[trainer]
    denoiser = "unet" if family == "sd15" else "transformer"
    return sparse(folder / f"{name}.safetensors", family, kind, denoiser), family, denoiser


def mends(answer):
    return " ".join(note for note in answer["notes"] if note.startswith("Mend this"))


def weight_bytes(answer):
    return answer["phases"]["train"]["components"]["transformer"]["weight_bytes"]


@pytest.mark.parametrize("trainer", JOBS)
def test_the_header_tells_the_model_and_a_placer_gets_the_file(tmp_path, trainer):
    file, family, denoiser = misnamed(tmp_path, trainer)
    plan = Plan.load(JOBS[trainer](tmp_path, file.name))
    assert (plan.model, plan.files) == (family, {denoiser: str(file)})


@pytest.mark.parametrize("trainer", JOBS)
def test_a_checkpoint_as_the_model_is_as_if_the_job_named_it(tmp_path, trainer):
    file, family, _ = misnamed(tmp_path, trainer, "F8_E4M3")
    named = ask("plan", JOBS[trainer](tmp_path, file.name))
    job = JOBS[trainer](tmp_path, "elsewhere.safetensors")
    assert ask("plan", job, "--model", str(file))["phases"] == named["phases"]
    # No trainer keeps it in 8 bits unless it is told to.
    assert ask("plan", job, "--model", family)["phases"]["train"] == named["phases"]["train"]


def test_the_settings_choose_among_the_same_shapes_and_may_clash(tmp_path, capsys):
    sparse(tmp_path / "a.safetensors", "wan21-t2v-14b")
    assert Plan.load(kohya_job(tmp_path, WAN)).model == "wan21-t2v-14b"
    assert Plan.load(kohya_job(tmp_path, {**WAN, "task": "t2v-A14B"})).model == "wan22-t2v-a14b"
    answer = ask("plan", kohya_job(tmp_path, SMALL_WAN))
    assert weight_bytes(answer) > 20 * GIB and f"the job is for {WAN_1_3B}" in mends(answer)
    assert main(["plan", str(kohya_job(tmp_path, FLUX))]) == 2
    assert "holds wan21-t2v-14b, but the job is for flux1-dev" in capsys.readouterr().err


def test_the_current_folder_comes_before_the_jobs(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    sparse(tmp_path / "a.safetensors", WAN_1_3B)
    sparse(tmp_path / "jobs/a.safetensors", "wan21-t2v-14b")
    job = JOBS["ai-toolkit"](tmp_path / "jobs", "a.safetensors")
    assert Plan.load(job).model == "wan21-t2v-14b"
    monkeypatch.chdir(tmp_path)
    assert Plan.load(job).model == WAN_1_3B


def test_musubi_loads_wan_by_its_files_dtype(tmp_path):
    def plan(kind, **options):
        sparse(tmp_path / "a.safetensors", WAN_1_3B, kind)
        return ask("plan", kohya_job(tmp_path, SMALL_WAN | options))

    plain = plan("BF16")
    assert not mends(plain) and 'needs mixed_precision = "fp16"' in mends(plan("F16"))
    assert weight_bytes(plan("F32")) > 1.9 * weight_bytes(plain)
    assert gib(plan("F8_E4M3"), "load") == pytest.approx(1.5 * gib(plain, "load"), rel=0.05)
    assert gib(plan("F8_E4M3", fp8_base=True), "load") < 0.55 * gib(plain, "load")
    assert "in 16 bits for fp8_scaled" in mends(plan("F8_E4M3", fp8_base=True, fp8_scaled=True))


@pytest.mark.parametrize(("name", "kind"), [("t5", "F8_E4M3"), ("t5_fp8", "F16")])
def test_sd_scripts_keeps_t5_as_its_header_has_it(tmp_path, name, kind):
    sparse(tmp_path / f"{name}.safetensors", "flux1-dev", kind, "text_encoder_2")
    answer = ask("plan", kohya_job(tmp_path, {**FLUX, "t5xxl": f"{name}.safetensors"}))
    assert (gib(answer, "cache_text") < 7) == (kind == "F8_E4M3")


@pytest.mark.parametrize("trainer", JOBS)
def test_no_trainer_applies_a_files_scales(tmp_path, trainer):
    file, family, denoiser = misnamed(tmp_path, trainer)
    sparse(file, family, "F8_E4M3", denoiser, scaled=True)
    assert "does not apply the scales" in mends(ask("plan", JOBS[trainer](tmp_path, file.name)))


def test_gguf_counts_as_stored_only_where_the_trainer_reads_it(tmp_path):
    size = sparse_gguf(tmp_path / "q8.gguf", KLEIN).stat().st_size
    for job in (lambda *names: onetrainer(*names, "GGUF"), simpletuner):
        answer = ask("plan", job(tmp_path, "q8.gguf"))
        assert weight_bytes(answer) == pytest.approx(size, rel=0.06) and not mends(answer)
    assert "needs GGUF as" in mends(ask("plan", onetrainer(tmp_path, "q8.gguf")))
    job = toolkit_job(tmp_path, {"arch": "flux2_klein_4b", "name_or_path": "q8.gguf"})
    assert "cannot read GGUF" in mends(ask("plan", job))


def test_a_file_that_cannot_tell_is_named(tmp_path, capsys):
    file = sparse(tmp_path / "a.safetensors", WAN_1_3B)
    os.truncate(file, file.stat().st_size // 2)
    job = kohya_job(tmp_path, SMALL_WAN)
    assert any(f"cannot tell: {file}" in note for note in ask("plan", job)["notes"])
    for options in (["--model", str(file)], []):
        assert main(["plan", str(kohya_job(tmp_path, SD)), *options]) == 2
        assert str(file) in capsys.readouterr().err
    write_sparse(file, {"weight": ("F32", (64, 64))})
    notes = ask("plan", kohya_job(tmp_path, SMALL_WAN))["notes"]
    assert any(f"a.safetensors (its shapes are not those of {WAN_1_3B})" in n for n in notes)


def test_fit_reads_a_header_once_and_advises_by_it(tmp_path, monkeypatch):
    read, contents_of = [], model_files.contents_of
    monkeypatch.setattr(model_files, "contents_of", lambda p: read.append(p) or contents_of(p))
    file = sparse(tmp_path / "a.safetensors", "wan21-t2v-14b", "F8_E4M3")
    job = kohya_job(tmp_path, WAN, size=512)
    _, lines = advice(job, "24GiB", "--host-budget", "16GiB")
    assert "fp8_base" in lines and "fp8_scaled" not in lines and read == [file]


def test_a_fitted_preset_is_sized_from_the_jobs_files(tmp_path):
    file = sparse(tmp_path / "a.safetensors", "wan21-t2v-14b", "F8_E4M3")
    job = kohya_job(tmp_path, {**WAN, "gradient_checkpointing": True}, size=512)
    answer = ask("fit", job, "--budget", "24GiB", "--preset")
    assert answer["preset"]["files"] == {"transformer": str(file)}
    assert answer["job"]["lines"] and "stream_blocks" not in json.dumps(answer["preset"])


def test_each_expert_gets_its_own_file(tmp_path):
    low, high = (sparse(tmp_path / f"{n}.safetensors", "wan22-t2v-a14b") for n in "ab")
    job = kohya_job(tmp_path, {**WAN, "task": "t2v-A14B", "dit_high_noise": high.name})
    assert Plan.load(job).files == {"transformer": str(high), "transformer_2": str(low)}


def test_a_checkpoint_is_never_overwritten_and_a_copy_elsewhere_finds_it(tmp_path, capsys):
    file = sparse(tmp_path / "a.safetensors", "sd15", "F16", "unet")
    (pickle := tmp_path / "vae.pt").write_bytes(b"")
    job = kohya_job(tmp_path, {**SD, "vae": pickle.name}, size=512)
    fit = ["fit", str(job), "--budget", "24GiB"]
    for option, target in (("--output", file), ("--html", file), ("--html", pickle)):
        assert main([*fit, option, str(target)]) == 2
        assert "not replaced, since the plan was read from it" in capsys.readouterr().err
    (tmp_path / "other").mkdir()
    assert main([*fit, "--output", str(tmp_path / "other/copy.toml")]) == 0
    assert Plan.load(tmp_path / "other/copy.toml").files == {"unet": str(file)}


def test_it_needs_no_torch(tmp_path):
    sparse(tmp_path / "a.safetensors", WAN_1_3B)
    script = "import sys, placement.cli as c; sys.exit(c.main() or 'torch' in sys.modules)"
    done = python("-c", script, "plan", kohya_job(tmp_path, SMALL_WAN))
    assert done.returncode == 0 and "by its header" in done.stdout, done.stderr
