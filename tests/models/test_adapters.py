import math

import pytest
import torch

from placement.models.adapters import FULL, LOHA, LOKR, LORA, Adapter
from placement.models.table import CONVOLUTION, LINEAR, OTHER, Row

ROWS = [
    Row("attentions.0.to_q.weight", (1280, 768), LINEAR, 4, False, 0),
    Row("attentions.0.to_q.bias", (1280,), OTHER, 4, False, 0),
    Row("attentions.0.proj_in.weight", (320, 320, 1, 1), CONVOLUTION, 4, False, 0),
    Row("resnets.0.conv1.weight", (640, 320, 3, 3), CONVOLUTION, 4, False, 1),
]
QUERY = ROWS[:1]


def shapes(rows, **settings):
    return [row.shape for row in Adapter(**settings).rows(rows)]


@pytest.mark.parametrize(
    ("factor", "first"), [(-1, (32, 24)), (4, (4, 4)), (6, (5, 6)), (256, (5, 3))]
)
def test_lokrs_two_factors_multiply_out_to_the_weight(factor, first):
    found = shapes(QUERY, kind=LOKR, rank=10**6, factor=factor)
    assert found[0] == first
    assert torch.kron(*map(torch.empty, found)).shape == QUERY[0].shape


def test_a_low_rank_splits_lokrs_second_factor():
    first, down, up = map(torch.empty, shapes(QUERY, kind=LOKR, rank=8, factor=4))
    assert len(down) == 8 and torch.kron(first, up @ down).shape == QUERY[0].shape


@pytest.mark.parametrize(
    ("kind", "count"), [(LORA, 8 * 2048), (LOHA, 2 * 8 * 2048), (FULL, 1280 * 768)]
)
def test_each_kind_has_its_own_count(kind, count):
    assert sum(map(math.prod, shapes(QUERY, kind=kind, rank=8))) == count


def test_wide_convolutions_need_a_rank_of_their_own():
    assert len(Adapter(kind=LORA, rank=8).layers(ROWS)) == 2
    assert shapes(ROWS[3:], kind=LORA, rank=8, conv_rank=2) == [(2, 320, 3, 3), (640, 2)]


def test_a_pattern_narrows_the_layers_of_a_component_that_has_such():
    adapter = Adapter(kind=FULL, rank=1, conv_rank=1, within="resnets")
    assert adapter.layers(ROWS) == ROWS[3:] and adapter.layers(QUERY) == QUERY
