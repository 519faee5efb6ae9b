"""How sure a difference between two sides is."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean, pstdev
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)


class Difference(NamedTuple):
    """A mean difference, and its 95% confidence interval."""

    change: float
    low: float
    high: float

    @property
    def verdict(self) -> str | None:
        """`better` or `worse`, or None if the interval includes no change."""
        return "better" if self.low > 0 else "worse" if self.high < 0 else None


def paired_difference(scores: Sequence[float], baseline: Sequence[float]) -> Difference:
    """For two sides' scores, from 0 to 1, on the same cases.

    The interval is the normal one, after one win and one loss are added to the differences. Without those, a few
    cases that all fall alike would give an interval of no width.
    """
    differences = [score - base for score, base in zip(scores, baseline, strict=True)]
    padded = [*differences, 1.0, -1.0]
    change, centre, margin = fmean(differences), fmean(padded), _Z * pstdev(padded) / sqrt(len(padded))
    return Difference(change, max(min(centre - margin, change), -1), min(max(centre + margin, change), 1))
