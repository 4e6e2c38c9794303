"""A number as a mode and a position. Modes are point masses, "empty", or intervals found by a Gaussian mixture."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from fmd_jax.schema import rarity

Values = Float[np.ndarray, " row"]
Codes = Int[np.ndarray, " row"]

POINT_MASS_SHARE = 0.05
# Rare values of a short list go to the nearest common one, if they are at most this share.
SNAPPED_SHARE = 0.1
LARGEST_MODE = 0.2
MOST_KNOTS = 96
MOST_COMMON_VALUES = 2000
MIXTURE_SAMPLE = 1500
# The outer modes end this far beyond the data, so that a series fed its own output cannot run away.
MARGIN = 0.2
# The standard logistic has this deviation.
LOGISTIC_SPREAD = np.pi / 3**0.5
# Just under half a step, so that the cells of neighbouring values do not touch.
_HALF = 0.499


def hashed(values: Values, salt: Codes | int = 0) -> Values:
    """Uniform numbers that are equal where both the values and the salts are."""
    mixed = pd.util.hash_array(values.astype(float) + 0.0) + np.asarray(salt).astype(np.uint64)
    return pd.util.hash_array(mixed) / 2.0**64


def _between(low: Values, high: Values, share: Values) -> Values:
    """The position whose rank lies that `share` of the way from one's to the other's."""
    below, above = (
        np.logaddexp(np.log1p(-share) - np.logaddexp(0, sign * low), np.log(share) - np.logaddexp(0, sign * high))
        for sign in (-LOGISTIC_SPREAD, LOGISTIC_SPREAD)
    )
    return (below - above) / LOGISTIC_SPREAD


@dataclasses.dataclass(frozen=True)
class Numeric:
    """Codes count first the intervals between `edges`, then the `masses` (None for empty).

    A position is the value seen through the increasing map `knots` -> `positions`. Values are multiples of
    `step` (0 if they are not), with at most `decimals` decimals. A value that is common has a stretch of
    positions to itself. If `sticky`, a parent's equal values have equal positions, and so count as repeats.
    In some contexts, other `maps` of (context, knots, positions) apply.
    """

    masses: tuple[float | None, ...]
    knots: tuple[float, ...]
    positions: tuple[float, ...]
    edges: tuple[float, ...]
    low: float
    high: float
    step: float
    decimals: int
    sticky: bool = True
    maps: tuple[tuple[int, tuple[float, ...], tuple[float, ...]], ...] = ()

    @property
    def intervals(self) -> int:
        """The number of modes that have a position."""
        return max(len(self.edges) - 1, 0)

    @property
    def size(self) -> int:
        """The number of codes."""
        return self.intervals + len(self.masses)

    @property
    def mass_values(self) -> Values:
        """The value of each code; NaN for empty, and for intervals."""
        return np.array([None] * self.intervals + list(self.masses), float)

    def _through_maps(
        self, x: Values, context: Codes | None, apply: Callable[[Values, Values, Values], Values]
    ) -> Values:
        result = apply(x, np.array(self.knots), np.array(self.positions))
        for key, knots, positions in () if context is None else self.maps:
            rows = context == key
            result[rows] = apply(x[rows], np.array(knots), np.array(positions))
        return result

    def encode(self, values: Values, owner: Codes, context: Codes | None = None) -> tuple[Codes, Values]:
        """Codes and positions. Without intervals a value goes to the nearest mass; -1 is an unknown empty."""
        table = self.mass_values
        if self.intervals:
            # Anywhere among the positions that round to the value: a density cannot be fitted to spikes.
            filled, half = np.nan_to_num(values), _HALF * self.step
            low = self._through_maps(filled - half, context, lambda x, knots, at: np.interp(-x, -knots[::-1], at[::-1]))
            high = self._through_maps(filled + half, context, np.interp)
            noise = hashed(values, owner if self.sticky else np.arange(len(values)))
            noise[high - low < 1e-4] = 0.5  # 32 bits could not keep it inside so narrow a cell.
            position = _between(low, high, 0.02 + 0.96 * noise).astype(np.float32)
            codes = np.searchsorted(np.array(self.edges[1:-1], np.float32), position, "right")
            for code in np.flatnonzero(~np.isnan(table)):
                codes[values == table[code]] = code
        else:
            points = table[~np.isnan(table)]
            position, codes = np.zeros(len(values), np.float32), np.searchsorted((points[1:] + points[:-1]) / 2, values)
        codes[np.isnan(values)] = self.size - 1 if None in self.masses else -1
        return codes, position

    def decode(self, codes: Codes, position: Values, context: Codes | None = None) -> Values:
        """The inverse of `encode`, within the bounds and on the real grid."""
        if not self.intervals:
            return self.mass_values[codes]
        values = self._through_maps(position, context, lambda x, knots, at: np.interp(x, at, knots))
        if self.step:
            values = np.round(np.rint(values / self.step) * self.step, self.decimals) + 0.0
        values = np.clip(values, self.low, self.high)
        return np.where(codes < self.intervals, values, self.mass_values[codes]) if self.masses else values


def _grid(distinct: Values, precision: float) -> tuple[float, int]:
    for decimals in range(9):
        scaled = distinct * 10.0**decimals
        if np.abs(scaled).max() > 0.01 / precision and decimals:
            break
        if (np.abs(scaled - np.rint(scaled)) <= 4 * precision * np.abs(scaled)).all():
            return float(
                np.gcd.reduce(np.rint(scaled).astype(np.int64)) if np.abs(scaled).max() < 2**62 else 1
            ) / 10**decimals, decimals
    return 0.0, 0


def _mode_boundaries(values: Values, modes: int, rng: np.random.Generator) -> Values:
    """Where the most probable component of a variational Gaussian mixture changes."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import BayesianGaussianMixture

    some = np.sort(rng.choice(values, min(len(values), MIXTURE_SAMPLE), replace=False))
    count = min(modes, len(some) // 15, len(np.unique(some)))
    if count < 2:
        return np.empty(0)
    # Tamed, a long tail does not take all the components.
    tamed = np.arcsinh((some - np.median(some)) / (np.subtract(*np.percentile(some, [90, 10])) or some.std()))[:, None]
    mixture = BayesianGaussianMixture(
        n_components=count,
        covariance_type="spherical",
        mean_precision_prior=0.01,
        max_iter=30,
        init_params="k-means++",
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        changes = np.flatnonzero(np.diff(mixture.fit_predict(tamed))) + 1
    # Of boundaries too close together, the one in the widest gap stays.
    kept = [0, len(some)]
    for change in changes[np.argsort(some[changes - 1] - some[changes])]:
        if len(kept) <= modes and np.abs(change - np.array(kept)).min() >= max(len(some) // 50, 3):
            kept.append(change)
    changes = np.array(sorted(kept)[1:-1], int)
    return (some[changes - 1] + some[changes]) / 2


def _rank_map(values: Values, owner: Codes, least: int, low: float, high: float) -> tuple[Values, Values]:
    """Blurred quantiles and their logistic scores: dense in the tails, and on both sides of any wide empty stretch."""
    order = np.argsort(values)
    ordered, count, reach = values[order].clip(low, high), len(values), np.log(2 * len(values) - 1)
    places = count / (1 + np.exp(-np.linspace(-reach, reach, min(count // 2 + 2, MOST_KNOTS)))) - 0.5
    # So far apart, no two knots come from the same few values.
    places = np.unique(np.rint(places / least).astype(int) * least).clip(0, count - 1)
    gaps, shores = np.diff(ordered), []
    for a, b in itertools.pairwise(places):
        if b - a > 4 and gaps[a:b].max() > (ordered[b] - ordered[a]) / 2:
            shores += [a + gaps[a:b].argmax(), a + gaps[a:b].argmax() + 1]
    places = np.unique([*places, *shores])
    knots = np.maximum.accumulate(rarity.blurred(ordered, owner[order], places, least))
    inner = (ordered[places] > low) & (ordered[places] < high) & (places > 0) & (places < count - 1)
    knots, first = np.unique([low, high, *knots[inner]], return_index=True)
    places = np.array([0, count - 1, *places[inner]])[first]
    return knots, np.log((places + 0.5) / (count - places - 0.5)) / LOGISTIC_SPREAD


def with_common_values(
    values: Values, smooth: Values, owner: Codes, least: int, low: float, high: float, step: float
) -> tuple[Values, Values]:
    """A `_rank_map` in which list prices and round amounts keep their own shares."""
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    common = (
        (rarity.holders(codes, owner, len(distinct)) >= least) & (counts >= 3) & (distinct >= low) & (distinct <= high)
    )
    common[np.argsort(-counts * common, kind="stable")[MOST_COMMON_VALUES:]] = False
    other, bounds = ~common[codes], (low - step / 2, high + step / 2)
    if not common.any():
        return _rank_map(smooth, owner, least, *bounds)
    knots, below = np.empty(0), np.empty(0)
    if len(np.unique(owner[other])) >= max(least, 2):
        knots, positions = _rank_map(smooth[other], owner[other], least, *bounds)
        below = (other.sum() / (1 + np.exp(-LOGISTIC_SPREAD * positions)) - 0.5) * other.sum() / (other.sum() - 1)
    points, piled = distinct[common], np.append(0, counts[common].cumsum())
    apart = np.searchsorted(points, knots - step / 2) == np.searchsorted(points, knots + step / 2, "right")
    places = np.concatenate([points - _HALF * step, points + _HALF * step, knots[apart]])
    ranks = np.concatenate([piled[:-1], piled[1:], piled[np.searchsorted(points, knots[apart])]]).astype(float)
    ranks += np.interp(places, knots, below) if len(knots) else 0
    order = np.lexsort((ranks, places))
    ranks = np.maximum.accumulate(ranks[order]).clip(0)
    return places[order], np.log((ranks + 0.5) / (ranks[-1] - ranks + 0.5)) / LOGISTIC_SPREAD


def _is_sticky(codes: Codes, owner: Codes) -> bool:
    """Whether a parent's value comes again much more often than the values next to it do."""
    lags = range(1, min(9, len(codes)))
    apart = [np.abs(codes[lag:] - codes[:-lag])[owner[lag:] == owner[:-lag]] for lag in lags]
    ties, near = (np.array([(steps == distance).sum() for steps in apart]) for distance in (0, 1))
    return bool((ties > 2 * near + 5).any())


def _split_large_modes(edges: Values, positions: Values) -> Values:
    """More edges, so that no mode holds much of the data: modes are all that can shape a law beyond a logistic."""
    most, modes = max(LARGEST_MODE * len(positions), 20), np.searchsorted(edges, positions)
    groups = [positions[modes == mode] for mode in np.unique(modes)]
    splits = [np.quantile(group, np.linspace(0, 1, int(np.ceil(len(group) / most)) + 1)[1:-1]) for group in groups]
    return np.unique(np.concatenate([edges, *splits]).round(4))


def on_grid(low: float, high: float, step: float, decimals: int) -> tuple[float, float]:
    """Bounds moved inwards onto the multiples of `step`; the one nearest their middle if none lies between."""
    if not step:
        return (float(low), float(high)) if low < high else (float(low + high) / 2,) * 2
    inner = np.ceil(low / step - 0.02), np.floor(high / step + 0.02)
    first, last = inner if inner[0] <= inner[1] else (np.rint((low + high) / 2 / step),) * 2
    return float(round(first * step, decimals)), float(round(last * step, decimals))


def only_masses(masses: Values, empty: tuple[None, ...]) -> Numeric:
    """A short list of values."""
    return Numeric((*np.unique(masses).tolist(), *empty), (), (), (), 0.0, 0.0, 0.0, 0)


def fit(
    values: Values,
    owner: Codes,
    least: int,
    modes: int,
    ranks: bool,
    rng: np.random.Generator,
    precision: float = 2.0**-52,
) -> Numeric:
    """With `ranks`, positions are logistic scores of ranks, which keeps any marginal; else standardised values.

    Every figure that is kept comes from at least `least` parents; `owner` is each row's.
    """
    empty, owner, present = (None,) * bool(np.isnan(values).any()), owner[~np.isnan(values)], values[~np.isnan(values)]
    distinct, codes, counts = np.unique(present, return_inverse=True, return_counts=True)
    common = rarity.holders(codes, owner, len(distinct)) >= least
    if len(distinct) <= np.clip(len(present) // 4, 2, 24) and counts[~common].sum() <= SNAPPED_SHARE * len(present):
        return only_masses(distinct[common], empty)
    piled = (counts >= max(POINT_MASS_SHARE * len(present), 5)) | ((distinct == 0) & (counts > 3 * np.median(counts)))
    piled &= common
    rest, owner, (step, decimals) = present[~piled[codes]], owner[~piled[codes]], _grid(distinct, precision)
    if piled.any() and (len(np.unique(owner)) < least or (~piled).sum() < 2):
        return only_masses(distinct[common], empty)
    low, high = on_grid(*rarity.bounds(rest, owner, least), step, decimals)
    if low == high:
        return only_masses(np.append(distinct[common], low), empty)
    # Spread over their rounding cells, tied values get their right share of the ranks.
    smooth = rest + step * rng.uniform(-0.5, 0.5, len(rest))
    if ranks:
        knots, positions = with_common_values(rest, smooth, owner, least, low, high, step)
    else:
        knots = np.array([low, high])
        positions = (knots - rest.clip(low, high).mean()) / rest.clip(low, high).std()
    smooth = smooth.clip(knots[0], knots[-1])
    inner = np.unique(np.interp(_mode_boundaries(smooth, modes, rng), knots, positions).round(4))
    if ranks:
        inner = _split_large_modes(inner, np.interp(smooth, knots, positions))
    edges = (positions[0] - MARGIN, *inner.tolist(), positions[-1] + MARGIN)
    masses = (*distinct[piled].tolist(), *empty)
    return Numeric(
        masses,
        tuple(knots.tolist()),
        tuple(positions.tolist()),
        tuple(map(float, edges)),
        low,
        high,
        step,
        decimals,
        _is_sticky(codes[~piled[codes]], owner),
    )
