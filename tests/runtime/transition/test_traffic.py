"""Least traffic, no spike, no growth, and no lost write."""

import gc
import sys
import tracemalloc

import pytest
import simdev
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import allocated, late_copies, nbytes, on, plan, same_bits, tensors, trio

from placement import Placer
from placement.runtime.memory import host
from placement.runtime.memory.fingerprint import fingerprints

MIB = 1 << 20
PARKED = {"unet": {"device": "cpu"}}


def stack(layers, width=512):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))


def test_what_is_in_place_is_not_touched(sim):
    parts, _ = trio()
    placer = Placer(parts, plan(sim))
    placer.apply("train")
    pointers = [t.data_ptr() for t in tensors(parts["unet"]).values()]
    with simdev.traffic() as seen:
        placer.apply("train")
        with placer.phase("denoise"):
            pass
    assert seen == simdev.Traffic()
    assert pointers == [t.data_ptr() for t in tensors(parts["unet"]).values()]


def test_from_the_second_trip_only_what_learns_and_fingerprints_come_down(sim):
    parts, _ = trio()
    pinned = simdev.pinned_bytes()
    placer = Placer(parts, plan(sim))
    placer.apply("train")
    assert simdev.pinned_bytes() == pinned  # What has never left the device has no host copy.
    learning = sum(p.nbytes for p in placer.trainable_parameters())
    count = sum(len(tensors(module)) for module in parts.values())
    for trip in range(3):
        with simdev.traffic() as seen:
            for phase in ("sample", "decode"):
                with placer.phase(phase):
                    pass
        if trip:
            assert seen.d2h_pinned_bytes == seen.d2h_bytes
            assert 0 <= seen.d2h_bytes - learning <= 4 * 8 * count
            assert seen.h2d_non_blocking_copies == seen.h2d_pinned_copies == seen.h2d_copies
        assert seen.empty_cache_calls == 0


@pytest.mark.parametrize("where", ["device", "host"])
def test_a_write_through_data_is_never_lost(device, where):
    model = stack(3, 16).requires_grad_(False)
    placer = Placer({"unet": model})
    with late_copies(device):
        for value in range(4):
            placer.apply({"unet": on(device)})
            if where == "device":
                model[1].weight.data[5, 5] = value
            placer.apply(PARKED)
            if where == "host":
                model[1].weight.data[5, 5] = value
                placer.apply({"unet": on(device)})
                placer.apply(PARKED)
            assert model[1].weight[5, 5] == value


def test_a_state_dict_taken_while_parked_is_the_callers(device):
    model = stack(1, 16).requires_grad_(False)
    placer = Placer({"unet": model})
    placer.apply({"unet": on(device)})
    placer.apply(PARKED)
    taken, expected = model.state_dict(), model[0].weight.clone()
    placer.apply({"unet": on(device)})
    taken["0.weight"].zero_()
    model[0].bias.data.fill_(3)
    placer.apply(PARKED)
    assert same_bits(model[0].weight.data, expected) and (taken["0.bias"] != 3).all()


def test_a_transition_peaks_at_most_4_mib_above_its_larger_end(device):
    parts = {"vae": stack(3, 1536), "unet": stack(20)}
    placer = Placer(parts, plan(device, {"cached_latents": True}))
    for phase in ("train", "decode") * 3:
        before = allocated()
        torch.accelerator.reset_peak_memory_stats()
        placer.apply(phase)
        assert torch.accelerator.max_memory_allocated() <= max(before, allocated()) + 4 * MIB


def test_without_room_for_the_scratch_the_weights_are_copied(sim):
    model = stack(2).requires_grad_(False)
    expected, placer = model[0].weight.clone(), Placer({"unet": model})
    with simdev.capacity(allocated() + nbytes(model)):
        for _ in range(3):
            placer.apply({"unet": on(sim)})
            model[0].weight.data.neg_()
            placer.apply(PARKED)
    assert same_bits(model[0].weight.data, -expected)


def test_arenas_are_powers_of_two_and_nearly_full(sim):
    model = stack(45, 300).to(sim)
    pinned = simdev.pinned_bytes()
    placer = Placer({"unet": model})
    placer.apply(PARKED)
    arenas = {id(a): len(a) for a, *_ in map(placer._engine.host.locate, model.parameters())}
    assert all(size & (size - 1) == 0 for size in arenas.values())
    assert simdev.pinned_bytes() - pinned == sum(arenas.values()) < 1.06 * nbytes(model)


def test_when_pinning_fails_memory_is_pageable(device, monkeypatch):
    def empty(*args, pin_memory=False, original=torch.empty, **options):
        if pin_memory:
            raise RuntimeError("cannot pin")
        return original(*args, **options)

    model = stack(2, 16).to(device)
    expected = model[0].weight.cpu()
    monkeypatch.setattr(host.torch, "empty", empty)
    with late_copies(device):
        Placer({"unet": model}).apply(PARKED)
        assert same_bits(model[0].weight, expected) and not model[0].weight.is_pinned()


def test_moving_between_two_devices(sim):
    model = stack(2, 16)
    expected, placer = model[0].weight.clone(), Placer({"unet": model})
    with simdev.deferred_copies():
        for place in ("sim:1", "cpu", "sim:1", "sim:0", "cpu"):
            placer.apply({"unet": on(place)})
            assert model[0].weight.device == torch.device(place)
        assert same_bits(model[0].weight, expected)


@pytest.mark.slow
def test_a_thousand_trips_grow_nothing(sim):
    parts = {"unet": stack(1, 16), "vae": stack(1, 16)}
    placer = Placer(parts, plan(sim, {"train_unet": True, "cached_latents": True}))
    placer.apply("train")

    def footprint(trips):
        for _ in range(trips):
            with placer.phase("decode"):
                pass
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4,096 of the attribute names that torch looks up.
        return allocated(), simdev.pinned_bytes(), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = footprint(20), footprint(1000)
    finally:
        tracemalloc.stop()
    assert after[:2] == before[:2] and after[2] - before[2] < 4 * 1024


MUTATIONS = {
    "one bit": lambda x, i, j: x.view(torch.int32)[i].bitwise_xor_(1 << j % 31),
    "two signs": lambda x, i, j: (x[i].neg_(), x[j].neg_()),
    "swap": lambda x, i, j: x.index_copy_(0, torch.tensor([i, j]), x[[j, i]]),
}


@given(st.sampled_from([2, 77, 65536, 65537, 400_000]), st.sampled_from(list(MUTATIONS)), st.data())
def test_fingerprints_see_every_change(size, mutation, data):
    values = torch.arange(1.0, size + 1)
    changed = values.clone()
    pair = st.lists(st.integers(0, size - 1), min_size=2, max_size=2, unique=True)
    MUTATIONS[mutation](changed, *data.draw(pair))
    old, same, new = fingerprints([x.view(torch.uint8) for x in (values, values.clone(), changed)])
    assert old == same != new


def test_fingerprints_depend_on_neither_device_nor_company(device):
    generator = torch.Generator().manual_seed(0)
    sizes = (0, 1, 7, 64, 64, 262_147, 3 * MIB)
    buffers = [torch.randint(256, (n,), dtype=torch.uint8, generator=generator) for n in sizes]
    alone = [fingerprints([buffer])[0] for buffer in buffers]
    assert fingerprints([buffer.to(device) for buffer in buffers]) == alone
