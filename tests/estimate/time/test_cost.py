"""What a step is said to cost, against torch's counter and the simulated device's."""

import math

import pytest
import simdev
import tiny
import torch
from support import LORA, loss_of, plan
from torch.utils.flop_counter import FlopCounterMode

from placement import Placer

aten = torch.ops.aten
FULL = {"train_lora": False}
UNCACHED = {"cached_latents": False, "unload_text_encoder": False}
ONLY_TRAIN = dict.fromkeys(("sample", "cache_latents", "cache_text", "denoise", "decode"))
STREAMED = {"stream_blocks": 4}
LEARNERS = {"stream_blocks": 4, "stream_trainable": True}
VISITS = {name: {"device": "on_demand"} for name in ("unet", "vae", "text_encoder")}
# What the cost leaves out. Each is far less than the smallest block of the tiny FLUX.
PADDING, FINGERPRINTS = 6000, 9000
# Each has the flags, the states in `train`, and the batches of a step.
CASES = {
    "resident": ({}, {}, 1),
    "streamed": ({}, {"unet": STREAMED}, 1),
    "some blocks": ({}, {"unet": {"stream_blocks": 3}}, 1),
    "two blocks": ({}, {"unet": {"stream_blocks": 2}}, 1),
    "accumulated": ({}, {"unet": STREAMED}, 3),
    "offloaded": ({}, {"unet": STREAMED | {"offload_activations": True}}, 2),
    "learners": (FULL, {"unet": LEARNERS}, 1),
    "accumulated learners": (FULL, {"unet": LEARNERS}, 2),
    "state on the host": (FULL, {"optimizer": {"device": "cpu"}}, 1),
    "stepped in backward": (FULL, {"unet": LEARNERS, "optimizer": {"step_in_backward": True}}, 1),
    "on demand": (UNCACHED, VISITS, 2),
    "streamed encoder": (UNCACHED, {"text_encoder": {"stream_blocks": 2}}, 1),
}


def attention(products):
    """Torch has no formula for the CPU's attention. It has two products, and five in backward."""

    def count(*shapes, **_):
        query, key = shapes[:2] if products == 2 else shapes[1:3]
        return products * 2 * math.prod(query) * key[2]

    return count


CPU_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: attention(2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: attention(5),
}


class Trainer:
    """Trains a tiny FLUX on two images of 16 px. Every input is made on the device."""

    def __init__(self, device, flags, train, batches):
        self.device, self.batches, flags = device, batches, LORA | flags
        self.modules = {
            "unet": tiny.build(tiny.flux, flags["train_lora"], checkpointing=True)[0],
            "vae": tiny.build(tiny.vae)[0],
            "text_encoder": tiny.build(tiny.clip)[0],
        }
        self.is_cached = flags["cached_latents"]
        workload = {"resolution": 16, "batch_size": 2, "text_tokens": 5}
        workload |= {"gradient_checkpointing": True, "gradient_accumulation": batches}
        phases = ONLY_TRAIN | {"train": train}
        self.placer = Placer(self.modules, plan(device, flags, workload=workload, phases=phases))
        self.placer.apply("train")
        self.optimizer = torch.optim.AdamW(self.placer.trainable_parameters())
        self.placer.attach(self.optimizer)

    def cost(self):
        return self.placer.explain().to_dict()["phases"]["train"]["cost"]

    def step(self):
        for _ in range(self.batches):
            self._batch()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _batch(self):
        def ones(*shape):
            return torch.ones(shape, device=self.device)

        if not self.is_cached:
            with torch.no_grad():
                self.modules["vae"].encode(ones(2, 3, 16, 16))
                self.modules["text_encoder"](ones(2, 5).long())
        prediction = self.modules["unet"](
            hidden_states=ones(2, 64, 4),
            encoder_hidden_states=ones(2, 5, 16),
            pooled_projections=ones(2, 16),
            timestep=ones(2),
            img_ids=ones(64, 3),
            txt_ids=ones(5, 3),
        )
        loss_of(prediction.sample).backward()


@pytest.mark.parametrize("case", CASES)
def test_the_bytes_are_those_that_a_step_copies(sim, case):
    trainer = Trainer(sim, *CASES[case])
    trainer.step()
    trainer.step()
    with simdev.traffic() as seen:
        trainer.step()
    cost = trainer.cost()
    assert 0 <= seen.h2d_bytes - cost["upload_bytes"] <= trainer.batches * PADDING
    assert 0 <= seen.d2h_bytes - cost["download_bytes"] <= FINGERPRINTS * (case == "on demand")
    if case in ("streamed", "some blocks", "accumulated", "streamed encoder"):
        components = trainer.placer.explain().to_dict()["phases"]["train"]["components"]
        streamed = sum(component["stream_bytes_per_step"] for component in components.values())
        assert 0 <= seen.h2d_bytes - streamed <= trainer.batches * PADDING


@pytest.mark.parametrize(("flags", "batches"), [({}, 3), (FULL, 1), (UNCACHED, 2)])
def test_the_flops_are_those_that_torch_counts(flags, batches):
    trainer = Trainer("cpu", flags, {}, batches)
    with FlopCounterMode(display=False, custom_mapping=CPU_ATTENTION) as counter:
        trainer.step()
    assert trainer.cost()["flops"] == pytest.approx(counter.get_total_flops(), rel=0.001)
