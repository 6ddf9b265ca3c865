import copy

import narrow
import pytest
import torch
from support import devices_of, needs, on, same_bits
from torch import nn

from placement import Placer, StateError
from placement.plan.quantization import LIBRARIES, quantized_bytes
from placement.runtime.libraries.quantizers.registry import quantizer_for, quantizer_of, shape_of


def payload(layer):
    weight = layer.weight
    if hasattr(weight, "qdata"):
        return [weight.qdata.view(torch.uint8), weight.scale]
    return [weight.data, weight.SCB if hasattr(weight, "SCB") else weight.quant_state.absmax]


@pytest.mark.parametrize("method", LIBRARIES)
def test_a_layer_is_quantised_as_its_library_does_it(method):
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Linear(128, 16))
    plain = copy.deepcopy(theirs[0])
    narrow.quantise(theirs, method)
    ours = quantizer_for(method).quantize(plain, method)
    assert same_bits(payload(ours), payload(theirs[0]))
    assert quantizer_of(ours.weight).method_of(ours.weight) == method
    assert shape_of(ours.weight) == (16, 128)
    assert quantized_bytes(method, (16, 128)) == sum(t.nbytes for t in payload(theirs[0]))
    x = torch.randn(2, 128)
    assert same_bits(ours(x), theirs(x))


@pytest.mark.parametrize("state", [{}, {"stream_blocks": 2, "trainable": "none"}])
def test_weights_that_are_packed_for_the_cpu_are_refused_before_anything_moves(device, state):
    needs("optimum-quanto", 0, 2, 7)
    from optimum import quanto

    blocks = [torch.nn.Sequential(torch.nn.Linear(256, 128), torch.nn.GELU()) for _ in range(2)]
    model = torch.nn.Sequential(torch.nn.LayerNorm(256), torch.nn.Sequential(*blocks)).bfloat16()
    quanto.quantize(model, weights=quanto.qint4)
    quanto.freeze(model)
    with pytest.raises(StateError, match=r"packed for the CPU.*Quantise it on the device"):
        Placer({"unet": model}).apply({"unet": on(device, **state)})
    assert devices_of(model) == {"cpu"}
