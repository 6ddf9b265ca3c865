"""What a OneTrainer file says of each part of its model, whichever version wrote it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from placement.errors import PlanError, quote, unknown
from placement.jobs.models import ModelFacts
from placement.jobs.settings import Edits, Settings
from placement.plan.values import FRACTION, Integer

VERSION = 11
# The first version that has each of these.
_OPTIMIZER_SECTION = 1
_PART_SECTIONS = 2
_OFFLOADING = 5
_LAYER_FILTER = 8
_TRANSFORMER_SECTION = 9
_NO_SHARED_DTYPE = 10
_OFFLOADING_BY_PART = 11

_FIRST_KEYS = ("train_unet", "train_prior", "train_text_encoder", "unet_weight_dtype")
_CAN_FUSE = ("ADAFACTOR", "CAME", "CAME_8BIT", "ADAM", "ADAMW", "PRODIGY_PLUS_SCHEDULE_FREE")

PLAIN_DTYPES = {"FLOAT_32": "fp32", "TFLOAT_32": "fp32", "FLOAT_16": "fp16", "BFLOAT_16": "bf16"}
_DATA_TYPES = (
    *PLAIN_DTYPES,
    *("FLOAT_8", "INT_8", "NFLOAT_4", "GGUF", "GGUF_A8_FLOAT", "GGUF_A8_INT"),
    *("FLOAT_W8A8", "INT_W8A8", "FLOAT_W8A8_COMPRESSED", "INT_W8A8_COMPRESSED"),
)


@attrs.frozen
class ModelType:
    """What OneTrainer does with one `model_type`."""

    families: Sequence[str] = ()
    denoiser: str = "transformer"
    encoders: int = 1
    clips: Sequence[str] = ()
    """The encoders that are CLIP's. Those are never offloaded."""
    trains_encoders: bool = True
    trains_embeddings: bool = True
    may_omit_encoders: bool = False
    unties_token_table: bool = False
    """Whether an encoder has a weight tied to that table, of which OneTrainer makes a copy."""
    holds_single_blocks_inputs: bool = False
    """They are two views of one tensor. Only one is offloaded, so the other keeps it all."""
    side_step: int = 64
    sample_step: int | None = None
    """What the sides of a sample are rounded to, if that is not `side_step`."""
    sample_size: tuple[int, int] = (1024, 1024)

    @property
    def encoder_names(self) -> list[str]:
        return ["text_encoder", *(f"text_encoder_{n}" for n in range(2, self.encoders + 1))]

    @property
    def large_encoders(self) -> list[str]:
        return [name for name in self.encoder_names if name not in self.clips]

    @property
    def offloadable(self) -> list[str]:
        transformer = ["transformer"] if self.denoiser == "transformer" else []
        return [*transformer, *self.large_encoders]


_FIRST, _SECOND = ("text_encoder",), ("text_encoder_2",)
_SD1 = ModelType(["sd15"], "unet", clips=_FIRST, side_step=8, sample_size=(512, 512))
_SD2 = attrs.evolve(_SD1, families=(), sample_size=(768, 768))
_SD2_KINDS = ("20", "20_BASE", "20_INPAINTING", "20_DEPTH", "21", "21_BASE")
_SDXL = ModelType(["sdxl"], "unet", encoders=2, clips=_FIRST + _SECOND)
_SD3 = ModelType(
    encoders=3,
    clips=_FIRST + _SECOND,
    may_omit_encoders=True,
    unties_token_table=True,
    sample_step=16,
)
_CHROMA = ModelType(["chroma"], unties_token_table=True, holds_single_blocks_inputs=True)
_FLUX1 = attrs.evolve(
    _CHROMA, families=["flux1-dev"], encoders=2, clips=_FIRST, may_omit_encoders=True
)
_DENOISER_ONLY = ModelType(trains_encoders=False, trains_embeddings=False)
MODEL_TYPES = {
    **dict.fromkeys(("STABLE_DIFFUSION_15", "STABLE_DIFFUSION_15_INPAINTING"), _SD1),
    **{f"STABLE_DIFFUSION_{kind}": _SD2 for kind in _SD2_KINDS},
    "STABLE_DIFFUSION_XL_10_BASE": _SDXL,
    "STABLE_DIFFUSION_XL_10_BASE_INPAINTING": _SDXL,
    "STABLE_DIFFUSION_3": _SD3,
    "STABLE_DIFFUSION_35": attrs.evolve(_SD3, families=["sd35-large", "sd35-medium"]),
    **dict.fromkeys(("FLUX_DEV_1", "FLUX_FILL_DEV_1"), _FLUX1),
    "FLUX_2": attrs.evolve(
        _DENOISER_ONLY, families=["flux2-dev", "flux2-klein-4b", "flux2-klein-9b"]
    ),
    "CHROMA_1": _CHROMA,
    "QWEN": ModelType(["qwen-image"], trains_embeddings=False),
    "KREA_2": attrs.evolve(_DENOISER_ONLY, families=["krea2"]),
    "Z_IMAGE": attrs.evolve(_DENOISER_ONLY, families=["z-image"], unties_token_table=True),
    **dict.fromkeys(("ANIMA", "ERNIE", "IDEOGRAM_4"), _DENOISER_ONLY),
    **dict.fromkeys(("PIXART_ALPHA", "PIXART_SIGMA"), ModelType(side_step=16)),
    "SANA": ModelType(side_step=32),
    "HUNYUAN_VIDEO": ModelType(
        encoders=2, clips=_SECOND, may_omit_encoders=True, sample_size=(480, 848)
    ),
    "HI_DREAM_FULL": ModelType(encoders=4, clips=_FIRST + _SECOND, may_omit_encoders=True),
    **dict.fromkeys(
        ("WUERSTCHEN_2", "STABLE_CASCADE_1"),
        ModelType(denoiser="prior", clips=_FIRST, side_step=128),
    ),
}


@attrs.frozen
class Config:
    """A file's settings as OneTrainer's migrations leave them, under the file's own keys."""

    settings: Settings
    version: int

    @classmethod
    def of(cls, settings: Settings) -> Config:
        """Presets have no version and are current. The very first files had none either."""
        optimizer = settings.find("optimizer")[0]
        is_first = isinstance(optimizer, str) or any(map(settings.has, _FIRST_KEYS))
        return cls(settings, settings.get("__version", Integer(0, 999), 0 if is_first else VERSION))

    def choice(self, key: str, names: Sequence[str], default: str) -> str:
        word = self.settings.text(key, default)
        if word.upper() not in names:
            raise self.error(key, unknown(key, word.upper(), names))
        return word.upper()

    @property
    def type_name(self) -> str:
        return self.choice("model_type", list(MODEL_TYPES), "STABLE_DIFFUSION_15")

    @property
    def model_type(self) -> ModelType:
        return MODEL_TYPES[self.type_name]

    @property
    def method(self) -> str:
        methods = ("FINE_TUNE", "LORA", "EMBEDDING", "FINE_TUNE_VAE")
        return self.choice("training_method", methods, "FINE_TUNE")

    def encoders(self, facts: ModelFacts) -> list[str]:
        """Those of this model type, less any that the model is known to lack."""
        names = self.model_type.encoder_names
        return [name for name in names if name in facts.blocks or not facts.blocks]

    def key(self, part: str, name: str) -> str:
        """Where this version keeps one setting of a part."""
        if part == "transformer" and self.version < _TRANSFORMER_SECTION:
            part = "prior"
        if self.version < _PART_SECTIONS and name in ("train", "weight_dtype", "model_name"):
            return f"train_{part}" if name == "train" else f"{part}_{name}"
        return f"{part}.{name}"

    @property
    def layer_filter_keys(self) -> tuple[str, str]:
        """That of the filter, and that of the preset from which the window fills it in."""
        if self.version < _LAYER_FILTER:
            return "lora_layers", "lora_layer_preset"
        return "layer_filter", "layer_filter_preset"

    @property
    def layer_filter_regex_key(self) -> str:
        return "lora_layers_regex" if self.version < _LAYER_FILTER else "layer_filter_regex"

    @property
    def cards(self) -> int | None:
        """`None` stands for as many as the machine has."""
        if not self.settings.flag("multi_gpu"):
            return 1
        indexes = self.settings.text("device_indexes")
        return len(indexes.split(",")) if indexes else None

    def optimizer_key(self, name: str) -> str:
        if self.version >= _OPTIMIZER_SECTION:
            return f"optimizer.{name}"
        return name if name == "optimizer" else f"optimizer_{name}"

    @property
    def optimizer(self) -> str:
        return self.settings.text(self.optimizer_key("optimizer"), "ADAMW").upper()

    def _has_saved_options(self, optimizer: str) -> bool:
        return isinstance(self.settings.find(f"optimizer_defaults.{optimizer.lower()}")[0], Mapping)

    def optimizer_option(self, name: str) -> str:
        """The key that decides it. Presets have their options in `optimizer_defaults` alone."""
        key = self.optimizer_key(name)
        if self.settings.find(key)[0] is None and self._has_saved_options(self.optimizer):
            return f"optimizer_defaults.{self.optimizer.lower()}.{name}"
        return key

    def window_agrees_on(self, name: str) -> bool:
        """On opening a file, the window replaces `optimizer` with `optimizer_defaults`."""
        if self.version < _OPTIMIZER_SECTION:
            return True
        saved = f"optimizer_defaults.{self.optimizer.lower()}.{name}"
        return self.settings.is_on(saved) == self.settings.is_on(self.optimizer_option(name))

    def to_set_options(self, optimizer: str, options: Mapping[str, object]) -> Edits:
        """Each goes where the command line reads it, and where the window does."""
        edits = {self.optimizer_key(name): value for name, value in options.items()}
        if self.version < _OPTIMIZER_SECTION:
            return edits
        if self._has_saved_options(optimizer):
            section = f"optimizer_defaults.{optimizer.lower()}"
        else:
            # A new section needs OneTrainer's own spelling, and is AdamW's unless it says not.
            section = f"optimizer_defaults.{optimizer}"
            edits[f"{section}.optimizer"] = optimizer
        return edits | {f"{section}.{name}": value for name, value in options.items()}

    @property
    def can_fuse(self) -> bool:
        return self.optimizer in _CAN_FUSE or self.optimizer.endswith("_ADV")

    @property
    def asks_to_fuse(self) -> bool:
        return self.can_fuse and self.settings.flag(self.optimizer_option("fused_back_pass"))

    @property
    def accumulates(self) -> bool:
        return self.settings.count("gradient_accumulation_steps", 1) > 1

    @property
    def is_fused(self) -> bool:
        """Whether a fine-tune frees its gradients in backward. Accumulation keeps them."""
        return self.method == "FINE_TUNE" and self.asks_to_fuse and not self.accumulates

    @property
    def reduces_after_backward(self) -> bool:
        """Whether the cards exchange their gradients too late for a step in backward."""
        settings = self.settings
        return settings.flag("multi_gpu") and not settings.flag("fused_gradient_reduce", True)

    @property
    def rivals_of_fusing(self) -> list[str]:
        """The options in use that OneTrainer refuses beside `fused_back_pass`."""
        names = ("fused", "foreach") if self.optimizer in ("ADAM", "ADAMW") else ()
        return [name for name in names if self.settings.is_on(self.optimizer_option(name))]

    def plain_dtype(self, key: str, default: str) -> str:
        return PLAIN_DTYPES[self.choice(key, list(PLAIN_DTYPES), default)]

    def weight_type(self, part: str) -> str:
        key = self.key(part, "weight_dtype")
        if self.version < _NO_SHARED_DTYPE and not self.settings.is_on(key):
            key = "weight_dtype"
        return self.choice(key, _DATA_TYPES, "FLOAT_32")

    def is_loaded(self, part: str) -> bool:
        may_omit = self.model_type.may_omit_encoders and part.startswith("text_encoder")
        return not may_omit or self.settings.flag(self.key(part, "include"), True)

    def learns(self, part: str) -> bool:
        """Whether its weights do, or a LoRA on it."""
        if part.startswith("text_encoder") and not self.model_type.trains_encoders:
            return False
        if self.method == "EMBEDDING" or not self.is_loaded(part):
            return False
        return self._is_set_to_train(part)

    def has_embedding(self, encoder: str) -> bool:
        """Whether a token's embedding learns through this encoder."""
        settings = self.settings
        if not self.model_type.trains_embeddings or not self.is_loaded(encoder):
            return False
        additional = settings.items("additional_embeddings")
        learning = [key for key in additional if settings.flag(f"{key}.train", True)]
        if self.method == "EMBEDDING":
            learning.append("embedding")
        if all(settings.flag(f"{key}.is_output_embedding") for key in learning):
            return False
        return self.model_type.encoders == 1 or settings.flag(f"{encoder}.train_embedding", True)

    @property
    def offloaded_learners(self) -> list[str]:
        """The parts whose own weights both learn and leave the card."""
        parts = self.model_type.offloadable if self.method == "FINE_TUNE" else []
        return [part for part in parts if self.learns(part) and self.offload_fraction(part)]

    def _shared_mode(self, part: str) -> str:
        """The one setting that older files have. It reaches only the parts that they mention."""
        section = self.key(part, "include").partition(".")[0]
        if self.version >= _PART_SECTIONS and self.settings.find(section)[0] is None:
            return "ON"
        if self.version < _OFFLOADING:
            return "ON" if self.settings.flag("gradient_checkpointing", True) else "OFF"
        return self.choice("gradient_checkpointing", ("ON", "OFF", "CPU_OFFLOADED"), "ON")

    @property
    def offloads_by_part(self) -> bool:
        return self.version >= _OFFLOADING_BY_PART

    def checkpoints(self, part: str) -> bool:
        if self.offloads_by_part:
            return self.settings.flag(f"{part}.gradient_checkpointing", True)
        return self._shared_mode(part) != "OFF"

    def offload_key(self, part: str) -> str:
        return f"{part}.offload_fraction" if self.offloads_by_part else "layer_offload_fraction"

    def offload_fraction(self, part: str) -> float:
        if not self.offloads_by_part and self._shared_mode(part) != "CPU_OFFLOADED":
            return 0.0
        return float(self.settings.get(self.offload_key(part), FRACTION, 0.0))

    def offloads_activations(self, part: str) -> bool:
        if self.offloads_by_part:
            return self.settings.flag(f"{part}.activation_offloading")
        is_offloading = self._shared_mode(part) == "CPU_OFFLOADED"
        return is_offloading and self.settings.flag("enable_activation_offloading", True)

    def to_checkpoint(self, part: str) -> Edits:
        if self.checkpoints(part):
            return {}
        if self.offloads_by_part:
            return {f"{part}.gradient_checkpointing": True}
        return {"gradient_checkpointing": True if self.version < _OFFLOADING else "ON"}

    @property
    def can_offload(self) -> bool:
        return self.version >= _OFFLOADING and self.model_type.denoiser == "transformer"

    def to_offload(self, part: str, fraction: float) -> Edits:
        edits: dict[str, object] = {self.offload_key(part): fraction}
        if not self.offloads_by_part:
            return {"gradient_checkpointing": "CPU_OFFLOADED", **edits, "dataloader_threads": 1}
        if part.startswith("text_encoder"):
            edits["dataloader_threads"] = 1
        return {**self.to_checkpoint(part), **edits}

    def to_offload_activations(self, part: str) -> Edits:
        if self.offloads_by_part:
            return {**self.to_checkpoint(part), f"{part}.activation_offloading": True}
        edits = {"gradient_checkpointing": "CPU_OFFLOADED", "enable_activation_offloading": True}
        if self.settings.is_on("layer_offload_fraction"):  # That mode puts it to use.
            edits["dataloader_threads"] = 1
        return edits

    def check(self) -> None:
        """Refuse what OneTrainer would stop at, and what cannot be sized."""
        self._check_method()
        self._check_fusing()
        self._check_threads()
        for part in filter(self.is_loaded, self.model_type.offloadable):
            self._check_checkpointing(part)

    def error(self, key: str, message: str) -> PlanError:
        return self.settings.find(key)[1].error(message)

    def _check_method(self) -> None:
        key, name = "training_method", quote(self.type_name)
        if self.method == "FINE_TUNE_VAE":
            raise self.error(key, f"{key} FINE_TUNE_VAE trains a VAE, which cannot be sized.")
        if self.method == "EMBEDDING" and not self.model_type.trains_embeddings:
            message = f"OneTrainer trains no embedding for {name}. Use LORA or FINE_TUNE."
            raise self.error(key, message)

    def _is_set_to_train(self, part: str) -> bool:
        """OneTrainer's checks go by this switch, even for a part that never learns."""
        return self.settings.flag(self.key(part, "train"), True)

    def _check_fusing(self) -> None:
        if self.rivals_of_fusing and self.asks_to_fuse:
            key = self.optimizer_option(self.rivals_of_fusing[0])
            raise self.error(key, f"OneTrainer refuses fused_back_pass with {key}. Turn one off.")
        if self.reduces_after_backward and self.asks_to_fuse:
            key = "fused_gradient_reduce"
            message = f"OneTrainer refuses fused_back_pass with multi_gpu unless {key} is true."
            raise self.error(key, message)
        if self.method != "FINE_TUNE":
            return
        for part in (self.model_type.denoiser, *self.model_type.encoder_names, "vae"):
            key = self.offload_key(part)
            needs_fusing = self.offload_fraction(part) and self._is_set_to_train(part)
            if needs_fusing and not self.asks_to_fuse:
                raise self.error(
                    key,
                    f"OneTrainer cannot fine-tune with {key} unless the optimizer has "
                    "fused_back_pass on. ADAFACTOR and ADAMW can have it.",
                )
            if part in self.offloaded_learners and self.accumulates:
                raise self.error(
                    key,
                    f"OneTrainer cannot fine-tune with {key} while it accumulates gradients. Set "
                    "gradient_accumulation_steps to 1.",
                )

    def _check_threads(self) -> None:
        offloaded = list(filter(self.offload_fraction, self.model_type.encoder_names))
        if offloaded and self.settings.count("dataloader_threads", 2) > 1:
            raise self.error(
                "dataloader_threads",
                f"OneTrainer cannot offload {offloaded[0]} ({self.offload_key(offloaded[0])}) "
                "with several threads. Set dataloader_threads to 1.",
            )

    def _check_checkpointing(self, part: str) -> None:
        offloads = self.offload_fraction(part) or self.offloads_activations(part)
        if not offloads or self.checkpoints(part):
            return
        is_denoiser = part == self.model_type.denoiser
        if is_denoiser or self._is_set_to_train(part) or self.has_embedding(part):
            key = f"{part}.gradient_checkpointing"
            raise self.error(
                key, f"OneTrainer offloads only what it checkpoints. Set {key} to true."
            )
