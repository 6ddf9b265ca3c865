import pytest
import tiny
import torch
from support import devices_of, on, state_of

from placement import Placer, PlanError, empty_preset


def encoders():
    return [tiny.build(tiny.clip)[0] for _ in range(2)]


def summary(module):
    return devices_of(module), module.training, {p.requires_grad for p in module.parameters()}


@pytest.mark.parametrize("given", ["as a list", "by name"])
def test_each_module_gets_its_own_state(device, given):
    first, second = encoders()
    named = {"text_encoder": first, "text_encoder_2": second}
    placer = Placer({"text_encoder": [first, second]} if given == "as a list" else named)
    before = state_of(named)
    states = [on(device, training=True, requires_grad=True), empty_preset["text_encoder"]]
    with placer.phase({"text_encoder": states}):
        assert summary(first) == ({device.type}, True, {True})
        assert summary(second) == ({"cpu"}, False, {False})
        assert list(map(id, placer.trainable_parameters())) == list(map(id, first.parameters()))
        assert placer.check() == [] and list(placer.measure("")["components"]) == [
            *placer.components
        ]
        second.train()
        assert [finding.kind for finding in placer.check()] == ["drift"]
        placer.apply({"text_encoder": on(device, training=False)})
        assert summary(first) == ({device.type}, False, {True}) and placer.check() == []
        assert summary(second) == ({device.type}, False, {False})
    assert state_of(named) == before


def test_none_leaves_its_module_as_it_is_and_an_optimizer_takes_no_list(device):
    modules = encoders()
    placer = Placer({"text_encoder": modules})
    placer.apply({"text_encoder": [None, on(device)]})
    assert list(map(devices_of, modules)) == [{"cpu"}, {device.type}]
    with pytest.raises(PlanError, match="must be a mapping"):
        placer.apply({"optimizer": [on("cpu")]})


def test_a_list_in_a_phase_block_keeps_grad_mode_on_if_one_element_trains():
    with Placer({"text_encoder": encoders()}).phase({"text_encoder": [{}, {"training": True}]}):
        assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ([{}], "list of 1 states, and 2 modules"),
        ([{}, {"devise": "cpu"}], "Did you mean 'device'"),
        ([{}, "cpu"], "must be a mapping"),
        ([{"device": "released"}, {"device": "cpu"}], "only as a whole"),
        ([{"stream_blocks": 1}, {}], "only as a whole"),
    ],
)
def test_a_bad_list_changes_nothing(states, message):
    modules = encoders()
    with pytest.raises(PlanError, match=message):
        Placer({"text_encoder": modules}).apply({"text_encoder": states})
    assert all(module.training for module in modules)
