"""A replay of one step of a full fine-tune: do its uploads and its downloads overlap?

The step runs on the null CUDA device, and its operators, copies, events and waits are recorded in
the order of their issue. They are then played with durations from stated speeds. Nothing is timed.
"""

import contextlib
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import harness
import torch
from torch.cuda import _gpu_trace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

ISSUE_SECONDS = 10e-6
"""What the host takes to issue one operator."""


class Speeds(NamedTuple):
    """Each is per second. The link has its speed in both directions at once."""

    flops: float
    memory: float
    link: float


SPEEDS = [Speeds(30e12, 250e9, 12e9), Speeds(150e12, 900e9, 25e9), Speeds(150e12, 900e9, 6e9)]


class Entry(NamedTuple):
    """`kind` is `view`, `kernel`, `up`, `down`, `record`, `wait` or `sync`."""

    kind: str
    stream: int | None = None
    event: int | None = None
    nbytes: int = 0
    flops: int = 0


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, place = kwargs or {}, len(self.entries)
        result = func(*args, **kwargs)
        name, stream = func.overloadpacket.__name__, torch.cuda.current_stream().cuda_stream
        with torch._C.DisableTorchFunctionSubclass():
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, result)))
            nbytes = sum(tensor.nbytes for tensor in tensors if tensor.is_cuda)
            source = args[name == "copy_"] if name in ("copy_", "_to_copy") else None
            if source is not None and source.is_cuda != result.is_cuda:
                entry = Entry("up" if result.is_cuda else "down", stream, nbytes=result.nbytes)
            elif func.is_view or name.startswith(("empty", "set_", "_unsafe_view")) or not nbytes:
                entry = Entry("view")
            else:
                count = flop_registry.get(func.overloadpacket)
                flops = count(*args, **kwargs, out_val=result) if count else 0
                entry = Entry("kernel", stream, nbytes=nbytes, flops=flops)
        self.entries.insert(place, entry)  # Ahead of the wait that a blocking copy ends with.
        return result


@contextlib.contextmanager
def recording():
    """A list that gets each `Entry`. torch's tracing of events stays on until the process ends."""
    recorder = Recorder()
    note = recorder.entries.append
    callbacks = {
        _gpu_trace.EventRecordCallbacks: lambda event, on: note(Entry("record", on, event)),
        _gpu_trace.EventWaitCallbacks: lambda event, on: note(Entry("wait", on, event)),
        _gpu_trace.EventSynchronizationCallbacks: lambda event: note(Entry("sync", event=event)),
        _gpu_trace.StreamSynchronizationCallbacks: lambda stream: note(Entry("sync", stream)),
        _gpu_trace.DeviceSynchronizationCallbacks: lambda: note(Entry("sync")),
    }
    torch._C._activate_gpu_trace()
    for registry, callback in callbacks.items():
        registry.add_callback(callback)
    try:
        with recorder:
            yield recorder.entries
    finally:
        for registry, callback in callbacks.items():
            registry.callback_list.remove(callback)


def play(entries, speeds):
    """When the kernels, the uploads and the downloads run, as lists of a start and an end.

    Each of the three has one engine, which takes its work in the order of issue.
    """
    host, streams, events = 0.0, defaultdict(float), defaultdict(float)
    lanes = {"kernel": [], "up": [], "down": []}
    for kind, stream, event, nbytes, flops in entries:
        if kind == "record":
            events[event] = max(host, streams[stream])
        elif kind == "wait":
            streams[stream] = max(streams[stream], events[event])
        elif kind == "sync" and event is not None:
            host = max(host, events[event])
        elif kind == "sync":
            host = max([host, *(streams.values() if stream is None else [streams[stream]])])
        else:
            host += ISSUE_SECONDS
        if (lane := lanes.get(kind)) is not None:
            bandwidth = speeds.memory if kind == "kernel" else speeds.link
            start = max(host, streams[stream], lane[-1][1] if lane else 0)
            streams[stream] = start + max(nbytes / bandwidth, flops / speeds.flops)
            lane.append((start, streams[stream]))
    return lanes


def busy(lane):
    return sum(end - start for start, end in lane)


def overlap(lanes):
    """The share of the shorter direction's copying during which the longer's runs too."""
    up, down = lanes["up"], lanes["down"]
    either, reach = 0.0, 0.0
    for start, end in sorted(up + down):
        either += max(0.0, end - max(start, reach))
        reach = max(reach, end)
    return (busy(up) + busy(down) - either) / min(busy(up), busy(down))


def record_step(backward, optimizer):
    """The entries of a whole step, and those of `optimizer.step()` alone."""
    with recording() as entries:
        backward()
        start = len(entries)
        optimizer.step()
    return {"The whole step": entries, "`optimizer.step()`": entries[start:]}


def rows_for(preset, gib):
    import full_size

    full_size.flush()
    with tempfile.TemporaryDirectory() as folder:
        run = full_size.Run(full_size.fitted_plan(preset, gib), Path(folder))
        run.step()
        run.optimizer.zero_grad()
        recorded = record_step(run.backward, run.optimizer)
        run.placer.close()
    for name, entries in recorded.items():
        moved = [sum(e.nbytes for e in entries if e.kind == kind) for kind in ("up", "down")]
        sizes = [f"{size / full_size.GIB:.1f}" for size in moved]
        shares = [f"{overlap(play(entries, speeds)):.0%}" for speeds in SPEEDS]
        yield [f"`{preset}`, {gib} GB", name, *sizes, *shares]


if __name__ == "__main__":
    cards = [
        f"{s.flops / 1e12:.0f} TFLOPS, {s.memory / 1e9:.0f} GB/s, link {s.link / 1e9:.0f} GB/s"
        for s in SPEEDS
    ]
    harness.table(
        "The share of the shorter direction's copying that overlaps the longer's, in a replay",
        ["Fitted plan", "Part", "Up, GiB", "Down, GiB", *cards],
        (row for case in (("flux-full", 8), ("sdxl-full", 12)) for row in rows_for(*case)),
    )
