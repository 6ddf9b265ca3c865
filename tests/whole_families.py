"""Whole narrowed families, from Chroma on: their modules, folders and plans."""

import json

import diffusers
import narrow
import pytest
import torch
import yaml
from support import (
    LORA,
    ROOT,
    add_lora,
    plan,
)

NEEDS_FAMILIES = pytest.mark.skipif(
    not hasattr(diffusers, "Krea2Pipeline"), reason="this diffusers lacks some of the families"
)
ROLES = yaml.safe_load((ROOT / "presets" / "ltx2-lora.yaml").read_text())["roles"]
RELEASED = {role: {"device": "released"} for role in ("text_encoder", "vae")}
CACHED_TEXT = {"unload_text_encoder": True}
TARGETS = ("to_q", "to_v", "to_qkv_mlp_proj")


def modules_of(family):
    """Statistics and gates start at zero or one, which would hide a fault."""
    modules = narrow.modules(narrow.specs(family))
    for module in modules.values():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point() and tensor.min() == tensor.max():
                tensor.add_(torch.rand_like(tensor) / 4)
    return modules


def plan_for(family, device, flags=LORA, **keys):
    return plan(device, flags, roles=ROLES if family == "ltx-2.3" else {}, **keys)


def save(folder, family, modules):
    for name, module in modules.items():
        module.save_pretrained(folder / name)
    specs = narrow.specs(family)
    index = {name: [specs[name].library, specs[name].class_name] for name in modules}
    (folder / "model_index.json").write_text(json.dumps(index))


def add_lora_to(transformer):
    return add_lora(transformer, TARGETS)


def loaded(folder, modules):
    return {name: type(each).from_pretrained(folder / name) for name, each in modules.items()}
