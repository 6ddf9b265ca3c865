"""The optimizers that trainers offer, each as the one of ours that keeps as much state."""

from __future__ import annotations

import re

# Names are compared without their library, their case and their punctuation.
_SAME = {
    "adamw": r"adamw?",
    "adamw8bit": r"adamw?8(bit)?",
    "adamw_bf16": r"adamwbf16",
    "lion": r"lion",
    "adafactor": r"adafactor",
    "prodigy": r"prodigy",
    "sgd": r"sgd",
}
# The first that is found in a name decides.
_ALIKE = (
    # A byte for each of four moments is one value in fp32.
    (r"prodigy.*8bit", "lion"),
    (r"8bit|4bit|fp8|^automagic", "adamw8bit"),
    # Three values or more for each parameter.
    (r"prodigy(?!plus)|dadapt|ademamix|adan|soap|shampoo|adalite", "prodigy"),
    # One value for each parameter.
    (r"prodigyplus|lion|sgd|adagrad|rmsprop|muon|came|tiger|lars", "lion"),
    (r"adafactor", "adafactor"),
)
ADAM_8_BIT_ARGUMENTS = frozenset({"betas", "eps", "weight_decay"})
"""Those of another Adam's arguments that bitsandbytes' takes too."""
_LIBRARY = r"^(.*\.|bnb[-_]|ao[-_]|optimi[-_]|torch[-_])"


def finds_own_rate(spelling: str) -> bool:
    """Its learning rate is about 1, with which any other optimizer would ruin the model."""
    return bool(re.search("prodigy|dadapt", spelling.lower()))


def nearest_optimizer(spelling: str) -> tuple[str, bool]:
    """One of `workload.optimizer`, and whether it is that very optimizer.

    What is not known is counted as AdamW, whose two moments nearly every variant keeps.
    """
    name = re.sub(r"[^a-z0-9]", "", re.sub(_LIBRARY, "", spelling.lower()))
    for optimizer, pattern in _SAME.items():
        if re.fullmatch(pattern, name):
            return optimizer, True
    return next((like for pattern, like in _ALIKE if re.search(pattern, name)), "adamw"), False
