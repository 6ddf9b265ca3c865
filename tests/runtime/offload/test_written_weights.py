"""What a forward writes to a streamed weight is kept, and buffers that are weights stream too."""

import pytest
import simdev
import tiny
import torch
from peft import LoKrConfig, LoraConfig, get_peft_model
from support import (
    add_lora,
    allocated,
    gradients_of,
    late_copies,
    needs,
    quantise,
    same_bits,
    streamed,
    values_of,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

TARGETS = {"r": 2, "target_modules": ["to_q", "to_v"]}
ADAPTERS = {
    "lora": lambda: LoraConfig(**TARGETS, init_lora_weights=False),
    "dora": lambda: LoraConfig(**TARGETS, init_lora_weights=False, use_dora=True),
    "lokr": lambda: LoKrConfig(**TARGETS, init_weights=False),
}


@pytest.mark.parametrize(("adapter", "kind"), [*((a, None) for a in ADAPTERS), ("lora", "nf4")])
@pytest.mark.filterwarnings("ignore:.*erge lora module to 4-bit")
def test_peft_unmerges_inside_a_forward(device, adapter, kind):
    def run(count):
        base, forward = tiny.build(tiny.flux)
        model = get_peft_model(quantise(base, kind) if kind else base, ADAPTERS[adapter]())
        model.merge_adapter()
        streamed(model, device, count)
        with late_copies(device):
            with model.disable_adapter(), torch.no_grad():
                outputs = [forward(model, device).cpu() for _ in range(2)]
            return outputs, gradients_of(model, forward, device), values_of({"unet": model})

    assert same_bits(run(4), run(0))


class Model(nn.Module):
    def __init__(self, make_layer, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(64, 64)
        self.blocks = nn.ModuleList(Block(make_layer()) for _ in range(8))
        self.checkpointed = checkpointed

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.norm = layer, nn.BatchNorm1d(64, affine=False)

    def forward(self, x):
        is_attention = "Attention" in type(self.layer).__name__
        return self.norm(self.layer(x, x, x)[0] if is_attention else self.layer(x)).tanh()


def run(model, device):
    return model(tiny.noise(3, 64, device=device))


def trained(model, device, count, trainable=("first.*",)):
    streamed(model, device, count, trainable=list(trainable))
    with late_copies(device):
        return [gradients_of(model, run, device) for _ in range(3)], values_of({"unet": model})


class Writing(nn.Linear):
    def __init__(self, write):
        super().__init__(64, 64)
        self.write = write

    def forward(self, x):
        with torch.no_grad():
            self.write(self)
        return nn.functional.linear(x, self.weight, self.bias.to(x.dtype))


WRITES = {
    "in place": lambda layer: layer.weight.mul_(0.9),
    "assigned": lambda layer: setattr(layer.weight, "data", layer.weight * 0.9),
    "cast": lambda layer: setattr(layer.bias, "data", layer.bias.half()),
}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_layer_that_writes_its_own_weight(device, write, checkpointed):
    models = [Model(lambda: Writing(WRITES[write]), checkpointed) for _ in range(2)]
    assert same_bits(trained(models[0], device, 8), trained(models[1], device, 0))


def test_a_lora_on_torchs_attention_which_merges_in_every_forward(device):
    needs("peft", 0, 22)  # In 0.18, merely listing its modules replaces its Parameters.

    def make():
        model = Model(lambda: nn.MultiheadAttention(64, 2))
        for block in model.blocks:
            block.norm = nn.LayerNorm(64)
        return add_lora(model, ["layer"])

    model = make()
    assert same_bits(trained(model, device, 8, ["lora"]), trained(make(), device, 0, ["lora"]))
    assert model.blocks[0].norm.weight.is_cpu


class _Product(torch.autograd.Function):
    """As ai-toolkit's: backward reads the payload from the layer, behind autograd's back."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x @ (layer.packed * layer.scales).t()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ (ctx.layer.packed * ctx.layer.scales), None


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        packed = torch.randint(-128, 128, (64, 64), dtype=torch.int8)
        self.register_buffer("packed", packed, persistent=False)
        self.register_buffer("scales", torch.rand(64, 1) / 500, persistent=False)
        self.register_buffer("calls", torch.zeros(4, dtype=torch.int32))

    def forward(self, x):
        self.calls.data.add_(1)
        return _Product.apply(x, self)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_payload_in_buffers_streams_and_a_batch_norms_buffers_stay(device, checkpointed):
    model = Model(Packed, checkpointed)
    assert same_bits(trained(model, device, 8), trained(Model(Packed, checkpointed), device, 0))
    on_host = {name.rpartition(".")[2] for name, b in model.named_buffers() if b.is_cpu}
    assert on_host == {"packed"}
    assert set(model._ddp_params_and_buffers_to_ignore) == {
        f"blocks.{index}.layer.packed" for index in range(8)
    }


def test_a_payload_in_buffers_saves_its_bytes_and_never_comes_down(sim):
    model, before = Model(Packed), allocated()
    placer = streamed(model, sim, 8, trainable=["first.*"])
    resident = 64 * 64 * 4 + 512 + 8 * 5 * 512  # The first layer, and the other buffers.
    assert allocated() - before == resident and placer.check() == []
    with simdev.traffic() as seen:
        run(model, sim).sum().backward()
    assert seen.d2h_bytes == 0


def test_check_says_when_most_of_the_blocks_stay_on_the_device(device):
    model = Model(lambda: nn.LayerNorm(64))
    for block in model.blocks:
        block.layer.table = torch.zeros(64, 64)
    (finding,) = streamed(model, device, 8, trainable=["first.*"]).check()
    assert "moves only 4.0 KiB" in finding.message and "layer.table" in finding.message
