"""Between the user's units and the normalised signal, keeping what the data plainly obeys."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from fmd_jax.schema import outliers

Values = Float[np.ndarray, "case time channel"]
PerChannel = Float[np.ndarray, " channel"]

# A bound that this share of the values sits on is a floor or a ceiling, not chance.
PILE_SHARE = 0.02
# Such values are learnt this many deviations beyond the bound, so that clipping gives the pile back.
PILE_MARGIN = 0.25
# The decay of the filler that follows a short series, in steps.
PADDING_DECAY = 8.0
EXPONENTS = (1.0, 0.5, 0.0)
# In nats a step.
LEAST_WARP_GAIN = 0.02


class Units(NamedTuple):
    """`divisor` is -1 unless every series has mean 0 and deviation 1, when it is that deviation's ddof.

    Beyond `reach` deviations the signal grows only with the logarithm, up to `furthest`, so that rare spikes do not
    drown all else. Where noise grows with the level, the signal is the root or the logarithm: `exponent` 1/2 or 0.
    """

    centre: PerChannel
    spread: PerChannel
    low: PerChannel
    high: PerChannel
    whole: Bool[np.ndarray, " channel"]
    divisor: np.ndarray
    reach: PerChannel
    furthest: PerChannel
    exponent: PerChannel
    pivot: PerChannel


def _standardised(values: Values, ddof: int) -> Values:
    known = ~np.isnan(values)
    count = known.sum(1, keepdims=True)
    centred = values - values.sum(1, keepdims=True, where=known) / np.maximum(count, 1)
    variance = (centred**2).sum(1, keepdims=True, where=known) / np.maximum(count - ddof, 1)
    return centred / np.sqrt(np.maximum(variance, 1e-30))


def _divisor(values: Values) -> int:
    if not 0.5 < np.nanmax(np.abs(values)) < 1e6:
        return -1
    errors = [np.nanmax(np.abs(_standardised(values, ddof) - values)) for ddof in (0, 1)]
    return int(np.argmin(errors)) if min(errors) < 2e-3 else -1


def _floor(values: Values) -> PerChannel:
    """A pile, or else for positive data a power of two well under it: the least value is one series' own."""
    least = np.nanmin(values, (0, 1))
    hits = values == least
    piled = hits.sum((0, 1)) >= np.maximum(PILE_SHARE * (~np.isnan(values)).sum((0, 1)), values.shape[1] + 3)
    piled &= hits.any(1).sum(0) >= min(outliers.LEAST_SERIES, len(values))
    return np.where(piled, least, np.where(least >= 0, np.ldexp(np.sign(least), np.frexp(least)[1] - 2), -np.inf))


def _warped(values: Values, exponent: PerChannel, pivot: PerChannel) -> Values:
    """Box and Cox's transform, with a slope of 1 at the pivot."""
    if (exponent == 1).all():
        return values
    ratio = np.maximum(values / pivot, 1e-12)
    return np.where(exponent == 1, values, pivot * np.where(exponent == 0, np.log(ratio), 2 * np.sqrt(ratio)))


def _unwarped(values: Values, exponent: PerChannel, pivot: PerChannel) -> Values:
    if (exponent == 1).all():
        return values
    ratio = (values / pivot).clip(-80, 1e15)
    return np.where(
        exponent == 1, values, pivot * np.where(exponent == 0, np.exp(ratio.clip(max=80)), (ratio.clip(0) / 2) ** 2)
    )


def _warp(values: Values) -> tuple[PerChannel, PerChannel]:
    """For each positive channel the exponent under which its steps are likeliest, taken as Laplace; and a pivot."""
    (exponent, pivot), fences = np.ones((2, values.shape[2])), outliers.fences(values)
    for i in np.flatnonzero(np.nanmin(values, (0, 1)) > 0):
        own = values[:: max(values[..., 0].size // 200_000, 1), :, i]
        own = np.where(own > fences.high[i], np.nan, own)  # A spike is a large step to a high level, but no noise.
        steps = np.diff(own, axis=1)
        if (moves := np.abs(steps) > 0).sum() < 100:
            continue
        levels = np.log((own[:, 1:] + own[:, :-1])[moves] / 2)
        pivot[i] = 2 ** np.rint(levels.mean() / np.log(2))
        misfits = [
            np.log(np.mean(np.abs(steps[moves]) * np.exp((x - 1) * (levels - levels.mean())))) for x in EXPONENTS
        ]
        exponent[i] = EXPONENTS[np.argmin(misfits)] if misfits[0] - min(misfits) > LEAST_WARP_GAIN else 1
    return exponent, pivot


def fit(values: Values) -> Units:
    """Per channel, over the whole set."""
    whole = ((values == np.rint(values)) | np.isnan(values)).all((0, 1))
    low, high = _floor(values), -_floor(-values)
    low, high = np.where(whole, np.ceil(low), low), np.where(whole, np.floor(high), high)
    divisor, warp = np.array(-1 if whole.any() else _divisor(values)), _warp(values)
    values = _warped(values, *warp)
    (centre, spread), fences = outliers.moments(values), outliers.fences(values)
    spiky, unit = ((values < fences.low) | (values > fences.high)).any((0, 1)), np.where(spread > 0, spread, 1)
    reach = np.where(spiky, np.ceil((fences.high - fences.low) / (1 + 2 * outliers.REACH) / unit), np.inf)
    furthest = np.where(spiky, np.ldexp(1.0, np.frexp(np.nanmax(np.abs(values - centre), (0, 1)) / unit)[1]), np.inf)
    return Units(centre, spread, low, high, whole, divisor, reach, furthest, *warp)


def encode(units: Units, values: Values) -> Float[np.ndarray, "case time channel"]:
    """The normalised signal, with NaN where `values` has it."""
    signal = (_warped(values, units.exponent, units.pivot) - units.centre) / np.where(units.spread > 0, units.spread, 1)
    if np.isfinite(units.reach).any():
        inner = signal.clip(-units.reach, units.reach)
        signal = inner + np.arcsinh(signal - inner)
    return (signal + PILE_MARGIN * ((values == units.high) * 1.0 - (values == units.low))).astype(np.float32)


def decode(units: Units, signal: Values, whole_series: bool = True) -> Values:
    """The inverse of `encode`. Series are standardised like the training ones if `whole_series`."""
    if np.isfinite(units.reach).any():
        inner = signal.clip(-units.reach, units.reach)
        signal = (inner + np.sinh((signal - inner).clip(-700, 700))).clip(-units.furthest, units.furthest)
    values = _unwarped(signal * units.spread + units.centre, units.exponent, units.pivot)
    if whole_series and units.divisor >= 0:
        values = _standardised(values, int(units.divisor))
    if units.whole.any():
        values = np.where(units.whole, np.rint(values) + 0.0, values)
    return np.clip(values, units.low, units.high, out=values)


def fade_padding(signal: Values, lengths: np.ndarray) -> Values:
    """Let each series decay to zero after its end: a filler that is easy to learn and has no jump."""
    beyond = (np.arange(signal.shape[1]) - lengths[:, None] + 1)[..., None]
    last = signal[np.arange(len(signal)), lengths - 1][:, None]
    return np.where(beyond > 0, last * np.exp(-np.maximum(beyond, 0) / PADDING_DECAY), signal).astype(np.float32)
