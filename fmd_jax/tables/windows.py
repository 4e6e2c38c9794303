"""Encoded tables on the device, stored without padding, and stretches of rows cut from them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from fmd_jax.arrays import Leaf
from fmd_jax.schema.relational import Linked
from fmd_jax.tables import counting, generator
from fmd_jax.tables.columns import Slots
from fmd_jax.tables.generator import Cursor, Statistics, Trace
from fmd_jax.tables.networks import Design, Moment
from fmd_jax.tables.rows import Past, Row


class Sequences(NamedTuple):
    """Child rows in order of parent and time. `mean` and `seen` run over a parent's rows up to each one."""

    parents: Row
    offset: Int[Leaf, " parent"]
    length: Int[Leaf, " parent"]
    children: Row
    mean: Float[Leaf, "slot row"]
    seen: Float[Leaf, "slot row"]
    tick: Float[Leaf, " row"]


class Window(NamedTuple):
    """Consecutive rows of each of a batch of parents; `place` is where they are stored."""

    parents: Row
    trace: Trace
    valid: Bool[Array, "time batch"]
    place: Int[Array, "time batch"]


def sequences(statistics: Statistics, tables: Linked, parents: Slots, children: Slots) -> Sequences:
    """From encoded tables."""
    own, _, _ = counting.with_levels(statistics.parent, parents, np.arange(len(tables.parent)))
    child_rows, mean, count = counting.with_levels(statistics.child, children, tables.first)
    return Sequences(
        own,
        tables.offsets.astype(np.int32),
        tables.lengths.astype(np.int32),
        child_rows,
        mean,
        count,
        tables.ticks.astype(np.float32),
    )


def take_rows(stored: Row, places: Int[Array, " chosen"]) -> Row:
    """Stored rows, with their codes widened for arithmetic."""
    return Row(stored.code[:, places].astype(int), stored.level[:, places])


def _rows_at(
    statistics: Statistics, data: Sequences, parent: Array, index: Int[Array, "time batch"]
) -> tuple[Row, Array]:
    """Rows by their number within the parent; before its first row there is none."""
    place = (data.offset[parent] + jnp.clip(index, 0, jnp.maximum(data.length[parent] - 1, 0))).ravel()
    row, exists = take_rows(data.children, place), index.ravel() >= 0
    return Row(jnp.where(exists, row.code, statistics.child.interval.shape[1]), row.level * exists), place


def cut(
    design: Design,
    statistics: Statistics,
    data: Sequences,
    parent: Int[Array, " batch"],
    start: Int[Array, " batch"],
    steps: int,
) -> Window:
    """`steps` rows of each parent from its row number `start`; those past its end are not valid."""
    index, length = start + jnp.arange(steps)[:, None], data.length[parent]
    (row, place), (last, before) = (
        _rows_at(statistics, data, parent, index),
        _rows_at(statistics, data, parent, index - 1),
    )
    seasonal = _rows_at(statistics, data, parent, index - design.season)[0] if design.season else last
    follows, tick = index.ravel() > 0, data.tick[place]
    past = Past(last, seasonal, data.mean[:, before] * follows, data.seen[:, before] * follows)
    moment = Moment(tick, index.ravel(), (length - 1 - index).ravel(), float(design.span) - tick)
    return Window(take_rows(data.parents, parent), Trace(row, past, moment), index < length, place.reshape(index.shape))


def cursor_at(
    design: Design, statistics: Statistics, data: Sequences, parent: Int[Array, " batch"], start: Int[Array, " batch"]
) -> Cursor:
    """Ready to generate row number `start` after the stored rows before it, with a blank memory."""
    trace, season = cut(design, statistics, data, parent, start, 1).trace, max(design.season, 1)
    recent, _ = _rows_at(statistics, data, parent, start + jnp.arange(-season, 0)[:, None])
    recent = jax.tree.map(lambda x: x.reshape(len(x), season, -1).swapaxes(0, 1), recent)
    return Cursor(generator.blank_memory(design, len(parent)), trace.past, trace.moment, recent, jnp.zeros((), int))
