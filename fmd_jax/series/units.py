"""Between the user's units and the normalised signal, keeping what the data plainly obeys."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

Values = Float[np.ndarray, "case time channel"]
PerChannel = Float[np.ndarray, " channel"]

# A bound that this share of the values sits on is a floor or a ceiling, not chance.
PILE_SHARE = 0.02
# Such values are learnt this many deviations beyond the bound, so that clipping gives the pile back.
PILE_MARGIN = 0.25
# The decay of the filler that follows a short series, in steps.
PADDING_DECAY = 8.0


class Units(NamedTuple):
    """`divisor` is -1 unless every series has mean 0 and deviation 1, when it is that deviation's ddof."""

    centre: PerChannel
    spread: PerChannel
    low: PerChannel
    high: PerChannel
    whole: Bool[np.ndarray, " channel"]
    divisor: np.ndarray


def _standardised(values: Values, ddof: int) -> Values:
    known = ~np.isnan(values)
    count = known.sum(1, keepdims=True)
    centred = values - values.sum(1, keepdims=True, where=known) / np.maximum(count, 1)
    variance = (centred**2).sum(1, keepdims=True, where=known) / np.maximum(count - ddof, 1)
    return centred / np.sqrt(np.maximum(variance, 1e-30))


def _floor(values: Values) -> PerChannel:
    least = np.nanmin(values, (0, 1))
    hits = (values == least).sum((0, 1))
    piled = (hits >= PILE_SHARE * (~np.isnan(values)).sum((0, 1))) & (hits > values.shape[1] + 2)
    return np.where(piled, least, np.where(least >= 0, least / 2, -np.inf))


def fit(values: Values) -> Units:
    """Per channel, over the whole set."""
    whole = ((values == np.rint(values)) | np.isnan(values)).all((0, 1))
    low, high = _floor(values), -_floor(-values)
    low, high = np.where(whole, np.ceil(low), low), np.where(whole, np.floor(high), high)
    least, constant = np.nanmin(values, (0, 1)), np.nanmin(values, (0, 1)) == np.nanmax(values, (0, 1))
    centre, spread = np.where(constant, least, np.nanmean(values, (0, 1))), np.nanstd(values, (0, 1)) * ~constant
    errors = [np.nanmax(np.abs(_standardised(values, ddof) - values)) for ddof in (0, 1)]
    divisor = np.argmin(errors) if min(errors) < 2e-3 and not whole.any() else -1
    return Units(centre, spread, low, high, whole, np.array(divisor))


def encode(units: Units, values: Values) -> Float[np.ndarray, "case time channel"]:
    """The normalised signal, with NaN where `values` has it."""
    margin = PILE_MARGIN * ((values == units.high) * 1.0 - (values == units.low))
    return ((values - units.centre) / np.where(units.spread > 0, units.spread, 1) + margin).astype(np.float32)


def decode(units: Units, signal: Values, whole_series: bool = True) -> Values:
    """The inverse of `encode`. Series are standardised like the training ones if `whole_series`."""
    values = signal * units.spread + units.centre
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
