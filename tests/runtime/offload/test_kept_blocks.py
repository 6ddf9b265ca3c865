"""The blocks that end a backward stay for the next forward, and no write is lost for it."""

import copy
import ctypes

import pytest
import simdev
import tiny
import torch
from accelerate.checkpointing import load_model
from diffusers.training_utils import EMAModel
from safetensors.torch import save_file
from support import (
    add_adapter,
    add_lora,
    allocated,
    gradients_of,
    needs,
    on,
    plan,
    same_bits,
    streamed,
)
from torch import nn

from placement import Placer

WIDTH, BLOCKS = 64, 5
BLOCK = 4 * WIDTH * (WIDTH + 1)
unmarked = torch._C.DisableTorchFunction


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_q = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.to_q(x).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x


def lora_model():
    return add_lora(Model(), ["to_q"])


def forward(model, device):
    return model(torch.ones(3, WIDTH, device=device))


def weight_of(model, block=0):
    return model.blocks[block].to_q.base_layer.weight


def blocks_uploaded(model, device):
    with simdev.traffic() as seen:
        forward(model, device).sum().backward()
    return seen.h2d_bytes // BLOCK


EVERY_BLOCK, LESS_THE_KEPT = 2 * BLOCKS - 2, 2 * BLOCKS - 4


def test_a_step_uploads_two_blocks_fewer(sim):
    model = lora_model()
    placer = streamed(model, sim, BLOCKS)
    optimizer = torch.optim.AdamW(model.parameters())
    placer.attach(optimizer)
    assert [blocks_uploaded(model, sim) for _ in range(2)] == [EVERY_BLOCK, LESS_THE_KEPT]
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model.zero_grad()
    assert sum(p.numel() for p in model.train().parameters() if p.dtype.is_floating_point)
    assert not [finding for finding in placer.check() if finding.kind != "optimizer"]
    assert blocks_uploaded(model, sim) == LESS_THE_KEPT


def fail_in_forward(placer, model):
    with pytest.raises(RuntimeError):
        model(torch.ones(1, device=model.first.weight.device))


ENDINGS = {
    "the same phase": lambda placer, model: placer.apply("train"),
    "a read": lambda placer, model: weight_of(model).sum(),
    "a state dict": lambda placer, model: model.state_dict(),
    "an error": fail_in_forward,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_buffers_are_accounted_for_until_they_are_freed(sim, ending):
    model, empty = lora_model(), allocated()
    placer = streamed(model, sim, BLOCKS)
    before, accounted = allocated(), placer.measure("")["accounted"]
    gradients_of(model, forward, sim)
    model.zero_grad()
    assert placer.measure("")["accounted"] - accounted == 2 * BLOCK <= allocated() - before
    ENDINGS[ending](placer, model)
    assert allocated() == before
    gradients_of(model, forward, sim)
    placer.close()
    assert allocated() == empty


@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        ({}, "cpu", LESS_THE_KEPT),
        ({}, "accelerator", EVERY_BLOCK),
        ({}, "on_demand", EVERY_BLOCK),
        ({"device": "on_demand"}, "cpu", EVERY_BLOCK),
    ],
)
def test_only_a_model_that_has_the_card_to_itself_keeps_blocks(sim, own, other, expected):
    model = lora_model()
    placer = Placer({"unet": model, "vae": nn.Linear(2, 2)}, plan(sim))
    state = on(sim, trainable="lora", stream_blocks=BLOCKS) | own
    placer.apply({"unet": state, "vae": {"device": other}})
    assert [blocks_uploaded(model, sim) for _ in range(2)][-1] == expected


def test_weights_in_eight_bits_are_not_kept(sim):
    needs("diffusers", 0, 33)
    from diffusers.hooks import apply_layerwise_casting_hook

    model, run = tiny.build(tiny.flux, lora=True)
    apply_layerwise_casting_hook(
        model.single_transformer_blocks[-1].proj_out, torch.float8_e4m3fn, torch.float32, False
    )
    placer = streamed(model, sim, 4)
    before = placer.measure("")["accounted"]
    gradients_of(model, run, sim)
    model.zero_grad()
    assert placer.measure("")["accounted"] == before


def poke(tensor):
    """Change one value, which no sample of the bytes has."""
    tensor[0, 1] += 1


def each_step(write):
    return lambda model: lambda: write(model)


def past_the_marks(write):
    def unseen(model):
        with unmarked():
            write(model)

    return each_step(unseen)


def through_an_early(take_alias):
    def set_up(model):
        alias = take_alias(weight_of(model, 1))
        return lambda: past_the_marks(lambda _: poke(alias))(model)()

    return set_up


def through_an_early_storage(model):
    storage = weight_of(model).untyped_storage()
    return lambda: poke(torch.empty(0, device=storage.device).set_(storage, 0, (WIDTH, WIDTH)))


def through_an_alias_that_dies(model):
    aliases = [weight_of(model).data]

    def write():
        with unmarked():
            while aliases:
                poke(aliases.pop())

    return write


def through_another_tensor(model):
    other = torch.empty(0)
    other.data = weight_of(model)
    other.mul_(1.01)


def in_backward(model):
    def write(_):
        with unmarked():
            poke(weight_of(model, 1))

    model.blocks[0].to_q.lora_A.default.weight.register_hook(write)
    return lambda: None


def before_the_first_block(model):
    def write(*_):
        with unmarked(), torch.no_grad():
            poke(weight_of(model))

    model.first.register_forward_hook(write)
    return lambda: None


def load(model, **options):
    state = {key: value + 0.01 for key, value in model.state_dict().items() if "base" in key}
    model.load_state_dict(state, strict=False, **options)


def from_an_average(model):
    ema = EMAModel(model.parameters())
    return lambda: (torch._foreach_mul_(ema.shadow_params, 0.9), ema.copy_to(model.parameters()))


def merge(model, **options):
    model.blocks[0].to_q.merge(**options)
    model.blocks[0].to_q.merged_adapters.clear()


def compiled(write):
    def set_up(model):
        torch.compiler.reset()
        function = torch.compile(write, backend="aot_eager")
        return lambda: function(weight_of(model))

    return set_up


WRITERS = {
    "in place": each_step(lambda model: poke(weight_of(model))),
    "data": each_step(lambda model: poke(weight_of(model, 1).data)),
    "assigned": each_step(lambda model: setattr(weight_of(model), "data", weight_of(model) * 2)),
    "out": each_step(lambda model: torch.neg(weight_of(model, 3), out=weight_of(model))),
    "state dict": each_step(lambda m: poke(m.state_dict()["blocks.0.to_q.base_layer.weight"])),
    "load": each_step(load),
    "cast": each_step(lambda model: model.blocks[0].to_q.base_layer.half().float()),
    "merge": each_step(merge),
    "safe merge": each_step(lambda model: merge(model, safe_merge=True)),
    "average": from_an_average,
    "compiled": compiled(poke),
    "compiled data": compiled(lambda weight: poke(weight.data)),
    "unmarked": past_the_marks(lambda model: poke(weight_of(model))),
    "unmarked data": past_the_marks(lambda model: poke(weight_of(model).data)),
    "unmarked detach": past_the_marks(lambda model: poke(weight_of(model).detach())),
    "early data": through_an_early(lambda weight: weight.data),
    "early view": through_an_early(lambda weight: weight.data[:2]),
    "early storage": through_an_early_storage,
    "alias that dies": through_an_alias_that_dies,
    "another tensor": each_step(through_another_tensor),
    "in backward": in_backward,
    "before the first block": before_the_first_block,
}
"""Each is given the model once it is placed, and returns what to call after each backward."""


def gradients_with(writer, model, run, device, count):
    streamed(model, device, count)
    write, found = writer(model), []
    with simdev.deferred_copies():
        for _ in range(3):
            found.append(gradients_of(model, run, device))
            with torch.no_grad():
                write()
    return found


@pytest.mark.parametrize("name", WRITERS)
def test_no_write_is_lost(sim, name):
    expected = gradients_with(WRITERS[name], lora_model(), forward, sim, 0)
    assert not torch.equal(expected[0][0], expected[1][0])
    assert same_bits(gradients_with(WRITERS[name], lora_model(), forward, sim, BLOCKS), expected)


def test_diffusers_fuses_a_lora_between_steps(sim):
    def fuse(model):
        model.fuse_lora(adapter_names=["default"])
        for layer in model.modules():
            getattr(layer, "merged_adapters", []).clear()

    model, run = tiny.build(tiny.flux)
    add_adapter(model)
    expected = gradients_with(each_step(fuse), copy.deepcopy(model), run, sim, 0)
    assert same_bits(gradients_with(each_step(fuse), model, run, sim, 4), expected)


def test_accelerate_loads_a_state_between_steps(sim, tmp_path):
    path = str(tmp_path / "model.safetensors")
    save_file({key: value * 1.5 for key, value in lora_model().state_dict().items()}, path)
    writer = each_step(lambda model: load_model(model, path))
    expected = gradients_with(writer, lora_model(), forward, sim, 0)
    assert same_bits(gradients_with(writer, lora_model(), forward, sim, BLOCKS), expected)


def at_address(weight):
    return (ctypes.c_float * 2).from_address(weight.data_ptr())


HOST_VIEWS = {
    "address": at_address,
    "numpy": lambda weight: weight.numpy()[0],
    "dlpack": lambda weight: torch.from_dlpack(weight)[0],
    "capsule": lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight))[0],
}


@pytest.mark.parametrize("name", HOST_VIEWS)
def test_a_write_through_the_hosts_memory_is_seen_after_a_change_of_phase(sim, name):
    model, resident = lora_model(), lora_model()
    placer = streamed(model, sim, BLOCKS)
    streamed(resident, sim, 0)
    values = HOST_VIEWS[name](weight_of(model))
    with placer.phase("decode"):
        pass
    gradients_of(model, forward, sim)
    values[1] += 1
    poke(weight_of(resident))
    assert same_bits(gradients_of(model, forward, sim), gradients_of(resident, forward, sim))
