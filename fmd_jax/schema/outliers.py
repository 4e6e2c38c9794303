"""Values of series that lie far outside all others: faults of recording, or rare events."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from fmd_jax.data import series_set
from fmd_jax.data.series_set import SeriesSet

LEAST_SERIES = 3
# Far is this many widths of the usual range beyond it.
REACH = 2.0
PerChannel = Float[np.ndarray, " channel"]


class Fences(NamedTuple):
    """Values beyond these are far out."""

    low: PerChannel
    high: PerChannel


def fences(values: Float[np.ndarray, "case time channel"]) -> Fences:
    """Around the range that the extremes of nine series in ten keep to; infinite if that cannot be told."""
    rank = max(LEAST_SERIES, len(values) // 10)
    if len(values) < 2 * rank:
        return Fences(*np.full((2, values.shape[2]), np.inf) * [[-1], [1]])
    low, high = np.sort(np.fmin.reduce(values, 1), 0)[rank - 1], -np.sort(-np.fmax.reduce(values, 1), 0)[rank - 1]
    wide = high > low
    return Fences(
        np.where(wide, low - REACH * (high - low), -np.inf), np.where(wide, high + REACH * (high - low), np.inf)
    )


def strays(series: SeriesSet) -> Bool[np.ndarray, "case time channel"]:
    """Far values that too few series have to learn from, or that are one mark such as -9999.

    Those that are usual within their class are none.
    """
    low, high = fences(series.values)
    far, (_, codes) = (series.values < low) | (series.values > high), series_set.classes_of(series)
    for channel in np.flatnonzero(far.any((0, 1))):
        own, values = far[..., channel], series.values[..., channel]
        own &= (2 * np.bincount(codes, own.any(1)) < np.bincount(codes))[codes, None]
        if own.any(1).sum() >= LEAST_SERIES and np.ptp(values[own]) > 0:
            own[:] = False
    return far


def without_strays(series: SeriesSet) -> SeriesSet:
    """With gaps in their place."""
    found = strays(series)
    return series._replace(values=np.where(found, np.nan, series.values)) if found.any() else series


def moments(values: Float[np.ndarray, "case time channel"]) -> tuple[PerChannel, PerChannel]:
    """The mean and deviation of the values that are not far out, at any scale."""
    low, high = fences(values)
    usual = np.where((values < low) | (values > high), np.nan, values)
    least, most = np.nanmin(usual, (0, 1)), np.nanmax(usual, (0, 1))
    unit = (usual - least) / np.where(most > least, most - least, 1)
    return least + np.nanmean(unit, (0, 1)) * (most - least), np.nanstd(unit, (0, 1)) * (most - least)
