"""Transitions, streaming, offload, release and rollback on CUDA's own paths. None needs values."""

import itertools

import full_size
import narrow
import pytest
import torch
import train_controlnet
import train_flux_streamed
import train_lora
import train_textual_inversion
from accelerate.state import AcceleratorState
from full_size import MIB
from support import (
    QUANTISED,
    devices_of,
    loss_of,
    needs,
    on,
    plan,
    quantised_flux,
    state_of,
    step,
    streamed,
    trio,
)
from torch import nn

from placement import Placer

CUDA = torch.device("cuda:0")
GONE = {"unet": {"device": "released"}}


def requested():
    full_size.flush()
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x):
        return self.layer(x).tanh()


def zeros(blocks, width=1024):
    """Zeros come back from the null device as they went, so their release can be proved."""
    model = nn.Sequential(nn.Linear(width, width), nn.Sequential(*map(Block, [width] * blocks)))
    for parameter in model.requires_grad_(False).parameters():
        parameter.zero_()
    return model


def placer_for(model, folder):
    loader = full_size.write_zeros(folder / "zeros.safetensors", model.state_dict())
    return Placer({"unet": model}, loaders={"unet": loader})


def test_every_phase_after_every_other_leaves_nothing_behind():
    def run():
        parts, forward = trio()
        placer = Placer(parts, plan(CUDA))
        placer.apply("train")
        placer.attach(optimizer := torch.optim.AdamW(placer.trainable_parameters(), fused=True))
        step(parts["unet"], forward, CUDA, optimizer, zero=False)
        before = state_of(parts)
        for outer, inner in itertools.product(("sample", "cache_text", "decode"), repeat=2):
            with placer.phase(outer), placer.phase(inner):
                assert placer.check() == []
        assert state_of(parts) == before
        placer.apply("unload")
        return requested(), placer, optimizer

    run()  # This makes cuBLAS's workspaces.
    assert requested() == run()[0]


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("kind", ["plain", *QUANTISED])
def test_each_kind_of_weight_streams_and_parks(kind, checkpointed):
    def run():
        model, forward = quantised_flux(kind)
        if checkpointed:
            model.enable_gradient_checkpointing()
        placer = streamed(model, CUDA, 4, offload_activations=True)
        for _ in range(2):
            # optimum-quanto itself refuses to have its fp32 weights cast.
            with torch.autocast("cuda", torch.bfloat16, enabled=kind != "quanto-int8"):
                loss_of(forward(model, CUDA)).backward()
        assert all(p.grad.is_cuda for p in placer.trainable_parameters()) and placer.check() == []
        placer.apply("unload")
        return requested(), model

    run()
    assert requested() == run()[0]


def test_a_streamed_step_uploads_from_pinned_memory_on_the_side_and_waits_once(null):
    model = zeros(8)
    streamed(model, CUDA, 8, trainable=["0.*"])
    for _ in range(2):
        with null.settings(lag=True), null.counting() as seen:
            model(torch.zeros(4, 1024, device=CUDA)).sum().backward()
    assert seen.h2d_side_stream_bytes == seen.h2d_pinned_bytes == seen.h2d_bytes > 8 * 4 * MIB
    assert (seen.syncs, seen.d2h_bytes, seen.pins) == (1, 0, 0)


@pytest.mark.parametrize(("lag", "waits"), [(False, 2), (True, 8)])
def test_a_refill_of_236_tensors_is_pinned_and_waits_a_few_times(null, tmp_path, lag, waits):
    model = zeros(117, 512)
    placer = placer_for(model, tmp_path)
    placer.apply(GONE)
    with null.settings(lag=lag), null.counting() as seen:
        placer.apply({"unet": on(CUDA)})
    assert len(list(model.parameters())) == 236 and devices_of(model) == {"cuda"}
    assert seen.h2d_pinned_bytes == seen.h2d_bytes == 118 * 513 * 512 * 4 and seen.syncs <= waits


@pytest.mark.parametrize("how", ["streamed", "parked, with a buffer that is not saved"])
def test_a_release_gives_the_pinned_memory_back(null, tmp_path, how):
    model, before = zeros(8), null.state.pinned_bytes
    model.register_buffer("table", torch.zeros(8), persistent=False)
    placer = placer_for(model, tmp_path)
    placer.apply({"unet": on(CUDA, stream_blocks=8 * (how == "streamed"), trainable="none")})
    if how != "streamed":
        placer.apply({"unet": on("cpu")})
    assert null.state.pinned_bytes - before >= 32 * MIB
    placer.apply(GONE)
    assert null.state.pinned_bytes == before


def test_where_the_system_refuses_to_pin_streaming_goes_on_and_check_says_so(null):
    model = zeros(8)
    with null.settings(pin_limit=null.state.pinned_bytes + 16 * MIB):
        placer = streamed(model, CUDA, 8, trainable=["0.*"])
        model(torch.zeros(4, 1024, device=CUDA)).sum().backward()
    (finding,) = placer.check()
    assert "not pinned" in finding.message


def test_a_transition_that_runs_out_of_memory_is_rolled_back():
    # What a library has cached in an earlier test keeps its segments, and so some free memory.
    free = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    parts = {"vae": zeros(2), "unet": zeros(40 + free // (4 * MIB))}
    placer = Placer(parts, plan(CUDA, {"cached_latents": True}))
    placer.apply("decode")
    before = state_of(parts), requested()
    with (
        full_size.capacity(torch.cuda.memory_reserved() + 64 * MIB),
        pytest.raises(torch.OutOfMemoryError) as caught,
    ):
        placer.apply("train")
    assert (state_of(parts), requested()) == before and placer.check() == []
    assert caught.value.__notes__[0].startswith("Out of memory on cuda:0 in phase 'train'")


@pytest.mark.parametrize(
    ("example", "result"),
    [
        (train_lora, "pytorch_lora_weights.safetensors"),
        (train_flux_streamed, "pytorch_lora_weights.safetensors"),
        (train_controlnet, "controlnet/config.json"),
        (train_textual_inversion, "learned_embeds.safetensors"),
    ],
)
def test_the_examples(tmp_path, example, result):
    if example is train_flux_streamed:
        needs("diffusers", 0, 36)  # Its older scheduler looks its step up by value.
    example.main(["--steps", "2", "--sample-steps", "2", "--output", str(tmp_path)])
    AcceleratorState._reset_state(True)
    assert (tmp_path / result).is_file() and list(tmp_path.glob("sample-*.png"))


@pytest.mark.parametrize("method", ["fp8", "nf4", "int8"])
def test_a_lazy_load_quantises_on_the_device_one_tensor_at_a_time(null, tmp_path, method):
    if method == "fp8":
        pytest.importorskip("torchao")
    spec = narrow.specs("flux1-dev")["transformer"]
    spec = spec._replace(config=spec.config | {"num_attention_heads": 4})
    narrow.write_configs(tmp_path, {"transformer": spec})
    model = narrow.build(spec).bfloat16()
    model.save_pretrained(tmp_path / "transformer")
    chosen = plan(CUDA, {}, workload={"apply": True, "quantize": {"unet": method}})
    before = requested()
    with null.counting() as seen:
        Placer.from_pretrained(tmp_path, chosen).apply("denoise")
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    quantised = model.num_parameters() * (0.5625 if method == "nf4" else 1)
    largest = max(parameter.nbytes for parameter in model.parameters())
    assert quantised <= peak <= quantised + 3 * largest
    assert seen.h2d_bytes >= 2 * model.num_parameters()  # So the host quantised nothing.


def test_the_host_waits_for_an_upload_before_it_writes_that_weight(null):
    model = zeros(4)
    Placer({"unet": model}).apply({"unet": on(CUDA, stream_blocks=4)})
    state = {key: torch.zeros(value.shape) for key, value in model[1][3].state_dict().items()}
    with null.settings(lag=True):
        model(torch.ones(2, 1024, device=CUDA, requires_grad=True))
        with null.counting() as seen:
            model[1][3].load_state_dict(state)
    assert seen.syncs == 1
