from math import comb

import pytest

from ctxstream.replay.probe.marks import paired_difference


@pytest.mark.parametrize("pairs", [10, 40])
@pytest.mark.parametrize(("win", "loss"), [(0.02, 0.02), (0.1, 0.1), (0.3, 0.3), (0.1, 0), (0.3, 0.05), (0.5, 0.2)])
def test_the_interval_holds_the_true_difference_about_19_times_in_20(pairs, win, loss):
    """Summed exactly over every number of wins and losses."""
    covered = 0
    for wins in range(pairs + 1):
        for losses in range(pairs + 1 - wins):
            ties = pairs - wins - losses
            found = paired_difference([1] * wins + [0] * (losses + ties), [0] * (wins + ties) + [1] * losses)
            chance = (
                comb(pairs, wins) * comb(pairs - wins, losses) * win**wins * loss**losses * (1 - win - loss) ** ties
            )
            covered += chance * (found["low"] <= win - loss <= found["high"])
    assert covered > 0.93


def test_sides_that_always_agree_are_not_called_equal():
    few, many = (paired_difference([0.5] * count, [0.5] * count) for count in (10, 1000))
    assert few["low"] < -0.2 < -0.01 < many["low"] < 0 < many["high"] < 0.01 < 0.2 < few["high"]
