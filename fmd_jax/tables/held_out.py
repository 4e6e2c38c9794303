"""Whether something foretells a value, judged by the likelihood of rows that were left out of the counts."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from fmd_jax.schema.grid import Index

Fold = Bool[np.ndarray, " row"]


class Split(NamedTuple):
    """Which parents and which rows are trained on; the others are held out."""

    parents: Bool[np.ndarray, " parent"]
    rows: Bool[np.ndarray, " row"]


def likelihood(
    value: Index, base: Index, context: Index, fold: Fold, doubts: tuple[float, ...]
) -> Float[np.ndarray, "doubt row"]:
    """Of each value, given its base and its context, as counted in the other fold.

    The counts of a context are drawn towards those of all contexts, by as much as `doubt` rows.
    """

    def counts(*keys: Index) -> np.ndarray:
        cell = pd.factorize(sum(key.astype(np.int64) << 20 * i for i, key in enumerate(keys)))[0]
        return np.where(fold, np.bincount(cell, ~fold)[cell], np.bincount(cell, fold)[cell])

    overall, doubt = (counts(value, base) + 0.5) / (counts(base) + 1), np.array(doubts)[:, None]
    return np.log((counts(value, base, context) + doubt * overall) / (counts(base, context) + doubt))


def poisson_gain(made: np.ndarray, expected: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    """What the log likelihood of counts gains if `ratio` times as many are expected."""
    return made * np.log(ratio) - expected * (ratio - 1)


def is_clear(gains: Float[np.ndarray, " group"], errors: float = 3, least: float = 2) -> bool:
    """Whether the gains of independent groups add up to more than so many standard errors, and `least` besides."""
    return bool(len(gains) and gains.sum() > errors * np.sqrt(len(gains)) * gains.std() + least)
