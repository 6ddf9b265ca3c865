"""A full fine-tune of a tiny model, in plain PyTorch or under any of the three switches.

A way is a string of letters: S for `stream_trainable`, H for the optimizer's state on the host,
B for `step_in_backward`, and C for `step_on_cpu`. `None` is plain PyTorch, with no Placer.
"""

import functools

import narrow
import tiny
import torch
from support import loss_of, needs, plan
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Adafactor

from placement import Placer
from placement.runtime.modules.blocks import find_blocks

WAYS = ["S", "H", "B", "SC", "SH", "SB", "HB", "SHB"]
OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01),
    "adafactor": functools.partial(Adafactor, lr=0.01, relative_step=False),
    "sgd": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9),
}


def model_of(name):
    if name == "flux":
        return tiny.build(tiny.flux)
    if name == "wan":
        needs("diffusers", 0, 36)
        return narrow.denoiser("wan21-t2v-1.3b", num_layers=3, ffn_dim=32, attention_head_dim=24)
    return narrow.denoiser(name)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.unused = nn.Linear(16, 16), nn.Linear(2, 2)
        self.dropout = nn.Dropout(0.2)

    def forward(self, x):
        return x + self.dropout(self.layer(x)).tanh()


class Stack(nn.Module):
    """Each block has dropout, and a layer that gets no gradient."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 16), nn.ModuleList(Block() for _ in range(4))
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def stack(reentrant=None):
    return Stack(reentrant), lambda model, device: model(torch.ones(2, 4, device=device))


def phases_for(way, blocks, **state):
    streaming = {"stream_blocks": blocks, "stream_trainable": True} if "S" in way else {}
    optimizer = {"device": "cpu" if "H" in way else None, "step_in_backward": "B" in way}
    optimizer |= {"step_on_cpu": True} if "C" in way else {}
    return {"train": {"unet": streaming | state, "optimizer": optimizer}}


class Run:
    """A model, its optimizer and its Placer, in `train`. Every block streams, or `blocks` do."""

    def __init__(self, made, device, way, optimizer="adamw", blocks=None, **state):
        (self.model, self.forward), self.device, self.placer = made, device, None
        if way is None:
            self.model.to(device).train()
        else:
            phases = phases_for(way, blocks or len(find_blocks([self.model])), **state)
            flags = {"train_unet": True}
            self.placer = Placer({"unet": self.model}, plan(device, flags, phases=phases))
            self.placer.apply("train")
        self.learners = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = OPTIMIZERS.get(optimizer, optimizer)(self.learners)
        if self.placer:
            self.placer.attach(self.optimizer)

    def loss(self):
        return loss_of(self.forward(self.model, self.device))

    def step(self):
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps=3):
        for _ in range(steps):
            self.step()
        return self.values()

    def values(self):
        """The weights and the optimizer's state, read as any trainer would read them."""
        found = {name: p.detach().cpu().clone() for name, p in self.model.named_parameters()}
        for index, parameter in enumerate(self.learners):
            for key, value in self.optimizer.state.get(parameter, {}).items():
                found[index, key] = torch.as_tensor(value).cpu().clone()
        return found


def seeded(device, way, *options, **more):
    torch.manual_seed(0)
    run = Run(stack(), device, way, *options, **more)
    torch.manual_seed(1)
    return run


def clip_in_one_order(weights, limit):
    """`clip_grad_norm_` adds the norms up device by device. This sum has one order everywhere."""
    norms = [weight.grad.norm().cpu() for weight in weights if weight.grad is not None]
    total = torch.stack(norms).norm()
    assert total > limit
    torch.testing.assert_close(nn.utils.clip_grad_norm_(weights, torch.inf).cpu(), total)
    nn.utils.clip_grads_with_norm_(weights, limit, total)
