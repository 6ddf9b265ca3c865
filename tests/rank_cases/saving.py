"""Loading, memory and saving."""

import contextlib
import copy
import functools
import time

import checkpoints
import pytest
import tiny
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from diffusers import FluxTransformer2DModel
from diffusers.training_utils import EMAModel
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from support import allocated, watch_reads
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor

from placement import Placer, Plan, StateError
from rank_cases.common import (
    LEARNERS_STREAMED,
    NF4,
    OPTIMIZERS,
    RANK,
    SIZE,
    add_lora,
    assert_close,
    batches,
    both,
    card,
    case,
    learners,
    loss,
    plan_for,
    saved_flux,
    stack_loss,
    stacks,
    start,
    step,
    whole,
)


@case("shard")
def a_rank_reads_and_holds_only_its_rows(way, folder):
    path, before = saved_flux(folder), allocated()
    whole_bytes = sum(p.nbytes for p in tiny.build(tiny.flux)[0].parameters())
    plan = plan_for(way, True, model=str(path))
    with pytest.MonkeyPatch.context() as patch:
        reads = watch_reads(patch)
        placer = Placer.from_pretrained(path, plan, prepare={"transformer": add_lora})
        placer.apply("train")
    share = (1 / SIZE + 0.12) * whole_bytes  # A tenth of this model is in no block.
    assert 0 < sum(extent.nbytes for extent in reads) < share
    assert 0 < allocated() - before < 1.2 * share
    said = placer.explain().to_dict()["phases"]["train"]["memory"]["weights"]
    held = placer.measure("train")["accounted"]
    assert said == pytest.approx(held, rel=0.03)
    placer.close()


@both
def what_is_saved_opens_in_diffusers(way, folder):
    placer, model, twin = start(folder, plan_for(way, False, LEARNERS_STREAMED))
    placer.apply("train")
    placer.attach(optimizer := OPTIMIZERS["sgd"](placer.trainable_parameters()))
    step(model, optimizer, batches(0)[0])
    step(twin, OPTIMIZERS["sgd"](twin.parameters()), batches(0)[1])
    time.sleep(0.5 if RANK == 0 else 0)
    model.save_pretrained(folder / "saved", is_main_process=RANK == 0, max_shard_size="100KB")
    dist.barrier()
    assert len(list((folder / "saved").glob("*.safetensors"))) > 3
    assert '"FluxTransformer2DModel"' in (folder / "saved" / "config.json").read_text()
    assert_close(learners(FluxTransformer2DModel.from_pretrained(folder / "saved")), learners(twin))
    with pytest.raises((OSError, StateError)):
        model.save_pretrained(folder / "saved" / "config.json" / "inside")
    placer.close()


@case("shard")
def a_text_encoder_and_a_quantised_model_are_saved_too(way, folder):
    encoder = tiny.build(tiny.clip)[0]
    expected = learners(encoder)
    plan = Plan.from_dict({"parallel": way, "flags": {"train_text_encoder": True}})
    with contextlib.closing(Placer({"text_encoder": encoder}, plan)) as placer:
        placer.apply("train")
        assert any(isinstance(weight, DTensor) for weight in encoder.parameters())
        encoder.save_pretrained(folder / "encoder")
    assert_close(learners(tiny.build(tiny.clip)[0].from_pretrained(folder / "encoder")), expected)
    placer, model, twin = start(folder, plan_for(way, True, **NF4))
    placer.apply("train")
    assert_close(
        *({k: v.cpu() for k, v in get_peft_model_state_dict(m).items()} for m in (model, twin))
    )
    model.save_pretrained(folder / "nf4")
    from bitsandbytes.functional import dequantize_4bit

    packed = twin.transformer_blocks[1].attn.to_k.weight
    saved = load_file(folder / "nf4" / "diffusion_pytorch_model.safetensors")
    expected = dequantize_4bit(packed.data, packed.quant_state).cpu()
    assert_close(saved["transformer_blocks.1.attn.to_k.weight"], expected)
    placer.close()


def in_bf16(way, folder, optimizer, state):
    plan = plan_for(way, False, state, dtypes={"frozen": "bf16", "trainable": "bf16"})
    placer = Placer.from_pretrained(folder / "model", plan)
    placer.apply("train")
    placer.attach(made := OPTIMIZERS[optimizer](placer.trainable_parameters(), lr=1e-5))
    return placer, placer.components["transformer"], made


@both
def bf16_learns_and_resumes_exactly(way, folder):
    saved_flux(folder)
    in_16_bits = functools.partial(loss, dtype=torch.bfloat16)
    for name, state in (("adafactor", LEARNERS_STREAMED), ("adamw", {})):
        ends = []
        for first in (0, 2):
            placer, model, optimizer = in_bf16(way, folder, name, state)
            start_values = learners(model)
            if first:
                weights, moments = get_state_dict(model, optimizer)
                dcp.load({"weights": weights, "moments": moments}, checkpoint_id=folder / name)
                set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
            for number in range(first, 4):
                step(model, optimizer, batches(number)[0], loss=in_16_bits)
                if number == 1:
                    weights, moments = get_state_dict(model, optimizer)
                    dcp.save({"weights": weights, "moments": moments}, checkpoint_id=folder / name)
            ends.append(learners(model))
            placer.close()
        assert_close(*ends, tolerance=0)
        # Such steps are far below half of bf16's last bit, so rounding to nearest would move none.
        key = "single_transformer_blocks.1.proj_out.weight"
        is_large = start_values[key].abs() > 0.02
        assert (ends[0][key] != start_values[key])[is_large].any()


@case("shard")
def the_example_resumes_weights_that_have_had_no_gradient(way, folder):
    ends = []
    for first in (0, 1):
        parts = stacks("transformer", "transformer_2")
        with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
            placer.apply("train")
            placer.attach(optimizer := OPTIMIZERS["adamw"](placer.trainable_parameters()))
            run = (parts, placer.trainable_parameters(), optimizer)
            assert not first or checkpoints.load(checkpoints.latest(folder), *run) == 1
            for number, name in list(enumerate(parts))[first:]:
                step(parts, optimizer, [RANK], loss=functools.partial(stack_loss, name=name))
                for _ in range(2 if number == 0 else 0):
                    checkpoints.save(folder, 1, *run)
            ends.append(learners(parts))
    assert_close(*ends, tolerance=0)
    assert [path.name for path in folder.iterdir()] == ["checkpoint.shards"]


@case("shard")
def a_checkpoint_that_is_saved_in_the_background_has_the_weights(way, folder):
    parts = stacks("transformer")
    expected = learners(parts)
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        saving = dcp.async_save(parts.state_dict(), checkpoint_id=folder)
        for weight in parts.parameters():
            weight.data.zero_()
        saving.result()
    found = stacks("transformer").apply(lambda m: [w.data.zero_() for w in m.parameters()])
    dcp.load(found.state_dict(), checkpoint_id=folder)
    assert_close(learners(found), expected, tolerance=0)


@case("shard")
def an_ema_of_a_whole_copy_is_stepped_and_saved(way, folder):
    placer, model, twin = start(folder, plan_for(way, False))
    placer.apply("train")
    placer.close()
    placer = Placer({"transformer": model}, plan_for(way, False))  # It finds the shards there.
    placer.apply("train")
    options = {"decay": 0.5, "model_cls": FluxTransformer2DModel, "model_config": twin.config}
    ours, plain = (EMAModel(twin.parameters(), **options) for _ in range(2))
    placer.attach(ours, model.parameters())
    optimizers = [OPTIMIZERS["sgd"](each.parameters()) for each in (model, twin)]
    for number in range(3):
        for each, optimizer, ema, own in zip(
            (model, twin), optimizers, (ours, plain), batches(number), strict=True
        ):
            step(each, optimizer, own, clip=0.01)
            ema.step(each.parameters())
    ours.save_pretrained(folder / "ema")
    saved = EMAModel.from_pretrained(folder / "ema", FluxTransformer2DModel)
    assert_close(saved.shadow_params, list(map(whole, plain.shadow_params)))
    ours.load_state_dict(saved.state_dict())
    with pytest.raises(StateError, match="only this rank's rows"):
        torch.save(ours.state_dict(), folder / f"{RANK}.pt")
    ours.foreach = True
    ours.step(model.parameters())
    ours.copy_to(model.parameters())
    assert_close(list(learners(model).values()), list(map(whole, ours.shadow_params)))
    placer.close()


@both
def the_frozen_half_of_an_adapter_is_rank_0s(way, folder):
    placer, model, twin = start(folder, plan_for(way, True, {"trainable": "*lora_B*"}))
    placer.apply("train")
    key = "transformer_blocks.0.attn.to_q.lora_A.default.weight"
    assert torch.equal(whole(model.get_parameter(key)), whole(twin.get_parameter(key)))
    placer.close()


@case("shard")
def a_vae_is_called_by_its_parts_and_then_whole(way, _):
    vae = tiny.build(tiny.vae)[0]
    twin, image = copy.deepcopy(vae), torch.ones(1, 3, 16, 16)
    plan = Plan.from_dict({"parallel": way, "phases": {"train": {"vae": {"trainable": "all"}}}})
    with contextlib.closing(Placer({"vae": vae}, plan)) as placer:
        placer.apply("train")
        assert any(isinstance(weight, DTensor) for weight in vae.parameters())
        vae.encode(image.to(card()))
        assert_close(vae(image.to(card())).sample.cpu(), twin(image).sample, 1e-3)
