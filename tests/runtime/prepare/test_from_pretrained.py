import fnmatch
import io
import json
import shutil
import sys
from unittest import mock

import huggingface_hub
import pytest
import tiny_pipelines
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors.torch import load_file, save_file
from support import (
    add_lora,
    devices_of,
    holds,
    needs,
    plan,
    quantise,
    same_bits,
    state_of,
    values_of,
)

from placement import Placer, PlanError, StateError
from placement.cli import main
from placement.runtime.loading import refill
from placement.runtime.transition import engine

RELEASED = {"train": {"text_encoder": {"device": "released"}}}
DTYPES = {"frozen": "bf16", "trainable": "fp32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("a model")
    tiny_pipelines.sdxl().save_pretrained(path)
    return path


def loaded(placer):
    return {name for name, m in placer.components.items() if any(map(holds, m.parameters()))}


def test_nothing_is_loaded_before_a_phase_needs_it(device, folder):
    calls = []
    prepare = {"unet": lambda unet: calls.append(devices_of(unet)) or add_lora(unet)}
    chosen = plan(device, phases=RELEASED, dtypes=DTYPES)
    placer = Placer.from_pretrained(folder, chosen, prepare=prepare)
    assert loaded(placer) == set()
    with placer.phase("cache_latents"):
        assert loaded(placer) == {"vae"}
    with placer.phase("cache_text"):
        assert loaded(placer) == {"text_encoder", "text_encoder_2"}
    placer.apply("train")
    assert loaded(placer) == {"unet"} and placer.check() == []
    with placer.phase("sample"):
        found = values_of(placer.components)
    assert loaded(placer) == {"unet", "vae"} and calls == [{"cpu"}] and placer.check() == []

    pipe = tiny_pipelines.sdxl()
    add_lora(pipe.unet.bfloat16())
    assert same_bits(found, values_of(Placer(pipe, plan(device, dtypes=DTYPES)).components))


def test_a_phase_that_holds_scans_each_component_once(device, folder, monkeypatch):
    placer = Placer.from_pretrained(folder, plan(device, {"train_unet": True}))
    placer.apply("cache_text")
    placer.apply("decode")  # The encoders are parked, and the UNet has never been loaded.
    scanned, scan = [], engine.scan
    monkeypatch.setattr(engine, "scan", lambda name, *a: scanned.append(name) or scan(name, *a))
    placer.apply("decode")
    assert sorted(scanned) == ["text_encoder", "text_encoder_2", "unet", "vae"]


@pytest.mark.parametrize("glob", ["*.base_layer.weight", "*.base*.weight"])
def test_base_weights_that_learn_are_not_rounded_on_their_way_in(device, folder, glob):
    phases = {"train": {"unet": {"trainable": glob}}}
    chosen = plan(device, phases=phases, dtypes=DTYPES)
    placer = Placer.from_pretrained(folder, chosen, prepare={"unet": add_lora})
    placer.apply("train")
    layers = add_lora(tiny_pipelines.sdxl().unet).named_parameters()
    expected = [p.detach() for name, p in layers if name.endswith("base_layer.weight")]
    assert same_bits([p.detach().cpu() for p in placer.trainable_parameters()], expected)
    assert placer.components["unet"].conv_in.weight.dtype == torch.bfloat16


def test_a_component_quantised_in_prepare_is_released_and_refilled(device, folder):
    prepare = {"text_encoder": lambda encoder: quantise(encoder, "nf4")}
    placer = Placer.from_pretrained(folder, plan(device, {}, phases=RELEASED), prepare=prepare)
    outputs = []
    for _ in range(2):
        with placer.phase("cache_text"):
            ids = torch.tensor([[52, 3, 53]], device=device)
            outputs.append(placer.components["text_encoder"](ids).last_hidden_state)
        assert loaded(placer) == set()
    assert same_bits(*outputs)


def test_a_failing_prepare_leaves_the_state_as_it_was(device, folder):
    placer = Placer.from_pretrained(folder, plan(device), prepare={"unet": lambda unet: 1 / 0})
    before = state_of(placer.components)
    with pytest.raises(ZeroDivisionError):
        placer.apply("train")
    assert state_of(placer.components) == before


def test_explain_sizes_what_is_not_loaded_yet(folder):
    placer = Placer.from_pretrained(folder, plan("cpu", dtypes=DTYPES), prepare={"unet": add_lora})
    vae = placer.explain().to_dict()["phases"]["train"]["components"]["vae"]
    count = sum(p.numel() for p in tiny_pipelines.sdxl().vae.parameters())
    assert (vae["parameters"], vae["weight_bytes"], loaded(placer)) == (count, 2 * count, set())


def test_long_loads_show_progress_on_a_terminal(folder, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(refill, "PROGRESS_FROM", 0)
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    Placer.from_pretrained(folder, plan("cpu", {})).apply("decode")
    assert "Loading vae" in terminal.getvalue()


def test_bad_folders_and_names(tmp_path, folder):
    with pytest.raises(PlanError, match=r"no model_index\.json"):
        Placer.from_pretrained(tmp_path, plan("cpu", {}))
    with pytest.raises(PlanError, match="'unte' in prepare"):
        Placer.from_pretrained(folder, plan("cpu", {}), prepare={"unte": add_lora})
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("diffusion_*"))
    with pytest.raises(StateError, match="unet: holds no weights"):
        Placer.from_pretrained(copy, plan("cpu", {}))


def test_leaving_the_phase_that_prepared_a_component_keeps_what_prepare_froze(device, folder):
    placer = Placer.from_pretrained(folder, plan(device), prepare={"unet": add_lora})
    with placer.phase("sample"):
        pass
    named = placer.components["unet"].named_parameters()
    assert all(p.requires_grad == ("lora_" in name) for name, p in named)


def test_a_lora_network_that_prepare_adds_learns_from_the_first_apply(device, folder):
    network = torch.nn.Linear(2, 2)

    def add_network(unet):
        placer.components["lora"] = network

    placer = Placer.from_pretrained(folder, plan(device), prepare={"unet": add_network})
    placer.apply("train")
    assert list(map(id, placer.trainable_parameters())) == list(map(id, network.parameters()))
    assert devices_of(network) == {device.type} and placer.check() == []


def test_a_variant_that_no_component_has_is_refused_and_a_mixed_folder_falls_back(tmp_path, folder):
    copy = shutil.copytree(folder, tmp_path / "copy")
    with pytest.raises(PlanError, match=r"has no variant 'fp16'\. It has no variants"):
        Placer.from_pretrained(copy, plan("cpu", {}), variant="fp16")
    tiny_pipelines.sdxl().vae.half().save_pretrained(copy / "vae", variant="fp16")
    with pytest.raises(PlanError, match=r"has no variant 'pf16'\. It has: fp16"):
        Placer.from_pretrained(copy, plan("cpu", {}), variant="pf16")
    parts = Placer.from_pretrained(copy, plan("cpu", {}), variant="fp16").components
    assert (parts["vae"].dtype, parts["unet"].dtype) == (torch.float16, torch.float32)


@pytest.fixture
def cached(tmp_path, folder, monkeypatch):
    """The hub's cache with two revisions of a model, and no network. The old one's VAE is zeros."""
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("main", "a" * 40), ("old", "b" * 40)):
        (repository / "refs" / branch).write_text(commit)
        snapshot = shutil.copytree(folder, repository / "snapshots" / commit)
    vae = tiny_pipelines.sdxl().vae.requires_grad_(False)
    for parameter in vae.parameters():
        parameter.zero_()
    vae.save_pretrained(snapshot / "vae")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("revision", [None, "old"])
def test_a_cached_hub_id_loads_offline(cached, revision):
    options = {"revision": revision} if revision else {}
    placer = Placer.from_pretrained("some/model", plan("cpu", {}), **options)
    placer.apply("decode")
    expected = tiny_pipelines.sdxl().vae.decoder.conv_in.weight * (revision is None)
    assert same_bits(placer.components["vae"].decoder.conv_in.weight, expected)


def test_every_call_of_the_hub_gets_the_revision_and_the_token(cached, monkeypatch):
    calls = []

    def watched(function):
        def call(*arguments, **options):
            calls.append((function.__name__, options["revision"], options["token"]))
            return function(*arguments, **options)

        return call

    for name in ("snapshot_download", "list_repo_files"):
        monkeypatch.setattr(huggingface_hub, name, watched(getattr(huggingface_hub, name)))
    Placer.from_pretrained("some/model", plan("cpu", {}), revision="old", token="made-up")
    assert set(calls) == {(n, "old", "made-up") for n in ("snapshot_download", "list_repo_files")}


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Puts a folder in the hub's place, and returns the names of the files that were fetched."""

    def start(repository):
        files = [f.relative_to(repository).as_posix() for f in repository.rglob("*") if f.is_file()]
        snapshot, fetched = tmp_path / "snapshot", set()

        def download(model, allow_patterns, **_):
            for pattern in allow_patterns:
                for file in fnmatch.filter(files, pattern):
                    (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(repository / file, snapshot / file)
                    fetched.add(file)
            return str(snapshot)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
        return fetched

    return start


def test_only_what_will_be_loaded_is_asked_of_the_hub(tmp_path, folder, serve):
    """Offline, it is an error to ask for a file that diffusers never fetched."""
    repository = shutil.copytree(folder, tmp_path / "repository")
    shutil.copytree(repository / "vae", repository / "vae_decoder")
    shutil.copy(repository / "vae/config.json", repository)
    (repository / "text_encoder/generation_config.json").write_text("{}")
    fetched = serve(repository)
    loaders = {"vae": folder / "vae", "unet": tiny_pipelines.sdxl().unet.state_dict}
    options = {"loaders": loaders, "components": {"text_encoder_2": None}}
    Placer.from_pretrained("some/model", plan("cpu", {}), **options).apply("sample")
    encoder = ["config.json", "generation_config.json", "model.safetensors"]
    of_encoder = {f"text_encoder/{file}" for file in encoder}
    assert fetched == {"model_index.json", "unet/config.json", *of_encoder}


@pytest.mark.parametrize(
    ("kind", "advice"),
    [(GatedRepoError, "is gated. Accept its licence"), (RepositoryNotFoundError, "Check its name")],
)
def test_a_repository_that_needs_a_token_says_so(monkeypatch, capsys, kind, advice):
    error = kind("401 Client Error.", response=mock.MagicMock(status_code=401, headers={}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(PlanError, match=f"{advice}.* log in"):
        Placer.from_pretrained("some/model", plan("cpu", {}))
    assert main(["plan", "--model", "some/model", "--train-unet"]) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize("where", ["folder", "hub"])
@pytest.mark.parametrize("has_index", [True, False], ids=["pipeline", "lone model"])
def test_a_model_whose_files_lie_in_the_root(tmp_path, serve, capsys, where, has_index):
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, **blocks)
    unet.save_pretrained(root := tmp_path / "root")
    file = root / "diffusion_pytorch_model.safetensors"
    old = {k.replace("to_q", "query"): v.clone() for k, v in load_file(file).items()}
    save_file(old, file)
    if has_index:
        DDPMScheduler().save_pretrained(root)
        DDPMPipeline(unet, DDPMScheduler()).save_config(root)
    model = str(root)
    if where == "hub":
        serve(root)
        model = "some/model"
    placer = Placer.from_pretrained(model, plan("cpu", {}))
    placer.apply("sample")
    assert same_bits(values_of(placer.components), values_of({"unet": unet}))
    needs("diffusers", 0, 36)
    assert main(["plan", "--model", model, "--train-unet", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["phases"]["train"]["memory"]["peak"] > 0
