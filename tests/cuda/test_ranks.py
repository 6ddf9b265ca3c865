"""One rank of a full-size run. benchmarks/ranks.py has more models and more numbers of ranks."""

import full_size_ranks as ranks
import pytest
from full_size import GIB, predicted
from support import needs


@pytest.fixture(autouse=True)
def as_measured(null):
    needs("torch", 2, 14)


@pytest.mark.parametrize(
    ("name", "way", "count"), [("FLUX LoRA", "shard", 8), ("FLUX full", "replicate", 2)]
)
def test_a_rank_has_its_peak_and_runs_in_its_allowance(zeros_folder, name, way, count):
    said, measured = ranks.peaks_in_train(ranks.plan_of(name, way, count), zeros_folder)
    assert said == pytest.approx(measured, rel=0.03)


def test_flux_is_fine_tuned_on_two_cards_of_12_gb(zeros_folder):
    plan = ranks.fitted_plan("FLUX full", "auto", 2, 12, 64)
    said = max(memory["peak"] for memory in predicted(plan).values())
    peak = ranks.on_cards(plan, zeros_folder, 12)
    assert plan.parallel == "shard" and peak < 12 * GIB
    assert said == pytest.approx(peak, rel=0.03)
