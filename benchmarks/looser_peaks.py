"""Predictions beside published peaks whose settings, or whose counters, are only partly known."""

import harness
from published import train_memory

HALF = {"trainable": "bf16"}
IN_BACKWARD = {"optimizer": {"step_in_backward": True}}


def simpletuner(preset, **workload):
    return preset, {"dtypes": HALF, "workload": {"lora_dropout": 0.1, **workload}}


def z_image(checkpointing, tokens=512):
    settings = {"resolution": 512, "lora_rank": 64, "optimizer": "lion", "text_tokens": tokens}
    return simpletuner("z-image-lora", gradient_checkpointing=checkpointing, **settings)


def qwen_image(blocks):
    workload = {"quantize": {"unet": "fp8"}, "optimizer": "adamw8bit", "lora_targets": "all-linear"}
    phases = {"train": {"unet": {"stream_blocks": blocks}}}
    return "qwen-image-lora", {"workload": workload, "phases": phases}


def ltx_fine_tune(blocks):
    streaming = {"stream_blocks": blocks, "stream_trainable": bool(blocks)}
    return "ltx2-lora", {
        "flags": {"train_lora": False},
        "dtypes": HALF,
        "workload": {"resolution": 512, "frames": 33, "optimizer": "adafactor"},
        "phases": {"train": {"unet": streaming, **IN_BACKWARD}},
    }


def sdxl_fine_tune(dtype):
    return "sdxl-full", {
        "flags": {"cached_latents": True, "unload_text_encoder": True},
        "dtypes": {"trainable": dtype},
        "workload": {"optimizer": "adafactor", "gradient_checkpointing": True, "autocast": "bf16"},
        "phases": {"train": IN_BACKWARD},
    }


def ltx_lora(connectors):
    preset, overrides = simpletuner("ltx2-lora", resolution="1280x704", optimizer="adamw_bf16")
    return preset, overrides | {"phases": {"train": {"connectors": {"device": connectors}}}}


ROWS = [
    ("Z-Image LoRA, checkpointed", 12.87, z_image(True)),
    ("Z-Image LoRA, not checkpointed", 21.25, z_image(False)),
    ("The first, with a caption of 32 tokens", 12.87, z_image(True, 32)),
    ("The second, with a caption of 32 tokens", 21.25, z_image(False, 32)),
    ("LTX-2.3 LoRA", 47.95, ltx_lora("cpu")),
    ("The same, with the connectors on the card", 47.95, ltx_lora("accelerator")),
    ("Qwen-Image LoRA in fp8", 30, qwen_image(0)),
    ("The same, 16 blocks swapped", 24, qwen_image(16)),
    ("The same, 45 blocks swapped", 12, qwen_image(45)),
    ("LTX-2.3 full fine-tune", 45811 / 1024, ltx_fine_tune(0)),
    ("The same, 16 blocks swapped", 23045 / 1024, ltx_fine_tune(16)),
    ("SDXL full fine-tune in fp32", 16.4, sdxl_fine_tune("fp32")),
    ("SDXL full fine-tune in bf16", 10, sdxl_fine_tune("bf16")),
]

if __name__ == "__main__":
    rows = []
    for label, gib, (preset, overrides) in ROWS:
        memory = train_memory(preset, **overrides)
        cells = [label, f"{gib:.2f}"]
        for size in (memory["peak"], memory["peak"] + memory["allowance"]):
            cells += [f"{size:.2f}", f"{size / gib - 1:+.1%}"]
        rows.append(cells)
    headers = ["Run", "Published", "Peak", "Error", "With the allowance", "Error"]
    harness.table("Peaks that others published, in GiB", headers, rows)
