"""The one-script example, with single files in the place of a folder's weights."""

import bisect

import families
import narrow
import pytest
import single_files
import train_lora
from checkpoint_files import write_gguf, write_packed
from safetensors.torch import load_file, save_file
from support import needs, same_bits

import placement
from placement.estimate.memory.allowance import allowance
from placement.models import model_files
from placement.models.families import shipped_families

SHORT = ["--sample-steps=1", "--resolution=16", "--text-tokens=16", "--precision=fp32"]


def save_without_weights(family, modules, folder, names):
    narrow.pipeline(family, modules).save_pretrained(folder)
    for name in names:
        for file in (folder / name).glob("*.safetensors"):
            file.unlink()


@pytest.fixture
def flux(tmp_path):
    """The options for a denoiser in scaled fp8 and T5 in GGUF, and those for their plain values."""
    needs("diffusers", 0, 36)
    modules = narrow.modules(narrow.specs("flux1-dev"))
    state = single_files.makers_state(modules["transformer"])
    fp8, values = write_packed(tmp_path / "flux", state, "scale_weight")
    save_file(values, plain := tmp_path / "plain.safetensors")
    architecture, state = single_files.llama_cpp_state(modules["text_encoder_2"])
    gguf, values = write_gguf(tmp_path / "t5.gguf", state, "Q8_0", architecture, reshapes=False)
    plain_t5, _ = write_gguf(tmp_path / "plain.gguf", values, "F32", architecture, reshapes=False)
    model = tmp_path / "model"
    save_without_weights("flux1-dev", modules, model, ["transformer", "text_encoder_2"])
    return [
        [f"--model={model}", f"--file=transformer={denoiser}", f"--file=text_encoder_2={t5}"]
        for denoiser, t5 in ((fp8, gguf), (plain, plain_t5))
    ]


@pytest.fixture
def train(tmp_path, monkeypatch):
    """It returns the losses and the saved LoRA."""
    losses = []

    def spy(loss):
        return lambda *arguments: losses.append(loss(*arguments)) or losses[-1]

    for family in (families.Flow, families.StableDiffusion):
        monkeypatch.setattr(family, "loss", spy(family.loss))

    def train(folder, steps, *options):
        losses.clear()
        train_lora.main([*SHORT, f"--steps={steps}", f"--output={tmp_path / folder}", *options])
        assert (tmp_path / folder / f"sample-{steps}.png").exists()
        lora = load_file(tmp_path / folder / "pytorch_lora_weights.safetensors")
        return [loss.item() for loss in losses], {key: t.clone() for key, t in lora.items()}

    return train


def test_packed_files_train_as_their_plain_values_do(device, flux, train):
    packed, plain = flux
    assert train("packed", 2, *packed)[0] == pytest.approx(train("plain", 2, *plain)[0], rel=1e-5)


@pytest.mark.slow
def test_a_run_from_the_disk_resumes_to_the_bits_of_a_roomy_one(sim, flux, train, monkeypatch):
    plans, fit = [], placement.fit

    def spy(asked, *budgets):
        plans.extend((asked, fit(asked, *budgets)))
        return plans[-1]

    def is_exact(card, ram):
        try:
            workload = fit(plans[0], card, ram).workload
        except placement.PlanError:
            return False
        return not (workload.quantize or workload.vae_tiling)

    def least(start, accepts):
        sizes = range(start, start + 2**28, 2**14)
        return sizes[bisect.bisect(sizes, False, key=accepts)]

    monkeypatch.setattr(placement, "fit", spy)
    losses, lora = train("roomy", 4, *flux[0])
    card = least(allowance(0), lambda size: is_exact(size, 2**36))
    ram = least(2**14, lambda size: is_exact(card, size))
    options = [*flux[0], f"--budget={card} B", f"--host-budget={ram} B"]
    first, _ = train("small", 2, *options)
    rest, resumed = train("small", 4, *options, "--resume")
    assert plans[-1].to_dict()["phases"]["train"]["transformer"]["disk_blocks"]
    assert first + rest == losses and same_bits(resumed, lora)


@pytest.mark.slow
def test_a_file_with_no_name_gives_all_that_it_holds(device, tmp_path, train, monkeypatch):
    needs("diffusers", 0, 36)
    modules, state = single_files.all_in_one("sd15")
    save_file(state, file := tmp_path / "all=in-one.safetensors")
    narrow.pipeline("sd15", modules).save_pretrained(tmp_path / "whole")
    save_without_weights("sd15", modules, tmp_path / "bare", modules)
    # Only a file of full size is taken for a shipped architecture, and sized as one.
    found = model_files.ModelFile(shipped_families()["sd15"], list(modules), [])
    monkeypatch.setattr(model_files, "identify", lambda *_: found)
    monkeypatch.setattr(placement, "fit", lambda plan, *_: plan)
    expected = train("a", 2, f"--model={tmp_path / 'whole'}")[0]
    assert train("b", 2, f"--model={tmp_path / 'bare'}", f"--file={file}")[0] == expected


@pytest.mark.parametrize(
    ("option", "way_out"),
    [("--model={}", "Write --file .*a.safetensors"), ("--file={}.lost", "write NAME=CHECKPOINT")],
)
def test_a_file_in_the_wrong_place_is_told_where_it_goes(tmp_path, option, way_out):
    (file := tmp_path / "a.safetensors").touch()
    with pytest.raises(SystemExit, match=way_out):
        train_lora.main([option.format(file), f"--output={tmp_path}"])
