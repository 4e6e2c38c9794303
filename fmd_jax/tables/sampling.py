"""Any number of parents and rows, from programs of one fixed shape."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from fmd_jax.tables import columns, generator, windows
from fmd_jax.tables.columns import Slots
from fmd_jax.tables.design import Design, Moment
from fmd_jax.tables.generator import Cursor, Statistics
from fmd_jax.tables.rows import Row
from fmd_jax.tables.windows import Sequences
from fmd_jax.training import devices
from fmd_jax.training.parameters import Params

PARENTS_AT_ONCE = 2048
CANDIDATES = 64
MOST_CANDIDATES_AT_ONCE = 2**17
ROWS_TO_REMEMBER = 128
# Queues of sequences run side by side. Their number does not go by the cores, since it decides the samples.
MOST_QUEUES = 8
Generators = tuple[Design, Statistics, Params]


class Plan(NamedTuple):
    """Sequences of `lengths` rows from the steps `starts` and not past `ends`, after `given` rows if there are any.

    If they `may_end`, their lengths are only a guide.
    """

    lengths: Int[np.ndarray, " parent"]
    starts: Int[np.ndarray, " parent"]
    ends: Int[np.ndarray, " parent"]
    may_end: bool = False
    given: Sequences | None = None


@devices.program("design")
def _draw_parents(
    design: Design, statistics: Statistics, params: Params, given: Row, uniform: Float[Array, "batch slot draw"]
) -> tuple[Row, Array]:
    given, uniform = Row(given.code.T.astype(int), given.level.T), jnp.moveaxis(uniform, 0, -1)
    row, weight = generator.draw_parents(design, statistics, params, uniform, given)
    return Row(row.code.T.astype(jnp.int8), row.level.T), weight


def draw_parents(
    rng: np.random.Generator, design: Design, statistics: Statistics, params: Params, given: Slots
) -> Slots:
    """Draw the slots that are not given.

    A slot is drawn from those before it. To heed given slots after it too, one of many candidates is picked
    in proportion to the likelihood of what was given.
    """
    known, count = given.codes >= 0, given.codes.shape[1]
    whose = np.repeat(np.arange(count), np.where((known[1:] & ~known[:-1]).any(0), CANDIDATES, 1))
    if len(whose) > MOST_CANDIDATES_AT_ONCE:
        halves = (given.take(half) for half in np.array_split(np.arange(count), 2))
        return columns.append(*(draw_parents(rng, design, statistics, params, half) for half in halves))
    centres = np.take_along_axis(np.asarray(statistics.parent.centre), given.codes.clip(0), 1)
    levels = np.where(
        np.take_along_axis(np.asarray(statistics.parent.interval), given.codes.clip(0), 1), given.positions, centres
    )
    repeated = Row(given.codes.T[whose], levels.T[whose])
    # Stratified, so that a sample's shares are closer to the model's than chance would leave them.
    strata = np.broadcast_to(np.arange(len(whose), dtype=np.float32)[:, None, None], (len(whose), len(known), 2))
    uniform = ((rng.permuted(strata, axis=0) + rng.random(strata.shape, np.float32)) / len(whose)).clip(max=1 - 1e-7)
    statistics, params = devices.replicate((statistics, params), devices.local_mesh())
    drawn, weights = devices.map_chunks(
        lambda _, *chunk: _draw_parents(design, statistics, params, *chunk),
        rng,
        (repeated, uniform),
        PARENTS_AT_ONCE,
    )
    ranked = np.lexsort((-weights - rng.gumbel(size=len(whose)), whose))
    chosen = ranked[np.searchsorted(whose, np.arange(count))]
    return Slots(drawn.code[chosen].T, drawn.level[chosen].T)


def _shape(design: Design) -> tuple[int, int]:
    """Lanes and steps in one call. Long sequences have fewer lanes, since few are ever asked for."""
    most, length = 256 if devices.on_cpu() else 8192, 2 ** round(np.log2(design.mean_length))
    # A sample of the real size keeps about so many busy while its longest sequence runs.
    busy = design.parents * min(design.mean_length / design.longest, 1) or most
    batch = int(np.clip(min(most * 256 // length, 2 ** np.ceil(np.log2(max(busy / 2, 64)))), 1, most))
    # A call has enough steps to outweigh its own cost, and too few to run far past the end of short sequences.
    return batch, int(min(design.longest, np.clip(length // 4, 2, max(32, 2048 // batch))))


_begin = devices.program("design")(generator.begin)


@devices.program()
def _refilled(cursor: Cursor, fresh: Cursor, taken: Bool[Array, " batch"]) -> Cursor:
    """With `fresh` sequences in the lanes that are `taken`."""
    fresh = fresh._replace(recent=jax.tree.map(lambda ring: jnp.roll(ring, cursor.turn, 0), fresh.recent))
    return jax.tree.map(lambda new, old: jnp.where(taken, new, old) if old.ndim else old, fresh, cursor)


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
        (_shape(design)[1], slots, 3 if design.irregular else 1 + design.child_numeric, batch),
    )
    cursor, trace = generator.roll_out(
        design, statistics, params, Row(parents.code.T.astype(int), parents.level.T), cursor, uniform, may_end
    )
    codes, levels = (x.reshape(slots, -1, batch).mT for x in trace.row)
    return cursor, (
        codes.astype(jnp.int8),
        levels if design.child_numeric else None,
        trace.gap.reshape(-1, batch).T if design.irregular else None,
    )


@devices.program("design")
def resume(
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
    return cursor._replace(memory=memory, moment=moment._replace(earlier=cursor.moment.earlier))


def draw_children(
    rng: np.random.Generator,
    design: Design,
    statistics: Statistics,
    params: Params,
    parents: Slots,
    plan: Plan,
) -> tuple[Slots, Int[np.ndarray, " row"], Int[np.ndarray, " row"]]:
    """Rows in order of parent, whose they are, and their steps.

    Sequences wait in queues, longest first. When one ends, the next takes its lane.
    """
    (batch, steps), slots = _shape(design), len(statistics.child.interval)
    (planned, starts, ends, may_end, given), lanes = plan, batch * devices.local_mesh().size
    done = np.zeros(len(planned), np.int32) if given is None else np.asarray(given.length)
    moments = Moment(
        starts.astype(np.float32), done, (planned - 1).astype(np.int32), (ends - starts).astype(np.float32)
    )
    openings = np.arange(len(planned), dtype=np.int32), moments, Row(parents.codes.T, parents.positions.T)
    statistics, params, given = devices.replicate((statistics, params, given), devices.local_mesh())
    lengths, found = np.where(may_end and design.open_ended, 2 * design.longest * (planned > 0), planned), []

    def run(key: PRNGKeyArray, queue: Int[np.ndarray, " waiting"]) -> None:
        whose, number, busy, cursor = np.resize(queue, lanes), np.zeros(lanes, int), np.zeros(lanes, bool), None
        for block in itertools.count():
            if len(free := np.flatnonzero(~busy)[: len(queue)]):
                (whose[free], queue), number[free], busy[free] = np.split(queue, [len(free)]), 0, True
                index, moment, above = devices.shared_out(jax.tree.map(lambda x: x[whose], openings))
                fresh = (
                    _begin(design, statistics, moment)
                    if given is None
                    else resume(design, statistics, params, given, index, moment)
                )
                cursor = fresh if cursor is None else _refilled(cursor, fresh, number == 0)
            if not busy.any():
                return
            cursor, piece = _advance(
                key, np.uint32(block), design, statistics, params, above, cursor, np.bool_(may_end)
            )
            piece = jax.device_get(piece)
            if may_end and design.irregular:
                lane, step = np.nonzero(np.isnan(piece[-1]) & busy[:, None])
                np.minimum.at(lengths, whose[lane], number[lane] + step + 1)
            lane, step = np.nonzero((number[:, None] + np.arange(steps) < lengths[whose, None]) & busy[:, None])
            found.append((whose[lane], number[lane] + step, [x if x is None else x[..., lane, step] for x in piece]))
            number += steps
            busy &= number < lengths[whose]

    order = np.argsort(-planned, kind="stable")[: np.count_nonzero(planned)]
    count = min(int(np.clip(round(planned.sum() / (lanes * planned.max(initial=1))), 1, MOST_QUEUES)), len(order))
    with ThreadPoolExecutor(devices.worker_count()) as pool:
        list(pool.map(run, devices.keys(rng, count), (order[i::count] for i in range(count))))
    offsets, owner = np.cumsum(lengths) - lengths, np.repeat(np.arange(len(lengths)), lengths)
    codes, levels = np.zeros((slots, len(owner)), np.int8), np.zeros((slots, len(owner)), np.float32)
    gaps: Float[np.ndarray, " row"] = np.zeros(len(owner), np.float32)
    tables: list[np.ndarray] = [codes, levels, gaps]
    for parent, number, piece in found:
        for table, part in zip(tables, piece, strict=True):
            if part is not None:
                table[..., offsets[parent] + number] = part
    # Added up again in whole numbers: the device's float32 steps only steer.
    whole_gaps = np.fmax(gaps, 0).astype(np.int64).clip(design.least_gap)
    elapsed, rows_after = np.cumsum(whole_gaps) - whole_gaps, (offsets + lengths - 1)[owner] - np.arange(len(owner))
    ticks = starts[owner] + elapsed - elapsed[offsets[owner]]
    return Slots(codes, levels), owner, np.minimum(ticks, ends[owner] - rows_after * design.least_gap)
