"""Streaming blocks that are compiled, in each of the ways that trainers compile them."""

import pytest
import torch
from support import (
    allocated,
    gradients_of,
    hooks_on,
    late_copies,
    plan,
    quantised_flux,
    same_bits,
    streamed,
)

from placement import Placer

OPTIONS = {"backend": "aot_eager", "fullgraph": True}


@pytest.fixture(autouse=True)
def compiling():
    torch.compiler.reset()
    with torch.compiler.set_stance("default"):
        yield


def in_place(model, **options):
    for block in model.single_transformer_blocks:
        block.compile(**OPTIONS | options)


def wrapped(model):
    blocks = model.single_transformer_blocks
    for index, block in enumerate(blocks):
        blocks[index] = torch.compile(block, **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compile_blocks", "when", "checkpointed"),
    [(in_place, "before", False), (in_place, "after", True), (wrapped, "before", False)],
)
def test_whole_graphs_train_and_memory_does_not_grow(device, compile_blocks, when, checkpointed):
    def train(count):
        model, forward = quantised_flux("plain")
        if checkpointed:
            model.enable_gradient_checkpointing()
        if when == "before":
            compile_blocks(model)
        streamed(model, device, count)
        if when == "after":
            compile_blocks(model)
        found, memory = gradients_of(model, forward, device), allocated()
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(3):
                assert same_bits(gradients_of(model, forward, device), found)
        assert allocated() == memory
        return found

    with late_copies(device):
        assert same_bits(train(4), train(0))


def test_the_compiled_call_is_given_back_when_streaming_ends(device):
    model, _ = quantised_flux("plain")
    in_place(model)
    calls = [block._compiled_call_impl for block in model.single_transformer_blocks]
    streamed(model, device, 4).apply("unload")
    assert calls == [block._compiled_call_impl for block in model.single_transformer_blocks]
    assert hooks_on(model) == 0


def test_a_compiled_model_around_compiled_blocks(device):
    def train(count):
        model, forward = quantised_flux("plain")
        in_place(model, backend="eager", fullgraph=False)
        streamed(model, device, count)
        return gradients_of(torch.compile(model, backend="eager"), forward, device)

    assert same_bits(train(4), train(0))


def test_a_whole_graph_of_the_whole_model_is_refused_with_the_way_out(device):
    model, forward = quantised_flux("plain")
    streamed(model, device, 4)
    model.compile(**OPTIONS)
    with pytest.raises(Exception, match="Compile the blocks instead of the whole model"):
        forward(model, device)


@pytest.mark.parametrize("count", [0, 4])
def test_compiled_blocks_come_and_go_on_demand_with_no_new_graph(device, count):
    def train(where):
        model, forward = quantised_flux("plain")
        in_place(model)
        other = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        states = {"unet": {"device": where, "stream_blocks": count}, "vae": {"device": where}}
        Placer({"unet": model, "vae": other}, plan(device, phases={"train": states})).apply("train")
        found = gradients_of(model, forward, device)
        with torch.no_grad():
            other(torch.ones(2, device=device))
        assert model.proj_out.weight.is_cpu == (where == "on_demand")
        with torch.compiler.set_stance("fail_on_recompile"):
            assert same_bits(gradients_of(model, forward, device), found)
        return found

    assert same_bits(train("on_demand"), train("accelerator"))
