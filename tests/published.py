"""Training peaks that others measured on GPUs, and the plans that describe their runs.

docs/measurements.md names each source, and says what is not known about its settings.
"""

from planning import estimate

from placement import Plan
from placement.plan.schema import PHASE_NAMES

# From SimpleTuner's SEGMENTED_CHECKPOINTING.md, for an H100. The settings are those of its example
# configs, and its defaults: LoRA dropout of 0.1, and 154 T5 tokens for SD 3.5.
_SD15 = {"resolution": 512, "lora_rank": 16, "batch_size": 1}
_SD35 = {"resolution": 1024, "lora_rank": 128, "batch_size": 3, "text_tokens": 154}
PEAKS = [
    ("sd15", _SD15, False, 2.87),
    ("sd15", _SD15, True, 1.98),
    ("sd35-medium", _SD35, False, 34.59),
    ("sd35-medium", _SD35, True, 7.67),
]


def train_memory(preset, **overrides):
    """In GiB."""
    phases = dict.fromkeys(PHASE_NAMES[1:]) | overrides.pop("phases", {})
    plan = Plan.load(preset, phases=phases, **overrides)
    memory = estimate(plan)["phases"]["train"]["memory"]
    return {key: size / 2**30 for key, size in memory.items()}


def predicted_gib(model, workload, checkpointing, dropout=0.1):
    workload = workload | {"optimizer": "adamw_bf16", "lora_dropout": dropout}
    workload |= {"gradient_checkpointing": checkpointing}
    memory = train_memory("sdxl-lora", model=model, dtypes={"trainable": "bf16"}, workload=workload)
    return memory["peak"]
