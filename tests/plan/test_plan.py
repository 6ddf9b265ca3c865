import json
import pickle

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from planning import states_of
from support import ROOT
from write_schema import json_schema

from placement import Plan, PlanError, get_train_sd_device_state_preset
from placement.plan import schema, sources
from placement.plan.plan import config_of

NAMES = ["vae", "transformer", "text_encoder", "text_encoder_2", "controlnet", "refiner"]
flags = st.dictionaries(st.sampled_from(list(schema.FLAGS.fields)), st.booleans())
states = st.fixed_dictionaries(
    {},
    optional={
        "device": st.sampled_from(["accelerator", "cpu", "cuda:1", "released", "external"]),
        "training": st.booleans(),
        "trainable": st.sampled_from(["none", "lora", ["embedding", "*.bias"]]),
        "stream_blocks": st.integers(0, 99),
    },
)
overlays = st.dictionaries(st.sampled_from(NAMES), states, max_size=3)
documents = st.fixed_dictionaries(
    {},
    optional={
        "description": st.text().filter(lambda text: "\0" not in text),
        "dtypes": st.dictionaries(st.sampled_from(["frozen", "vae"]), st.just("bf16")),
        "workload": st.fixed_dictionaries({"resolution": st.sampled_from([64, [64, 128]])}),
        "phases": st.fixed_dictionaries(
            {}, optional={"train": overlays, "sample": st.none() | overlays, "extra": overlays}
        ),
    },
)


@settings(max_examples=40)
@given(documents, st.sampled_from(["plan.yaml", "plan.json"]))
def test_a_plan_survives_every_round_trip(tmp_path, document, name):
    plan = Plan.from_dict(document)
    plan.save(tmp_path / name)
    copies = [Plan.from_dict(json.loads(json.dumps(plan.to_dict()))), Plan.load(tmp_path / name)]
    assert {plan, *copies, pickle.loads(pickle.dumps(plan))} == {plan}
    jsonschema.Draft202012Validator(json_schema()).validate(plan.to_dict())


@given(flags)
def test_train_has_the_devices_and_modes_of_the_function(given_flags):
    on = {name for name, value in given_flags.items() if value}
    needs_encoder = on & {"train_text_encoder", "train_embedding"}
    hosts = on & {"train_unet", "train_text_encoder", "train_refiner"}
    if ("unload_text_encoder" in on and needs_encoder) or ("train_lora" in on and not hosts):
        with pytest.raises(PlanError):
            Plan.from_flags("cuda", **given_flags)
        return
    preset = get_train_sd_device_state_preset("accelerator", **given_flags)
    train = states_of(Plan.from_flags("cuda", **given_flags), "train", preset)
    for role, state in preset.items():
        assert (train[role].device, train[role].training) == (state["device"], state["training"])


@pytest.mark.parametrize(
    ("on", "learns"),
    [
        ("unet", {"transformer": ("all",)}),
        ("unet lora", {"transformer": ("lora",)}),
        ("unet adapter", {"controlnet": ("all",)}),
        ("refiner lora", {"refiner": ("lora",)}),
        ("embedding", dict.fromkeys(NAMES[2:4], ("embedding",))),
        ("text_encoder lora embedding", dict.fromkeys(NAMES[2:4], ("lora", "embedding"))),
    ],
)
def test_what_the_flags_make_learn(on, learns):
    plan = Plan.from_flags("cpu", **{f"train_{flag}": True for flag in on.split()})
    train = states_of(plan, "train", NAMES)
    assert {name: state.trainable for name, state in train.items() if state.learns} == learns
    assert not any(state.sets_trainability for state in states_of(plan, "sample", NAMES).values())


def test_a_precedence_is_named():
    plan = Plan.from_flags("cpu", train_unet=True, train_adapter=True)
    assert (
        config_of(plan).train_reasons(NAMES)["transformer"]["trainable"]
        == "an adapter freezes the UNet"
    )


def test_other_phases_take_release_external_and_streaming_from_train():
    train = {
        "text_encoder": {"device": "released"},
        "text_encoder_2": {"device": "cpu"},
        "vae": {"device": "external"},
        "unet": {"stream_blocks": 4, "offload_activations": True},
    }
    plan = Plan.from_dict({"phases": {"train": train}})
    denoise = states_of(plan, "denoise", NAMES)
    assert [denoise[name].device for name in NAMES[:4]] == [
        "external",
        "accelerator",
        "released",
        "cpu",
    ]
    assert (denoise["transformer"].stream_blocks, denoise["transformer"].offload_activations) == (
        4,
        False,
    )


def test_later_wins_mappings_merge_lists_replace_and_null_removes(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "a.yml").write_text(
        "extends: sdxl-lora\nworkload: {lora_targets: [to_q, to_k], batch_size: 2}\n"
        "phases: {sample: null, extra: {}, train: {unet: {trainable: all, stream_blocks: 3}}}"
    )
    (tmp_path / "b.yaml").write_text(
        "extends: base/a.yml\nworkload: {lora_targets: [to_v], autocast: null}\n"
        "phases: {extra: null, train: {unet: {requires_grad: false}}}"
    )
    plan = Plan.load(tmp_path / "b.yaml", workload={"batch_size": 4})
    data = plan.to_dict()
    assert "extends" not in data and "autocast" not in data["workload"]
    assert [data["workload"][key] for key in ("lora_targets", "batch_size", "lora_rank")] == [
        ["to_v"],
        4,
        16,
    ]
    assert data["phases"] == {
        "sample": None,
        "train": {"unet": {"stream_blocks": 3, "requires_grad": False}},
    }
    assert "sample" not in plan.phases and len(plan.phases) == 6


def test_a_plan_is_immutable():
    plan = Plan.load("sdxl-lora")
    plan.to_dict()["flags"].clear()
    assert plan == Plan.load("SDXL-LoRA")
    with pytest.raises(AttributeError):
        plan.device = "cpu"


@pytest.mark.parametrize("name", sources.shipped_presets())
def test_shipped_presets_are_described_and_match_the_schema(name):
    assert 0 < len(Plan.load(name).description) < 80
    jsonschema.validate(yaml.safe_load(sources.shipped_presets()[name].read_text()), json_schema())


def test_the_schema_file_is_current_and_strict():
    stored = json.loads((ROOT / "presets" / "schema.json").read_text())
    assert stored == json_schema(), "run: python scripts/write_schema.py"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"phases": {"train": {"unet": {"devise": "cpu"}}}}, stored)


def test_a_declared_role_gives_its_phases_and_the_name_overrides_it_key_by_key():
    roles = {"image_encoder": "text_encoder", "teacher": "unet"}
    train = {"unet": {"stream_blocks": 3}, "teacher": {"trainable": "none"}}
    keys = {"flags": {"train_unet": True, "unload_text_encoder": True}, "phases": {"train": train}}
    plan = Plan.from_dict({"roles": roles, **keys})
    names = ["transformer", "text_encoder", *roles]
    for phase in plan.phases:
        found = states_of(plan, phase, names)
        assert found["image_encoder"] == found["text_encoder"]
        assert found["teacher"].device == found["transformer"].device is not None
    teacher = states_of(plan, "train", names)["teacher"]
    assert (teacher.stream_blocks, teacher.learns) == (3, False)
    assert Plan.from_dict(plan.to_dict()) == plan
    assert "image_encoder" not in states_of(Plan.from_dict(keys | {"phases": {}}), "sample", names)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"roles": {"teacher": "unt"}}, "Did you mean 'unet'"),
        ({"roles": {"teacher": "optimizer"}}, "text_encoder"),
        ({"roles": {"vae": "unet"}}, "'vae' is"),
        ({"phases": {"train": {"optimizer": {"device": "on_demand"}}}}, "cpu"),
    ],
)
def test_a_wrong_role_and_an_optimizer_on_demand_name_the_way_out(document, message):
    with pytest.raises(PlanError, match=message):
        Plan.from_dict(document)
