"""Small helpers that many tests share."""

import contextlib
import dis
import functools
import gc
import itertools
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import narrow
import pytest
import simdev
import tiny
import torch
from packaging.version import Version
from peft import LoraConfig, inject_adapter_in_model

from placement import Placer, Plan
from placement.runtime.loading import entries

ROOT = Path(__file__).parent.parent
LORA = {"train_unet": True, "train_lora": True, "cached_latents": True, "unload_text_encoder": True}
QUANTISED = ["int8", "nf4", "nf4-nested", "torchao-int8", "torchao-fp8", "quanto-int8"]
_WITH_EXIT = bytes([dis.opmap["LOAD_CONST"]] * 3)


def needs(package, *version):
    """Skip the rest of a test under a release of a library that lacks what it uses."""
    wanted = ".".join(map(str, version))
    if Version(metadata.version(package)) < Version(wanted):
        pytest.skip(f"needs {package} {wanted}")


def trio(lora=True, checkpointing=False):
    """A UNet, a VAE and a text encoder, and the UNet's forward."""
    unet, forward = tiny.build(tiny.unet, lora, checkpointing)
    others = {"vae": tiny.build(tiny.vae)[0], "text_encoder": tiny.build(tiny.clip)[0]}
    return {"unet": unet, **others}, forward


def plan(device, flags=LORA, **keys):
    return Plan.from_dict({"device": str(device), "flags": flags, **keys})


def on(device, **more):
    return {"device": str(device), **more}


def tensors(module):
    """Parameters, buffers and gradients, found without the library's help."""
    found = dict(module.named_parameters()) | dict(module.named_buffers())
    return found | {f"{name}.grad": p.grad for name, p in found.items() if p.grad is not None}


def state_of(components):
    found = {}
    for component, module in components.items():
        for name, t in tensors(module).items():
            found[component, name] = (t.device, t.dtype, t.shape, t.requires_grad)
        for name, child in module.named_modules():
            found[component, name, "mode"] = child.training
    return found


def values_of(components):
    return {
        (component, name): t.detach().cpu().clone()
        for component, module in components.items()
        for name, t in tensors(module).items()
    }


def same_bits(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)
    return True


def devices_of(module):
    return {t.device.type for t in tensors(module).values()}


def holds(tensor):
    """Whether it has memory. A released weight has none, whatever its shape says."""
    with torch._C.DisableTorchFunctionSubclass():
        return getattr(tensor, "qdata", tensor).numel() > 0


def nbytes(module):
    return sum(t.nbytes for t in tensors(module).values() if holds(t))


def allocated():
    gc.collect()
    return torch.accelerator.memory_allocated()


def hooks_on(module):
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks")
    return sum(len(getattr(child, kind)) for child in module.modules() for kind in kinds)


def late_copies(device):
    """On the simulated device, make a missing wait show."""
    return simdev.deferred_copies() if device.type == "sim" else contextlib.nullcontext()


def watch_reads(monkeypatch):
    """A list that gets each extent that is read from a checkpoint."""
    seen, read = [], entries.read_extents

    def noting(extents, target):
        extents = list(extents)
        seen.extend(extents)
        read(iter(extents), target)

    monkeypatch.setattr(entries, "read_extents", noting)
    return seen


def loss_of(output):
    return (output.float() - 1).square().mean()


def step(model, forward, device, optimizer, zero=True):
    loss_of(forward(model, device)).backward()
    optimizer.step()
    if zero:
        optimizer.zero_grad()


def add_lora(model, targets=("to_q", "to_v"), **options):
    torch.manual_seed(1)
    config = LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options)
    return inject_adapter_in_model(config, model)


def add_adapter(model, name="default", **options):
    """A LoRA through the model's own method, as a script adds one."""
    torch.manual_seed(1)
    config = LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False, **options)
    model.add_adapter(config, name)


def learners_of(model):
    return {name: p.detach().cpu() for name, p in model.named_parameters() if p.requires_grad}


def quantise(model, kind):
    """Quantise every linear layer with the real library."""
    import bitsandbytes as bnb
    from optimum import quanto

    if kind in ("int8", "nf4", "torchao-fp8"):
        narrow.quantise(model, kind.removeprefix("torchao-"))
    elif kind == "torchao-int8":
        torchao = pytest.importorskip("torchao.quantization")
        torchao.quantize_(model, torchao.Int8WeightOnlyConfig(set_inductor_config=False))
    elif kind == "quanto-int8":
        quanto.quantize(model, weights=quanto.qint8)
        quanto.freeze(model)
    for path, layer in list(model.named_modules()) if kind == "nf4-nested" else ():
        if type(layer) is torch.nn.Linear:
            sizes = (layer.in_features, layer.out_features, layer.bias is not None)
            new = bnb.nn.Linear4bit(*sizes, quant_type="nf4", compress_statistics=True)
            new.load_state_dict(layer.state_dict())
            model.set_submodule(path, new.to("cpu"))
    model.is_loaded_in_8bit, model.is_loaded_in_4bit = kind == "int8", kind.startswith("nf4")
    return model.requires_grad_(False)


def quantised_flux(kind):
    model, forward = tiny.build(tiny.flux)
    if kind != "plain":
        quantise(model, kind)
    if kind.startswith("torchao"):
        # PEFT's torchao layer wants to know how the weight was made, in order to merge.
        from peft.tuners.lora import Linear

        torch.manual_seed(1)
        config = LoraConfig(r=2, init_lora_weights=False)
        for path, layer in list(model.named_modules()):
            if path.endswith(("to_q", "to_v")):
                model.set_submodule(
                    path, Linear(layer, "default", config=config, r=2, init_lora_weights=False)
                )
        return model, forward
    return add_lora(model), forward


def streamed(model, device, count, **state):
    """A Placer in `train`, for a model that streams this many blocks."""
    phases = {"train": {"unet": {"stream_blocks": count, **state}}}
    placer = Placer({"unet": model}, plan(device, phases=phases))
    placer.apply("train")
    return placer


def gradients_of(model, forward, device):
    """Those of one fresh backward pass."""
    model.zero_grad()
    loss_of(forward(model, device)).backward()
    return [p.grad.cpu() for p in model.parameters() if p.grad is not None]


@functools.cache
def _files_with(parts):
    """Those of the imported modules. A part that a rename has left behind is an error."""
    modules = [module for module in list(sys.modules.values()) if type(module) is type(sys)]
    files = {vars(module).get("__file__") or "" for module in modules}
    found = {part: {file for file in files if part in file} for part in parts}
    assert all(found.values()), f"no such file: {[part for part in parts if not found[part]]}"
    return set().union(*found.values())


def interrupt_at(nth, call, where):
    """Raise KeyboardInterrupt at the nth line run in a file whose path has one of `where` in it.

    Return whether it came. Backward runs on this thread meanwhile, so that its lines count too.
    """
    lines, files, earlier = itertools.count(1), _files_with(tuple(where)), sys.gettrace()

    def on_call(frame, *_):
        return on_line if frame.f_code.co_filename in files else None

    def on_line(frame, event, _):
        # Python takes no signal between the end of a `with` block and its `__exit__`.
        is_exit = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 6 : 2] == _WITH_EXIT
        if event == "line" and not is_exit and next(lines) == nth:
            raise KeyboardInterrupt
        return on_line

    with torch.autograd.set_multithreading_enabled(False):
        sys.settrace(on_call)
        try:
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(earlier)
    return False


def python(*arguments, **options):
    """Run a child interpreter that can import the test helpers."""
    env = (
        os.environ
        | {"PYTHONPATH": f"{ROOT / 'tests'}{os.pathsep}{ROOT / 'examples'}"}
        | options.pop("env", {})
    )
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env, **options)
