"""The JSON that the kohya_ss window saves, as the options that it would give sd-scripts."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from placement.errors import unknown
from placement.formats import editing, files
from placement.formats.position import KeyPath, Position
from placement.jobs.forms import form, options
from placement.jobs.forms.form import Form, Launch, Line
from placement.jobs.settings import Edits, Settings, plain_key

_EXTRA = "additional_parameters"
_SCHEDULE = ("sample_every_n_steps", "sample_every_n_epochs")
_SAME_NAME = """
    pretrained_model_name_or_path dataset_config train_data_dir train_batch_size vae_batch_size v2
    mixed_precision save_precision full_fp16 full_bf16 fp8_base highvram mem_eff_attn masked_loss
    gradient_checkpointing gradient_accumulation_steps optimizer_args max_grad_norm max_token_length
    cache_latents cache_latents_to_disk color_aug random_crop shuffle_caption caption_dropout_rate
    enable_bucket max_bucket_reso sample_every_n_steps sample_every_n_epochs sample_prompts
    network_dim network_dropout dim_from_weights token_string max_train_steps max_train_epochs
""".split()
_FOR_THE_LAUNCHER = ("num_processes", "num_machines", "multi_gpu", "gpu_ids")
# The first box that is ticked chooses the model, and begins its script's name.
_BOXES = {
    "sdxl": "sdxl",
    "sdxl_checkbox": "sdxl",
    **{f"{name}_checkbox": name for name in ("flux1", "sd3", "hunyuan_image", "anima", "lumina")},
}
_SCRIPTS = {"lora": "train_network", "embedding": "train_textual_inversion"}
_OF_SD = {"dreambooth": "train_db", "finetune": "fine_tune"}
_FLUX = """
    ae t5xxl_max_token_length apply_t5_attn_mask cpu_offload_checkpointing blocks_to_swap
    single_blocks_to_swap double_blocks_to_swap
""".split()

_LYCORIS = {
    "boft": "boft",
    "diag-oft": "diag-oft",
    "dylora": "dylora",
    "glora": "glora",
    "ia3": "ia3",
    "locon": "locon",
    "loha": "loha",
    "lokr": "lokr",
    "native fine-tuning": "full",
}
_DECOMPOSED = ("conv_dim", "use_tucker", "dora_wd", "bypass_mode", "use_scalar", "train_norm")
_OF_ALGORITHM = {
    "locon": _DECOMPOSED,
    "loha": _DECOMPOSED,
    "lokr": (*_DECOMPOSED, "factor", "use_cp", "decompose_both"),
    "full": ("train_norm",),
}
_BY_BLOCK = ("block_dims", "conv_block_dims", "rank_dropout")
_FLUX_LAYERS = """
    img_attn_dim img_mlp_dim img_mod_dim txt_attn_dim txt_mlp_dim txt_mod_dim single_dim
    single_mod_dim in_dims train_double_block_indices train_single_block_indices split_qkv
    train_t5xxl rank_dropout
""".split()
# For each other `LoRA_type`, its module and the settings that become its arguments.
_NETWORKS = {
    "standard": ("lora", _BY_BLOCK),
    "kohya locon": ("lora", ("conv_dim", *_BY_BLOCK)),
    "lora-fa": ("lora_fa", _BY_BLOCK),
    "kohya dylora": ("dylora", ("conv_dim", "unit", *_BY_BLOCK)),
    "kohya loha": ("loha", ("conv_dim", "use_tucker")),
    "kohya lokr": ("lokr", ("conv_dim", "use_tucker", "factor")),
    "flux1": ("lora_flux", tuple(_FLUX_LAYERS)),
    "flux1 oft": ("oft_flux", ("enable_all_linear",)),
    "hunyuanimage-2.1": ("lora_hunyuan_image", ()),
    "anima": ("lora_anima", ()),
    "lumina": ("lora_lumina", ()),
}


@attrs.frozen(kw_only=True)
class WindowForm(Form):
    window: Settings
    tab: str
    keys: Mapping[str, str]
    """The window's key for each option that has one."""

    def own_name(self, key: str) -> str:
        return self.window.as_written(self.keys[key]) if key in self.keys else key

    def lines(self, settings: Settings, key: str, edits: Edits) -> list[Line]:
        lines = []
        for name, value in self._changes(key, edits).items():
            if not self.window.says(name, value):
                at = self.window.find(name)[1]
                text = form.spell(self.path, self.window.as_written(name), value)
                lines.append(Line(name, value, text, at.origins.get(at.path)))
        return lines

    def copies(self, settings: Settings, edits: Edits, target: Path) -> dict[Path, bytes]:
        values = {}
        for key in edits:
            for name, value in self._changes(key, edits).items():
                values[self.window.path_as_written(name)] = value
        return {target: editing.with_values(self.path, files.read_bytes(self.path), values)}

    def _changes(self, key: str, edits: Edits) -> dict[str, object]:
        """An option that is among the additional ones wins there, and is changed there too."""
        typed = self.window.text(_EXTRA)
        extra = {option.name for option in options.in_text(typed)}
        changes = self._in_own_keys(key, edits[key])
        if changes and key not in extra:
            return changes
        for name, value in edits.items():
            if name in extra or not self._in_own_keys(name, value):
                typed = re.sub(rf"\s*--{re.escape(name)}\b(=\S*)?(\s+(?!--)\S+)*", "", typed)
                if not options.is_off(value):
                    typed = " ".join([typed, *options.spell(name, value)])
        return {**changes, _EXTRA: typed.strip()}

    def _in_own_keys(self, key: str, value: object) -> dict[str, object]:
        if key == "network_train_unet_only" and value:
            rates: dict[str, object] = {"text_encoder_lr": 0}
            if _rate(self.window, "t5xxl_lr", 0):
                rates["t5xxl_lr"] = 0
            if not _rate(self.window, "unet_lr"):
                rates["unet_lr"] = _rate(self.window, "learning_rate")
            return rates
        if key == "train_text_encoder" and self.tab == "dreambooth" and not value:
            return {"learning_rate_te1": 0, "learning_rate_te2": 0}
        if key == "sample_prompts" and not value:  # The prompts are worth keeping.
            return {name: 0 for name in _SCHEDULE if self.window.is_on(name)}
        if key in ("sdpa", "xformers"):
            return {"xformers": key if value else "none"}
        if key == "optimizer_args" and isinstance(value, list):
            return {key: " ".join(value)}
        return {self.keys[key]: value} if key in self.keys else {}


def claims(path: Path, whole: Settings) -> bool:
    """SimpleTuner has a `lora_type` too."""
    keys = {plain_key(key) for key in whole.data}
    is_other = files.is_toml(path) or keys & {"model_family", "data_backend_config"}
    return not is_other and ("max_resolution" in keys or "LoRA_type" in whole.data)


def read(path: Path, window: Settings) -> WindowForm:
    tab, model = _tab(window), _model(window)
    keys = _keys(tab, model)
    data = {option: window.find(key)[0] for option, key in keys.items() if window.is_on(key)}
    if "optimizer_args" in data:
        data["optimizer_args"] = window.text("optimizer_args").replace('"', "").split()
    data.setdefault("optimizer_type", "AdamW8bit" if window.is_on("use_8bit_adam") else "AdamW")
    data.setdefault("train_data_dir", "images")  # The window's presets name no folder or model.
    if tab == "finetune":
        data["in_json"] = "metadata.json"
    if window.is_on("xformers"):
        data["sdpa" if window.says("xformers", "sdpa") else "xformers"] = True
    if tab == "lora":
        data |= _network(window, model)
    elif tab == "dreambooth" and model == "sdxl":
        data["train_text_encoder"] = any(_rate(window, f"learning_rate_te{n}") for n in (1, 2))
    prompts = window.text("sample_prompts")
    if prompts:
        data["sample_prompts"] = "prompts.txt"
    sources = {"network_module": "lora_type", "network_args": "lora_type", **keys}
    settings = _laid_over(window, data, sources, _EXTRA)
    is_typed = settings.data.get("sample_prompts") == "prompts.txt"
    launcher = {key: window.find(key)[0] for key in _FOR_THE_LAUNCHER if window.is_on(key)}
    return WindowForm(
        path=path,
        whole=attrs.evolve(settings, script=_script(tab, model), prompts=prompts * is_typed),
        launch=Launch(
            "accelerate", _laid_over(window, launcher, {}, "extra_accelerate_launch_args")
        ),
        window=window,
        tab=tab,
        keys=keys,
    )


def _laid_over(
    window: Settings, data: dict[str, Any], keys: Mapping[str, str], extra: str
) -> Settings:
    """These options, with those that are typed in the field `extra` over them."""
    typed = {
        option.name: options.value_of(option) for option in options.in_text(window.text(extra))
    }
    origins: dict[KeyPath, str] = {(): window.at.origin}
    for option in data | typed:
        key = extra if option in typed else keys.get(option, option)
        origins[option,] = window.find(key)[1].origin
    return Settings(data | typed, Position(origins), holds_options=True)


def _tab(window: Settings) -> str:
    keys = {plain_key(key) for key in window.data}
    if keys & {"lora_type", "network_dim"}:
        return "lora"
    if keys & {"token_string", "num_vectors_per_token"}:
        return "embedding"
    return "finetune" if keys & {"use_latent_files", "image_folder"} else "dreambooth"


def _model(window: Settings) -> str | None:
    """`None` if the file has none of the boxes, as the window's older presets have not."""
    if ticked := [model for box, model in _BOXES.items() if window.flag(box)]:
        return ticked[0]
    return "sd" if window.has("sdxl") or window.has("sdxl_checkbox") else None


def _script(tab: str, model: str | None) -> str:
    if model is None:
        return ""
    if model == "sd":
        return _SCRIPTS.get(tab) or _OF_SD[tab]
    return f"{model.removesuffix('1')}_{_SCRIPTS.get(tab, 'train')}"


def _keys(tab: str, model: str | None) -> dict[str, str]:
    """The window keeps every model's settings, and passes on only the chosen one's."""
    is_lora, model = tab == "lora", model or "sdxl"
    keys = {key: key for key in _SAME_NAME}
    keys |= {"resolution": "max_resolution", "optimizer_type": "optimizer"}
    if tab == "finetune":
        keys["train_text_encoder"] = "train_text_encoder"
    if model != "sd" and tab != "embedding":
        keys["cache_text_encoder_outputs"] = f"{model}_cache_text_encoder_outputs"
    if model in ("flux1", "sd3"):
        keys["cache_text_encoder_outputs_to_disk"] = f"{model}_cache_text_encoder_outputs_to_disk"
    if model == "sdxl":
        keys["no_half_vae"] = "sdxl_no_half_vae"
        if tab in _OF_SD:
            keys |= {key: key for key in ("fused_backward_pass", "fused_optimizer_groups")}
    elif model == "flux1":
        own = ("fp8_base_unet", "split_mode", "model_type")
        keys |= {
            key: key for key in (*_FLUX, *(own if is_lora else ["blockwise_fused_optimizers"]))
        }
        keys["t5xxl"] = "t5xxl" if is_lora else "flux1_t5xxl"
        if not is_lora:
            keys["fused_backward_pass"] = "flux_fused_backward_pass"
    elif model == "sd3":
        keys |= {key: f"sd3_{key}" for key in ("fused_backward_pass", "text_encoder_batch_size")}
        keys |= {"clip_g": "clip_g", "t5xxl": "sd3_t5xxl" if is_lora else "t5xxl"}
        if tab != "finetune":
            keys["blocks_to_swap"] = "blocks_to_swap"
    return keys


def _network(window: Settings, model: str | None) -> dict[str, Any]:
    kind = window.text("lora_type", "Standard").lower()
    algorithm = _LYCORIS.get(kind.removeprefix("lycoris/"))
    if algorithm:
        module, names = "lycoris.kohya", _OF_ALGORITHM.get(algorithm, ("conv_dim",))
        arguments = [f"preset={window.text('lycoris_preset', 'full')}", f"algo={algorithm}"]
    elif kind in _NETWORKS:
        name, names = _NETWORKS[kind]
        module = "networks.lora_sd3" if (name, model) == ("lora", "sd3") else f"networks.{name}"
        arguments = ["train_blocks=single"] if kind == "flux1" and window.flag("split_mode") else []
    else:
        kinds = [*_NETWORKS, *(f"lycoris/{name}" for name in _LYCORIS)]
        raise window.find("lora_type")[1].error(unknown("LoRA_type", kind, kinds))
    for name in names:
        # A convolution's rank of 0 means something to LyCORIS.
        if window.is_on(name) or (algorithm and name == "conv_dim" and window.has(name)):
            arguments.append(f"{name}={window.text(name).removesuffix('.0')}")
    text, unet = _rate(window, "text_encoder_lr"), _rate(window, "unet_lr")
    return {
        "network_module": module,
        "network_args": arguments,
        "network_train_unet_only": bool(unet and not text),
        "network_train_text_encoder_only": bool(text and not unet),
    }


def _rate(window: Settings, key: str, default: float = 1e-4) -> float:
    """A learning rate. The window keeps its own for a missing key, and reads a blank as 0."""
    if key not in map(plain_key, window.data):
        return default
    with contextlib.suppress(ValueError):
        return float(window.text(key, "0"))
    return 0.0
