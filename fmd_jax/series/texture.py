"""What a network never gets exactly: flat stretches, and the grid that values lie on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from fmd_jax.schema import grid as grids
from fmd_jax.series.units import PerChannel, Values

LEAST_LEVELS = 8


class Texture(NamedTuple):
    """Values are `origin` plus a multiple of `lattice`, as a converter's are, and written to a multiple of `step`.

    Two or more changes in a row that are all under `calm` are a flat stretch. 0 switches each of the three off.
    """

    step: PerChannel
    lattice: PerChannel
    origin: PerChannel
    calm: PerChannel


def _lattice(values: Float[np.ndarray, " value"], step: float) -> tuple[float, float]:
    """The spacing and origin of evenly spaced levels, if most of the values recur and they are coarser than `step`."""
    levels = np.unique(values)
    if not LEAST_LEVELS <= len(levels) <= len(values) / 2:
        return 0.0, 0.0
    gaps = np.diff(levels)
    usual = np.quantile(gaps, 0.25, method="lower")
    places = np.append(0, np.rint(gaps / gaps[np.abs(gaps / usual - 1) < 0.4].mean()).cumsum())
    spacing, origin = np.polyfit(places, levels - levels[0], 1)
    fits = np.abs((values - levels[0] - origin + spacing / 2) % spacing - spacing / 2) <= min(
        0.2 * spacing, step + 1e-3 * spacing
    )
    return (spacing, (origin + levels[0]) % spacing) if spacing > 1.5 * step and fits.mean() > 0.99 else (0.0, 0.0)


def _step(values: Float[np.ndarray, " value"]) -> float:
    """`resolution` forgives the noise of 32 bits, which on a high level may be all that varies."""
    step = grids.resolution(values[:: len(values) // 5000 | 1])
    return step if step and np.abs(np.rint(values / step) * step - values).max() <= 2e-4 * np.ptp(values) else 0.0


def fit(values: Values) -> Texture:
    """Without flat stretches, which `calibrated` adds once there are samples."""
    channels = [own[~np.isnan(own)] for own in np.moveaxis(values, 2, 0)]
    some = [own[:: len(own) // 100_000 | 1] for own in channels]
    step = np.array([_step(own) for own in some])
    lattice, origin = np.array([_lattice(*pair) for pair in zip(some, step, strict=True)]).T
    return Texture(step, lattice, origin, 0 * step)


def _flat(values: Values, calm: PerChannel | float) -> Bool[np.ndarray, "case time channel"]:
    """The steps that repeat the one before, within a flat stretch."""
    still = np.pad(np.abs(np.diff(values, axis=1)) < calm, ((0, 0), (2, 1), (0, 0)))
    return still[:, 1:-1] & (still[:, :-2] | still[:, 2:])


def applied(
    texture: Texture, values: Values, low: PerChannel | float = -np.inf, high: PerChannel | float = np.inf
) -> Values:
    """With each flat stretch at the value in its middle, and on the grid between `low` and `high`."""
    if texture.calm.any():
        rows, opens = values.transpose(0, 2, 1), ~_flat(values, texture.calm).transpose(0, 2, 1).ravel()
        starts = np.flatnonzero(opens)
        middles = (starts + np.append(starts[1:], rows.size)) // 2
        values = rows.ravel()[middles][np.cumsum(opens) - 1].reshape(rows.shape).transpose(0, 2, 1)
    coarsest = np.maximum(texture.lattice, texture.step)
    if not coarsest.any():
        return values
    rounded = _on_grid(texture, values)
    inward = (rounded < low - coarsest / 100) * 1.0 - (rounded > high + coarsest / 100)
    return _on_grid(texture, rounded + inward * coarsest) if inward.any() else rounded


def _on_grid(texture: Texture, values: Values) -> Values:
    if (on := texture.lattice > 0).any():
        snapped = (
            texture.origin + np.rint((values - texture.origin) / np.where(on, texture.lattice, 1)) * texture.lattice
        )
        values = np.where(on, snapped, values)
    if (on := texture.step > 0).any():
        scale = np.rint(1 / np.where(on, texture.step, 1))
        values = np.where(on, np.rint(values * scale) / scale + 0.0, values)
    return values


def flat_shares(values: Values) -> PerChannel:
    """Of the steps that lie in exactly flat stretches."""
    return _flat(values, 1e-300).sum((0, 1)) / np.maximum((~np.isnan(values)).sum((0, 1)), 1)


def calibrated(texture: Texture, samples: Values, wanted: PerChannel) -> Texture:
    """With the least `calm` that gives `samples` the `wanted` flat shares."""
    low, high = (
        np.zeros_like(wanted),
        np.nan_to_num(np.fmax.reduce(np.abs(np.diff(samples, axis=1)), (0, 1), initial=0)),
    )
    high *= flat_shares(applied(texture, samples)) < wanted
    for _ in range(14):
        middle = np.sqrt(np.maximum(low, 1e-6 * high) * high)
        short = flat_shares(applied(texture._replace(calm=middle), samples)) < wanted
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return texture._replace(calm=high)
