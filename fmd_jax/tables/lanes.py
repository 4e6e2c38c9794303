"""Sequences side by side in the lanes of one program. When one ends, the next in its queue takes its lane."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from fmd_jax.tables import generator, windows
from fmd_jax.tables.design import Design, Moment
from fmd_jax.tables.generator import Cursor, Statistics
from fmd_jax.tables.rows import Row
from fmd_jax.tables.windows import Sequences
from fmd_jax.training import devices
from fmd_jax.training.parameters import Params

ROWS_TO_REMEMBER = 128
Generators = tuple[Design, Statistics, Params]


class Waiting(NamedTuple):
    """Each sequence's parent and first moment, and any rows that it continues.

    If sequences `may_end`, their `lengths` are cut in place as they do.
    """

    parents: Row
    moments: Moment
    lengths: Int[np.ndarray, " parent"]
    may_end: bool
    given: Sequences | None


class Piece(NamedTuple):
    """Rows by parent and number. `values` are codes, levels and gaps, or None for what the design has none of."""

    parent: Int[np.ndarray, " row"]
    number: Int[np.ndarray, " row"]
    values: list[np.ndarray | None]


def shape(design: Design) -> tuple[int, int]:
    """Lanes and steps in one call. Long sequences have fewer lanes, since few are ever asked for."""
    most, length = 256 if devices.on_cpu() else 8192, 2 ** round(np.log2(design.mean_length))
    # A sample of the real size keeps about so many busy while its longest sequence runs.
    busy = design.parents * min(design.mean_length / design.longest, 1) or most
    batch = int(np.clip(min(most * 256 // length, 2 ** np.ceil(np.log2(max(busy / 2, 64)))), 1, most))
    # A call has enough steps to outweigh its own cost, and too few to run far past the end of short sequences.
    return batch, int(min(design.longest, np.clip(length // 4, 2, max(32, 2048 // batch))))


def _by_lane(cursor: Cursor) -> Cursor:
    """Laid out over the devices in one way, whichever program made it. Another way would compile the next anew."""

    def placement(x: Array) -> jax.NamedSharding:
        axes = [None] * (x.ndim - 1) + ["batch"] if x.ndim else []
        return jax.NamedSharding(devices.local_mesh(), jax.P(*axes))

    return jax.lax.with_sharding_constraint(cursor, jax.tree.map(placement, cursor))


@devices.program("design")
def _begin(design: Design, statistics: Statistics, moment: Moment) -> Cursor:
    return _by_lane(generator.begin(design, statistics, moment))


@devices.program()
def _refilled(cursor: Cursor, fresh: Cursor, taken: Bool[Array, " batch"]) -> Cursor:
    """With `fresh` sequences in the lanes that are `taken`."""
    fresh = fresh._replace(recent=jax.tree.map(lambda ring: jnp.roll(ring, cursor.turn, 0), fresh.recent))
    return _by_lane(jax.tree.map(lambda new, old: jnp.where(taken, new, old) if old.ndim else old, fresh, cursor))


@devices.program("design")
def _advance(
    key: PRNGKeyArray,
    block: Array,
    design: Design,
    statistics: Statistics,
    params: Params,
    parents: Row,
    cursor: Cursor,
    may_end: Array,
) -> tuple[Cursor, tuple[Any, ...]]:
    slots, batch = cursor.past.mean.shape
    uniform = jax.random.uniform(
        jax.random.fold_in(key, block),
        (shape(design)[1], slots, 3 if design.irregular else 1 + design.child_numeric, batch),
    )
    cursor, trace = generator.roll_out(
        design, statistics, params, Row(parents.code.T.astype(int), parents.level.T), cursor, uniform, may_end
    )
    codes, levels = (x.reshape(slots, -1, batch).mT for x in trace.row)
    return _by_lane(cursor), (
        codes.astype(jnp.int8),
        levels if design.child_numeric else None,
        trace.gap.reshape(-1, batch).T if design.irregular else None,
    )


@devices.program("design")
def _resume(
    design: Design,
    statistics: Statistics,
    params: Params,
    data: Sequences,
    parent: Int[Array, " batch"],
    moment: Moment,
) -> Cursor:
    """After the last given row of each parent, with a memory of the rows before it."""
    length = data.length[parent]
    window = windows.cut(design, statistics, data, parent, jnp.maximum(length - ROWS_TO_REMEMBER, 0), ROWS_TO_REMEMBER)
    # The given rows are not the last ones, though they were stored as such.
    to_come = jnp.tile(moment.rows_left + 1, ROWS_TO_REMEMBER)
    trace = window.trace._replace(
        moment=window.trace.moment._replace(rows_left=window.trace.moment.rows_left + to_come)
    )
    memory = generator.child_laws(design, statistics, params, window.parents, trace, window.valid).memory
    cursor = windows.cursor_at(design, statistics, data, parent, length)
    return _by_lane(cursor._replace(memory=memory, moment=moment._replace(earlier=cursor.moment.earlier)))


def run(
    generators: Generators, waiting: Waiting, key: PRNGKeyArray, queue: Int[np.ndarray, " queued"]
) -> Iterator[Piece]:
    """The rows of the sequences in `queue`, a call of the program at a time."""
    (design, statistics, _), (parents, moments, lengths, may_end, given) = generators, waiting
    batch, steps = shape(design)
    lanes, openings = batch * devices.local_mesh().size, (np.arange(len(lengths), dtype=np.int32), moments, parents)
    whose, number, busy, cursor = np.resize(queue, lanes), np.zeros(lanes, int), np.zeros(lanes, bool), None
    for block in itertools.count():
        if len(free := np.flatnonzero(~busy)[: len(queue)]):
            (whose[free], queue), number[free], busy[free] = np.split(queue, [len(free)]), 0, True
            index, moment, above = devices.shared_out(jax.tree.map(lambda x: x[whose], openings))
            fresh = _begin(design, statistics, moment) if given is None else _resume(*generators, given, index, moment)
            cursor = fresh if cursor is None else _refilled(cursor, fresh, number == 0)
        if not busy.any():
            return
        cursor, drawn = _advance(key, np.uint32(block), *generators, above, cursor, np.bool_(may_end))
        drawn = jax.device_get(drawn)
        if may_end and design.irregular:
            lane, step = np.nonzero(np.isnan(drawn[-1]) & busy[:, None])
            np.minimum.at(lengths, whose[lane], number[lane] + step + 1)
        lane, step = np.nonzero((number[:, None] + np.arange(steps) < lengths[whose, None]) & busy[:, None])
        yield Piece(whose[lane], number[lane] + step, [x if x is None else x[..., lane, step] for x in drawn])
        number += steps
        busy &= number < lengths[whose]
