"""Making the spread of filled-in values honest, by a trial on the values that are known.

A network is surer of itself than new series bear out, and by how much differs from one kind of gap to another.
"""

import numpy as np
import scipy.special
from jaxtyping import Bool, Float

Mask = Bool[np.ndarray, "case time channel"]
Draws = Float[np.ndarray, "draw case time channel"]
LEAST_DRAWS, MOST_DRAWS = 5, 32
TRIED_SERIES = 64
LEAST_VALUES = 30
COVERAGE = 0.9


def trial_gaps(gaps: Mask, known: Mask) -> Mask:
    """Known values in the shape of other series' `gaps`.

    Where those are mostly unknown here too, they are shifted in time or, for a whole channel, to another one.
    """
    length, channels = gaps.shape[1:]
    shifts = np.resize(np.arange(1, 6) * length // 6, len(gaps))
    moved = np.take_along_axis(gaps, (np.arange(length) + shifts[:, None])[..., None] % length, 1)
    whole = gaps.any(1, keepdims=True) & ~known.any(1, keepdims=True)
    others = (np.arange(channels) + 1 + np.arange(len(gaps))[:, None] % max(channels - 1, 1)) % channels
    shifted, same = known & (moved | np.take_along_axis(whole, others[:, None], 2)), known & gaps
    return np.where(2 * same.sum((1, 2), keepdims=True) > gaps.sum((1, 2), keepdims=True), same, shifted)


def factor(draws: Draws, truth: Float[np.ndarray, "case time channel"], hidden: Mask, count: int) -> float:
    """By how much `count` such draws must be widened for their 90% range to cover 90% of the `hidden` truth."""
    if hidden.sum() < LEAST_VALUES:
        return 1.0
    tried = draws[:, hidden]
    mean, (low, high) = tried.mean(0), np.quantile(tried, [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2], 0)
    error = truth[hidden] - mean
    needed = np.quantile(np.abs(error) / np.maximum(np.where(error > 0, high - mean, mean - low), 1e-9), COVERAGE)
    # The range of few draws is narrower than that of many.
    reach = [scipy.special.ndtri((0.625 + (n - 1) * (1 + COVERAGE) / 2) / (n + 0.25)) for n in (len(draws), count)]
    return float(np.clip(needed * reach[0] / reach[1], 0.5, 10))


def widened(draws: Draws, by: float) -> Draws:
    """About their mean."""
    return draws.mean(0) + by * (draws - draws.mean(0))
