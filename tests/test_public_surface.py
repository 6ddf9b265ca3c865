"""Programs are written against these names. Add to them with care, and never take one away."""

import inspect
import json
import re

import pytest

import placement
from placement import Placer, Plan
from placement.cli import main
from placement.plan import schema
from placement.plan.sources import shipped_presets


def described(function):
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        parts.append(parameter.replace(annotation=inspect.Parameter.empty))
    return str(inspect.Signature(parts)).replace("self, ", "").replace("self", "")


def surface(cls):
    members = {name: getattr(cls, name) for name in vars(cls) if not name.startswith("_")}
    return {
        name + (described(member) if callable(member) else "") for name, member in members.items()
    }


def test_names_and_signatures():
    assert {name for name in placement.__all__ if getattr(placement, name)} == {
        *("Placer", "Plan", "empty_preset", "fit", "get_train_sd_device_state_preset"),
        *("PlacementError", "PlanError", "StateError"),
    }
    assert placement.PlanError.__bases__ == (placement.PlacementError, ValueError)
    assert placement.StateError.__bases__ == (placement.PlacementError, RuntimeError)
    assert described(placement.get_train_sd_device_state_preset) == (
        "(device, train_unet=False, train_text_encoder=False, cached_latents=False, "
        "train_lora=False, train_adapter=False, train_embedding=False, train_refiner=False, *, "
        "train_decorator=False, unload_text_encoder=False, require_grads=True)"
    )
    assert described(placement.fit) == (
        "(plan, budget=None, host_budget=None, card=None, *, link_speed=None, disk_speed=None, "
        "network_speed=None)"
    )
    assert surface(Plan) == {
        *("from_flags(device='auto', **flags)", "load(name_or_path, **overrides)"),
        *("from_dict(mapping)", "to_dict()", "save(path)"),
        *(
            "description",
            "model",
            "files",
            "device",
            "parallel",
            "flags",
            "dtypes",
            "workload",
            "phases",
        ),
    }
    assert described(Placer) == "(components, plan=None, *, loaders=None, token_ids=None, log=None)"
    assert surface(Placer) == {
        *("apply(phase_or_preset)", "phase(phase_or_preset)", "save()", "restore(saved)"),
        *("components", "trainable_parameters(name=None)", "attach(optimizer, parameters=None)"),
        *("explain()", "check()", "measure(label)", "close()"),
        "from_pretrained(folder_or_id, plan, *, prepare=None, variant=None, components=None, "
        "loaders=None, token_ids=None, log=None, revision=None, token=None)",
    }


def test_options_presets_and_keys(capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--help"])
    flags = """train-unet train-text-encoder cached-latents train-lora train-adapter
        train-embedding train-refiner unload-text-encoder""".split()
    options = {"help", "model", "set", "budget", "host-budget", "json", "html"}
    options |= {"card", "link-speed", "disk-speed", "network-speed"}
    found = set(re.findall(r"--([a-z-]+)", capsys.readouterr().out))
    assert found == {*options, *flags, *(f"no-{flag}" for flag in flags)}
    assert set(shipped_presets()) == set(
        """sd15-lora sd15-textual-inversion sdxl-lora sdxl-full sdxl-controlnet sdxl-refiner-lora
        sd35-lora flux-lora flux-lora-24gb flux-lora-12gb qwen-image-lora wan-lora
        sdxl-full-12gb flux-full flux-full-24gb chroma-lora flux-kontext-lora flux2-lora
        flux2-klein-4b-lora flux2-klein-9b-lora z-image-lora krea2-lora qwen-image-edit-lora
        wan-14b-lora wan22-t2v-lora wan22-i2v-lora wan22-5b-lora ltx2-lora
        qwen-image-lora-12gb""".split()
    )
    assert schema.VERSION == 1

    main(["plan", "sdxl-lora", "--json"])
    result = json.loads(capsys.readouterr().out)
    train = result["phases"]["train"]
    levels = (result, train, train["memory"], train["cost"], train["components"]["unet"])
    assert [" ".join(level) for level in levels] == [
        "description model device parallel workload phases largest_tensors notes budget "
        "host_budget host_allowance card fits",
        "components attached memory fits over step_in_backward step_on_cpu cost",
        "weights gradients optimizer activations peak allowance host",
        "flops operators upload_bytes download_bytes disk_bytes communication_bytes seconds hours "
        "bound_by",
        "device training trainable parameters trainable_parameters weight_bytes stream_blocks "
        "disk_blocks "
        "blocks stream_saved_bytes stream_bytes_per_step offload_activations stream_trainable "
        "reasons",
    ]
