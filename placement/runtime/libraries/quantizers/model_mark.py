"""What stands where diffusers and transformers keep the quantiser that loaded a model.

PEFT looks there to wrap a torchao layer. Importing this file imports both libraries.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from diffusers.quantizers import DiffusersQuantizer
from transformers.quantizers import HfQuantizer


class _Mark:
    """It lets `save_pretrained` write the model's state dict, which holds plain weights."""

    is_compileable = False
    is_trainable = supports_safetensors_serialization = True

    def __init__(self, library: str) -> None:
        self.quantization_config = SimpleNamespace(quant_method=library)

    def _process_model_before_weight_loading(self, *_: Any, **__: Any) -> None:
        """It loads no model. The base classes demand this method, and the next."""

    _process_model_after_weight_loading = _process_model_before_weight_loading


class DiffusersMark(_Mark, DiffusersQuantizer):  # type: ignore[misc]
    is_serializable = True


class TransformersMark(_Mark, HfQuantizer):  # type: ignore[misc]
    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True
