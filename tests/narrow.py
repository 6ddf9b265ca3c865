"""Each shipped family at a fraction of its width: its configs, its pipeline and its Placer."""

import inspect
import json

import diffusers
import pytest
import tiny
import tiny_pipelines
import torch
from narrow_configs import NARROWED, SMALL
from peft import LoraConfig, inject_adapter_in_model
from planning import states_of

from placement import Placer
from placement.estimate.tracing.calls.factory import InputFactory
from placement.estimate.tracing.calls.inputs import denoiser_inputs
from placement.models.controlnet import controlnet_for
from placement.models.families import shipped_families, shipped_specs
from placement.models.trace_settings import Sizes
from placement.runtime.modules.build import build

FAMILIES = list(shipped_families())
# Those that `workout` can train and sample.
WORKED_OUT = ["sd15", "sdxl", "sdxl-refiner", "sd35-medium", "sd35-large", "flux1-dev"]
WORKED_OUT += ["qwen-image", "wan21-t2v-1.3b"]
TOKENS = 77
ATTENTION = "to_q to_k to_v to_out.0 q_proj k_proj v_proj out_proj o_proj q k v o".split()
# The hidden states that a denoiser reads, of the few that a narrowed encoder has.
TEXT_LAYERS = (1, 2, 3)
_PIPELINE_OPTIONS = {
    "krea2": {"text_encoder_select_layers": TEXT_LAYERS},
    "wan22-t2v-a14b": {"boundary_ratio": 0.6},
    "wan22-i2v-a14b": {"boundary_ratio": 0.6},
    "wan22-ti2v-5b": {"expand_timesteps": True},
}
_CHAT = """{% for message in messages %}{% if message.content is string %}{{ message.content }}
{% elif message.role == 'user' %}{{ message.content[0].text }}{% endif %}{% endfor %}"""


def specs(family, narrowed=NARROWED):
    found = {}
    for name, component in shipped_families()[family].components.items():
        if name != "controlnet":
            spec = shipped_specs()[component]
            found[name] = spec._replace(config=spec.config | narrowed.get(component, {}))
    return found


class RandomInputs(InputFactory):
    def __call__(self, *shape):
        return tiny.noise(*shape, device=self.device)


def denoiser(family, **config):
    """A family's denoiser, as small as it can be, and its forward."""
    torch.manual_seed(0)
    found = specs(family, NARROWED | SMALL)
    spec = found.get("unet") or found["transformer"]
    model = build(spec._replace(config=spec.config | config))

    def forward(model, device):
        make = RandomInputs(Sizes(1, 4, 4, 1, 5), torch.float32, device)
        output = model(**denoiser_inputs(model, make))[0]
        return torch.stack(output) if isinstance(output, list) else output  # Z-Image gives a list.

    return model, forward


def write_configs(folder, found):
    """A diffusers folder with config files and no weights."""
    for name, spec in found.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(spec.config))
    index = {name: [spec.library, spec.class_name] for name, spec in found.items()}
    (folder / "model_index.json").write_text(json.dumps(index))
    return str(folder)


class _TextOnlyProcessor:
    """Qwen's own needs torchvision. The encoder thus sees no image, though the VAE does."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer

    def __call__(self, text, images, **options):
        return self._tokenizer(text, **options)


def pipeline(family, modules):
    """The family's real pipeline around these modules, with tokenizers of one token per letter."""
    # The refiner's own pipeline needs an image to start from.
    name = shipped_families()[family].pipeline.replace("Img2Img", "")
    if "controlnet" in modules:
        name = name.replace("Pipeline", "ControlNetPipeline")
    cls = getattr(diffusers, name)
    arguments = inspect.signature(cls).parameters.values()
    parts = {a.name: None for a in arguments if a.default is inspect.Parameter.empty} | {**modules}
    for encoder in [key for key in modules if key.startswith("text_encoder")]:
        tokenizer = parts[encoder.replace("text_encoder", "tokenizer")] = tiny_pipelines.tokenizer()
        tokenizer.model_max_length, tokenizer.chat_template = TOKENS, _CHAT
    if "processor" in parts:
        parts["processor"] = _TextOnlyProcessor(parts["tokenizer"])
    if "unet" in modules:
        parts["scheduler"] = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    else:
        parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
    if "safety_checker" in parts:
        parts["requires_safety_checker"] = False
    pipe = cls(**parts, **_PIPELINE_OPTIONS.get(family, {}))
    pipe.set_progress_bar_config(disable=True)
    pipe.tokenizer_max_length = TOKENS
    return pipe


def modules(found, controlnet=False):
    torch.manual_seed(0)
    if controlnet:
        found = {**found, "controlnet": controlnet_for(found["unet"])}
    return {name: build(spec) for name, spec in found.items()}


def quantise(module, method):
    import bitsandbytes as bnb

    kept = getattr(module, "_keep_in_fp32_modules", None) or ()
    if method == "fp8" and hasattr(module, "base_model"):  # torchao spares none of transformers'.
        kept = ()
    for path, layer in list(module.named_modules()):
        if type(layer) is not torch.nn.Linear or set(kept) & set(path.split(".")):
            continue
        if method == "fp8":
            torchao = pytest.importorskip("torchao.quantization")
            torchao.quantize_(layer, torchao.Float8WeightOnlyConfig(set_inductor_config=False))
            continue
        sizes = (layer.in_features, layer.out_features, layer.bias is not None)
        if method == "nf4":
            new = bnb.nn.Linear4bit(*sizes, quant_type="nf4", compress_statistics=False)
        else:
            new = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False)
        new.load_state_dict(layer.state_dict())
        module.set_submodule(path, new.to("cpu"))


def make_placer(plan, modules):
    """A Placer, once the modules are set up as the plan's workload says."""
    workload, loaders = plan.workload, {}
    for name, module in modules.items():
        state = states_of(plan, "train", modules)[name]
        if state.device == "released":
            saved = {key: value.clone() for key, value in module.state_dict().items()}
            loaders[name] = lambda saved=saved: saved
        if name in workload.quantize:
            for parameter in module.parameters() if plan.dtypes.get("frozen") == "bf16" else ():
                parameter.data = parameter.data.bfloat16()
            quantise(module, workload.quantize[name])
        if "lora" in state.trainable:
            config = LoraConfig(r=workload.lora_rank, target_modules=ATTENTION)
            inject_adapter_in_model(config, module)
        if workload.gradient_checkpointing and state.training:
            if hasattr(module, "enable_gradient_checkpointing"):
                module.enable_gradient_checkpointing()
            else:
                module.gradient_checkpointing_enable({"use_reentrant": False})
    return Placer(modules, plan, loaders=loaders, token_ids={"text_encoder": [7]})
