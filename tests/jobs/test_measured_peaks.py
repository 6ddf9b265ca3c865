"""The estimate for a job stays near what its own trainer was measured to take."""

import pytest
from measured_runs import TABLE, compare


@pytest.mark.parametrize("trainer", TABLE["runs"])
def test_no_peak_is_predicted_too_low_and_most_are_near(tmp_path, trainer):
    found = [compare(run, tmp_path) for run in TABLE["runs"][trainer]]
    assert not [each for each in found if each.is_too_low]
    assert sum(each.is_near for each in found) >= 0.7 * len(found), found


@pytest.mark.slow
def test_the_figures_for_kohyas_own_code_give_the_runs_that_they_come_from(tmp_path):
    for run in TABLE["fitted"]:
        assert abs(compare(run, tmp_path).error) < 0.025, run
