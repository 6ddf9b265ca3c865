"""A plan's real models at full size on CUDA, and what a trainer runs in each phase.

Nothing here comes from the tracer. `pipeline_calls.py` has the calls that each pipeline makes.
"""

import contextlib
import functools
import gc
import json
import re
import threading
from pathlib import Path

import narrow
import psutil
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from pipeline_calls import calls_for
from planning import amended, estimate, states_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Adafactor

from placement import Placer, Plan, fit
from placement.estimate.memory import allowance
from placement.models.families import shipped_families, shipped_specs
from placement.plan.plan import config_of
from placement.plan.sources import shipped_presets
from placement.runtime.modules.build import build_empty
from placement.runtime.modules.inventory import scan

try:
    import nullcuda
except ImportError:
    nullcuda = None

BF16, MIB, GIB = torch.bfloat16, 1 << 20, 1 << 30
# Only in FLUX.2's single blocks is `to_out` a layer, and not a list of them.
ATTENTION = r".*\.(to_q|to_k|to_v|to_out\.0|to_qkv_mlp_proj)|single_transformer_blocks.*\.to_out"
DENOISERS = ("unet", "transformer", "transformer_2", "refiner_unet")
VAES = ("vae", "audio_vae", "vocoder")
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adafactor": functools.partial(Adafactor, lr=1e-5, relative_step=False, scale_parameter=False),
}
# One that reads its blocks at every step has a test of its own, with fewer steps.
CASES = {name: (name,) for name in shipped_presets() if name != "qwen-image-lora-12gb"}
CASES |= {f"flux-lora in {method}": ("flux-lora", method) for method in ("nf4", "int8", "fp8")}


def flush():
    """Forget the last run: its cached memory on both sides, and its peak."""
    gc.collect()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_memory_stats()


@contextlib.contextmanager
def capacity(nbytes):
    """Let torch's allocator reserve this much and no more."""
    torch.cuda.empty_cache()
    if nullcuda:
        with nullcuda.settings(capacity=nbytes):
            yield
        return
    torch.cuda.set_per_process_memory_fraction(min(1.0, nbytes / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def any_size():
    """Lift the null device's capacity, for models that no one card holds."""
    if nullcuda:
        return nullcuda.settings(capacity=1024 * GIB)
    return contextlib.nullcontext()


def build(spec, dtype=BF16):
    """A frozen model of zeros on the device, in the dtypes that its own loader would give."""
    model = build_empty(spec).requires_grad_(False)
    kept = set(model._keep_in_fp32_modules or ()) if spec.library == "diffusers" else set()
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(torch.float32 if kept & set(name.split(".")) else dtype)
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    every_name = model.named_parameters(remove_duplicate=False)
    ties = {name: first_names[parameter] for name, parameter in every_name}
    model.to_empty(device="cuda")
    for name, first in ties.items():
        if name != first:
            path, _, key = name.rpartition(".")
            setattr(model.get_submodule(path), key, model.get_parameter(first))
    if spec.library == "transformers" and hasattr(model, "shared"):
        model.encoder.embed_tokens.weight = model.shared.weight
    for tensor in (*model.parameters(), *model.buffers()):  # A buffer may hold indices.
        tensor.zero_()
    return model


def add_lora(model, rank):
    inject_adapter_in_model(LoraConfig(r=rank, target_modules=ATTENTION), model)


def write_zeros(path, state):
    """A safetensors file of zeros that takes no room on the disk."""
    header, end = {}, 0
    for key, tensor in state.items():
        dtype = {BF16: "BF16", torch.float32: "F32", torch.int64: "I64"}[tensor.dtype]
        offsets = [end, end := end + tensor.nbytes]
        header[key] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return path


def quantise(model, method):
    """On the device, since whatever the host writes takes real RAM."""
    import bitsandbytes as bnb

    if method == "fp8":
        torchao = pytest.importorskip("torchao.quantization")
        return torchao.quantize_(model, torchao.Float8WeightOnlyConfig(set_inductor_config=False))
    for path in [path for path, layer in model.named_modules() if type(layer) is torch.nn.Linear]:
        if path.endswith(".wo"):  # As transformers leaves it.
            continue
        layer = model.get_submodule(path)
        sizes = (layer.in_features, layer.out_features, layer.bias is not None)
        if method == "nf4":
            options = {"quant_type": "nf4", "compress_statistics": False}
            new = bnb.nn.Linear4bit(*sizes, BF16, device="meta", **options)
            new.weight = bnb.nn.Params4bit(layer.weight.data, False, module=new, **options)
        else:
            new = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, device="meta")
            new.weight = bnb.nn.Int8Params(layer.weight.data, False)
        new.bias = layer.bias
        new.weight._quantize(layer.weight.device)
        model.set_submodule(path, new)
    model.is_loaded_in_8bit, model.is_loaded_in_4bit = method == "int8", method == "nf4"


def specs_for(plan):
    families = {name: family.components for name, family in shipped_families().items()}
    specs = narrow.specs(plan.model, narrowed={})
    if plan.flags.train_adapter:
        specs["controlnet"] = shipped_specs()[families[plan.model]["controlnet"]]
    if plan.flags.train_refiner:
        specs["refiner_unet"] = shipped_specs()[families["sdxl-refiner"]["unet"]]
    return specs


def plan_for(name, quantize=None, **overrides):
    """A shipped preset. The limit on pinning is given, as the null device's pins take no RAM."""
    workload = overrides.pop("workload", {}) | {"quantize": {"transformer": quantize}}
    limit = "1 TB" if nullcuda else "auto"
    return Plan.load(name, workload=workload, pinned_memory=limit, **overrides)


def family_plan(family, **workload):
    """The LoRA preset of a family. Those that have none of their own borrow a sibling's."""
    borrowed = {"sd35-medium": "sd35-lora", "sdxl-refiner": "sdxl-lora"}
    if family in borrowed:
        return plan_for(borrowed[family], model=family, workload=workload)
    names = [name for name in shipped_presets() if name.endswith("-lora")]
    own = [name for name in names if Plan.load(name).model == family]
    return plan_for(min(own, key=len), workload=workload)


def fitted_plan(name, gib):
    return fit(plan_for(name), gib * GIB, 64 * GIB)


def predicted(plan):
    """Each phase's `memory`, as `placement plan --json` has it."""
    phases = estimate(plan)["phases"]
    return {name: phase["memory"] for name, phase in phases.items()}


def allowed(memory):
    """What torch's allocator may reserve on a card that the phase just fits."""
    return memory["peak"] + memory["allowance"] - allowance.CONTEXT - allowance.WORKSPACE


def is_within_tolerance(said, measured):
    return abs(said - measured) <= max(0.03 * measured, 0.15 * GIB)


def autocast(workload):
    return torch.autocast("cuda", BF16, enabled=workload.autocast is not None)


def backward(calls, model, encodes_text=False):
    batch = calls.workload.batch_size
    latents = calls.latents(model, batch)
    target = torch.randn_like(latents)
    with autocast(calls.workload):
        text = calls.encode_text(batch) if encodes_text else None
        prediction = calls.predict(model, latents + target, text)
    calls.loss(prediction, target).backward()


class Run:
    """A trainer for one plan. Each phase has a method of its name. `folder` gets the loaders."""

    def __init__(self, plan, folder):
        self.plan, self.workload, self.modules, loaders = plan, plan.workload, {}, {}
        specs = specs_for(plan)
        for name, spec in specs.items():
            state = states_of(plan, "train", specs)[name]
            module = self.modules[name] = build(spec)
            if state.device == "released" or state.waits_on_disk:
                loaders[name] = write_zeros(folder / f"{name}.safetensors", module.state_dict())
            self._set_up(name, module, state)
        self.calls = calls_for(plan.model, self.modules, self.workload)
        self.placer = Placer(self.modules, plan, loaders=loaders, token_ids={"text_encoder": [7]})
        # A real run starts with an empty card. What is parked before its release would have its
        # fingerprint taken on the host, which is real arithmetic even beside the null device.
        away = {name: {"device": "released" if name in loaders else "cpu"} for name in self.modules}
        self.placer.apply(away)
        flush()
        self.placer.apply("train")
        self.optimizer = OPTIMIZERS[self.workload.optimizer](self.placer.trainable_parameters())
        self.placer.attach(self.optimizer)

    def _set_up(self, name, module, state):
        by_hand = not self.workload.apply
        if by_hand and (method := config_of(self.plan).quantization(name)):
            quantise(module, method)
        if "lora" in state.trainable:
            add_lora(module, self.workload.lora_rank)
        if by_hand and self.workload.gradient_checkpointing and state.training:
            if hasattr(module, "enable_gradient_checkpointing"):
                module.enable_gradient_checkpointing()
            else:
                module.gradient_checkpointing_enable({"use_reentrant": False})

    def train(self):
        """Three steps from a fresh optimizer. The last one's gradients are left in place."""
        self.optimizer.state.clear()
        for _ in range(3):
            self.optimizer.zero_grad()
            self.step()

    def step(self):
        for _ in range(self.workload.gradient_accumulation or 1):
            self.backward()
        self.optimizer.step()

    def backward(self):
        """Two experts each have a pass of their own."""
        flags = self.plan.flags
        for name in ["refiner_unet"] if flags.train_refiner else self._denoisers():
            backward(self.calls, self.modules[name], encodes_text=not flags.unload_text_encoder)

    def cache_text(self):
        self.calls.encode_text(self.workload.batch_size)

    def cache_latents(self):
        self.calls.encode(self.workload.batch_size)

    def denoise(self):
        for name in self._denoisers() * 2:
            model = self.modules[name]
            with autocast(self.workload):
                self.calls.predict(model, self.calls.latents(model, self.calls.guided_batch))

    def decode(self):
        with autocast(self.workload):
            self.calls.decode()

    def sample(self):
        with autocast(self.workload):
            self.calls.encode_prompts()
        self.denoise()
        self.decode()

    def unload(self):
        pass

    def _denoisers(self):
        return [name for name in DENOISERS if name in self.modules]

    def entered(self, phase):
        """A context for the phase. `train` is where the run already is."""
        return contextlib.nullcontext() if phase == "train" else self.placer.phase(phase)

    def on_a_card(self, gib):
        """Go from an empty card through every phase, and train again. Return the peak."""
        self.placer.apply("unload")
        flush()
        with capacity(gib * GIB - allowance.CONTEXT - allowance.WORKSPACE):
            self.placer.apply("train")
            for phase in (*self.plan.phases, "train"):
                with self.entered(phase):
                    getattr(self, phase)()
        return torch.cuda.max_memory_allocated()

    def peak(self, phase):
        """The most that is allocated while the present phase does its work."""
        torch.cuda.reset_peak_memory_stats()
        getattr(self, phase)()
        return torch.cuda.max_memory_allocated()

    def runs_in(self, phase, nbytes):
        """Whether the present phase does its work, twice over, in this capacity."""
        if phase == "train":
            self.optimizer.zero_grad()
            self.optimizer.state.clear()
        try:
            with capacity(nbytes):
                for _ in range(1 if phase == "train" else 2):
                    getattr(self, phase)()
                return torch.cuda.memory_reserved() <= nbytes
        except torch.OutOfMemoryError:
            pass
        for module in self.modules.values():
            if hasattr(module, "clear_cache"):  # A video VAE keeps its last frames after an error.
                module.clear_cache()
        gc.collect()
        return False

    def need(self, phase, peak, step=64 * MIB):
        """The smallest capacity in which the present phase runs, to within `step`."""
        low, high = peak, peak + 2 * step
        while not self.runs_in(phase, high):
            low, high = high, peak + 2 * (high - peak)
        while high - low > step:
            middle = (low + high) // 2
            low, high = (low, middle) if self.runs_in(phase, middle) else (middle, high)
        if phase == "train":
            self.train()  # A failed attempt leaves no gradients and no state.
        return high


class RunFromFiles(Run):
    """The same trainer, for a model that is loaded from a sparse file for each component."""

    def __init__(self, plan, folder):
        files, prepare = {}, {}
        for name, spec in specs_for(plan).items():
            with torch.device("meta"):
                state = build_empty(spec).to(BF16).state_dict()
            files[name] = write_zeros(folder / f"{name}.safetensors", state)
            if name in DENOISERS:
                prepare[name] = functools.partial(add_lora, rank=plan.workload.lora_rank)
        self.plan, self.workload = amended(plan, {"files": files}), plan.workload
        self.placer = Placer.from_pretrained(plan.model, self.plan, prepare=prepare)
        self.modules = dict(self.placer.components)
        self.calls = calls_for(plan.model, self.modules, self.workload)

    def through_every_phase(self, gib):
        """Cache, take a step, visit each other phase, and take another. Return what a step read."""
        flush()
        with capacity(gib * GIB - allowance.CONTEXT - allowance.WORKSPACE):
            for phase in ("cache_latents", "cache_text"):
                with self.placer.phase(phase):
                    getattr(self, phase)()
            self.placer.apply("train")
            self.optimizer = torch.optim.AdamW(self.placer.trainable_parameters())
            self.placer.attach(self.optimizer)
            self.step()
            for phase in ("sample", "denoise", "decode", "unload"):
                with self.placer.phase(phase):
                    getattr(self, phase)()
            before = psutil.Process().io_counters().read_chars
            self.step()
        return psutil.Process().io_counters().read_chars - before


@contextlib.contextmanager
def watching_ram():
    """A list that gets the process's anonymous and shared RAM, many times a second."""
    seen, done = [], threading.Event()

    def watch():
        while not done.wait(0.02):
            status = Path("/proc/self/status").read_text()
            seen.append(1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that give the card work: no views, and no bare allocations."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name, values = func.overloadpacket.__name__, tree_leaves((args, result))
        is_idle = func.is_view or "empty" in name or name in ("_unsafe_view", "set_")
        self.count += not is_idle and any(torch.is_tensor(v) and v.is_cuda for v in values)
        return result


def counts_of_step(run):
    """What one more step of a run does on the null device, under the names of `cost`."""
    run.optimizer.zero_grad()
    read = psutil.Process().io_counters().read_chars
    with nullcuda.counting() as seen, OperatorCounter() as operators:
        run.step()
    return {
        "operators": operators.count,
        "upload_bytes": seen.h2d_bytes,
        "download_bytes": seen.d2h_bytes,
        "disk_bytes": psutil.Process().io_counters().read_chars - read,
    }


def peak_of(work):
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def training_peaks(family):
    """The predicted and the measured peak of a LoRA's step, with checkpointing and without.

    Only the denoisers are built, and there is no Placer, which makes it much quicker than a `Run`.
    """
    flush()
    plan = family_plan(family)
    models = {name: build(spec) for name, spec in specs_for(plan).items() if name in DENOISERS}
    learners = []
    for model in models.values():
        add_lora(model, plan.workload.lora_rank)
        learners += [
            parameter for parameter in model.train().parameters() if parameter.requires_grad
        ]
    for parameter in learners:
        parameter.data = parameter.data.float()
        parameter.grad = torch.zeros_like(parameter)
    optimizer = torch.optim.AdamW(learners)
    optimizer.step()  # Its state is there from the second step on.
    calls = calls_for(family, models, plan.workload)

    def step():
        for model in models.values():
            backward(calls, model)
        optimizer.step()

    peaks = {}
    for name, checkpointing in (("plain", False), ("checkpointed", True)):
        for model in models.values() if checkpointing else ():
            model.enable_gradient_checkpointing()
        optimizer.zero_grad()
        said = predicted(family_plan(family, gradient_checkpointing=checkpointing))
        peaks[name] = said["train"]["peak"], peak_of(step)
    for clear in scan("", list(models.values())).memos:  # Qwen-Image's class keeps its tables.
        clear()
    return peaks


def vae_peaks(family):
    """The predicted and the measured peak of encoding and of decoding, with nothing beside them."""
    flush()
    plan = family_plan(family)
    models = {name: build(spec) for name, spec in specs_for(plan).items() if name in VAES}
    calls = calls_for(family, models, plan.workload)
    measured = {"cache_latents": peak_of(lambda: calls.encode(plan.workload.batch_size))}
    with autocast(plan.workload):
        measured["decode"] = peak_of(calls.decode)
    said = predicted(plan)
    return {phase: (said[phase]["peak"], peak) for phase, peak in measured.items()}
