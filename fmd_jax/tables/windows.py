"""Encoded tables on the device, stored without padding, and stretches of rows cut from them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from fmd_jax.arrays import Leaf
from fmd_jax.tables import counting, generator
from fmd_jax.tables.columns import Slots
from fmd_jax.tables.design import LONG_AGO, RECENT, Design, Moment
from fmd_jax.tables.generator import Cursor, Statistics, Trace
from fmd_jax.tables.rows import Past, Row


class Sequences(NamedTuple):
    """Child rows in order of parent and time. `mean`, `seen` and `used` run over a parent's rows up to each one.

    `end` is the last step open to a parent, and `twin_lag` how many rows back a row's twin is, or 0.
    """

    parents: Row
    offset: Int[Leaf, " parent"]
    length: Int[Leaf, " parent"]
    children: Row
    mean: Float[Leaf, "slot row"]
    seen: Float[Leaf, "slot row"]
    tick: Float[Leaf, " row"]
    owner: Int[Leaf, " row"]
    end: Float[Leaf, " parent"]
    twin_lag: Int[Leaf, " row"]
    used: UInt32[Leaf, "slot word row"]


class Window(NamedTuple):
    """Stretches of rows, with the parent of each stretch or of each row."""

    parents: Row
    trace: Trace
    valid: Bool[Array, "time batch"]


def sequences(
    statistics: Statistics,
    lengths: Int[np.ndarray, " parent"],
    steps: Int[np.ndarray, " row"],
    ends: Int[np.ndarray, " parent"],
    parents: Slots,
    children: Slots,
) -> Sequences:
    """From encoded tables."""
    offsets, owner = np.cumsum(lengths) - lengths, np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    own, _, _ = counting.with_levels(statistics.parent, parents, np.arange(len(lengths)))
    child_rows, mean, count = counting.with_levels(statistics.child, children, offsets[owner])
    lags = counting.twin_lags(np.asarray(statistics.child.salt), children.codes, offsets[owner])
    return Sequences(
        own,
        offsets.astype(np.int32),
        lengths.astype(np.int32),
        child_rows,
        mean,
        count,
        steps.astype(np.float32),
        owner,
        ends.astype(np.float32),
        lags,
        counting.used_codes(children.codes, offsets[owner], statistics.child.interval.shape[1]),
    )


def take_rows(stored: Row, places: Int[Array, " chosen"]) -> Row:
    """Stored rows, with their codes widened for arithmetic."""
    return Row(stored.code[:, places].astype(int), stored.level[:, places])


def _places(data: Sequences, parent: Array, index: Array) -> Array:
    return data.offset[parent] + jnp.clip(index, 0, jnp.maximum(data.length[parent] - 1, 0))


def _rows_at(statistics: Statistics, data: Sequences, parent: Array, index: Array) -> Row:
    """Rows by their number within the parent; before its first row there is none."""
    row, exists = take_rows(data.children, _places(data, parent, index).ravel()), index.ravel() >= 0
    return Row(jnp.where(exists, row.code, statistics.child.interval.shape[1]), row.level * exists)


def _trace(
    design: Design, statistics: Statistics, data: Sequences, parent: Int[Array, " row"], index: Int[Array, " row"]
) -> Trace:
    def back(lag: Array | int) -> Row:
        return _rows_at(statistics, data, parent, jnp.where(lag > 0, index - lag, -1))

    place, before, following = (_places(data, parent, index + offset) for offset in (0, -1, 1))
    tick, earlier, rows_left = data.tick[place], None, data.length[parent] - 1 - index
    if design.daily:
        recent = index - np.arange(1, RECENT + 1)[:, None]
        earlier = jnp.where(recent >= 0, data.tick[_places(data, parent, recent)], LONG_AGO)
    moment, follows = Moment(tick, index, rows_left, data.end[parent] - tick, earlier), index > 0
    seasonal, twin = back(generator.seasonal_lag(design, moment)), back(data.twin_lag[place]) if design.twins else None
    used = data.used[..., before] * follows if design.habits else None
    past = Past(back(1), seasonal, data.mean[:, before] * follows, data.seen[:, before] * follows, twin, used)
    return Trace(take_rows(data.children, place), past, moment, data.tick[following] - tick)


def cut(
    design: Design,
    statistics: Statistics,
    data: Sequences,
    parent: Int[Array, " batch"],
    start: Int[Array, " batch"],
    steps: int,
) -> Window:
    """`steps` rows of each parent from its row number `start`; those past its end are not valid."""
    index = start + jnp.arange(steps)[:, None]
    trace = _trace(design, statistics, data, jnp.tile(parent, steps), index.ravel())
    return Window(take_rows(data.parents, parent), trace, index < data.length[parent])


def packed(design: Design, statistics: Statistics, data: Sequences, places: Int[Array, "time batch"]) -> Window:
    """The rows stored at `places`, whoever's they are, so that short sequences need no padding. -1 is not valid."""
    place = places.ravel().clip(0)
    parent = data.owner[place]
    trace = _trace(design, statistics, data, parent, place - data.offset[parent])
    return Window(take_rows(data.parents, parent), trace, places >= 0)


def cursor_at(
    design: Design, statistics: Statistics, data: Sequences, parent: Int[Array, " batch"], start: Int[Array, " batch"]
) -> Cursor:
    """Ready to generate row number `start` after the stored rows before it, with a blank memory."""
    trace = _trace(design, statistics, data, parent, start)
    recent = _rows_at(statistics, data, parent, start + jnp.arange(-design.ring, 0)[:, None])
    recent = jax.tree.map(lambda x: x.reshape(len(x), design.ring, -1).swapaxes(0, 1), recent)
    past = trace.past._replace(twin=None)
    return Cursor(generator.blank_memory(design, len(parent)), past, trace.moment, recent, jnp.zeros((), int))
