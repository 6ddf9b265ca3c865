"""A parked component holds no device bytes, and is an ordinary CPU module."""

import copy
import io
import weakref

import narrow
import pytest
import tiny
import torch
from safetensors.torch import load, save
from support import (
    QUANTISED,
    allocated,
    late_copies,
    loss_of,
    nbytes,
    needs,
    on,
    quantised_flux,
    same_bits,
)

from placement import Placer
from placement.estimate.tracing.calls import steps
from placement.estimate.tracing.calls.inputs import InputFactory
from placement.models.trace_settings import Sizes
from placement.runtime.modules.build import build

PARKED = {"unet": {"device": "cpu"}}


@pytest.mark.parametrize("kind", ["plain", *QUANTISED])
def test_each_kind_of_weight_before_and_after_its_first_forward(device, kind):
    def run(model):
        output = forward(model, device)
        loss_of(output).backward()
        return output.detach().cpu()

    model, forward = quantised_flux(kind)
    watchers = [weakref.ref(p) for p in model.parameters()]  # These defeat `swap_tensors`.
    with Placer({"unet": (warm := quantised_flux(kind)[0])}).phase(
        {"unet": on(device, training=True)}
    ):
        run(warm)  # Global lookup tables and workspaces stay on a device once used.
    empty, placer = allocated(), Placer({"unet": model})
    placer.apply({"unet": on(device)})
    placer.apply(PARKED)
    assert allocated() == empty
    outputs, sizes = [], []
    with late_copies(device):
        for _ in range(3):
            placer.apply({"unet": on(device)})
            outputs.append(run(model))
            sizes.append(allocated())
            placer.apply(PARKED)
            assert allocated() == empty
    assert len(set(sizes)) == 1 and sizes[0] > empty and all(ref() is not None for ref in watchers)
    assert same_bits(outputs[1:], outputs[:-1]) and outputs[0].isfinite().all()


def test_a_weight_that_was_never_moved_is_quantised_as_to_would(device):
    import bitsandbytes as bnb

    for make in (bnb.nn.Linear4bit, lambda *n: bnb.nn.Linear8bitLt(*n, has_fp16_weights=False)):
        ours, theirs = (torch.manual_seed(0) and make(64, 64) for _ in range(2))
        Placer({"unet": ours}).apply({"unet": on(device)})
        x = tiny.noise(2, 64, device=device)
        assert torch.allclose(ours(x).cpu(), theirs.to("cpu")(x.cpu()), atol=0.02)
        assert same_bits(ours.weight.data.cpu(), theirs.weight.data)


class Odd(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        with torch.device(device):
            self.conv = torch.nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
            self.fp8 = torch.nn.Parameter(torch.randn(5, 7).to(torch.float8_e4m3fn), False)
            self.fused = torch.nn.Parameter(torch.randn(6, 4))
            self.lower = torch.nn.Parameter(self.fused.data[3:])
            self.tied = self.fused
            self.register_buffer("ids", torch.arange(5).expand(3, -1), persistent=False)
            self.register_buffer("nothing", torch.empty(0, 3))
            self.table = torch.randn(3, dtype=torch.complex64).conj()
            self.cache = {"a": [torch.ones(3, dtype=torch.bool), (torch.tensor(2.0),)]}

    def everything(self):
        return [*self.parameters(), self.ids, self.table, self.cache["a"][0], self.cache["a"][1][0]]


def test_attributes_views_ties_and_layouts(device):
    empty = allocated()
    module = Odd(device)
    described = [(t.dtype, t.shape, t.stride()) for t in module.everything()]
    values = [t.cpu().to(torch.complex64).resolve_conj() for t in module.everything()]
    placer = Placer({"unet": module})
    for _ in range(2):
        placer.apply(PARKED)
        assert allocated() == empty and all(t.is_cpu for t in module.everything())
        placer.apply({"unet": on(device)})
        assert all(t.device == device for t in module.everything())
    assert [(t.dtype, t.shape, t.stride()) for t in module.everything()] == described
    assert same_bits([t.cpu().to(torch.complex64) for t in module.everything()], values)
    assert module.tied is module.fused and module.lower.data_ptr() == module.fused[3:].data_ptr()


def test_a_tie_through_data_across_components_survives(device):
    first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    second.weight.data = first.weight.data
    Placer({"unet": first, "vae": second}).apply({"unet": on(device), "vae": {"device": "cpu"}})
    assert first.weight.data_ptr() == second.weight.data_ptr() and second.weight.device == device
    assert second.bias.is_cpu


def test_memoised_rotary_tables_go_too(device):
    needs("diffusers", 0, 36)
    model = build(narrow.specs("qwen-image")["transformer"])
    make = InputFactory(Sizes(1, 8, 8, 1, 5), torch.float32, device)
    placer = Placer({"unet": model})
    sizes = []
    for _ in range(2):
        with placer.phase({"unet": on(device)}):
            steps.denoise(model, make, torch.no_grad)
        sizes.append(allocated())
    del placer, model
    assert sizes == [allocated()] * 2


def test_a_parked_module_can_be_run_saved_and_copied(device):
    model, forward = tiny.build(tiny.flux)
    expected = forward(model, "cpu")
    placer = Placer({"unet": model})
    with late_copies(device):
        placer.apply({"unet": on(device)})
        placer.apply(PARKED)
        assert same_bits(forward(copy.deepcopy(model), "cpu"), expected)
    assert same_bits(load(save(model.state_dict())), dict(model.state_dict()))
    torch.save(model.proj_out.state_dict(), file := io.BytesIO())
    assert file.tell() < nbytes(model.proj_out) + 4096


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_gradient_that_is_a_view_in_a_scripted_module(device):
    empty, layer = allocated(), torch.jit.script(torch.nn.Linear(8, 8)).to(device)
    layer.weight.grad = torch.ones(64, device=device).view(8, 8)
    Placer({"unet": layer}).apply(PARKED)
    assert allocated() == empty and same_bits(layer.weight.grad, torch.ones(8, 8))


def test_an_attribute_set_before_the_module_was_initialised(device):
    class Early(torch.nn.Module):
        def __init__(self):
            self.table = torch.ones(2)
            super().__init__()
            self.size = 2

    Placer({"unet": (module := Early())}).apply({"unet": on(device)})
    assert module.table.device == device
