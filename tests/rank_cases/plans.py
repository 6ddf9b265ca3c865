"""Each kind of plan trains as one process does."""

import pytest
from diffusers.training_utils import EMAModel
from support import late_copies
from torch.distributed.tensor import DTensor

from rank_cases.common import (
    LEARNERS_STREAMED,
    NF4,
    OPTIMIZERS,
    STATE_IN_RAM,
    STREAMED,
    assert_close,
    batches,
    card,
    case,
    learners,
    plan_for,
    predict,
    start,
    step,
    whole,
)


def matches_one_process(folder, plan, optimizer="adamw", lazy=True, accumulation=1, clip=None):
    placer, model, twin = start(folder, plan, lazy)
    with placer.phase("sample"):
        predict(model, 99)
    placer.apply("train")
    ours = OPTIMIZERS[optimizer](weights := placer.trainable_parameters())
    plain = OPTIMIZERS[optimizer](twins := [p for p in twin.parameters() if p.requires_grad])
    averages = EMAModel(weights, decay=0.5), EMAModel(twins, decay=0.5)
    placer.attach(ours)
    placer.attach(averages[0], weights)
    for number in range(4):
        own, every = batches(number, accumulation)
        with late_copies(card()):
            norm = step(model, ours, own, clip)
        assert norm == pytest.approx(step(twin, plain, every, clip), rel=1e-4)
        assert not clip or norm > clip
        averages[0].step(weights)
        averages[1].step(twins)
        if number == 1:
            with placer.phase("sample"):
                assert_close(predict(model, 99).cpu(), predict(twin, 99).cpu(), 1e-4)
            with placer.phase("unload"):
                assert all(weight.is_cpu for weight in model.parameters())
            model.to(card())
    assert_close(learners(model), learners(twin))
    assert_close(*(list(map(whole, each.shadow_params)) for each in averages))
    is_sharded = any(isinstance(weight, DTensor) for weight in model.parameters())
    assert is_sharded == (plan.parallel == "shard")
    assert not (found := [each for each in placer.check() if each.kind != "workload"]), found
    placer.close()


def matching(name, lora, state=(), train=(), keys=(), ways=("replicate", "shard"), **options):
    def run(way, folder):
        matches_one_process(folder, plan_for(way, lora, state, train, **dict(keys)), **options)

    run.__name__ = name
    case(*ways)(run)


CHECKPOINTED = {"workload": {"apply": True, "gradient_checkpointing": True}}
VISITING = {"phases": {"sample": {"transformer": {"device": "on_demand"}}}}
matching("a LoRA", True)
matching("a LoRA on given modules", True, lazy=False, accumulation=2, clip=1e-3)
matching("a streamed LoRA", True, STREAMED, keys=CHECKPOINTED | VISITING)
matching("a LoRA on nf4", True, keys=NF4)
matching("a streamed LoRA on given nf4", True, STREAMED, keys=NF4, lazy=False)
matching("a LoRA on demand", True, {"device": "on_demand", "offload_activations": True})
matching("in full", False, keys=CHECKPOINTED, accumulation=2, clip=0.01)
matching("in full on given modules", False, keys=VISITING, lazy=False, optimizer="sgd")
matching("in full with Adafactor", False, optimizer="adafactor")
matching("in full with its state in RAM", False, train=STATE_IN_RAM, optimizer="fused")
matching("in full and streamed", False, LEARNERS_STREAMED, accumulation=2, clip=0.01)
matching("streamed with Adafactor", False, LEARNERS_STREAMED, optimizer="adafactor")
matching("stepped on the CPU", False, LEARNERS_STREAMED, {"optimizer": {"step_on_cpu": True}})
matching("offloaded activations", False, {"offload_activations": True})
matching(
    "a step in backward", False, train={"optimizer": {"step_in_backward": True}}, ways=["shard"]
)
