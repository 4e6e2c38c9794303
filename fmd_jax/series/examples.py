"""From a user's series to what the networks learn from: normalised signals, their process, and latents."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from ml_collections import ConfigDict

from fmd_jax.data.series_set import SeriesSet, inside, interpolated
from fmd_jax.series import basis, chains, covariates, diffusion, generator, imputation, regimes, states, units
from fmd_jax.series.covariates import Covariates
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.losses import Examples
from fmd_jax.series.networks import Condition
from fmd_jax.series.states import Windowing
from fmd_jax.training import devices

PAPERS_STATES = 8
BLOCKS = 4
_fit_states = devices.program("classes", "windowing", "count", "pca", "aligned")(states.fit)


class Signals(NamedTuple):
    """Normalised series without gaps; `known` marks the values that are no stand-ins."""

    x: Float[np.ndarray, "case time channel"]
    known: Bool[np.ndarray, "case time channel"]
    codes: Int[np.ndarray, " case"]
    lengths: Int[np.ndarray, " case"]
    covariates: Covariates | None = None

    @property
    def measured(self) -> Bool[np.ndarray, "case time channel"]:
        """The values that are neither stand-ins nor padding."""
        return self.known & inside(self.lengths, self.x.shape[1])

    def take(self, rows: np.ndarray) -> "Signals":
        """Some of the cases."""
        return jax.tree.map(lambda part: part[rows], self)


def normalised(
    seed: int, series: SeriesSet, codes: Int[np.ndarray, " case"], lengths: Int[np.ndarray, " case"]
) -> tuple[Signals, units.Units, bool]:
    """The signals, their units, and whether they are aligned by position."""
    scale = units.fit(series.values)
    gappy = units.encode(scale, series.values)
    known = ~np.isnan(gappy) | ~inside(lengths, gappy.shape[1])
    rough = units.fade_padding(interpolated(gappy), lengths)
    aligned = basis.is_aligned(rough, codes)
    return (
        Signals(imputation.stand_ins(seed, np.where(known, rough, np.nan), aligned), known, codes, lengths),
        scale,
        aligned,
    )


def hold_out(
    rng: np.random.Generator, codes: Int[np.ndarray, " case"], share: float, overlap: int = 0
) -> tuple[Bool[np.ndarray, " case"], Bool[np.ndarray, " case"]]:
    """The cases to hold out, and those to train on: a stratified `share` that leaves every class at least two.

    Windows that `overlap` so many neighbours on each side are held out in blocks, and those neighbours are left out.
    """
    held = np.zeros(len(codes), bool)
    if overlap and share:
        held = np.arange(len(codes)) * BLOCKS / len(codes) % 1 >= 1 - share
        near = np.convolve(held, np.ones(2 * overlap + 1))[overlap:-overlap] > 0
        # A class that lies wholly in such blocks must still be learnt.
        lost = ~np.isin(codes, codes[~near])
        return held & ~lost, ~near | lost
    for code in np.unique(codes):
        members = rng.permutation(np.flatnonzero(codes == code))
        held[members[: max(min(round(share * len(members)), len(members) - 2), 0)]] = True
    return held, ~held


def _given_windowing(model: ConfigDict, length: int) -> Windowing | None:
    window = min(model.window or 2 * model.hop, length)
    return Windowing(window, min(model.hop or max(window // 2, 1), window), max(model.fft, window)) if window else None


def _papers_process(
    seed: int, model: ConfigDict, signals: Signals, classes: int, aligned: bool
) -> tuple[Process, Windowing]:
    """The signal itself, one linear schedule, and k-means states whose masks, of at most 1, colour the noise."""
    shape = signals.x.shape[1:]
    windowing = _given_windowing(model, shape[0]) or regimes.windowings(shape[0])[-1]
    sizes = classes, windowing, model.states or PAPERS_STATES, model.pca, aligned
    found, _ = jax.device_get(_fit_states(devices.key(seed), signals.x, signals.codes, *sizes))
    found = found._replace(masks=(found.masks / found.masks.max(1, keepdims=True)) ** model.masks)
    return Process(basis.identity(*shape), diffusion.linear_schedule(*shape), found), windowing


def _whitened_process(
    seed: int, model: ConfigDict, signals: Signals, classes: int, aligned: bool
) -> tuple[Process, Windowing]:
    """States by likelihood, and the spectrum that remains once their masks are divided out."""
    flat, measured = basis.fit(signals.x, aligned), signals.measured
    x, given = basis.components(flat, signals.x), _given_windowing(model, signals.x.shape[1])
    # A chain knows nothing of covariates, so its states would contradict them.
    count = model.states or int(signals.covariates is not None)
    found, windowing = regimes.fit(np.random.default_rng(seed), x, measured, aligned, given, count)
    paths, inside = found.paths(x, windowing, measured), regimes.known_shares(measured, windowing) > 0
    chain = chains.fit(paths, inside, signals.codes, (classes, len(found.masks)), aligned)
    found = found._replace(chain=chain._replace(pooled=found.chain.pooled), masks=found.masks**model.masks)
    power = basis.power_of(found.scaled(basis.dct(x), paths, windowing, -0.5))
    return Process(flat._replace(power=power), diffusion.spectral_schedule(power, model.whitening), found), windowing


def conditions(
    process: Process, windowing: Windowing, signals: Signals, rng: np.random.Generator | None = None
) -> Condition:
    """With the states that the measured values show; with `rng`, drawn where those leave doubt."""
    process = jax.device_get(process)
    rest = generator.unexplained(process, signals.x, signals.covariates)
    paths = process.states.paths(rest, windowing, signals.measured, rng)
    return Condition(signals.codes, paths, signals.lengths, None, signals.covariates)


def fit_process(
    seed: int, model: ConfigDict, signals: Signals, classes: int, aligned: bool
) -> tuple[Process, Windowing]:
    """The basis, schedule and states, and the windows that those are of."""
    effects, rest = None, signals
    if signals.covariates is not None:
        effects = covariates.effects(signals.x, signals.covariates)
        rest = signals._replace(x=signals.x - signals.covariates @ effects)
    process, windowing = (_whitened_process if model.whitening else _papers_process)(
        seed, model, rest, classes, aligned
    )
    process = process._replace(effects=effects)
    if not model.markov:
        chain = chains.without_order(process.states.chain, conditions(process, windowing, signals).path, signals.codes)
        process = process._replace(states=process.states._replace(chain=chain))
    return process, windowing


def encoded(design: Design, process: Process, signals: Signals) -> Examples:
    """Latents with their conditions."""
    condition = conditions(process, design.windowing, signals)
    clean = generator.encode(design, process, signals.x, condition)
    return Examples(clean, condition, None if signals.known.all() else signals.known)
