"""Blocks that stay in their checkpoint give the bits of a resident run, and hold no RAM."""

import copy
import functools
import gc
import itertools
import os
import threading

import psutil
import pytest
import simdev
import tiny
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from support import (
    add_lora,
    allocated,
    gradients_of,
    holds,
    interrupt_at,
    late_copies,
    loss_of,
    plan,
    same_bits,
    watch_reads,
)

from placement import Placer, PlanError, StateError
from placement.plan import streaming

ALL = {"stream_blocks": 4, "disk_blocks": 4}
FORWARD = tiny.flux()[1]
WEIGHT = "single_transformer_blocks.0.proj_mlp.weight"


@pytest.fixture
def file(tmp_path):
    tiny.build(tiny.flux)[0].save_pretrained(tmp_path / "model")
    return tmp_path / "model" / "diffusion_pytorch_model.safetensors"


def disk_plan(device, state=ALL, **keys):
    phases = keys.pop("phases", {}) | {"train": {"unet": state}}
    return plan(device, phases=phases, **keys)


def loaded(file, device, state=ALL, prepare=add_lora, **keys):
    chosen = disk_plan(device, state, **keys)
    placer = Placer.from_pretrained(file.parent, chosen, prepare={"transformer": prepare})
    placer.apply("train")
    return placer, placer.components["transformer"]


def resident(device, dtype=torch.float32, change=lambda model: None):
    model = add_lora(tiny.build(tiny.flux)[0].to(dtype)).to(device)
    change(model)
    return gradients_of(model, FORWARD, device)


def in_blocks(model):
    weights = model.named_parameters()
    return {name: p for name, p in weights if "blocks." in name and "lora" not in name}


def blocks_in_ram(model):
    return {
        name.rsplit(".")[0] + name.split(".")[1]
        for name, p in in_blocks(model).items()
        if p.is_cpu and holds(p)
    }


def readers():
    return [thread for thread in threading.enumerate() if "placement" in thread.name]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("streamed", "on_disk"), [(4, 4), (4, 1)])
def test_gradients_are_the_resident_runs_also_after_other_phases(
    device, file, monkeypatch, streamed, on_disk, checkpointing
):
    monkeypatch.setattr(streaming, "_LARGEST_CHUNK", 4096)
    workload = {"apply": True, "gradient_checkpointing": checkpointing}
    state = {"stream_blocks": streamed, "disk_blocks": on_disk}
    phases = {"denoise": {"unet": {"device": "on_demand"}}}
    expected = resident(device)
    with late_copies(device):
        placer, model = loaded(file, device, state, workload=workload, phases=phases)
        for phase in ("sample", "cache_text", "denoise", "unload"):
            assert same_bits(gradients_of(model, FORWARD, device), expected)
            assert len(blocks_in_ram(model)) == streamed - on_disk
            with placer.phase(phase):
                assert phase == "sample" or not any(map(holds, in_blocks(model).values()))
                if phase in ("sample", "denoise"):
                    FORWARD(model, device)
        assert same_bits(gradients_of(model, FORWARD, device), expected)
    assert not readers()
    assert placer.check() == []


@pytest.mark.parametrize("make", [tiny.unet, tiny.clip])
def test_a_model_that_the_script_loaded_gives_up_its_ram(device, tmp_path, make):
    model, forward = tiny.build(make)
    model.save_pretrained(tmp_path)
    model, expected = (tiny.build(make, lora=True)[0] for _ in range(2))
    state = {"device": "accelerator", "trainable": "lora", "stream_blocks": 2, "disk_blocks": 2}
    placer = Placer({"unet": model}, disk_plan(device, state), loaders={"unet": tmp_path})
    with late_copies(device):
        placer.apply("train")
        for _ in range(2):
            found = gradients_of(model, forward, device)
    assert same_bits(found, gradients_of(expected.to(device), forward, device))
    assert {holds(p) for p in model.parameters() if p.is_cpu} == {False}


def test_offloaded_activations_leave_the_blocks_on_disk(device, file):
    _, model = loaded(file, device, ALL | {"offload_activations": True})
    with late_copies(device):
        assert same_bits(gradients_of(model, FORWARD, device), resident(device))
    assert not blocks_in_ram(model)


@pytest.mark.parametrize("save", ["safetensors", "deep copy", "a view that is kept"])
def test_what_a_save_has_read_goes_back_to_disk(device, file, tmp_path, save):
    _, model = loaded(file, device)
    if save == "safetensors":
        save_file(model.state_dict(), tmp_path / "all.safetensors")
    elif save == "deep copy":
        copy.deepcopy(model)
    else:
        view = model.get_parameter(WEIGHT).view(-1)
        gradients_of(model, FORWARD, device)
        del view
    gc.collect()
    assert same_bits(gradients_of(model, FORWARD, device), resident(device))
    assert not blocks_in_ram(model)


def test_a_save_that_would_exhaust_the_ram_is_refused(device, file, tmp_path, monkeypatch):
    _, model = loaded(file, device)
    memory, swap = psutil.virtual_memory(), psutil.swap_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=1 << 20))
    monkeypatch.setattr(psutil, "swap_memory", lambda: swap._replace(free=0))
    with pytest.raises(StateError, match="save only the adapter"):
        save_file(model.state_dict(), tmp_path / "all.safetensors")
    assert same_bits(gradients_of(model, FORWARD, device), resident(device))
    assert not blocks_in_ram(model)
    save_file(get_peft_model_state_dict(model), tmp_path / "lora.safetensors")


def test_weights_are_cast_as_they_are_read(device, file):
    def forward(model, device):
        with torch.autocast(device.type, torch.bfloat16):
            return FORWARD(model, device)

    _, model = loaded(file, device, dtypes={"frozen": "bf16"})
    expected = add_lora(tiny.build(tiny.flux)[0].bfloat16()).to(device)
    assert same_bits(gradients_of(model, forward, device), gradients_of(expected, forward, device))
    model.float()
    assert not blocks_in_ram(model)
    expected.float()
    assert same_bits(gradients_of(model, FORWARD, device), gradients_of(expected, FORWARD, device))


def test_a_step_reads_what_the_estimate_says_and_the_next_block_early(device, file, monkeypatch):
    placer, model = loaded(file, device)
    gradients_of(model, FORWARD, device)
    reads, seen = watch_reads(monkeypatch), []

    def count_reads(*_):
        for thread in readers():
            thread.join()
        seen.append(sum(extent.nbytes for extent in reads))

    model.transformer_blocks[0].attn.register_forward_pre_hook(count_reads)
    gradients_of(model, FORWARD, device)
    sizes = [
        sum(p.nbytes for name, p in block.named_parameters() if "lora" not in name)
        for block in (*model.transformer_blocks, *model.single_transformer_blocks)
    ]
    # One runs, the next is on its way up, and the third has been read.
    assert seen == [sum(sizes[:3])]
    assert sum(extent.nbytes for extent in reads) == sum(sizes) + sum(sizes[:2])
    cost = placer.explain().to_dict()["phases"]["train"]["cost"]
    assert cost["disk_bytes"] == sum(sizes) + sum(sizes[:2])


def test_a_prepare_gets_the_model_unread_and_may_use_it(device, file, monkeypatch):
    reads, seen = watch_reads(monkeypatch), []

    def prepare(model):
        seen.extend([len(reads), FORWARD(model, "cpu"), blocks_in_ram(model)])
        add_lora(model, use_dora=True)

    _, model = loaded(file, device, prepare=prepare, dtypes={"trainable": "fp32"})
    expected = tiny.build(tiny.flux)[0]
    assert seen[0] == 0 and same_bits(seen[1], FORWARD(expected, "cpu")) and not seen[2]
    add_lora(expected, use_dora=True).to(device)
    assert same_bits(gradients_of(model, FORWARD, device), gradients_of(expected, FORWARD, device))
    assert not blocks_in_ram(model)


def test_a_script_reads_and_saves_the_weights_on_disk(device, file, tmp_path):
    _, model = loaded(file, device, prepare=lambda model: None, flags={})
    model.to(device).save_pretrained(tmp_path / "copy")
    assert same_bits(load_file(tmp_path / "copy" / file.name), load_file(file))
    assert same_bits(model.get_parameter(WEIGHT).cpu(), load_file(file)[WEIGHT])
    assert not blocks_in_ram(model)


@pytest.mark.parametrize("when", ["between steps", "as its block runs"])
def test_a_write_to_a_weight_on_disk_is_kept(device, file, when):
    def double(model, *_):
        model.get_parameter(WEIGHT).data.mul_(2)

    placer, model = loaded(file, device)
    expected = resident(device, change=double)
    with late_copies(device):
        if when == "between steps":
            double(model)
        else:
            layer = model.single_transformer_blocks[0].attn
            with layer.register_forward_pre_hook(lambda *_: double(model)):
                FORWARD(model, device)
        assert same_bits(gradients_of(model, FORWARD, device), expected)
        with placer.phase("unload"):
            pass
        assert same_bits(gradients_of(model, FORWARD, device), expected)
    assert [name for name, p in in_blocks(model).items() if holds(p)] == [WEIGHT]
    assert placer.check() == []


def overwrite(file, keeps_time=False):
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(before.st_size // 4)
        stream.write(bytes(before.st_size // 2))
    if keeps_time:
        file.chmod(0o640)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(file):
    save_file({key: -value for key, value in load_file(file).items()}, file.with_name("new"))
    file.with_name("new").replace(file)


DAMAGE = {
    "overwritten": overwrite,
    "overwritten with its old time": functools.partial(overwrite, keeps_time=True),
    "replaced": replace,
    "cut short": lambda file: os.truncate(file, file.stat().st_size // 2),
    "deleted": os.remove,
}


@pytest.mark.parametrize("when", ["before a step", "before backward", "in another phase"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.filterwarnings("ignore:.*differ from")
def test_a_damaged_file_gives_an_error_and_no_other_weights(device, file, damage, when):
    before = allocated()
    placer, model = loaded(file, device)
    gradients_of(model, FORWARD, device)
    with late_copies(device), pytest.raises(StateError, match=file.parent.name):
        loss = loss_of(FORWARD(model, device)) if when == "before backward" else None
        with placer.phase("unload" if when == "in another phase" else {}):
            DAMAGE[damage](file)
        (loss_of(FORWARD(model, device)) if loss is None else loss).backward()
    with pytest.raises(StateError):
        FORWARD(model, device)
    del loss
    placer.close()
    assert not readers() and allocated() == before


def test_a_file_that_is_put_back_serves_again_if_its_weights_were_proved(device, file):
    model, saved = add_lora(tiny.build(tiny.flux)[0]), file.read_bytes()
    Placer({"unet": model}, disk_plan(device), loaders={"unet": file}).apply("train")
    overwrite(file)
    with pytest.raises(StateError, match="has other values"):
        FORWARD(model, device)
    file.write_bytes(saved)
    assert same_bits(gradients_of(model, FORWARD, device), resident(device))


def test_closing_releases_it_and_frees_the_buffers(sim, file):
    before = simdev.pinned_bytes()
    placer, model = loaded(file, sim, {"stream_blocks": 3, "disk_blocks": 2})
    FORWARD(model, sim)
    assert simdev.pinned_bytes() > before
    placer.close()
    assert not readers() and not any(map(holds, in_blocks(model).values()))
    assert simdev.pinned_bytes() - before <= 2 * sum(
        p.nbytes for p in model.parameters() if holds(p)
    )
    with pytest.raises(StateError, match="is released"):
        FORWARD(model, "cpu")
    assert same_bits(gradients_of(model.to(sim), FORWARD, sim), resident(sim))
    assert {(type(p), p.device) for p in model.parameters()} == {(torch.nn.Parameter, sim)}


@pytest.mark.parametrize("stride", [997, pytest.param(53, marks=pytest.mark.slow)])
def test_ctrl_c_anywhere_in_a_step_leaves_the_weights_on_disk(device, file, stride):
    placer, model = loaded(file, device)
    expected = resident(device)
    where = ("offload/streamer.py", "offload/streamed_block.py", "loading/read_ahead.py")
    step = functools.partial(gradients_of, model, FORWARD, device)
    with late_copies(device):
        for line in itertools.count(1, stride):
            if not interrupt_at(line, step, where):
                break
            if line % 2:
                placer.apply("train")
            assert same_bits(step(), expected)
            assert not readers() and not blocks_in_ram(model)
    assert line > 1000


@pytest.mark.parametrize(
    ("state", "keys", "loader", "cause"),
    [
        ({"stream_blocks": 2, "disk_blocks": 3}, {}, "file", "only 2 blocks are streamed"),
        (ALL, {"workload": {"quantize": {"unet": "nf4"}}}, "file", "is quantised to nf4"),
        (ALL, {}, "function", "is a function"),
        (ALL, {}, "none", "nothing could refill it"),
        (ALL | {"trainable": "all", "stream_trainable": True}, {}, "file", "what learns is in no"),
    ],
)
def test_what_cannot_stay_on_disk_is_refused_by_name(device, file, state, keys, loader, cause):
    loaders = {"file": {"unet": file}, "function": {"unet": lambda: load_file(file)}, "none": {}}
    model = add_lora(tiny.build(tiny.flux)[0])
    with pytest.raises(PlanError, match=cause):
        Placer({"unet": model}, disk_plan(device, state, **keys), loaders=loaders[loader])


def test_a_fitted_plan_keeps_in_ram_a_module_that_has_no_checkpoint(device):
    model = add_lora(tiny.build(tiny.flux)[0])
    placer = Placer({"unet": model}, disk_plan(device, workload={"apply": True}))
    for phase in ("unload", "train"):
        placer.apply(phase)
    assert same_bits(gradients_of(model, FORWARD, device), resident(device))
    assert len(blocks_in_ram(model)) == 4


@pytest.mark.parametrize("change", ["another layer", "other values", "no file"])
@pytest.mark.filterwarnings("ignore:.*differ from")
def test_a_fitted_plan_parks_a_module_that_its_folder_no_longer_gives(
    device, file, change, monkeypatch
):
    def load():
        torch.manual_seed(0)
        model = type(tiny.flux()[0]).from_pretrained(file.parent)
        if change == "another layer":
            model.extra = torch.nn.Linear(2, 2)
        for weight in model.parameters() if change == "other values" else ():
            weight.data = weight.data + 0.01
        return add_lora(model.train())

    model, expected = load(), gradients_of(load().to(device), FORWARD, device)
    if change == "no file":
        file.unlink()
    chosen = disk_plan(device, {"waits": "released"}, workload={"apply": True})
    placer = Placer({"unet": model}, chosen)
    placer.apply("unload")
    assert placer.check() == []
    reads = watch_reads(monkeypatch)
    for phase in ("train", "unload", "train"):
        placer.apply(phase)
    assert same_bits(gradients_of(model, FORWARD, device), expected) and not reads


@pytest.mark.parametrize("method", ["nf4", "int8", "fp8"])
def test_a_quantised_component_that_waits_released_is_prepared_unread(device, file, method):
    if method == "fp8":
        pytest.importorskip("torchao")
    found = []
    for state in ({}, {"waits": "released"}):
        keys = {
            "workload": {"apply": True, "quantize": {"unet": method}},
            "dtypes": {"trainable": "fp32"},
        }
        placer, model = loaded(file, device, state, **keys)
        with placer.phase("unload"):
            pass
        found.append(gradients_of(model, FORWARD, device))
    assert same_bits(*found)


def test_a_component_that_waits_released_keeps_no_copy(device, file):
    phases = {"sample": {"unet": {"device": "on_demand"}}}
    placer, model = loaded(file, device, {"waits": "released"}, phases=phases)
    for phase in ("sample", "decode"):
        with placer.phase(phase):
            assert not any(map(holds, in_blocks(model).values()))
        assert same_bits(gradients_of(model, FORWARD, device), resident(device))
