"""How closely columns of any kind go together, by their ranks."""

import itertools

import numpy as np
import pandas as pd
from jaxtyping import Float

from fmd_jax.schema.grid import Field, Values

MOST_ROWS = 10_000
# In standard errors.
SURE = 3.5


def as_numbers(name: str, field: Field, values: Values) -> list[tuple[str, Values]]:
    """A column as things that can correlate: itself, or indicators of its three commonest labels."""
    if field.kind != "label":
        return [(name, values)]
    return [(name, (values == code) * 1.0) for code in range(min(max(len(field.labels) - 1, 1), 3))]


def _standardised(columns: list[Values]) -> Float[np.ndarray, "row column"]:
    """Gaps are at the mean rank."""
    ranks = pd.DataFrame(np.column_stack(columns)).rank()
    return ((ranks - ranks.mean()) / ranks.std(ddof=0)).fillna(0).to_numpy()


def correlations(
    columns: list[Values],
) -> tuple[Float[np.ndarray, "column column"], Float[np.ndarray, "column column"]]:
    """Spearman's within the rows that each pair has, and the share of those."""
    x, known = _standardised(columns), 1.0 - np.isnan(np.column_stack(columns))
    both = known.T @ known
    mean, square, product = (a.T @ b / np.maximum(both, 1) for a, b in ((x, known), (x**2, known), (x, x)))
    spread = np.sqrt((square - mean**2).clip(1e-9))
    return (product - mean * mean.T) / spread / spread.T, both / len(known)


def telling(candidates: list[list[Values]], targets: list[Values], given: int, most: int) -> list[int]:
    """The first `given` candidates, and at `most` so many more that each add to what is known of some target."""
    if not (candidates and targets):
        return list(range(given))
    rows = np.random.default_rng(0).permutation(len(targets[0]))[:MOST_ROWS]
    whose = np.repeat(np.arange(len(candidates)), list(map(len, candidates)))
    x, y = (_standardised([each[rows] for each in side]).copy() for side in (itertools.chain(*candidates), targets))
    chosen: list[int] = []
    while len(chosen) < given + most:
        # Squared t statistics, with errors that hold for rare flags and unequal spreads too.
        scores = ((x.T @ y) ** 2 / ((x**2).T @ y**2 + 1)).max(1) * ~np.isin(whose, chosen)
        if len(chosen) >= given and scores.max() < SURE**2:
            break
        chosen.append(len(chosen) if len(chosen) < given else int(whose[scores.argmax()]))
        for i in np.flatnonzero(whose == chosen[-1]):
            unit = x[:, i] / np.sqrt(x[:, i] @ x[:, i] + 1e-6)
            x, y = (side - np.outer(unit, unit @ side) for side in (x, y))
    return chosen
