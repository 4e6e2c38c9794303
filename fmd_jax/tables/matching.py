"""A second foreign key: each drawn row picks an existing one, by the ranks that it drew and by popularity."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from fmd_jax.schema import families, relational
from fmd_jax.schema.families import AGAIN, AKIN, hidden_name
from fmd_jax.schema.grid import Index, Values
from fmd_jax.schema.links import DANGLING, EMPTY
from fmd_jax.schema.relatives import Relatives
from fmd_jax.schema.steps import Choice

Traits = Float[np.ndarray, "trait row"]
SWAPS = 20


class _Market(NamedTuple):
    """The target's rows with their `weights` and `offered` traits; ours with what they `asked` or the row `named`."""

    weights: Values
    offered: Traits
    asked: Traits
    named: Index


def offers(rng: np.random.Generator, weights: Values, groups: Index, wanted: Index) -> Index:
    """A row of each `wanted` group, all in turn and each as often as its weight says, to within one.

    `wanted` is sorted, and every group in it has rows.
    """
    order = np.lexsort((rng.random(len(groups)), groups))
    ends = np.append(0, np.cumsum(weights[order] + 1e-6))
    low, high = (np.searchsorted(groups[order], wanted, side) for side in ("left", "right"))
    first, last = (np.searchsorted(wanted, wanted, side) for side in ("left", "right"))
    share = (np.arange(len(wanted)) - first + rng.random(len(wanted))[first]) / (last - first)
    places = np.searchsorted(ends, ends[low] + share * (ends[high] - ends[low]), "right") - 1
    return order[places.clip(low, high - 1)]


def aligned(rng: np.random.Generator, traits: Traits, groups: Index) -> Index:
    """An order of rows in which those of two sides with equal `groups` pair up with their like.

    Each group is halved again and again, by one trait after another, as in a k-d tree.
    """
    order, cells = rng.permutation(len(groups)), groups
    for depth in range(int(np.ceil(np.log2(len(groups) + 1))) + 1):
        order = order[np.lexsort((traits[depth % len(traits), order], cells[order]))]
        first, last = (np.searchsorted(cells[order], cells[order], side) for side in ("left", "right"))
        cells = np.empty_like(groups)
        cells[order] = np.where(2 * np.arange(len(order)) < first + last, first, (first + last + 1) // 2)
    return order


def _groups(relatives: Relatives, choice: Choice, frame: pd.DataFrame) -> tuple[Index, Index, bool]:
    """Of our rows and of the target's, and whether they must agree since the link shares columns with another."""
    link = choice.link
    if shared := {ours: theirs for ours, theirs in zip(link.columns, link.keys, strict=True) if ours in frame}:
        theirs, ours = relational.key_codes([relatives.frames[link.target][list(shared.values())], frame[list(shared)]])
        return ours, theirs, True
    if not choice.ours:
        return np.full(len(frame), EMPTY), np.zeros(len(relatives.frames[link.target]), int), False
    ours = np.where(
        frame[hidden_name("kind", link)].isin([AKIN, AGAIN]), relatives.follow(link.table, choice.ours), EMPTY
    )
    return ours, relatives.follow(link.target, choice.theirs), False


def _separated(
    rng: np.random.Generator, rows: Index, parents: Index, groups: Index, movable: Bool[np.ndarray, " row"]
) -> Index:
    """Rows that repeat a pick of their parent swap with others of their group, which keeps each target's count."""
    for attempt in range(SWAPS + 1):
        repeats = pd.DataFrame({"parent": parents, "row": rows}).duplicated().to_numpy() & (rows >= 0) & (parents >= 0)
        if attempt == SWAPS or not repeats.any():
            break
        moving = np.flatnonzero(movable & (repeats | (rng.random(len(rows)) < 4 * repeats.mean())))
        before, after = (moving[np.lexsort((rng.random(len(moving)), groups[moving]))] for _ in range(2))
        rows[before] = rows[after]
    return np.where(repeats, DANGLING, rows)


def _by_ranks(relatives: Relatives, choice: Choice, frame: pd.DataFrame) -> _Market:
    link = choice.link
    weights = relatives.frames[link.target][hidden_name("count", link)].to_numpy(float)
    offered = np.array([weights, *(families.trait_values(relatives, link, *trait) for trait in choice.traits)])
    names = [hidden_name("popularity", link), *(hidden_name("rank", link, name) for name, _ in choice.traits)]
    asked = frame[names].to_numpy(float, na_value=families.RANKS / 2).T
    return _Market(weights, offered, asked, np.full(len(frame), DANGLING))


def _by_keys(relatives: Relatives, choice: Choice, frame: pd.DataFrame) -> _Market:
    """Rows that drew no listed key are spread evenly over the others."""
    keys, drawn = families.key_texts(relatives, choice.link), frame[hidden_name("key", choice.link)].astype(object)
    named = pd.Series(keys.index, keys).groupby(level=0).first().reindex(drawn, fill_value=DANGLING).to_numpy()
    return _Market(
        1.0 - keys.isin(choice.listed).to_numpy(), np.zeros((1, len(keys))), np.zeros((1, len(frame))), named
    )


def choose(rng: np.random.Generator, relatives: Relatives, choice: Choice, frame: pd.DataFrame) -> Index:
    """The target's row for each of `frame`, which is in order of parent; `DANGLING` where none will do."""
    link, target = choice.link, relatives.frames[choice.link.target]
    kind, parents = frame[hidden_name("kind", link)], relatives.parents.get(link.table, np.full(len(frame), EMPTY))
    rows, filled = np.where(kind.isna(), EMPTY, DANGLING), kind.notna().to_numpy()
    if not len(target):
        return rows
    ours, theirs, binding = _groups(relatives, choice, frame)
    grouped = filled & (ours >= 0) & np.isin(ours, theirs)
    follows = np.roll(filled, 1) & (np.diff(parents, prepend=EMPTY) == 0) & (parents >= 0)
    again = (kind == AGAIN).to_numpy(bool) & follows & (not binding or np.diff(ours, prepend=EMPTY) == 0)
    weights, offered, asked, named = (_by_ranks if choice.listed is None else _by_keys)(relatives, choice, frame)
    fits = np.where(grouped, theirs[named.clip(0)] == ours, not binding)
    rows = np.where(filled & fits, named, rows)
    for within in (True,) if binding else (True, False):
        open_rows = np.flatnonzero((rows == DANGLING) & ~again & (grouped == within))
        wanted = ours[open_rows] * within
        picks = offers(rng, weights, theirs * within, np.sort(wanted))
        rows[open_rows[aligned(rng, asked[:, open_rows], wanted)]] = picks[
            aligned(rng, offered[:, picks], np.sort(wanted))
        ]
    rows = rows[np.maximum.accumulate(np.where(again, 0, np.arange(len(rows))))]
    return _separated(rng, rows, parents, np.where(grouped, ours, EMPTY), rows >= 0) if choice.distinct else rows
