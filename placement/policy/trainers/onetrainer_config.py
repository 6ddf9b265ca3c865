"""What a OneTrainer file says of each part of its model, whichever version wrote it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from placement.errors import quote, unknown
from placement.policy.formats.values import Fraction, Integer
from placement.policy.jobs.models import ModelFacts
from placement.policy.jobs.settings import Edits, Settings

VERSION = 11
# The first version that has each of these.
_OPTIMIZER_SECTION, _PART_SECTIONS, _OFFLOADING = 1, 2, 5
_TRANSFORMER_SECTION, _NO_SHARED_DTYPE, _OFFLOADING_BY_PART = 9, 10, 11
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
    clips: int = 0
    """How many of the encoders, from the first, are CLIP's. Those are never offloaded."""
    trains_encoders: bool = True
    trains_embeddings: bool = True
    may_omit_encoders: bool = False
    side_step: int = 64
    sample_side: int = 1024

    @property
    def encoder_names(self) -> list[str]:
        return ["text_encoder", *(f"text_encoder_{n}" for n in range(2, self.encoders + 1))]

    @property
    def offloadable(self) -> list[str]:
        transformer = ["transformer"] if self.denoiser == "transformer" else []
        return [*transformer, *self.encoder_names[self.clips :]]


_SD1 = ModelType(["sd15"], "unet", clips=1, side_step=8, sample_side=512)
_SD2 = attrs.evolve(_SD1, families=(), sample_side=768)
_SD2_KINDS = ("20", "20_BASE", "20_INPAINTING", "20_DEPTH", "21", "21_BASE")
_SDXL = ModelType(["sdxl"], "unet", encoders=2, clips=2)
_SD3 = ModelType(encoders=3, clips=2, may_omit_encoders=True)
_FLUX1 = ModelType(["flux1-dev"], encoders=2, clips=1, may_omit_encoders=True)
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
    "CHROMA_1": ModelType(["chroma"]),
    "QWEN": ModelType(["qwen-image"], trains_embeddings=False),
    "KREA_2": attrs.evolve(_DENOISER_ONLY, families=["krea2"]),
    "Z_IMAGE": attrs.evolve(_DENOISER_ONLY, families=["z-image"]),
    **dict.fromkeys(("ANIMA", "ERNIE", "IDEOGRAM_4"), _DENOISER_ONLY),
    **dict.fromkeys(("PIXART_ALPHA", "PIXART_SIGMA"), ModelType(side_step=16)),
    "SANA": ModelType(side_step=32),
    "HUNYUAN_VIDEO": ModelType(encoders=2, may_omit_encoders=True, sample_side=640),
    "HI_DREAM_FULL": ModelType(encoders=4, clips=2, may_omit_encoders=True),
    **dict.fromkeys(
        ("WUERSTCHEN_2", "STABLE_CASCADE_1"), ModelType(denoiser="prior", clips=1, side_step=128)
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
            raise self.settings.find(key)[1].error(unknown(key, word.upper(), names))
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

    def optimizer_key(self, name: str) -> str:
        if self.version >= _OPTIMIZER_SECTION:
            return f"optimizer.{name}"
        return name if name == "optimizer" else f"optimizer_{name}"

    @property
    def optimizer(self) -> str:
        return self.settings.text(self.optimizer_key("optimizer"), "ADAMW").upper()

    def optimizer_keys(self, name: str) -> list[str]:
        """Where an option of the optimizer may be. The window copies the second over the first."""
        saved = f"optimizer_defaults.{self.optimizer.lower()}"
        is_saved = isinstance(self.settings.find(saved)[0], Mapping)
        return [self.optimizer_key(name), *([f"{saved}.{name}"] if is_saved else [])]

    def optimizer_option(self, name: str) -> str:
        """The key that decides it."""
        keys = self.optimizer_keys(name)
        return next((key for key in keys if self.settings.find(key)[0] is not None), keys[0])

    @property
    def can_fuse(self) -> bool:
        return self.optimizer in _CAN_FUSE or self.optimizer.endswith("_ADV")

    @property
    def is_fused(self) -> bool:
        """Whether a fine-tune frees its gradients in backward. Accumulation keeps them."""
        if self.method != "FINE_TUNE" or not self.can_fuse:
            return False
        is_asked = self.settings.flag(self.optimizer_option("fused_back_pass"))
        return is_asked and self.settings.count("gradient_accumulation_steps", 1) <= 1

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
        return self.settings.flag(self.key(part, "train"), True)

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
        return float(self.settings.get(self.offload_key(part), Fraction(), 0.0))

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
        return {"gradient_checkpointing": "CPU_OFFLOADED", "enable_activation_offloading": True}

    def check_method(self) -> None:
        at = self.settings.find("training_method")[1]
        if self.method == "FINE_TUNE_VAE":
            raise at.error("training_method FINE_TUNE_VAE trains a VAE, which cannot be sized.")
        if self.method == "EMBEDDING" and not self.model_type.trains_embeddings:
            raise at.error(
                f"OneTrainer trains no embedding for {quote(self.type_name)}. Use LORA or "
                "FINE_TUNE."
            )
