"""What series are generated from besides their class: covariates, and a numeric target, which is one more of them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from fmd_jax.data.series_set import SeriesSet
from fmd_jax.errors import InputError
from fmd_jax.schema import grid as grids
from fmd_jax.schema import outliers, rarity

Covariates = Float[np.ndarray, "case #time covariate"]
QUANTILES = 33


class Scale(NamedTuple):
    """Of the covariates and then the target. `quantiles` is empty if there is none; it is rounded to `step`."""

    centre: Float[np.ndarray, " covariate"]
    spread: Float[np.ndarray, " covariate"]
    by_step: np.ndarray
    quantiles: Float[np.ndarray, " quantile"]
    step: np.ndarray

    @property
    def own(self) -> int:
        """The number of covariates, without the target."""
        return len(self.centre) - bool(len(self.quantiles))


def _joined(series: SeriesSet) -> Covariates:
    given = np.empty((len(series.values), 1, 0)) if series.covariates is None else series.covariates
    if series.targets is None:
        return given
    return np.concatenate([given, np.broadcast_to(series.targets[:, None, None], (*given.shape[:2], 1))], 2)


def fit(series: SeriesSet) -> Scale:
    """Each quantile is a mean over three series."""
    joined, quantiles, step = _joined(series), np.empty(0), 0.0
    if series.targets is not None:
        count, step = len(series.targets), grids.resolution(series.targets)
        ordered, places = np.sort(series.targets), np.rint(np.linspace(0, count - 1, QUANTILES)).astype(int)
        quantiles = rarity.blurred(ordered, np.arange(count), places, outliers.LEAST_SERIES)
        low, high = sorted(rarity.bounds(ordered, np.arange(count), outliers.LEAST_SERIES))
        quantiles = np.sort(quantiles).clip(low, high)
    spread = joined.std((0, 1))
    return Scale(
        joined.mean((0, 1)), np.where(spread > 0, spread, 1), np.array(joined.shape[1] > 1), quantiles, np.array(step)
    )


def encode(scale: Scale, series: SeriesSet, steps: int) -> Covariates | None:
    """Normalised, and held level up to `steps`; None for a model without any."""
    own = 0 if series.covariates is None else series.covariates.shape[2]
    if own != scale.own:
        raise InputError(f"the model was fitted with {scale.own} covariate(s), and {own} are given; pass covariates=")
    if (series.targets is not None) != bool(len(scale.quantiles)):
        raise InputError(
            "the model was fitted with numeric targets; give them"
            if len(scale.quantiles)
            else "the model was fitted without numeric targets"
        )
    if not len(scale.centre):
        return None
    found = ((_joined(series) - scale.centre) / scale.spread).astype(np.float32)
    if found.shape[1] > 1 and not scale.by_step:
        raise InputError("the model was fitted with covariates for whole series; give (cases, k)")
    return np.pad(found, ((0, 0), (0, max(steps - found.shape[1], 0)), (0, 0)), "edge") if scale.by_step else found


def draw_targets(rng: np.random.Generator, scale: Scale, count: int) -> Float[np.ndarray, " case"]:
    """With the law and the rounding of the real ones."""
    targets = np.interp(rng.random(count), np.linspace(0, 1, len(scale.quantiles)), scale.quantiles)
    return targets.round(round(-np.log10(scale.step))) if scale.step else targets


def effects(
    x: Float[np.ndarray, "case time channel"], covariates: Covariates
) -> Float[np.ndarray, "covariate channel"]:
    """Ridge regression of the signal on them."""
    rows = covariates.reshape(-1, covariates.shape[2]).astype(float)
    values = (x if covariates.shape[1] > 1 else x.mean(1)).reshape(len(rows), -1)
    return np.linalg.solve(rows.T @ rows + np.eye(rows.shape[1]), rows.T @ values).astype(np.float32)
