"""Each shipped family at a fraction of its width: its configs, its pipeline and its Placer."""

import inspect
import json

import diffusers
import pytest
import tiny
import tiny_pipelines
import torch
from peft import LoraConfig, inject_adapter_in_model

from placement import Placer
from placement.estimate import catalog
from placement.estimate.tables.controlnet import controlnet_for
from placement.estimate.tables.lora import ATTENTION
from placement.estimate.tables.trace_settings import Sizes
from placement.estimate.tracing.inputs import InputFactory, denoiser_spec
from placement.policy.plan import states_of
from placement.runtime.modules.build import build

_CLIP = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4}
_CLIP |= {"num_attention_heads": 2, "projection_dim": 64, "vocab_size": 1000}
_T5 = {"d_model": 128, "d_ff": 160, "d_kv": 16, "num_heads": 4, "num_layers": 4, "vocab_size": 8000}
_VAE = {"block_out_channels": [8, 16, 32, 32], "norm_num_groups": 8, "layers_per_block": 1}
_VAE |= {"shift_factor": 0.0, "sample_size": 32}
_UNET = {"cross_attention_dim": 64, "norm_num_groups": 8, "layers_per_block": 1}
_XL = {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 112}
_SD3 = {"num_layers": 6, "num_attention_heads": 2, "caption_projection_dim": 128}
_SD3 |= {"joint_attention_dim": 128, "pooled_projection_dim": 128, "pos_embed_max_size": 64}
_WIDE = {"num_layers": 6, "num_attention_heads": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]}
NARROWED = {
    **dict.fromkeys(("clip-l", "clip-l-projection", "clip-g"), _CLIP),
    **dict.fromkeys(("t5-xxl", "umt5-xxl"), _T5),
    **dict.fromkeys(("sd15-vae", "vae-4", "vae-16"), _VAE),
    **{name: {"base_dim": 8, "num_res_blocks": 1} for name in ("qwen-image-vae", "wan-vae")},
    "qwen2.5-vl-7b": {
        "text_config": {
            **{"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4},
            **{"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 1000},
            **{"rope_parameters": _ROPE, "bos_token_id": 0, "eos_token_id": 1},
        },
        "vision_config": {
            **{"depth": 2, "hidden_size": 32, "intermediate_size": 64},
            **{"num_heads": 2, "out_hidden_size": 64},
        },
    },
    "sd15-unet": {**_UNET, "block_out_channels": [32, 64, 64, 64], "attention_head_dim": 2},
    "sdxl-unet": {
        **_UNET | _XL,
        "cross_attention_dim": 128,
        "block_out_channels": [32, 64, 64],
        "attention_head_dim": [1, 2, 2],
        "transformer_layers_per_block": [1, 1, 2],
    },
    "sdxl-refiner-unet": {
        **_UNET | _XL,
        "block_out_channels": [32, 64, 64, 64],
        "attention_head_dim": [1, 2, 2, 2],
        "transformer_layers_per_block": 1,
    },
    "sd35-medium-transformer": {**_SD3, "dual_attention_layers": [0, 1, 2]},
    "sd35-large-transformer": _SD3,
    "flux1-dev-transformer": {
        **_WIDE,
        **{"num_layers": 3, "num_single_layers": 6},
        **{"joint_attention_dim": 128, "pooled_projection_dim": 64},
    },
    "qwen-image-transformer": {**_WIDE, "joint_attention_dim": 64},
    "wan21-1.3b-transformer": {**_WIDE, "ffn_dim": 512, "text_dim": 128, "rope_max_seq_len": 64},
}
FAMILIES = list(catalog.contents()["families"])
PIPELINES = {
    "sd15": "StableDiffusionPipeline",
    **dict.fromkeys(("sdxl", "sdxl-refiner"), "StableDiffusionXLPipeline"),
    **dict.fromkeys(("sd35-medium", "sd35-large"), "StableDiffusion3Pipeline"),
    "flux1-dev": "FluxPipeline",
    "qwen-image": "QwenImagePipeline",
    "wan21-t2v-1.3b": "WanPipeline",
}
TOKENS = 77


def specs(family, narrowed=NARROWED):
    found = {}
    for name, component in catalog.contents()["families"][family].items():
        if name != "controlnet":
            spec = catalog.shipped_spec(component)
            found[name] = spec._replace(config=spec.config | narrowed.get(component, {}))
    return found


SMALL = {
    "sdxl-unet": {
        **NARROWED["sdxl-unet"],
        "block_out_channels": [8, 16],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
        "attention_head_dim": 1,
        "transformer_layers_per_block": 1,
    },
    **{
        name: NARROWED[name] | {"num_layers": 4}
        for name in ("sd35-medium-transformer", "qwen-image-transformer", "wan21-1.3b-transformer")
    },
    "t5-xxl": NARROWED["t5-xxl"],
}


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
        make, calls = (
            RandomInputs(Sizes(1, 4, 4, 1, 5), torch.float32, device),
            denoiser_spec(model),
        )
        latents = make(*calls.latent_shape(model.config, make.sizes))
        return model(latents, **calls.conditions(model.config, make), return_dict=False)[0]

    return model, forward


def write_configs(folder, found):
    """A diffusers folder with config files and no weights."""
    for name, spec in found.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(spec.config))
    index = {name: [spec.library, spec.class_name] for name, spec in found.items()}
    (folder / "model_index.json").write_text(json.dumps(index))
    return str(folder)


def pipeline(family, modules):
    """The family's real pipeline around these modules, with tokenizers of one token per letter."""
    name = PIPELINES[family]
    if "controlnet" in modules:
        name = name.replace("Pipeline", "ControlNetPipeline")
    cls = getattr(diffusers, name)
    arguments = inspect.signature(cls).parameters.values()
    parts = {a.name: None for a in arguments if a.default is inspect.Parameter.empty} | {**modules}
    for encoder in [key for key in modules if key.startswith("text_encoder")]:
        tokenizer = parts[encoder.replace("text_encoder", "tokenizer")] = tiny_pipelines.tokenizer()
        tokenizer.model_max_length = TOKENS
    if "unet" in modules:
        parts["scheduler"] = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    else:
        parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
    if "safety_checker" in parts:
        parts["requires_safety_checker"] = False
    pipe = cls(**parts)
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
            config = LoraConfig(r=workload.lora_rank, target_modules=list(ATTENTION))
            inject_adapter_in_model(config, module)
        if workload.gradient_checkpointing and state.training:
            if hasattr(module, "enable_gradient_checkpointing"):
                module.enable_gradient_checkpointing()
            else:
                module.gradient_checkpointing_enable({"use_reentrant": False})
    return Placer(modules, plan, loaders=loaders, token_ids={"text_encoder": [7]})
