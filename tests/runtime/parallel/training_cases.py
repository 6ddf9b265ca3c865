"""One rank's side of test_training.py. Every rank also trains a plain twin on all the batches."""

import contextlib
import copy
import datetime
import functools
import gc
import os
import time

import pytest
import simdev
import torch
import torch.distributed as dist

if __name__ == "__main__" and not torch.accelerator.is_available():
    simdev.register()

import checkpoints
import launching
import narrow
import tiny
import torch.distributed.checkpoint as dcp
from diffusers import FluxTransformer2DModel
from diffusers.training_utils import EMAModel
from fine_tuning import Stack
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file
from support import allocated, hooks_on, late_copies, needs, quantise, watch_reads
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from transformers import Adafactor

import placement
from placement import Placer, Plan, PlanError, StateError

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CASES = {}
OPTIMIZERS = {
    # A wrong scale of the gradients shows under SGD, and with this `eps` under AdamW too.
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "fused": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adafactor": functools.partial(Adafactor, lr=0.01, relative_step=False, eps=(1e-6, 1e-3)),
}
STREAMED, LEARNERS_STREAMED = {"stream_blocks": 3}, {"stream_blocks": 3, "stream_trainable": True}
STATE_IN_RAM = {"optimizer": {"device": "cpu"}}


def case(*ways):
    """Register a function once for each way, with the plan's `parallel` as its first argument."""

    def register(function):
        for way in ways:
            CASES[f"{way}: {function.__name__}"] = functools.partial(function, way)

    return register


both = case("replicate", "shard")


def card():
    kind = torch.accelerator.current_accelerator().type
    return torch.device(kind, torch.accelerator.current_device_index())


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu().clone()


def learners(model):
    return {name: whole(p) for name, p in model.named_parameters() if p.requires_grad}


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, rtol=tolerance * 10, atol=tolerance)


def predict(model, batch, dtype=torch.float32):
    generator = torch.Generator().manual_seed(batch)

    def noise(*shape):
        return torch.randn(*shape, generator=generator).to(card(), dtype)

    inputs = (noise(2, 16, 4), noise(2, 5, 16), noise(2, 16), noise(2), noise(16, 3), noise(5, 3))
    return model(*inputs).sample.float()


def loss(model, batch, dtype=torch.float32):
    return (predict(model, batch, dtype) - 1).square().mean()


def add_lora(model, seed=RANK):
    """Each rank draws its own, and all must go on with rank 0's."""
    torch.manual_seed(seed)
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))


def plan_for(way, lora, state=(), train=(), **keys):
    flags = {"train_unet": True, "train_lora": lora, "cached_latents": True}
    phases = {"train": {"transformer": dict(state), **dict(train)}, **keys.pop("phases", {})}
    return Plan.from_dict({"parallel": way, "flags": flags, "phases": phases, **keys})


def saved_flux(folder, dtype=torch.float32):
    if RANK == 0:
        tiny.build(tiny.flux)[0].to(dtype).save_pretrained(folder / "model")
    dist.barrier()
    return folder / "model"


def start(folder, plan, lazy=True):
    """A Placer, its denoiser, and the twin of that with rank 0's values."""
    lora, quantised = plan.flags.train_lora, bool(plan.workload.quantize)
    twin = FluxTransformer2DModel.from_pretrained(path := saved_flux(folder)).train()
    if lazy:
        prepare = {"transformer": add_lora} if lora else {}
        placer = Placer.from_pretrained(path, plan, prepare=prepare)
    else:
        model = copy.deepcopy(twin)
        add_lora(model) if lora else None
        with torch.no_grad():
            for weight in model.parameters() if not lora else ():
                weight.add_(RANK)
        placer = Placer({"transformer": model}, plan)
    if quantised:  # The layers that the Placer leaves plain are read off its model.
        for path, layer in list(twin.named_modules()):
            ours = placer.components["transformer"].get_submodule(path)
            if "4bit" in type(getattr(ours, "base_layer", ours)).__name__:
                holder = nn.Sequential(
                    layer.to(card()) if lazy and card().type == "cuda" else layer
                )
                narrow.quantise(holder, "nf4")
                twin.set_submodule(path, holder[0])
                twin.is_loaded_in_4bit = True
        assert twin.is_loaded_in_4bit
    if lora:
        add_lora(twin, seed=0)
    return placer, placer.components["transformer"], twin.to(card())


def step(model, optimizer, batches, clip=None, loss=loss):
    for batch in batches:
        (loss(model, batch) / len(batches)).backward()
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    norm = nn.utils.clip_grad_norm_(weights, clip).item() if clip else 0
    optimizer.step()
    optimizer.zero_grad()
    return norm


def batches(number, accumulation=1):
    """This rank's, and all of them."""
    every = range(number * SIZE * accumulation, (number + 1) * SIZE * accumulation)
    return every[RANK::SIZE], every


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


NF4 = {"workload": {"apply": True, "quantize": {"transformer": "nf4"}}}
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


# Loops that DDP alone could not average.


def trains_like_a_twin(parts, plan, loss, make=OPTIMIZERS["sgd"], between=lambda placer, n: None):
    twins = copy.deepcopy(parts)
    placer = Placer(dict(parts), plan)
    placer.apply("train")
    twins.to(card()).train()
    ours, plain = make(placer.trainable_parameters()), make(list(twins.parameters()))
    placer.attach(ours)
    for number in range(4):
        own, every = batches(number)
        step(parts, ours, own, loss=loss)
        step(twins, plain, every, loss=loss)
        between(placer, number)
    assert_close(learners(parts), learners(twins))
    placer.close()


def stacks(*names, reentrant=None):
    torch.manual_seed(0)
    parts = nn.ModuleDict({name: Stack(reentrant) for name in names})
    for module in parts.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    return parts


def stack_loss(parts, batch, name="transformer"):
    return parts[name](torch.full((2, 4), batch / 8, device=card())).square().mean()


@case("replicate")
def each_rank_draws_its_own_expert(way, _):
    def loss(parts, batch):
        return stack_loss(parts, batch, "transformer_2" if batch in (1, 4, 5) else "transformer")

    trains_like_a_twin(stacks("transformer", "transformer_2"), plan_for(way, False), loss)


@both
def two_forwards_with_checkpoints(way, _):
    def loss(parts, batch):
        return stack_loss(parts, batch) + stack_loss(parts, batch + 3)

    for reentrant in (True, False):
        trains_like_a_twin(stacks("transformer", reentrant=reentrant), plan_for(way, False), loss)


@both
def gradients_outlast_a_phase_that_parks_them(way, _):
    parts = stacks("transformer")
    twins = copy.deepcopy(parts)
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        for number in range(2):
            stack_loss(parts, batches(number)[0][0]).backward()
            with placer.phase("unload"):
                pass
    twins.to(card())
    (sum(stack_loss(twins, batch) for batch in range(2 * SIZE)) / SIZE).backward()
    found = ([whole(p.grad) for p in m.parameters() if p.grad is not None] for m in (parts, twins))
    assert_close(*found)


@case("replicate")
def a_first_sample_alone_and_a_placer_that_is_dropped(way, _):
    parts = stacks("transformer")
    twins = copy.deepcopy(parts)
    placer = Placer(dict(parts), plan_for(way, False, LEARNERS_STREAMED))
    if RANK == 0:
        with placer.phase("sample"):
            stack_loss(parts, 0)
    dist.barrier()
    placer.apply("train")
    del placer
    gc.collect()
    stack_loss(parts, RANK).backward()
    (sum(stack_loss(twins.to(card()), batch) for batch in range(SIZE)) / SIZE).backward()
    assert_close(*(whole(each.transformer.first.weight.grad) for each in (parts, twins)))


@case("replicate")
def one_rank_samples_alone_and_the_script_casts(way, _):
    def between(placer, number):
        if RANK == 1 and number == 1:
            with placer.phase("unload"):
                pass
        if number == 2:
            placer.components["transformer"].double().float()

    trains_like_a_twin(stacks("transformer"), plan_for(way, False), stack_loss, between=between)


@case("replicate")
def ddp_averages_what_stays_on_the_card(way, _):
    parts = stacks("transformer")
    parts.transformer.first = nn.Linear(4, 512)
    for block in parts.transformer.blocks:
        block.layer = nn.Linear(512, 512)
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        before = allocated()
        torch.accelerator.reset_peak_memory_stats()
        with torch.profiler.profile() as profile:
            stack_loss(parts, RANK).backward()
    # The buckets and no more, but for one layer's gradient on its way there.
    assert torch.accelerator.max_memory_allocated() - before < 1.5 * 4 * 512 * 512 * 4
    assert any("DistributedDataParallel" in event.name for event in profile.events())
    gradient = parts.transformer.blocks[2].layer.weight.grad
    assert gradient.untyped_storage().nbytes() > gradient.nbytes  # It is a view of a bucket.


@both
def a_failed_backward_and_a_gradient_that_is_only_asked_for(way, _):
    def fail(_):
        raise ZeroDivisionError

    def fail_behind(layer, inputs, output):
        inputs[0].register_hook(fail)

    def loss(parts, batch):
        if parts is ours:
            hook = ours.transformer.blocks[1].layer.register_forward_hook(fail_behind)
            with hook, pytest.raises(ZeroDivisionError):
                stack_loss(parts, batch).backward()
            with (
                parts.transformer.first.weight.register_hook(fail),
                pytest.raises(ZeroDivisionError),
            ):
                stack_loss(parts, batch).backward()
            parts.zero_grad()
            if RANK == 0 and way == "replicate":
                torch.autograd.grad(stack_loss(parts, batch), parts.transformer.first.weight)
        return stack_loss(parts, batch)

    trains_like_a_twin(ours := stacks("transformer"), plan_for(way, False), loss)


@both
def a_weight_of_the_scripts_own(way, _):
    parts, scale = stacks("transformer"), nn.Parameter(torch.tensor(1.0 + RANK, device=card()))
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        optimizer = OPTIMIZERS["sgd"]([*placer.trainable_parameters(), scale])
        (stack_loss(parts, RANK) * scale).backward()
        with pytest.raises(StateError, match="were not averaged"):
            optimizer.step()
        optimizer.zero_grad()
        placer.attach(optimizer)
        losses = [stack_loss(parts, batch).item() for batch in range(SIZE)]
        (stack_loss(parts, RANK) * scale).backward()
        assert scale.item() == 1 and scale.grad.item() == pytest.approx(sum(losses) / SIZE)


@case("shard")
def other_families(way, _):
    needs("diffusers", 0, 36)
    for family in ("sdxl", "qwen-image", "wan21-t2v-1.3b"):
        model, forward = narrow.denoiser(family)

        def loss(parts, batch, forward=forward):
            torch.manual_seed(batch)
            return forward(parts["transformer"], card()).square().mean()

        trains_like_a_twin(nn.ModuleDict({"transformer": model}), plan_for(way, False), loss)


@case("shard")
def eight_bit_adamw(way, _):
    needs("bitsandbytes", 0, 50)
    from bitsandbytes.optim import AdamW8bit

    make = functools.partial(AdamW8bit, lr=0.001, eps=1e-3, min_8bit_size=256)
    trains_like_a_twin(stacks("transformer"), plan_for(way, False), stack_loss, make)


@case("replicate")
def a_grad_scaler_skips_on_every_rank(way, _):
    parts, scaler = stacks("transformer"), torch.amp.GradScaler(card().type, init_scale=4)
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        placer.attach(optimizer := OPTIMIZERS["sgd"](placer.trainable_parameters()))
        before, changed = learners(parts), []
        for factor in (torch.inf if RANK else 1, 1):
            scaler.scale(stack_loss(parts, RANK) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            changed.append(any(not torch.equal(v, before[k]) for k, v in learners(parts).items()))
    assert changed == [False, True] and scaler.get_scale() == 2


# Loading, memory and saving.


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
    ours.step(model.parameters())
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


# Mistakes.


@case("replicate")
def a_checkpoint_that_the_ranks_share_is_not_overwritten(way, folder):
    placer, model, _ = start(folder, plan_for(way, True, STREAMED))
    placer.apply("train")
    with pytest.raises(StateError, match="the other ranks read 'transformer'"):
        model.save_pretrained(folder / "model")
    placer.close()


@case("replicate")
def a_second_ddp_is_refused(way, _):
    parts = stacks("transformer")
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        with pytest.raises(StateError, match="wrapped in DDP"):
            nn.parallel.DistributedDataParallel(parts.transformer)
        around = nn.parallel.DistributedDataParallel(nn.Sequential(parts.transformer))
        with pytest.raises(StateError, match="wrapped in DDP"):
            around(torch.ones(2, 4, device=card()))
    nn.parallel.DistributedDataParallel(parts.transformer)
    assert hooks_on(parts) == 0


@case("shard")
def what_shards_rule_out_is_refused(way, folder):

    model = tiny.build(tiny.flux)[0]
    early = OPTIMIZERS["sgd"](model.parameters())
    with contextlib.closing(Placer({"transformer": model}, plan_for(way, False))) as placer:
        placer.apply("train")
        for use in (early.step, lambda: placer.attach(early)):
            with pytest.raises(StateError, match="before the model was sharded"):
                use()
        with pytest.raises(PlanError, match=r"shard.*couples"):
            placer.attach(torch.optim.LBFGS(placer.trainable_parameters()))
        for change in (model.half, model.fuse_qkv_projections):
            with pytest.raises(StateError, match="is sharded"):
                change()
        with pytest.raises(StateError, match="under fp16"), torch.autocast(card().type, torch.half):
            loss(model, 0)
        placer.attach(optimizer := OPTIMIZERS["sgd"](placer.trainable_parameters()))
        step(model, optimizer, [RANK])
        torch.save((model.state_dict(), optimizer.state_dict()), folder / f"{RANK}.pt")
        with pytest.raises(StateError, match=r"step|only this rank's shards"):
            torch.save(optimizer.state_dict(), folder / "alone") if RANK == 0 else loss(model, 0)
        dist.barrier()
        others = torch.load(folder / f"{(RANK + 1) % SIZE}.pt", weights_only=False)
        for target, state in zip((model, optimizer), others, strict=True):
            with pytest.raises(StateError, match="was given the shards of rank"):
                target.load_state_dict(state)
        loss(model, RANK).backward()
        norm = sum(weight.grad.norm().item() ** 2 for weight in model.parameters())
        for weight in model.parameters():
            weight.grad /= norm
        with pytest.raises(StateError, match="has scaled its gradients otherwise"):
            optimizer.step()
    packed = quantise(tiny.build(tiny.flux)[0], "quanto-int8")
    with pytest.raises(StateError, match="FSDP2 can shard only"):
        Placer({"transformer": packed}, Plan.from_dict({"parallel": way}))


@both
def a_rank_that_is_out_of_step_is_named(way, _):
    parts = stacks("transformer")
    with pytest.raises(StateError, match="rank 1 has another plan"):
        Placer(dict(parts), plan_for(way, False, {"stream_blocks": int(RANK == 1)}))
    with contextlib.closing(Placer(dict(parts), plan_for(way, False))) as placer:
        placer.apply("train")
        placer.attach(optimizer := OPTIMIZERS["sgd"](placer.trainable_parameters()))
        if way == "shard":
            with pytest.raises(StateError, match="rank 1 is to call 'transformer' with grad"):
                stack_loss(parts, 0) if RANK == 1 else placer.apply("sample")
        stack_loss(parts, RANK).backward()
        with pytest.raises(StateError, match=r"rank 1 is to [^;]* after 0 steps"):
            if RANK != 1:
                optimizer.step()
            stack_loss(parts, RANK).backward()


@case("auto")
def ranks_with_different_cards_get_one_plan(way, _):
    plan = Plan.load("flux-lora", parallel=way)
    own = placement.fit(plan, "12GB" if RANK == 1 else "80GB", "256GB", "4090" if RANK else "H200")
    plans = [None] * SIZE
    dist.all_gather_object(plans, own.to_dict())
    assert plans == [plans[0]] * SIZE and own.workload.processes == SIZE
    assert (
        own.parallel == "replicate"
        and plans[0]["phases"]["train"]["transformer"]["stream_blocks"] > 20
    )


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")  # bitsandbytes compiles for minutes.
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=40))
    launching.run_cases(CASES)
