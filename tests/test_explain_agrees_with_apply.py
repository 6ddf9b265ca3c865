"""What `explain()` says beforehand, against what plain PyTorch finds after `apply()`."""

import contextlib
import io
import json

import pytest
import tiny
import tiny_pipelines
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import LORA, add_lora

from placement import Placer, Plan
from placement.cli import main
from placement.estimate import catalog
from placement.models.trace_settings import NotTraced

BASE_LAYERS = {"trainable": "*.base_layer.weight"}
FROZEN_BASE = {"requires_grad": False}
HERE, HOST = {"device": "accelerator"}, {"device": "cpu"}


@pytest.fixture(autouse=True)
def no_traces(monkeypatch):
    """Activations are not in question here, and each trace would take a second."""

    def refuse(*_):
        raise NotTraced("not needed")

    monkeypatch.setattr(catalog.Model, "trace", refuse)


def states(selectors):
    chosen = st.lists(st.sampled_from(selectors), min_size=1, max_size=2, unique=True)
    learning = st.one_of(
        st.sampled_from([{}, {"trainable": "none"}, FROZEN_BASE, {"requires_grad": True}]),
        chosen.map(lambda chosen: {"trainable": chosen}),
    )
    return st.builds(dict.__or__, st.sampled_from([{}, HERE, HOST]), learning)


UNET = ["all", "lora", "*.base_layer.weight", "*.attn1.to_q.weight", "*.lora_B.*", "conv_in.*"]
ENCODER = ["all", "embedding", "*.q_proj.weight", "*layer_norm*"]
PHASE = st.fixed_dictionaries(
    {},
    optional={
        "unet": states(UNET),
        "vae": states(["all", "decoder.*"]),
        "text_encoder": states(ENCODER),
        "text_encoder_2": states(ENCODER),
    },
)
DTYPES = st.fixed_dictionaries(
    {},
    optional={
        key: st.sampled_from(["fp32", "bf16"])
        for key in ("frozen", "trainable", "vae", "text_encoder_2")
    },
)
FULL = {"train_unet": True}
FLAGS = st.sampled_from([{}, LORA, FULL, FULL | {"train_text_encoder": True}])
SHARING = st.sampled_from(["nothing", "embeddings", "bytes", "everything"])
TOKEN_IDS = {"text_encoder": [1]}


def live_components(sharing):
    first, second = tiny.build(tiny.clip)[0], tiny.build(tiny.clip)[0]
    table = first.get_input_embeddings().weight
    if sharing == "embeddings":
        second.get_input_embeddings().weight = table
    elif sharing == "bytes":
        second.get_input_embeddings().weight.data = table.data
    elif sharing == "everything":
        second = first
    unet, vae = tiny.build(tiny.unet, lora=True)[0], tiny.build(tiny.vae)[0]
    return {"unet": unet, "vae": vae, "text_encoder": first, "text_encoder_2": second}


def bytes_of(tensors):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def weights_of(module):
    return [*module.parameters(), *module.buffers()]


def assert_agrees(said, components):
    for name, module in components.items():
        component = said["components"][name]
        # A dtype shows as bytes: each cast in these plans halves or doubles them.
        assert component["weight_bytes"] == bytes_of(weights_of(module)), name
        if component["trainable"] is not None:
            learning = sum(p.numel() for p in module.parameters() if p.requires_grad)
            assert component["trainable_parameters"] == learning, name
            assert component["trainable"] != "lora" or learning, name
    everything = [tensor for module in components.values() for tensor in weights_of(module)]
    assert said["memory"]["weights"] == bytes_of(t for t in everything if not t.is_cpu)


def case(flags=LORA, train=None, other=None, dtypes=None, sharing="nothing"):
    parts = {"train": train or {}, "other": other or {}, "dtypes": dtypes or {}}
    return example(flags=flags, sharing=sharing, **parts)


@pytest.mark.slow
@settings(max_examples=50)
@given(flags=FLAGS, train=PHASE, other=PHASE, dtypes=DTYPES, sharing=SHARING)
@case(train={"unet": BASE_LAYERS}, dtypes={"frozen": "bf16"})
@case(train={"unet": FROZEN_BASE}, flags={})
@case(other={"text_encoder_2": HERE}, sharing="embeddings")
@case(other={"text_encoder": HERE}, sharing="everything")
def test_on_live_modules(device, flags, train, other, dtypes, sharing):
    components = live_components(sharing)
    phases = {"train": train, "other": other}
    plan = Plan.from_dict({"device": device, "flags": flags, "dtypes": dtypes, "phases": phases})
    placer = Placer(components, plan, token_ids=TOKEN_IDS)
    said = placer.explain().to_dict()["phases"]
    placer.apply("train")
    assert_agrees(said["train"], components)
    for phase in ("other", "cache_text", "decode"):
        with placer.phase(phase):
            assert_agrees(said[phase], components)


@settings(max_examples=30)
@given(presets=st.lists(PHASE, max_size=3), sharing=SHARING)
@example(presets=[{"unet": HERE | {"trainable": "lora"}}], sharing="nothing")
@example(presets=[{"unet": HERE | FROZEN_BASE}, {"vae": HERE}], sharing="nothing")
def test_with_no_plan(device, presets, sharing):
    components = live_components(sharing)
    placer = Placer(components, token_ids=TOKEN_IDS)
    for preset in presets:
        placer.apply(preset)
    assert_agrees(placer.explain().to_dict()["phases"]["train"], components)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_pipelines.sdxl().save_pretrained(path := tmp_path_factory.mktemp("sdxl"))
    return path


@settings(max_examples=15)
@given(train=PHASE, dtypes=DTYPES)
@example(train={"unet": BASE_LAYERS}, dtypes={"frozen": "bf16"})
@example(train={"unet": FROZEN_BASE}, dtypes={"frozen": "bf16"})
def test_before_a_weight_is_loaded(device, folder, train, dtypes):
    """Here the casts and the LoRA are predicted too, by `explain()` and by the command."""
    # Without its modules, the UNet is known to have a LoRA only if some phase speaks of one.
    phases = {"train": train, "other": {"unet": {"trainable": "lora"}}}
    dtypes = {"trainable": "fp32"} | dtypes  # Or else the LoRA's dtype is up to `prepare`.
    workload = {"lora_rank": 2, "lora_targets": ["to_q", "to_v"]}
    keys = {"flags": LORA, "dtypes": dtypes, "workload": workload, "phases": phases}
    plan = Plan.from_dict({"model": str(folder), "device": device, **keys})
    plan.save(folder / "plan.yaml")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["plan", str(folder / "plan.yaml"), "--json"]) == 0
    placer = Placer.from_pretrained(folder, plan, prepare={"unet": add_lora}, token_ids=TOKEN_IDS)
    answers = [json.loads(printed.getvalue()), placer.explain().to_dict()]
    placer.apply("sample")
    placer.apply("train")
    for answer in answers:
        assert_agrees(answer["phases"]["train"], placer.components)


@pytest.mark.parametrize("glob", ["*.default.weight", "*base*", "*.lora_B.*"])
def test_a_glob_that_only_a_lora_can_match_means_that_there_is_one(device, folder, glob):
    workload = {"lora_rank": 2, "lora_targets": ["to_q", "to_v"]}
    keys = {"flags": LORA, "workload": workload, "phases": {"train": {"unet": {"trainable": glob}}}}
    plan = Plan.from_dict({"device": device, **keys})
    placer = Placer.from_pretrained(folder, plan, prepare={"unet": add_lora})
    before = placer.explain().to_dict()
    placer.apply("sample")
    placer.apply("train")
    assert_agrees(before["phases"]["train"], placer.components)
    said = ["`prepare`" in str(r["notes"]) for r in (before, placer.explain().to_dict())]
    assert said == [True, False]
