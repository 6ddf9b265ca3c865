"""A plan's real models at full size on CUDA, and what a trainer runs in each phase.

Nothing here comes from the tracer. Pipelines branch on values, which the null device does not have,
so each component is called directly, with the arguments that its pipeline passes.
"""

import contextlib
import functools
import gc
import json

import narrow
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import Adafactor

from placement import Placer, Plan, fit
from placement.estimate import catalog, dry_run
from placement.estimate.memory import allowance
from placement.policy.plan import quantisation_of, states_of
from placement.policy.sources import shipped_presets
from placement.runtime.modules.build import build_empty

try:
    import nullcuda
except ImportError:
    nullcuda = None

BF16, MIB, GIB = torch.bfloat16, 1 << 20, 1 << 30
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adafactor": functools.partial(Adafactor, lr=1e-5, relative_step=False, scale_parameter=False),
}
CASES = {name: (name,) for name in shipped_presets()}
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


def build(spec, dtype=BF16):
    """A frozen model of zeros on the device, in the dtypes that its own loader would give."""
    model = build_empty(spec).requires_grad_(False)
    kept = set(model._keep_in_fp32_modules or ()) if spec.library == "diffusers" else set()
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(torch.float32 if kept & set(name.split(".")) else dtype)
    model.to_empty(device="cuda")
    if spec.library == "transformers" and hasattr(model, "shared"):
        model.encoder.embed_tokens.weight = model.shared.weight
    for parameter in model.parameters():
        parameter.zero_()
    return model


def write_zeros(path, state):
    """A safetensors file of zeros that takes no room on the disk."""
    header, end = {}, 0
    for key, tensor in state.items():
        dtype = {BF16: "BF16", torch.float32: "F32"}[tensor.dtype]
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
    families = catalog.contents()["families"]
    specs = narrow.specs(plan.model, narrowed={})
    if plan.flags.train_adapter:
        specs["controlnet"] = catalog.shipped_spec(families[plan.model]["controlnet"])
    if plan.flags.train_refiner:
        specs["refiner_unet"] = catalog.shipped_spec(families["sdxl-refiner"]["unet"])
    return specs


def plan_for(name, quantize=None, **overrides):
    """A shipped preset. The limit on pinning is given, as the null device's pins take no RAM."""
    workload = overrides.pop("workload", {}) | {"quantize": {"transformer": quantize}}
    limit = "1 TB" if nullcuda else "auto"
    return Plan.load(name, workload=workload, pinned_memory=limit, **overrides)


def fitted_plan(name, gib):
    return fit(plan_for(name), gib * GIB, 64 * GIB)


def predicted(plan):
    """Each phase's `memory`, as `placement plan --json` has it."""
    phases = dry_run.estimate(plan, catalog.find_model(plan))["phases"]
    return {name: phase["memory"] for name, phase in phases.items()}


def allowed(memory):
    """What torch's allocator may reserve on a card that the phase just fits."""
    return memory["peak"] + memory["allowance"] - allowance.CONTEXT - allowance.WORKSPACE


def noise(*shape, dtype=BF16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def leave_out_the_hosts_arithmetic(optimizer, *_):
    """It would write a whole model and its optimizer's state, in real RAM."""
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.is_cpu:
            parameter.grad = None


class Run:
    """A trainer for one plan. Each phase has a method of its name. `folder` gets the loaders."""

    def __init__(self, plan, folder):
        self.plan, self.workload, self.modules, loaders = plan, plan.workload, {}, {}
        specs = specs_for(plan)
        for name, spec in specs.items():
            state = states_of(plan, "train", specs)[name]
            module = self.modules[name] = build(spec)
            if state.device == "released":
                loaders[name] = write_zeros(folder / f"{name}.safetensors", module.state_dict())
            self._set_up(name, module, state)
        self.placer = Placer(self.modules, plan, loaders=loaders, token_ids={"text_encoder": [7]})
        # A real run starts with an empty card.
        self.placer.apply({name: {"device": "cpu"} for name in self.modules})
        flush()
        self.placer.apply("train")
        self.optimizer = OPTIMIZERS[self.workload.optimizer](self.placer.trainable_parameters())
        if nullcuda:
            self.optimizer.register_step_pre_hook(leave_out_the_hosts_arithmetic)
        self.placer.attach(self.optimizer)

    def _set_up(self, name, module, state):
        by_hand = not self.workload.apply
        if by_hand and (method := quantisation_of(self.plan, name)):
            quantise(module, method)
        if "lora" in state.trainable:
            config = LoraConfig(r=self.workload.lora_rank, target_modules=ATTENTION)
            inject_adapter_in_model(config, module)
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
        flags = self.plan.flags
        name = "refiner_unet" if flags.train_refiner else self._denoisers()[0]
        latents = self._latents(self.workload.batch_size)
        target = torch.randn_like(latents)
        with self._autocast():
            text = None if flags.unload_text_encoder else self._encode_text()
            prediction = self._predict(name, latents + target, text)
        torch.nn.functional.mse_loss(prediction.float(), target.float()).backward()

    def cache_text(self):
        self._encode_text()

    def cache_latents(self):
        shape = (self.workload.batch_size, 3, *self._frames(1), *self.workload.resolution)
        self.modules["vae"].encode(noise(*shape)).latent_dist.sample()

    def denoise(self):
        is_guided_in_one_batch = self.plan.model.startswith("sd")
        for name in self._denoisers() * 2:
            with self._autocast():
                self._predict(name, self._latents(2 if is_guided_in_one_batch else 1))

    def decode(self):
        vae = self.modules["vae"]
        channels = vae.config.get("z_dim") or vae.config.latent_channels
        height, width = (side // 8 for side in self.workload.resolution)
        with self._autocast():
            vae.decode(noise(1, channels, *self._frames(4), height, width))

    def sample(self):
        with self._autocast():
            self._encode_text()
        self.denoise()
        self.decode()

    def unload(self):
        pass

    def _autocast(self):
        return torch.autocast("cuda", BF16, enabled=self.workload.autocast is not None)

    def _denoisers(self):
        return [name for name in ("unet", "transformer", "refiner_unet") if name in self.modules]

    def _frames(self, per_latent):
        is_video = "z_dim" in self.modules["vae"].config
        return [((self.workload.frames or 1) - 1) // per_latent + 1] if is_video else []

    def _encode_text(self):
        for name, encoder in self.modules.items():
            if not name.startswith("text_encoder"):
                continue
            kind = type(encoder).__name__
            tokens = 256 if self.plan.model.startswith("sd3") else 512
            tokens = 77 if "CLIP" in kind else tokens + (34 if "Qwen" in kind else 0)
            ids = torch.zeros(self.workload.batch_size, tokens, dtype=torch.long, device="cuda")
            mask = torch.ones_like(ids) if kind.startswith(("Qwen", "UMT5")) else None
            inner = "T5" not in kind
            output = encoder(input_ids=ids, attention_mask=mask, output_hidden_states=inner)
            text = output.hidden_states[-1] if inner else output[0]
            del output
        return text

    def _latents(self, batch):
        height, width = (side // 8 for side in self.workload.resolution)
        if self.plan.model in ("flux1-dev", "qwen-image"):
            return noise(batch, height * width // 4, 64)
        channels = self.modules[self._denoisers()[0]].config.in_channels
        return noise(batch, channels, *self._frames(4), height, width)

    def _predict(self, name, latents, text=None):
        model, batch = self.modules[name], len(latents)
        arguments = {"timestep": noise(batch), **self._conditions(model.config, batch)}
        if text is not None:
            arguments["encoder_hidden_states"] = text
        if "controlnet" in self.modules:
            image = noise(batch, 3, *self.workload.resolution, dtype=torch.float32)
            down, middle = self.modules["controlnet"](
                latents, **arguments, controlnet_cond=image, return_dict=False
            )
            arguments["down_block_additional_residuals"] = [part.to(BF16) for part in down]
            arguments["mid_block_additional_residual"] = middle.to(BF16)
        return model(latents, **arguments, return_dict=False)[0]

    def _conditions(self, config, batch):
        family = self.plan.model
        height, width = (side // 16 for side in self.workload.resolution)
        if family == "flux1-dev":
            return {
                "encoder_hidden_states": noise(batch, 512, 4096),
                "pooled_projections": noise(batch, 768),
                "guidance": noise(batch),
                "img_ids": noise(height * width, 3),
                "txt_ids": noise(512, 3),
            }
        if family == "qwen-image":
            shapes = [[(1, height, width)]] * batch
            return {"encoder_hidden_states": noise(batch, 512, 3584), "img_shapes": shapes}
        if family.startswith("wan"):
            return {"encoder_hidden_states": noise(batch, 512, 4096)}
        if family.startswith("sd35"):
            text, pooled = noise(batch, 77 + 256, 4096), noise(batch, 2048)
            return {"encoder_hidden_states": text, "pooled_projections": pooled}
        conditions = {"encoder_hidden_states": noise(batch, 77, config.cross_attention_dim)}
        if config.addition_embed_type == "text_time":
            times = (config.projection_class_embeddings_input_dim - 1280) // 256
            added = {"text_embeds": noise(batch, 1280), "time_ids": noise(batch, times)}
            conditions["added_cond_kwargs"] = added
        return conditions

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
