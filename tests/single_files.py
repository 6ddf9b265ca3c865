"""Narrowed models' weights under the names that their makers, ComfyUI and llama.cpp give them.

A `name` is that of a shipped component, such as "flux1-dev-transformer". The rules here go from
the library's names to the maker's, the other way from the code that they test.
"""

import re
import zlib

import torch
from narrow_configs import NARROWED

from placement.models.families import shipped_families, shipped_specs
from placement.runtime.modules.build import build

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_CONTROLNET = {"conditioning_embedding_out_channels": [4, 8, 8, 16]}
CONFIGS = NARROWED | {
    # Only its width tells it from the CLIP-L in the same file.
    "clip-g": NARROWED["clip-g"] | {"hidden_size": 96, "projection_dim": 96},
    "flux1-dev-transformer": NARROWED["flux1-dev-transformer"]
    | {**_HEADS, "axes_dims_rope": [4, 6, 6], "num_layers": 2, "num_single_layers": 3},
    # diffusers' converter counts on two blocks in each stage.
    **{name: {"base_dim": 4} for name in ("wan-vae", "qwen-image-vae")},
    "sd15-controlnet": NARROWED["sd15-unet"] | _CONTROLNET,
    "sdxl-controlnet": NARROWED["sdxl-unet"] | _CONTROLNET,
}


def spec_of(name, **config):
    spec = shipped_specs()[name]
    return spec._replace(config=spec.config | CONFIGS[name] | config)


def random_model(name, **config):
    """The same each time. No two elements are alike, so that any mix-up shows."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(zlib.crc32(name.encode()))
        model = build(spec_of(name, **config))
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(torch.randn_like(tensor), alpha=0.02)
    return model


def makers_weights(name, **config):
    """The class, the config and the maker's state dict of `random_model(name)`."""
    model = random_model(name, **config)
    return type(model), spec_of(name, **config).config, makers_state(model)


def makers_state(model):
    """What the file that people have of this model holds."""
    state = _MAKERS[type(model).__name__](dict(model.state_dict()), model.config)
    return {key: tensor.contiguous().clone() for key, tensor in state.items()}


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


_UNET = "model.diffusion_model."
_CLIP_L, _CLIP_G, _T5 = (f"text_encoders.{n}.transformer." for n in ("clip_l", "clip_g", "t5xxl"))
_LDM = {"unet": _UNET, "vae": "first_stage_model."}
ALL_IN_ONE = {
    "sd15": {**_LDM, "text_encoder": "cond_stage_model.transformer."},
    "sdxl": {
        **_LDM,
        "text_encoder": "conditioner.embedders.0.transformer.",
        "text_encoder_2": "conditioner.embedders.1.model.",
    },
    "sdxl-refiner": {**_LDM, "text_encoder_2": "conditioner.embedders.0.model."},
    "sd35-medium": {
        **{"transformer": _UNET, "vae": "first_stage_model."},
        **{"text_encoder": _CLIP_L, "text_encoder_2": _CLIP_G, "text_encoder_3": _T5},
    },
    "flux1-dev": {
        **{"transformer": _UNET, "vae": "vae."},
        **{"text_encoder": _CLIP_L, "text_encoder_2": _T5},
    },
    "ltx-2.3": {
        **{"transformer": _UNET, "connectors": _UNET},
        **{"vae": "vae.", "audio_vae": "audio_vae.", "vocoder": "vocoder."},
    },
}


def all_in_one(family, make=random_model):
    """A family's models by component, and the state dict of the one file that holds them."""
    models, state = {}, {}
    for component, prefix in ALL_IN_ONE[family].items():
        model = models[component] = make(shipped_families()[family].components[component])
        is_open_clip = re.fullmatch(r"conditioner.*\.model\.", prefix)
        state |= prefixed(prefix, open_clip_state(model) if is_open_clip else makers_state(model))
    if "unet" in models:
        state |= {"alphas_cumprod": torch.ones(10), "model_ema.decay": torch.ones(())}
    if family == "sd35-medium":
        del state[f"{_CLIP_L}text_projection.weight"]
        projection = models["text_encoder"].text_projection.weight
        projection.data = torch.eye(len(projection), device=projection.device)
    if family == "flux1-dev":
        state["text_encoders.clip_l.logit_scale"] = torch.ones(())
    return models, _rename(state, (f"{_UNET}(text_embedding_projection)", r"\1"))


def _rename(state, *rules):
    renamed = {}
    for key, tensor in state.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        assert key not in renamed
        renamed[key] = tensor
    return renamed


def _fuse(state, layers, fused, within=""):
    """Stack the rows of sibling layers, in each module whose name starts with `within`."""
    for key in list(state):
        if found := re.fullmatch(rf"({within}.*\.){re.escape(layers[0])}\.(weight|bias)", key):
            parent, kind = found.groups()
            rows = [state.pop(f"{parent}{layer}.{kind}") for layer in layers]
            state[f"{parent}{fused}.{kind}"] = torch.cat(rows)


def _shift_first(state, layer):
    for key in (f"{layer}.weight", f"{layer}.bias"):
        if key in state:
            state[key] = state[key].roll(len(state[key]) // 2, 0)


_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
_ADDED_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
_FINAL_LAYER = (
    (r"^proj_out", "final_layer.linear"),
    (r"^norm_out.linear", "final_layer.adaLN_modulation.1"),
)


def _flux(state, config):
    """FLUX.1, Chroma and FLUX.2."""
    _fuse(state, (*_QKV, "proj_mlp"), "linear1", within="single")
    _fuse(state, _QKV, "img_attn.qkv")
    _fuse(state, _ADDED_QKV, "txt_attn.qkv")
    _shift_first(state, "norm_out.linear")
    return _rename(
        state,
        *_FINAL_LAYER,
        (r"^single_transformer_blocks", "single_blocks"),
        (r"^transformer_blocks", "double_blocks"),
        (r"^x_embedder", "img_in"),
        (r"^context_embedder", "txt_in"),
        (r"^time_\w+.timestep_embedder", "time_in"),
        (r"^time_\w+.text_embedder", "vector_in"),
        (r"^time_\w+.guidance_embedder", "guidance_in"),
        (r"linear_1", "in_layer"),
        (r"linear_2", "out_layer"),
        (r"(norms.\d+).weight", r"\1.scale"),
        (r"(stream_modulation\w*).linear", r"\1.lin"),
        (r"(single_blocks.\d+).norm.linear", r"\1.modulation.lin"),
        (r"(single_blocks.\d+).(proj_out|attn.to_out)", r"\1.linear2"),
        (r"attn.to_qkv_mlp_proj", "linear1"),
        (r"(single_blocks.\d+).attn.norm_", r"\1.norm."),
        (r"\.attn.norm_added_", ".txt_attn.norm."),
        (r"\.attn.norm_", ".img_attn.norm."),
        (r"norm.q.weight", "norm.query_norm.scale"),
        (r"norm.k.weight", "norm.key_norm.scale"),
        (r"norm1.linear", "img_mod.lin"),
        (r"norm1_context.linear", "txt_mod.lin"),
        (r"attn.to_out.0", "img_attn.proj"),
        (r"attn.to_add_out", "txt_attn.proj"),
        (r"\.ff\.", ".img_mlp."),
        (r"\.ff_context\.", ".txt_mlp."),
        (r"net.0.proj|linear_in", "0"),
        (r"net.2|linear_out", "2"),
    )


def _sd3(state, config):
    _fuse(state, _QKV, "x_block.attn.qkv")
    _fuse(state, ("attn2.to_q", "attn2.to_k", "attn2.to_v"), "attn2.qkv")
    _fuse(state, _ADDED_QKV, "context_block.attn.qkv")
    _shift_first(state, "norm_out.linear")
    _shift_first(state, f"transformer_blocks.{config.num_layers - 1}.norm1_context.linear")
    return _rename(
        state,
        *_FINAL_LAYER,
        (r"^pos_embed.pos_embed", "pos_embed"),
        (r"^pos_embed.proj", "x_embedder.proj"),
        (r"^time_text_embed.timestep_embedder", "t_embedder"),
        (r"^time_text_embed.text_embedder", "y_embedder"),
        (r"linear_1", "mlp.0"),
        (r"linear_2", "mlp.2"),
        (r"^transformer_blocks", "joint_blocks"),
        (r"attn.norm_added_", "context_block.attn.ln_"),
        (r"attn.to_add_out", "context_block.attn.proj"),
        (r"(norm1|ff)_context", r"context_block.\1"),
        (r"(\d)\.(attn|norm1|ff)", r"\1.x_block.\2"),
        (r"\.norm_([qk])", r".ln_\1"),
        (r"to_out.0", "proj"),
        (r"norm1.linear", "adaLN_modulation.1"),
        (r"ff.net.0.proj", "mlp.fc1"),
        (r"ff.net.2", "mlp.fc2"),
    )


def _unet(state, config):
    """The UNet and the ControlNet."""
    stride = config.layers_per_block + 1

    def block(found):
        side, stage, kind, index = found[1], int(found[2]), found[3], int(found[4])
        if kind == "downsamplers":
            return f"input_blocks.{(stage + 1) * stride}.0.op"
        if kind == "upsamplers":
            slot = 2 if "Attn" in config.up_block_types[stage] else 1
            return f"output_blocks.{(stage + 1) * stride - 1}.{slot}.conv"
        slot = 1 if kind == "attentions" else 0
        if side == "down":
            return f"input_blocks.{stage * stride + index + 1}.{slot}"
        return f"output_blocks.{stage * stride + index}.{slot}"

    in_resnet = {"norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1"}
    in_resnet |= {"norm2": "out_layers.0", "conv2": "out_layers.3"}
    in_resnet |= {"conv_shortcut": "skip_connection"}
    return _rename(
        state,
        (r"(resnets.\d).(\w+)", lambda found: f"{found[1]}.{in_resnet[found[2]]}"),
        (r"^(down|up)_blocks.(\d).(\w+).(\d)(?:.conv\b)?", block),
        (r"^mid_block.resnets.(\d)", lambda found: f"middle_block.{2 * int(found[1])}"),
        (r"^mid_block.attentions.0", "middle_block.1"),
        (r"^time_embedding", "time_embed"),
        (r"^add_embedding", "label_emb.0"),
        (r"linear_1", "0"),
        (r"linear_2", "2"),
        (r"^conv_in", "input_blocks.0.0"),
        (r"^conv_norm_out", "out.0"),
        (r"^conv_out", "out.2"),
        (r"^controlnet_down_blocks.(\d+)", r"zero_convs.\1.0"),
        (r"^controlnet_mid_block", "middle_block_out.0"),
        (r"^controlnet_cond_embedding", "input_hint_block"),
        (r"hint_block.conv_in", "hint_block.0"),
        (r"hint_block.conv_out", "hint_block.14"),
        (r"hint_block.blocks.(\d)", lambda found: f"hint_block.{2 * int(found[1]) + 2}"),
    )


def _vae(state, config):
    for key, tensor in state.items():
        if ".attentions." in key and tensor.ndim == 2:
            state[key] = tensor[:, :, None, None]
    last = len(config.block_out_channels) - 1
    return _rename(
        state,
        (r"up_blocks.(\d)", lambda found: f"up.{last - int(found[1])}"),
        (r"down_blocks", "down"),
        (r"mid_block.resnets.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}"),
        (r"mid_block.attentions.0", "mid.attn_1"),
        (r"resnets", "block"),
        (r"samplers.0", "sample"),
        (r"conv_shortcut", "nin_shortcut"),
        (r"conv_norm_out", "norm_out"),
        (r"group_norm", "norm"),
        (r"to_out.0", "proj_out"),
        (r"\.to_", "."),
    )


def _flux2_vae(state, config):
    inside = (r"^quant_conv", "encoder.quant_conv"), (r"^post_quant", "decoder.post_quant")
    return _rename(_vae(state, config), *inside)


def _wan_vae(state, config):
    blocks = config.num_res_blocks
    if config.get("is_residual"):
        stages = [
            (r"down_blocks.(\d).downsampler", rf"downsamples.\1.downsamples.{blocks}"),
            (r"up_blocks.(\d).upsampler", rf"upsamples.\1.upsamples.{blocks + 1}"),
            (r"(down|up)_blocks.(\d).resnets", r"\1samples.\2.\1samples"),
        ]
    else:
        stages = [
            (r"down_blocks", "downsamples"),
            (r"upsamplers.0", f"resnets.{blocks + 1}"),
            (
                r"up_blocks.(\d).resnets.(\d)",
                lambda found: f"upsamples.{int(found[1]) * (blocks + 2) + int(found[2])}",
            ),
        ]
    slots = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
    return _rename(
        state,
        *stages,
        (r"(norm|conv)[12]", lambda found: f"residual.{slots[found[0]]}"),
        (r"conv_shortcut", "shortcut"),
        (r"mid_block.resnets.(\d)", lambda found: f"middle.{2 * int(found[1])}"),
        (r"mid_block.attentions.0", "middle.1"),
        (r"norm_out", "head.0"),
        (r"conv_out", "head.2"),
        (r"conv_in|^quant_conv", "conv1"),
        (r"^post_quant_conv", "conv2"),
    )


def _wan(state, config):
    return _rename(
        state,
        (r"^condition_embedder.(time|text)_embedder", r"\1_embedding"),
        (r"^condition_embedder.time_proj", "time_projection.1"),
        (r"linear_1|net.0.proj", "0"),
        (r"linear_2|net.2", "2"),
        (r"^scale_shift_table", "head.modulation"),
        (r"^proj_out", "head.head"),
        (r"scale_shift_table", "modulation"),
        (r"attn1", "self_attn"),
        (r"attn2", "cross_attn"),
        (r"to_out.0", "o"),
        (r"\.to_", "."),
        (r"norm2", "norm3"),
    )


def _z_image(state, config):
    _fuse(state, ("to_q", "to_k", "to_v"), "qkv")
    state["norm_final.weight"] = torch.ones(config.dim)
    rules = (r"^all_(\w+).2-1", r"\1"), (r"to_out.0", "out"), (r"\.norm_([qk])", r".\1_norm")
    return _rename(state, *rules)


def _krea2(state, config):
    for key, tensor in state.items():
        if re.fullmatch(r"transformer_blocks.\d+.scale_shift_table", key):
            state[key] = tensor.flatten()
    return _rename(
        state,
        (r"^img_in", "first"),
        (r"^time_embed.linear_1", "tmlp.0"),
        (r"^time_embed.linear_2", "tmlp.2"),
        (r"^time_mod_proj", "tproj.1"),
        (r"^txt_in.norm.weight", "txtmlp.0.scale"),
        (r"^txt_in.linear_1", "txtmlp.1"),
        (r"^txt_in.linear_2", "txtmlp.3"),
        (r"^text_fusion", "txtfusion"),
        (r"^transformer_blocks", "blocks"),
        (r"^final_layer", "last"),
        (r"^last.scale_shift_table", "last.modulation.lin"),
        (r"scale_shift_table", "mod.lin"),
        (r"to_gate", "gate"),
        (r"to_out.0", "wo"),
        (r"\.to_", ".w"),
        (r"norm_([qk])", r"qknorm.\1norm"),
        (r"norm1", "prenorm"),
        (r"norm2", "postnorm"),
        (r"norm.weight", "norm.scale"),
        (r"\.ff\.", ".mlp."),
    )


_LTX_NORMS = (r"\.norm_([qk])", r".\1_norm")
_LTX_STATISTICS = (r"^latents_(mean|std)", r"per_channel_statistics.\1-of-means")


def _ltx(state, config):
    return _rename(
        state,
        _LTX_NORMS,
        (r"proj_in", "patchify_proj"),
        (r"^(audio_|)time_embed", r"\1adaln_single"),
        (r"prompt_adaln", "prompt_adaln_single"),
        (r"^av_cross_attn_(\w+_scale_shift)", r"av_ca_\1_adaln_single"),
        (r"^av_cross_attn_\w+_(\w2\w_gate)", r"av_ca_\1_adaln_single"),
        (r"(video|audio)_a2v_cross_attn_scale_shift_table", r"scale_shift_table_a2v_ca_\1"),
    )


def _ltx_vae(state, config):
    def block(found):
        is_second = bool(found[3]) == (found[1] == "down")
        return f"{found[1]}_blocks.{2 * int(found[2]) + is_second + (found[1] == 'up')}"

    state["per_channel_statistics.channel"] = torch.ones(config.latent_channels)
    return _rename(
        state,
        _LTX_STATISTICS,
        (r"(down|up)_blocks.(\d)(.\w+samplers.0)?", block),
        (r"encoder.mid_block", "encoder.down_blocks.8"),
        (r"decoder.mid_block", "decoder.up_blocks.0"),
        (r"resnets", "res_blocks"),
    )


def _ltx_connectors(state, config):
    return _rename(
        state,
        _LTX_NORMS,
        (r"^(\w+)_text_proj_in", r"text_embedding_projection.\1_aggregate_embed"),
        (r"_connector", "_embeddings_connector"),
        (r"transformer_blocks", "transformer_1d_blocks"),
    )


def _ltx_vocoder(state, config):
    return _rename(
        state,
        (r"upsamplers", "ups"),
        (r"resnets", "resblocks"),
        (r"conv_in", "conv_pre"),
        (r"_out\.", "_post."),
        (r"downsample", "downsample.lowpass"),
    )


def _clip(state, config):
    return _rename(state, (r"^(embeddings|encoder|final_layer_norm)", r"text_model.\1"))


def open_clip_state(model):
    state = _rename(model.state_dict(), (r"^text_model.", ""))
    _fuse(state, ("q_proj", "k_proj", "v_proj"), "in_proj")
    state["text_projection"] = state.pop("text_projection.weight").T.contiguous()
    state["logit_scale"] = torch.ones(())
    return _rename(
        state,
        (r"^embeddings.position_embedding.weight", "positional_embedding"),
        (r"^embeddings.", ""),
        (r"^final_layer_norm", "ln_final"),
        (r"^encoder.layers", "transformer.resblocks"),
        (r"layer_norm", "ln_"),
        (r"self_attn", "attn"),
        (r"in_proj.", "in_proj_"),
        (r"fc1", "c_fc"),
        (r"fc2", "c_proj"),
    )


def _wan_t5(state, config):
    del state["encoder.embed_tokens.weight"]
    return _rename(
        state,
        (r"^shared", "token_embedding"),
        (r"^encoder.final_layer_norm", "norm"),
        (r"^encoder.block", "blocks"),
        (r"layer.(\d).layer_norm", lambda found: f"norm{int(found[1]) + 1}"),
        (r"layer.0.SelfAttention.relative_attention_bias", "pos_embedding.embedding"),
        (r"layer.0.SelfAttention", "attn"),
        (r"layer.1.DenseReluDense", "ffn"),
        (r"wi_0", "gate.0"),
        (r"wi_1", "fc1"),
        (r"\.wo", ".fc2"),
    )


def _without_a_tied_head(state, config):
    if config.tie_word_embeddings:
        state.pop("lm_head.weight", None)
    return state


def _comfy_language_model(state, config):
    tokenizer = {"mistral3": "tekken_model", "gemma3": "spiece_model"}.get(config.model_type)
    if tokenizer:
        state[tokenizer] = torch.zeros(9, dtype=torch.uint8)
    tower = "vision_model." if config.model_type == "gemma3" else "vision_tower."
    return _rename(
        _without_a_tied_head(state, config),
        (r"^model\.", ""),
        (r"^(language_model.)?(embed_tokens|layers|norm)", r"model.\2"),
        (r"^vision_tower.(vision_model.)?", tower),
    )


def llama_cpp_state(model):
    """An encoder's GGUF architecture, and its tensors as llama.cpp's converter writes them."""
    config = model.config.get_text_config()
    architecture = _ARCHITECTURES[model.config.model_type]
    state = _without_a_tied_head(dict(model.state_dict()), model.config)
    state = {
        key: t.clone() for key, t in state.items() if not re.search("visual|vision|modal", key)
    }
    if architecture == "t5encoder":
        del state["encoder.embed_tokens.weight"]
        return architecture, _rename(state, *_GGUF_T5)
    for key, tensor in state.items():
        if architecture == "gemma3" and key.endswith("norm.weight"):
            state[key] = tensor + 1
        if architecture == "llama" and re.search("[qk]_proj", key):
            heads = config.num_attention_heads if "q_proj" in key else config.num_key_value_heads
            state[key] = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    after_attention = "post_attention_norm" if architecture == "gemma3" else "ffn_norm"
    return architecture, _rename(state, ("post_attention_layernorm", after_attention), *_GGUF_LLM)


_ARCHITECTURES = {"t5": "t5encoder", "umt5": "t5encoder", "mistral3": "llama", "gemma3": "gemma3"}
_ARCHITECTURES |= {"qwen2_5_vl": "qwen2vl", "qwen3": "qwen3", "qwen3_vl": "qwen3vl"}
_GGUF_T5 = (
    (r"^shared", "token_embd"),
    (r"^encoder.final_layer_norm", "enc.output_norm"),
    (r"^encoder.block", "enc.blk"),
    (r"layer.0.layer_norm", "attn_norm"),
    (r"layer.1.layer_norm", "ffn_norm"),
    (r"layer.0.SelfAttention.", "attn_"),
    (r"relative_attention_bias", "rel_b"),
    (r"layer.1.DenseReluDense.wi_0", "ffn_gate"),
    (r"layer.1.DenseReluDense.wi_1", "ffn_up"),
    (r"layer.1.DenseReluDense.wo", "ffn_down"),
)
_GGUF_LLM = (
    (r"^(model\.)?(language_model\.)?", ""),
    (r"^embed_tokens", "token_embd"),
    (r"^norm", "output_norm"),
    (r"^lm_head", "output"),
    (r"^layers", "blk"),
    (r"input_layernorm", "attn_norm"),
    (r"pre_feedforward_layernorm", "ffn_norm"),
    (r"post_feedforward_layernorm", "post_ffw_norm"),
    (r"self_attn.o_proj", "attn_output"),
    (r"self_attn.([qkv])(_proj)?", r"attn_\1"),
    (r"mlp.(\w+)_proj", r"ffn_\1"),
)
_MAKERS = {
    **dict.fromkeys(("UNet2DConditionModel", "ControlNetModel"), _unet),
    **{f"{name}Transformer2DModel": _flux for name in ("Flux", "Chroma", "Flux2")},
    "SD3Transformer2DModel": _sd3,
    "WanTransformer3DModel": _wan,
    "ZImageTransformer2DModel": _z_image,
    "Krea2Transformer2DModel": _krea2,
    "QwenImageTransformer2DModel": lambda state, config: prefixed(_UNET, state),
    "LTX2VideoTransformer3DModel": _ltx,
    "AutoencoderKL": _vae,
    "AutoencoderKLFlux2": _flux2_vae,
    **dict.fromkeys(("AutoencoderKLWan", "AutoencoderKLQwenImage"), _wan_vae),
    "AutoencoderKLLTX2Video": _ltx_vae,
    "AutoencoderKLLTX2Audio": lambda state, config: _rename(state, _LTX_STATISTICS),
    "LTX2TextConnectors": _ltx_connectors,
    "LTX2VocoderWithBWE": _ltx_vocoder,
    **dict.fromkeys(("CLIPTextModel", "CLIPTextModelWithProjection"), _clip),
    "T5EncoderModel": lambda state, config: state,
    "UMT5EncoderModel": _wan_t5,
    **dict.fromkeys(("Qwen3Model", "Qwen3ForCausalLM", "Qwen3VLModel"), _comfy_language_model),
    **{
        f"{name}ForConditionalGeneration": _comfy_language_model
        for name in ("Qwen2_5_VL", "Mistral3", "Gemma3")
    },
}
