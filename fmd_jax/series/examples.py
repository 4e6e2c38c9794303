"""From a user's series to what the networks learn from: normalised signals, their process, and latents."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from ml_collections import ConfigDict

from fmd_jax.data.series_set import SeriesSet, interpolated
from fmd_jax.series import basis, diffusion, imputation, states, units
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.losses import Examples
from fmd_jax.series.networks import Condition
from fmd_jax.training import devices

_fit_states = devices.program("classes", "windowing", "count", "pca", "aligned")(states.fit)
_encode = devices.program()(basis.encode)


class Signals(NamedTuple):
    """Normalised series without gaps; `known` marks the values that are no stand-ins."""

    x: Float[np.ndarray, "case time channel"]
    known: Bool[np.ndarray, "case time channel"]
    codes: Int[np.ndarray, " case"]
    lengths: Int[np.ndarray, " case"]

    def take(self, rows: np.ndarray) -> "Signals":
        """Some of the cases."""
        return Signals(*(part[rows] for part in self))


def normalised(
    seed: int, series: SeriesSet, codes: Int[np.ndarray, " case"], lengths: Int[np.ndarray, " case"]
) -> tuple[Signals, units.Units, bool]:
    """The signals, their units, and whether they are aligned by position."""
    scale = units.fit(series.values)
    gappy = units.encode(scale, series.values)
    known = ~np.isnan(gappy) | (np.arange(gappy.shape[1]) >= lengths[:, None])[..., None]
    rough = units.fade_padding(interpolated(gappy), lengths)
    aligned = basis.is_aligned(rough, codes)
    return (
        Signals(imputation.stand_ins(seed, np.where(known, rough, np.nan), aligned), known, codes, lengths),
        scale,
        aligned,
    )


def hold_out(rng: np.random.Generator, codes: Int[np.ndarray, " case"], share: float) -> Bool[np.ndarray, " case"]:
    """A stratified `share` of the cases that leaves every class at least two."""
    held = np.zeros(len(codes), bool)
    for code in np.unique(codes):
        members = rng.permutation(np.flatnonzero(codes == code))
        held[members[: max(min(round(share * len(members)), len(members) - 2), 0)]] = True
    return held


def fit_process(seed: int, model: ConfigDict, design: Design, signals: Signals) -> Process:
    """The basis, schedule and states."""
    shape, sizes = signals.x.shape[1:], (design.classes, design.windowing, design.states, model.pca, design.aligned)
    found, paths = jax.device_get(_fit_states(devices.key(seed), signals.x, signals.codes, *sizes))
    if model.whitening:
        fitted = jax.device_get(imputation.fit_basis(signals.x, design.aligned))
        schedule = diffusion.spectral_schedule(fitted.power, model.whitening)
        # The basis holds the mean spectrum already, so the masks keep only how states differ from it.
        occupancy = np.bincount(paths.ravel(), minlength=design.states) / paths.size
        found = found._replace(masks=found.masks / np.tensordot(occupancy, found.masks, 1).astype(np.float32))
    else:
        fitted, schedule = basis.identity(*shape), diffusion.linear_schedule(*shape)
    if not model.masks:
        found = found._replace(masks=np.ones_like(found.masks))
    if not model.markov:
        even = {name: np.full_like(getattr(found, name), 1 / design.states) for name in ("first", "chain", "pooled")}
        found = found._replace(**even)
    return jax.device_get(Process(fitted, schedule, found))


def encoded(design: Design, process: Process, signals: Signals) -> Examples:
    """Latents with their conditions."""
    condition = Condition(signals.codes, states.paths_of(signals.x, process.states, design.windowing), signals.lengths)
    return Examples(
        np.asarray(_encode(process.basis, signals.x)), condition, None if signals.known.all() else signals.known
    )
