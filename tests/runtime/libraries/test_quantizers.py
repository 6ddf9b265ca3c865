import copy

import narrow
import pytest
import torch
from support import same_bits
from torch import nn

from placement.policy.quantization import LIBRARIES, quantised_bytes
from placement.runtime.libraries.quantizers.registry import quantize, quantizer_of, shape_of


def payload(layer):
    weight = layer.weight
    if hasattr(weight, "qdata"):
        return [weight.qdata.view(torch.uint8), weight.scale]
    return [weight.data, weight.SCB if hasattr(weight, "SCB") else weight.quant_state.absmax]


@pytest.mark.parametrize("method", LIBRARIES)
def test_a_layer_is_quantised_as_its_library_does_it(method):
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Linear(128, 16))
    ours = quantize(copy.deepcopy(theirs[0]), method)
    narrow.quantise(theirs, method)
    assert same_bits(payload(ours), payload(theirs[0]))
    assert quantizer_of(ours.weight).method_of(ours.weight) == method
    assert shape_of(ours.weight) == (16, 128)
    assert quantised_bytes(method, (16, 128)) == sum(t.nbytes for t in payload(theirs[0]))
    x = torch.randn(2, 128)
    assert same_bits(ours(x), theirs(x))
