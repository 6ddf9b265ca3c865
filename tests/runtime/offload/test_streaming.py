import contextlib
import copy
import functools
import gc

import narrow
import pytest
import simdev
import tiny
import tiny_pipelines
import torch
from support import (
    QUANTISED,
    add_lora,
    allocated,
    devices_of,
    gradients_of,
    hooks_on,
    late_copies,
    loss_of,
    nbytes,
    needs,
    on,
    plan,
    quantised_flux,
    same_bits,
    streamed,
    values_of,
)
from torch.utils.checkpoint import checkpoint

from placement import Placer, PlanError, StateError
from placement.runtime.memory.transfers import SideStream
from placement.runtime.modules.blocks import find_blocks
from placement.runtime.modules.build import build
from placement.runtime.offload.streamer import Streamer


def denoiser(family):
    model, forward = narrow.denoiser(family)
    return add_lora(model), forward


def t5():
    torch.manual_seed(0)
    model = add_lora(build(narrow.specs("flux1-dev", narrow.SMALL)["text_encoder_2"]), ["q", "v"])
    return model, lambda model, device: model(torch.arange(6, device=device)[None])[0]


MODELS = {
    "flux": lambda: quantised_flux("plain"),
    "t5": t5,
    "clip": lambda: tiny.build(tiny.clip, lora=True),
    **{
        family: functools.partial(denoiser, family)
        for family in ("sdxl", "sd35-medium", "qwen-image", "wan21-t2v-1.3b")
    },
}


def train(made, device, count, forwards=1, context=contextlib.nullcontext, **state):
    """Two steps with a sample between them. Return the sample and the final weights."""
    model, forward = made
    with late_copies(device):
        placer = streamed(model, device, count, **state)
        optimizer = torch.optim.AdamW(placer.trainable_parameters(), lr=0.01)
        placer.attach(optimizer)
        torch.manual_seed(3)
        for number in range(2):
            with context():
                loss = sum(loss_of(forward(model, device) * (n + 1)) for n in range(forwards))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if number == 0:
                with placer.phase("sample"), context():
                    samples = [forward(model, device).cpu() for _ in range(forwards)]
                with placer.phase("decode"):
                    assert devices_of(model) == {"cpu"}
        assert samples[0].isfinite().all()
        return samples, values_of({"unet": model})


@pytest.mark.parametrize("name", MODELS)
def test_every_count_of_blocks_gives_the_resident_runs_bits(device, name):
    if name in ("qwen-image", "wan21-t2v-1.3b"):
        needs("diffusers", 0, 36)
    model, forward = MODELS[name]()
    expected = train((copy.deepcopy(model), forward), device, 0)
    blocks = len(find_blocks([model]))
    assert blocks >= 2
    for count in range(1, blocks + 1):
        assert same_bits(train((copy.deepcopy(model), forward), device, count), expected), count


def test_blocks_are_found_from_structure():
    kinds = {
        name: sorted({type(block).__name__ for block in find_blocks([MODELS[name]()[0]])})
        for name in ("flux", "t5", "sdxl")
    }
    assert kinds == {
        "flux": ["FluxSingleTransformerBlock", "FluxTransformerBlock"],
        "t5": ["T5Block"],
        "sdxl": ["BasicTransformerBlock", "ResnetBlock2D"],
    }


def checkpointed(reentrant, kind="plain"):
    model, forward = quantised_flux(kind)
    if reentrant:
        needs("diffusers", 0, 33)
        model.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=True))
    elif reentrant is not None:
        model.enable_gradient_checkpointing()
    if reentrant is not None:
        model.x_embedder.register_forward_hook(lambda *call: call[2].requires_grad_())
    return model, forward


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("forwards", [1, 3])
@pytest.mark.parametrize(
    "reentrant", [None, True, False], ids=["plain", "reentrant", "checkpointed"]
)
def test_checkpointing_autocast_offload_and_several_forwards(device, reentrant, forwards):
    context = functools.partial(torch.autocast, device.type, torch.bfloat16, forwards == 1)
    expected = train(checkpointed(reentrant), device, 0, forwards, context)
    for count, offload in ((1, False), (2, False), (3, True), (4, False), (0, True)):
        found = train(
            checkpointed(reentrant), device, count, forwards, context, offload_activations=offload
        )
        assert same_bits(found, expected)


@pytest.mark.parametrize("reentrant", [None, False], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("kind", QUANTISED)
def test_quantised_base_weights(device, kind, reentrant):
    def learnt(count):
        model, forward = checkpointed(reentrant, kind)
        with late_copies(device):
            placer = streamed(model, device, count)
            for _ in range(2):  # Gradients accumulate.
                output = forward(model, device)
                held = allocated()
                loss_of(output).backward()
            return [p.grad.cpu() for p in placer.trainable_parameters()], held

    learnt(0)
    (expected, resident), (found, when_streamed) = learnt(0), learnt(4)
    assert same_bits(found, expected) and when_streamed < resident


def test_fp8_storage_with_layerwise_casting(device):
    needs("diffusers", 0, 33)

    def run(count):
        model, forward = quantised_flux("plain")
        skipped = ("lora", "norm", "embed", "^proj_out")
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32, skipped)
        placer = streamed(model, device, count)
        loss_of(forward(model, device)).backward()
        return [p.grad.cpu() for p in placer.trainable_parameters()]

    assert same_bits(run(4), run(0))


def test_a_loss_inside_a_block_and_a_checkpoint_around_them_all(device):
    def gradients(count, whole):
        model, forward = quantised_flux("plain")
        placer, inner = streamed(model, device, count), []
        model.transformer_blocks[1].ff.register_forward_hook(lambda *call: inner.append(call[2]))
        with late_copies(device):
            output = (
                checkpoint(forward, model, device, use_reentrant=False)
                if whole
                else forward(model, device)
            )
            loss_of(output if whole else inner[0]).backward()
            return [p.grad.cpu() for p in placer.trainable_parameters() if p.grad is not None]

    for whole in (False, True):
        assert same_bits(gradients(4, whole), gradients(0, whole))


def test_without_the_event_wait_the_result_is_wrong(sim, monkeypatch):
    expected = train(quantised_flux("plain"), sim, 0)
    monkeypatch.setattr(SideStream, "wait", lambda self, key: None)
    with pytest.raises(AssertionError):
        same_bits(train(quantised_flux("plain"), sim, 4), expected)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_midway_through_forward(device, error):
    def fail(*_):
        raise error

    expected = train(quantised_flux("plain"), device, 0)
    model, forward = quantised_flux("plain")
    streamed(model, device, 4, offload_activations=True)
    with (
        model.single_transformer_blocks[0].attn.register_forward_pre_hook(fail),
        pytest.raises(error),
    ):
        forward(model, device)
    assert same_bits(train((model, forward), device, 4), expected)
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def wide_flux(singles):
    torch.manual_seed(0)
    spec = narrow.specs("flux1-dev")["transformer"]
    config = spec.config | {"num_layers": singles // 2, "num_single_layers": singles}
    model = add_lora(build(spec._replace(config=config)))
    return model, denoiser("sdxl")[1]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_device_bytes_and_traffic_with_every_block_streamed(sim, checkpointing):
    model, forward = wide_flux(4)
    if checkpointing:
        model.enable_gradient_checkpointing()
    frozen = [
        sum(p.nbytes for p in b.parameters() if not p.requires_grad) for b in find_blocks([model])
    ]
    placer = streamed(model, sim, 6)
    assert sum(p.nbytes for p in model.parameters() if p.is_sim) == nbytes(model) - sum(frozen)
    streamer = Streamer.among(placer._engine.inventory().components["unet"].hook_sets)
    held = []
    for layer in model.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.register_forward_hook(lambda *_: held.append(streamer.device_bytes(sim)))
    for _ in range(3):
        with simdev.traffic() as seen:
            loss_of(forward(model, sim)).backward()
        assert seen.d2h_bytes == 0 and sum(frozen) < seen.h2d_bytes <= 2 * sum(frozen)
        assert seen.h2d_pinned_copies <= 4 * len(frozen)
    assert max(*held, streamer.device_bytes(sim)) <= 2 * max(frozen)


def test_a_model_four_times_the_device_trains_and_samples(sim):
    model, forward = wide_flux(12)
    model.enable_gradient_checkpointing()
    before = values_of({"unet": model})
    with simdev.capacity(allocated() + nbytes(model) // 4):
        _, after = train((model, forward), sim, 18)
    assert any(not torch.equal(after[key], before[key]) for key in before)


def test_offloading_activations_halves_their_peak(device):
    results = []
    for offload in (False, True):
        model, forward = tiny.build(functools.partial(tiny.unet, size=32), lora=True)
        with late_copies(device):
            placer = streamed(model, device, 0, offload_activations=offload)
            weights = allocated()
            torch.accelerator.reset_peak_memory_stats()
            loss_of(forward(model, device)).backward()
            peak = torch.accelerator.max_memory_allocated() - weights
            results.append((peak, [p.grad.cpu() for p in placer.trainable_parameters()]))
    assert results[1][0] <= results[0][0] / 2 and same_bits(results[0][1], results[1][1])


def test_a_streamed_model_is_saved_written_and_sampled_like_any_other(device, tmp_path):
    pipe = tiny_pipelines.flux()
    model, placer = pipe.transformer, Placer(pipe)
    placer.apply({name: on(device, training=False, trainable="none") for name in placer.components})
    options = {"height": 16, "width": 16, "num_inference_steps": 2, "max_sequence_length": 8}

    def picture():
        return pipe("a", generator=torch.Generator().manual_seed(0), output_type="pt", **options)[0]

    weight = model.single_transformer_blocks[0].proj_out.weight
    original, expected = values_of({"unet": model}), picture()
    with placer.phase({"unet": {"stream_blocks": 6, "offload_activations": True}}):
        assert weight.is_cpu and same_bits(picture(), expected)
        model.save_pretrained(tmp_path)
        weight.data.mul_(2)
        doubled = picture()
        weight.data = weight.data / 2
        assert same_bits(picture(), expected) and not torch.equal(doubled, expected)
    assert same_bits(values_of({"unet": type(model).from_pretrained(tmp_path)}), original)
    assert hooks_on(model) == 0 and devices_of(model) == {device.type}
    assert not hasattr(model, "_ddp_params_and_buffers_to_ignore")


def test_bad_counts_are_refused_with_the_numbers(device):
    model, forward = quantised_flux("plain")
    with pytest.raises(PlanError, match=r"cannot stream 5 blocks: it has 4 .* 4 or less"):
        streamed(model, device, 5)
    with pytest.raises(PlanError, match=r"the weights of all 4 learn\. Add `stream_trainable"):
        streamed(model, device, 3, trainable="all")
    with pytest.raises(PlanError, match="no repeated blocks"):
        streamed(torch.nn.Linear(2, 2), device, 1, trainable="none")
    placer = streamed(model, device, 2)
    assert ["saves nothing" in finding.message for finding in placer.check()] == [True]
    loss = loss_of(forward(model, device))
    placer.apply({"unet": {"stream_blocks": 0}})
    with pytest.raises(StateError, match="between this forward and its backward"):
        loss.backward()


@pytest.mark.parametrize("cast", ["autocast", "fp8"])
def test_cast_copies_of_streamed_weights_are_not_kept_for_backward(device, cast):
    def held_for_backward(count):
        model, forward = wide_flux(4)
        if cast == "fp8":
            needs("diffusers", 0, 33)
            model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32, ("lora", "embed"))
        others = allocated()
        placer = streamed(model, device, count)
        with torch.autocast(device.type, torch.bfloat16, enabled=cast == "autocast"):
            loss = loss_of(forward(model, device))
        held = allocated() - others - placer.measure("after forward")["accounted"]
        loss.backward()
        return held, [p.grad.cpu() for p in placer.trainable_parameters()]

    with late_copies(device):
        (resident, expected), (when_streamed, found) = held_for_backward(0), held_for_backward(6)
    assert same_bits(found, expected) and when_streamed < resident / 3


def test_a_phase_before_train_streams_too(device):
    clip, forward = tiny.build(tiny.clip)
    chosen = plan(device, {}, phases={"train": {"text_encoder": {"stream_blocks": 2}}})
    placer = Placer({"text_encoder": clip}, chosen)
    with placer.phase("cache_latents"), placer.phase("cache_text"):
        assert devices_of(clip) == {"cpu", device.type} and forward(clip, device).isfinite().all()
    assert all(p.requires_grad for p in clip.parameters())


def test_a_write_after_a_failed_backward_is_kept(device):
    model, forward = quantised_flux("plain")
    placer, layer = streamed(model, device, 4), model.single_transformer_blocks[0].proj_out
    with layer.register_forward_hook(lambda *call: call[2].register_hook(lambda _: 1 / 0) and None):
        loss = loss_of(forward(model, device))
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    layer.weight.data = torch.ones_like(layer.weight)
    layer.bias.data.fill_(2)
    placer.apply("unload")
    assert (layer.weight == 1).all() and (layer.bias == 2).all()


def test_a_layer_that_is_added_while_streaming_is_placed(device):
    def outputs(count):
        model, forward = quantised_flux("plain")
        streamed(model, device, count)
        attention, new = model.transformer_blocks[0].attn, torch.nn.Linear(32, 32)
        attention.to_k = torch.nn.Sequential(attention.to_k, new if count else new.to(device))
        return forward(model, device).detach()

    assert same_bits(outputs(4), outputs(0))


@pytest.mark.parametrize("kind", ["plain", *QUANTISED])
def test_inference_mode_gives_the_resident_output_and_training_goes_on(device, kind):
    def run(count):
        model, forward = quantised_flux(kind)
        streamed(model, device, count)
        # optimum-quanto itself cannot run under inference mode.
        with torch.no_grad() if kind.startswith("quanto") else torch.inference_mode():
            output = forward(model, device).cpu()
        return output, gradients_of(model, forward, device)

    assert same_bits(run(4), run(0))


def test_an_error_of_the_blocks_own_gets_no_note_about_adapters(device):
    def fail(*_):
        raise RuntimeError("shapes do not match")

    model, forward = quantised_flux("plain")
    streamed(model, device, 4)
    model.transformer_blocks[1].register_forward_pre_hook(fail, prepend=True)
    with pytest.raises(RuntimeError) as caught:
        forward(model, device)
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize("kind", ["plain", "int8"])
@pytest.mark.parametrize("how", ["replaced", "deleted"])
def test_a_streamed_model_that_is_let_go_is_freed_without_the_collector(device, how, kind):
    def start():
        model, forward = quantised_flux(kind)
        gc.collect()  # Injecting a LoRA leaves cycles of its own behind.
        placer = streamed(model, device, 3, offload_activations=True)
        gradients_of(model, forward, device)
        forward(model, device)  # Its last blocks now wait on the device for a backward.
        return placer

    start()
    before, other, placer = allocated(), quantised_flux("plain")[0], start()
    gc.disable()
    try:
        if how == "replaced":
            placer.components["unet"] = other
        else:
            del placer.components["unet"]
        assert torch.accelerator.memory_allocated() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("count", [0, 4])
def test_a_pickle_or_a_copy_has_the_weights_and_none_of_our_hooks_work(device, tmp_path, count):
    model, forward = quantised_flux("plain")
    expected = gradients_of(copy.deepcopy(model).to(device), forward, device)
    streamed(model, device, count, offload_activations=True)
    torch.save(model, tmp_path / "model.pt")
    assert b"placement." not in (tmp_path / "model.pt").read_bytes()
    for twin in (torch.load(tmp_path / "model.pt", weights_only=False), copy.deepcopy(model)):
        assert same_bits(gradients_of(twin.to(device), forward, device), expected)
        assert not getattr(twin, "_ddp_params_and_buffers_to_ignore", None)
    assert same_bits(gradients_of(model, forward, device), expected)
