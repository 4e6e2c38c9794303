"""The linear part of each number's law, fitted before training, so that a strong link never has to be learnt.

Inputs are added one by one for as long as they help on parents that were left out.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from fmd_jax.schema.grid import Index
from fmd_jax.tables import held_out, rows
from fmd_jax.tables.rows import Past, Row, Vocabulary

MOST_TERMS = 10
MOST_CELLS = 8_000_000
_CANDIDATES = 6
# Rows this far apart in one sequence count as separate evidence, except about the parent's attributes.
_STRETCH = 16


class Sample(NamedTuple):
    """Rows with their pasts, their parents' features, whose they are and their numbers, and which slots `moved`."""

    row: Row
    past: Past
    last: Float[np.ndarray, "slot row"]
    parent: Float[np.ndarray, "feature row"]
    owner: Index
    number: Index
    moved: Bool[np.ndarray, "slot row"]


def features(vocabulary: Vocabulary, row: Row) -> Float[np.ndarray, "slot*feature row"]:
    """`rows.features`, flat and on the host."""
    code, interval = np.asarray(row.code), np.asarray(vocabulary.interval)
    position = np.where(
        np.take_along_axis(interval, code, 1), row.level, np.take_along_axis(np.asarray(vocabulary.score), code, 1)
    )
    hot = code[:, None] == np.arange(interval.shape[1])[:, None]
    return np.concatenate([hot, position[:, None]], 1, dtype=np.float32).reshape(-1, code.shape[1])


def _helps(direction: np.ndarray, residual: np.ndarray, group: Index) -> bool:
    """Whether the slope from all other groups lowers a group's squared error, clearly and on the whole."""
    product, norm = np.bincount(group, direction * residual), np.bincount(group, direction**2)
    slope = (product.sum() - product) / np.maximum(norm.sum() - norm, 1e-9)
    return held_out.is_clear((2 * slope * product - slope**2 * norm)[norm > 0], errors=1.5, least=1e-9)


def _select(
    x: Float[np.ndarray, "input row"], y: Float[np.ndarray, " row"], groups: list[Index], grouping: Index
) -> tuple[Float[np.ndarray, " input"], float, float]:
    """Sparse weights, a constant and the residual deviation. Input i is judged across `groups[grouping[i]]`."""
    means, weights = x.mean(1), np.zeros(len(x))
    x, residual = x - means[:, None], y - y.mean()
    norms = np.einsum("ir,ir->i", x, x)
    floor, basis, chosen = 1e-3 * norms + 1e-6, np.empty((0, len(y)), np.float32), list[int]()
    while len(chosen) < min(MOST_TERMS, len(y) // 10):
        gains = np.where(norms > floor, (x @ residual) ** 2 / np.maximum(norms, floor), 0)
        best = [i for i in np.argsort(-gains)[:_CANDIDATES] if gains[i] > 4 * residual.var()]
        directions = ((i, x[i] - (basis @ x[i]) @ basis) for i in best)
        found = next(((i, new) for i, new in directions if _helps(new, residual, groups[grouping[i]])), None)
        if found is None:
            break
        unit = found[1] / np.linalg.norm(found[1])
        residual, norms = residual - (unit @ residual) * unit, norms - (x @ unit) ** 2
        basis, chosen = np.vstack([basis, unit]), [*chosen, found[0]]
    if chosen:
        weights[chosen] = np.linalg.lstsq(x[chosen].T.astype(float), y - y.mean(), rcond=None)[0]
    return weights, float(y.mean() - weights @ means), float(residual.std())


def fit(vocabulary: Vocabulary, sample: Sample) -> Vocabulary:
    """`vocabulary` with its linear tables: for slots without a past, and for those with one."""
    links, base, own, innovation = (
        np.array(x) for x in (vocabulary.links, vocabulary.base, vocabulary.own, vocabulary.innovation)
    )
    slots, width = links.shape[:2]
    shared = np.concatenate([features(vocabulary, sample.row), sample.parent, sample.last])
    varied = np.flatnonzero(np.ptp(shared, axis=1) > 0)
    of_parent = (varied >= slots * width) & (varied < slots * width + len(sample.parent))
    stretch = np.unique(sample.owner.astype(np.int64) << 32 | sample.number // _STRETCH, return_inverse=True)[1]
    histories = np.stack(rows.history(sample.past), 1).astype(np.float32)
    for slot, started in np.ndindex(slots, 2):
        used = np.flatnonzero(sample.moved[slot] & ((sample.past.seen[slot] > 0) == started))
        if len(used) <= 10:
            continue
        known = (varied < slot * width) | (varied >= slots * width)
        x = np.concatenate([histories[slot][:, used], shared[np.ix_(varied[known], used)]])
        grouping = np.append(np.zeros(own.shape[-1], int), of_parent[known])
        found, constant, spread = _select(
            x, np.asarray(sample.row.level)[slot, used], [stretch[used], sample.owner[used]], grouping
        )
        weights = np.zeros(len(shared))
        own[slot, started], weights[varied[known]] = np.split(found, [own.shape[-1]])
        links[:, :, slot, started] = weights[: slots * width].reshape(slots, width)
        base[slot, started] = np.append(weights[slots * width :], constant)
        innovation[slot, started] = max(spread, 1e-3)
    return vocabulary._replace(links=links, base=base, own=own, innovation=innovation)
