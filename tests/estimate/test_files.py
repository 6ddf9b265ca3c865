"""A plan's `files`, and a checkpoint as its model, are sized from their headers."""

import json
import math

import pytest
import single_files
import torch
from checkpoint_files import write_packed, write_sparse
from safetensors.torch import save_file
from support import allocated, python, same_bits

from placement import Placer, Plan, PlanError
from placement.cli import main
from placement.estimate.tracing.describe import on_meta
from placement.models.families import exact_specs, shipped_families, shipped_specs
from placement.plan import quantization
from placement.runtime.libraries.quantizers.unpacking import unpack
from placement.runtime.modules.build import build
from placement.runtime.prepare import shipped
from placement.units import GIB


def full_size(name):
    with on_meta():
        return build(shipped_specs()[name])


def sparse(file, state, kind=lambda key, tensor: "BF16"):
    return write_sparse(file, {key: (kind(key, t), t.shape) for key, t in state.items()})


def fp8_in_blocks(key, tensor):
    return "F8_E4M3" if "blocks." in key and tensor.ndim == 2 and "mod" not in key else "BF16"


@pytest.fixture(scope="module")
def flux():
    return single_files.makers_state(full_size("flux1-dev-transformer"))


def dry_run(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def in_train(result, name):
    return result["phases"]["train"]["components"][name]


def test_a_checkpoint_as_the_model_is_sized_by_its_own_dtypes_without_torch(tmp_path, flux, capsys):
    file = sparse(tmp_path / "Model.SafeTensors", flux, fp8_in_blocks)
    script = (
        "import sys, placement.cli as c; c.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    done = python("-c", script, "plan", "flux-lora", "--model", file, "--json")
    assert done.returncode == 0, done.stderr
    result, plain = json.loads(done.stdout), dry_run(capsys, "plan", "flux-lora")
    assert in_train(result, "transformer")["weight_bytes"] == pytest.approx(
        file.stat().st_size, rel=0.01
    )
    assert "Model.SafeTensors is taken for flux1-dev, and holds transformer." in result["notes"]
    extra = [r["phases"]["train"]["memory"]["activations"] for r in (result, plain)]
    assert 2 * 3072 * 15360 < extra[0] - extra[1] < GIB / 4


def test_a_saved_plan_is_of_the_same_family(tmp_path, flux, capsys):
    file = sparse(tmp_path / "a.safetensors", flux)
    Plan.load("flux-kontext-lora", model=str(file)).save(tmp_path / "saved.yaml")
    result = dry_run(capsys, "plan", tmp_path / "saved.yaml")
    assert "a.safetensors is taken for flux1-kontext, and holds transformer." in result["notes"]


def test_the_preset_decides_among_families_of_the_same_shapes(tmp_path, flux, capsys):
    file = sparse(tmp_path / "a.safetensors", flux)
    for preset, family in (("flux-kontext-lora", "flux1-kontext"), ("sdxl-lora", "flux1-dev")):
        result = dry_run(capsys, "plan", preset, "--model", file)
        assert f"a.safetensors is taken for {family}, and holds transformer." in result["notes"]
    assert any("also those of flux1-kontext" in note for note in result["notes"])


def test_an_all_in_one_file_gives_each_component_its_own_dtype(tmp_path, capsys):
    models, state = single_files.all_in_one("sdxl", make=full_size)
    kinds = {"model": "F8_E4M3", "conditioner": "F16"}
    file = sparse(
        tmp_path / "xl.safetensors", state, lambda key, _: kinds.get(key.split(".")[0], "F32")
    )
    result = dry_run(capsys, "plan", "--model", file, "--train-unet", "--train-lora")
    for name, itemsize in {"unet": 1, "text_encoder": 2, "text_encoder_2": 2, "vae": 4}.items():
        expected = itemsize * sum(p.numel() for p in models[name].parameters())
        assert in_train(result, name)["weight_bytes"] == pytest.approx(expected, rel=0.05)


def test_what_learns_is_unpacked_and_what_is_packed_is_not_quantised_again(tmp_path, flux, capsys):
    file = sparse(tmp_path / "a.safetensors", flux, lambda *_: "F8_E4M3")
    count = sum(tensor.numel() for tensor in flux.values())
    full = dry_run(capsys, "plan", "flux-full", f"--set=files.transformer={file}")
    assert in_train(full, "transformer")["weight_bytes"] == 2 * count
    nf4 = dry_run(capsys, "plan", "flux-lora", "--model", file, "--set=workload.quantize.unet=nf4")
    assert in_train(nf4, "transformer")["weight_bytes"] == pytest.approx(count, rel=0.01)


def test_a_step_reads_the_files_bytes_and_uploads_the_cast_ones(tmp_path, flux, capsys):
    file = sparse(tmp_path / "a.safetensors", flux, lambda *_: "F32")
    state = "--set=phases.train.transformer={stream_blocks: 57, disk_blocks: 57}"
    train = dry_run(capsys, "plan", "flux-lora", "--model", file, state)["phases"]["train"]
    assert train["cost"]["disk_bytes"] == 2 * train["cost"]["upload_bytes"] > 80 * GIB


def test_a_larger_model_of_the_same_width_is_refused(tmp_path, capsys):
    file = sparse(tmp_path / "a.safetensors", full_size("qwen-image-transformer").state_dict())
    assert main(["plan", "flux-lora", f"--set=files.transformer={file}"]) == 2
    assert "shapes are not those of the 'transformer'" in capsys.readouterr().err


def test_files_are_found_beside_the_preset_and_stay_so_when_it_is_saved(tmp_path, flux, capsys):
    (tmp_path / "run").mkdir()
    file = sparse(tmp_path / "run" / "flux.sft", flux, fp8_in_blocks)
    (tmp_path / "run/a.yaml").write_text("extends: flux-lora\nfiles: {unet: flux.sft}")
    Plan.load(tmp_path / "run/a.yaml").save(tmp_path / "b.yaml")
    assert Plan.load(tmp_path / "b.yaml").files == {"unet": str(file)}
    assert (
        in_train(dry_run(capsys, "plan", tmp_path / "b.yaml"), "transformer")["weight_bytes"]
        < 16 * GIB
    )
    with pytest.raises(PlanError, match=r"flux\.sft"):
        Plan.load(tmp_path / "b.yaml").save(file)


@pytest.mark.parametrize(
    ("preset", "setting", "cause"),
    [
        ("flux-lora", "files.vae=nowhere.safetensors", "nowhere.safetensors: cannot be read"),
        ("flux-lora", "files.text_encoder_2={}", "shapes are not those of the 'text_encoder_2'"),
        ("flux-lora", "files.text_encoder_3={}", "unknown component 'text_encoder_3' in files"),
        ("wan22-t2v-lora", "files.unet={}", "Give each its own by its name"),
        ("flux-lora", "model={}", "holds the denoiser of no shipped architecture"),
        ("flux-lora", "model={}.ckpt", "is a pickle"),
    ],
)
def test_a_file_that_does_not_suit_is_refused(tmp_path, capsys, preset, setting, cause):
    file = write_sparse(tmp_path / "a.safetensors", {"weight": ("F32", (4096, 4096))})
    (tmp_path / "a.safetensors.ckpt").write_bytes(b"PK")
    assert main(["plan", preset, "--set", setting.format(file)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("packing", ["scale by row", "Q8_0", "Q4_K"])
def test_the_estimate_of_a_packed_file_is_what_the_card_holds(sim, tmp_path, capsys, packing):
    model = single_files.random_model("flux1-dev-transformer", num_attention_heads=16)
    model.save_config(tmp_path)
    file, _ = write_packed(tmp_path / "flux", single_files.makers_state(model), packing)
    plan = Plan.from_dict({"model": str(tmp_path), "device": "sim", "files": {"unet": file}})
    plan.save(tmp_path / "run.yaml")
    said = in_train(dry_run(capsys, "plan", tmp_path / "run.yaml"), "transformer")["weight_bytes"]
    before, placer = allocated(), Placer.from_pretrained(tmp_path, plan)
    placer.apply("train")
    assert said == pytest.approx(allocated() - before, rel=0.03)


@pytest.mark.parametrize("packing", ["Q8_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_unpacking_takes_no_more_than_is_allowed_for_it(sim, packing):
    gguf = pytest.importorskip("gguf")
    block, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[packing]]
    qdata = torch.zeros(512, 512 // block * nbytes, dtype=torch.uint8, device=sim)
    before = allocated()
    torch.accelerator.reset_peak_memory_stats()
    unpack(packing, qdata, None, (512, 512), torch.bfloat16)
    allowed = quantization.unpacking_bytes(True, math.prod((512, 512)), 2)
    assert allowed / 3 < torch.accelerator.max_memory_allocated() - before <= allowed


# Loading with no folder.


@pytest.fixture
def narrowed(monkeypatch):
    """The shipped families, as small as `single_files` makes them."""

    def specs(family):
        found = exact_specs(family)
        small = {name: single_files.CONFIGS[family.components[name]] for name in found}
        return {name: s._replace(config=s.config | small[name]) for name, s in found.items()}

    monkeypatch.setattr(shipped, "exact_specs", specs)


def test_an_architectures_name_and_files_need_no_folder_and_no_hub(tmp_path, narrowed):
    models, files = {}, {}
    for name, key in shipped_families()["flux1-dev"].components.items():
        models[name], files[name] = single_files.random_model(key), tmp_path / f"{name}.safetensors"
        save_file(single_files.makers_state(models[name]), files[name])
    placer = Placer.from_pretrained("flux1-dev", Plan.from_dict({"device": "cpu", "files": files}))
    placer.apply("sample")
    for name, model in models.items():
        assert same_bits(*(dict(m.state_dict()) for m in (placer.components[name], model)))
    assert placer.components["vae"].config.scaling_factor == 0.3611
    del files["vae"]
    with pytest.raises(PlanError, match="needs weights for 'vae'"):
        Placer.from_pretrained("flux1-dev", Plan.from_dict({"files": files}))
    placer = Placer.from_pretrained(
        "flux1-dev", Plan.from_dict({"files": files}), components={"vae": None}
    )
    assert sorted(placer.components) == ["text_encoder", "text_encoder_2", "transformer"]


def test_an_all_in_one_file_is_a_whole_model(tmp_path):
    file = sparse(tmp_path / "sd15.safetensors", single_files.all_in_one("sd15", make=full_size)[1])
    placer = Placer.from_pretrained(
        file, Plan.load("sd15-lora", device="cpu", flags={"train_lora": False})
    )
    assert sorted(placer.components) == ["text_encoder", "unet", "vae"]
    assert sum(p.numel() for p in placer.components["unet"].parameters()) == 859_520_964


def test_a_checkpoint_of_another_model_than_the_folder_is_refused(tmp_path, flux):
    single_files.random_model("sd15-unet").save_config(tmp_path)
    plan = Plan.from_dict({"model": sparse(tmp_path / "a.safetensors", flux)})
    with pytest.raises(PlanError, match="is a checkpoint of flux1-dev"):
        Placer.from_pretrained(tmp_path, plan)


def test_one_experts_file_is_never_taken_for_both(tmp_path):
    file = sparse(
        tmp_path / "wan.safetensors", single_files.makers_state(full_size("wan-14b-transformer"))
    )
    with pytest.raises(PlanError, match="one of the model's two experts"):
        Placer.from_pretrained(file, Plan.load("wan22-t2v-lora"))
