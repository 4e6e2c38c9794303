"""What may be kept of a column: only that which at least `least` parents share, or have a part in."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

Index = Int[np.ndarray, " row"]
Values = Float[np.ndarray, " row"]


def holders(codes: Index, owner: Index, size: int) -> Int[np.ndarray, " value"]:
    """The number of parents under which each code occurs."""
    pairs = pd.unique(owner[codes >= 0].astype(np.int64) * size + codes[codes >= 0])
    return np.bincount(pairs % max(size, 1), minlength=size)


def _upper_bound(values: Values, owner: Index, least: int) -> float:
    highest = np.full(owner.max() + 1, -np.inf)
    np.maximum.at(highest, owner, values)
    top = np.sort(highest[highest > -np.inf])[-least:]
    if top[0] == top[-1]:
        return float(top[0])
    low, middle, high = np.quantile(values, [0.25, 0.5, 0.75])
    # Capped, or the mean would show how far out one parent lies.
    return float(np.minimum(top, max(top[0], middle) + max(top[0] - middle, high - low)).mean())


def bounds(values: Values, owner: Index, least: int) -> tuple[float, float]:
    """In place of the extremes: the means of the own extremes of the `least` lowest and highest parents.

    Among very few parents the two may cross.
    """
    return -_upper_bound(-values, owner, least), _upper_bound(values, owner, least)


def blurred(
    ordered: Values, owner: Index, places: Int[np.ndarray, " place"], least: int
) -> Float[np.ndarray, " place"]:
    """In place of `ordered[places]`: the mean of one value from each of the `least` nearest parents."""

    def mean_near(place: int, reach: int) -> float:
        window = np.arange(max(place - reach, 0), min(place + reach + 1, len(ordered)))
        window = window[np.argsort(np.abs(ordered[window] - ordered[place]), kind="stable")]
        firsts = np.sort(np.unique(owner[window], return_index=True)[1])[:least]
        if len(firsts) < least and len(window) < len(ordered):
            return mean_near(place, 4 * reach)
        return float(ordered[window[firsts]].mean())

    return np.array([mean_near(place, 8 * least) for place in places])


def kept_share(values: Values, owner: Index, least: int) -> float:
    """The share of values that are common, or lie within the `bounds`."""
    if len(pd.unique(owner)) < least:
        return 0.0
    low, high = bounds(values, owner, least)
    codes, distinct = pd.factorize(values)
    return float(np.mean(((low <= values) & (values <= high)) | (holders(codes, owner, len(distinct)) >= least)[codes]))
