"""What is counted after training: how much more often than the networks expect each choice is made.

Noisy steps leave rare choices off, and weights that fade leave a parent's attributes less effect than they have.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from fmd_jax.schema import rarity
from fmd_jax.schema.grid import Index
from fmd_jax.tables import held_out, reviews
from fmd_jax.tables.generator import Statistics
from fmd_jax.tables.losses import Tally
from fmd_jax.tables.windows import Sequences
from fmd_jax.training.parameters import Params

# Calibration takes this many times as many parents and rows as a review, and holds so many of their choices at once.
REVIEWS, MOST_CELLS = 4, 16_000_000
MOST_LINKS = 4
FOLDS = 10
# In rows: how far a ratio of counts is drawn towards 1.
DOUBTS = (0.5, 5, 50, 500)
_CANDIDATES = 3
Counts = Float[np.ndarray, "parent choice"]


def _unbiased(params: Params, pieces: Iterable[dict[str, Tally]]) -> Params:
    """With each choice expected as often as it was made."""
    counts = [{part: np.sum([x.made, x.expected], -1) for part, x in jax.device_get(piece).items()} for piece in pieces]

    def bias(part: str) -> np.ndarray:
        old, (made, expected) = params[part]["output_bias"], np.sum([piece[part] for piece in counts], 0) + 2
        change = np.pad(np.log(made / expected), ((0, 0), (0, old.shape[1] - made.shape[1])))
        return (old + change[..., None]).astype(old.dtype)

    return {part: params[part] | {"output_bias": bias(part)} for part in params}


class Parents(NamedTuple):
    """Some parents' codes, all under `size`, and whose each parent is. A code counts if `least` people have it."""

    codes: Int[np.ndarray, "slot parent"]
    size: int
    person: Int[np.ndarray, " parent"]
    least: int


def _adder(groups: Int[np.ndarray, "way item"], size: int) -> scipy.sparse.csr_array:
    """The matrix that sums items by group, for each way of grouping them."""
    ways, items = np.indices(groups.shape).reshape(2, -1)
    cells = ways * size + groups.ravel(), items
    return scipy.sparse.csr_array((np.ones(groups.size, np.float32), cells), (len(groups) * size, groups.shape[1]))


def _ratios(made: Counts, expected: Counts, parents: Parents, slot: int) -> Float[np.ndarray, "code choice"] | None:
    """Of made to expected by one attribute, if those of other people clearly raise each person's likelihood."""
    code, person = parents.codes[slot].astype(int), np.unique(parents.person, return_inverse=True)[1]
    fold = person % FOLDS
    by_cell = _adder((fold * parents.size + code)[None], FOLDS * parents.size)
    cells = np.stack([by_cell @ made, by_cell @ expected]).reshape(2, FOLDS, parents.size, -1)
    cells *= (rarity.holders(code, person, parents.size) >= parents.least)[:, None]
    totals, gains = cells.sum(1), []
    for doubt in DOUBTS:
        ratio = np.divide(*(totals[:, None] - cells + doubt))[fold, code]
        gains.append(np.bincount(person, held_out.poisson_gain(made, expected, ratio).sum(1)))
    best = int(np.sum(gains, 1).argmax())
    return np.divide(*(totals + DOUBTS[best])) if held_out.is_clear(gains[best], errors=2) else None


def by_parent(
    made: Float[np.ndarray, "slot choice row"],
    expected: Float[np.ndarray, "slot choice row"],
    owner: Index,
    parents: Parents,
) -> Float[np.ndarray, "slot choice attribute code"]:
    """What each code of a parent adds to the log probability of each choice. Attributes are tried one by one."""
    by_owner, by_code = _adder(owner[None], len(parents.person)), _adder(parents.codes, parents.size)
    found = np.zeros((*made.shape[:2], len(parents.codes), parents.size), np.float32)
    for slot, shares in enumerate(expected):
        counts, shares = by_owner @ made[slot].T, shares.T
        for _ in range(MOST_LINKS):
            wanted = by_owner @ shares
            # Only what different parents agree on counts.
            excess = (by_code @ (counts - wanted)) ** 2 - by_code @ (counts - wanted) ** 2
            promise = (excess / (by_code @ wanted + 1)).reshape(len(parents.codes), -1).sum(1)
            tried = ((i, _ratios(counts, wanted, parents, i)) for i in np.argsort(-promise)[:_CANDIDATES])
            attribute, ratios = next(((i, x) for i, x in tried if x is not None), (0, None))
            if ratios is None:
                break
            found[slot, :, attribute] += np.log(ratios).T
            weighted = shares * ratios[parents.codes[attribute, owner]]
            shares = weighted * shares.sum(1, keepdims=True) / (weighted.sum(1, keepdims=True) + 1e-30)
    return found


def calibrated(
    rng: np.random.Generator,
    counter: reviews.Counter,
    params: Params,
    statistics: Statistics,
    sequences: Sequences,
    people: Int[np.ndarray, " parent"],
    min_parents: int,
) -> tuple[Params, Statistics]:
    """By some of all parents and rows, held out or not."""
    owners, child, stretch = np.asarray(sequences.owner), statistics.child, counter.task.stretch
    parents = reviews.some(rng, np.arange(len(people)), 1, REVIEWS * reviews.MOST_PARENTS)
    places = reviews.some(rng, np.arange(len(owners)), stretch, REVIEWS * reviews.MOST_ROWS)
    for _ in range(2):
        params = _unbiased(params, counter.tallies(params, counter.batches(parents, places)))

    batches = counter.batches(parents[:0], reviews.some(rng, places, stretch, MOST_CELLS // child.prior[..., 0].size))
    pieces = [(piece["child"].made, piece["child"].expected) for piece in counter.tallies(params, batches)]
    made, expected = (np.concatenate(parts, -1) for parts in zip(*pieces, strict=True))
    # A tally's rows run across the stretches, and its padding counts nothing.
    present, owner = np.unique(owners[np.ravel([batch.places.T for batch in batches])], return_inverse=True)
    # Each attribute has a feature for every code and then its position, to which nothing is added.
    features = statistics.parent.interval.shape[1] + 1
    known = Parents(np.asarray(sequences.parents.code)[:, present], features, people[present], min_parents)
    found = by_parent(made, expected, owner, known).reshape(*made.shape[:2], -1)
    found += 0 if child.by_parent is None else child.by_parent
    return params, statistics._replace(child=child._replace(by_parent=found if found.any() else None))
