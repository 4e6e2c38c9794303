"""Generating parents and sequences, as pure functions of the `Design`, the `Statistics` and the parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fmd_jax.arrays import Leaf
from fmd_jax.tables import networks, rows
from fmd_jax.tables.networks import Design, Moment
from fmd_jax.tables.rows import Past, Row, Vocabulary
from fmd_jax.training.parameters import Params


class Gaps(NamedTuple):
    """The last child slot as ticks: `values` for its codes, and `knots` at `positions` for its intervals."""

    values: Float[Leaf, " code"]
    positions: Float[Leaf, " knot"]
    knots: Float[Leaf, " knot"]


class Statistics(NamedTuple):
    """What is counted from the data before any gradient step."""

    parent: Vocabulary
    child: Vocabulary
    gaps: Gaps
    fixed_by_date: Int[Leaf, "slot tick"]


class Cursor(NamedTuple):
    """Sequences between two rows. `recent` is a ring of the last season's rows, the oldest at `turn`."""

    memory: Float[Array, "half batch"]
    past: Past
    moment: Moment
    recent: Row
    turn: Int[Array, ""]


class Trace(NamedTuple):
    """Rows with what each was drawn from, as time x batch rows."""

    row: Row
    past: Past
    moment: Moment


def call(design: Design, statistics: Statistics, params: Params, method: str, *arguments: Any) -> Any:
    """A method of the sequence generator."""
    network = networks.SequenceGenerator(design, *statistics.child.interval.shape)
    return network.apply({"params": params["child"]}, *arguments, method=method)


def parent_weights(design: Design, statistics: Statistics, params: Params) -> rows.Weights:
    """The parent generator's row."""
    return rows.Weights(*networks.ParentGenerator(design).apply({"params": params["parent"]}, statistics.parent))


def parent_laws(design: Design, statistics: Statistics, params: Params, row: Row) -> tuple[rows.Law, Past]:
    """The law of each slot of the given parents."""
    past, context = rows.no_past(statistics.parent, row.code.shape[1]), jnp.zeros((design.width, 1))
    return rows.laws(
        statistics.parent, parent_weights(design, statistics, params), context, row, past, design.parent_numeric
    ), past


def draw_parents(
    design: Design,
    statistics: Statistics,
    params: Params,
    uniform: Float[Array, "slot draw batch"],
    given: Row | None = None,
) -> tuple[Row, Float[Array, " batch"]]:
    """New parents, and the log likelihood of their `given` slots."""
    count, weights = uniform.shape[-1], parent_weights(design, statistics, params)
    return rows.draw(
        statistics.parent,
        weights,
        jnp.zeros((design.width, count)),
        rows.no_past(statistics.parent, count),
        uniform,
        design.parent_numeric,
        given,
    )


def embed_parents(design: Design, statistics: Statistics, params: Params, parents: Row) -> Float[Array, "width batch"]:
    """What sequences are conditioned on."""
    return call(design, statistics, params, "embed_parent", networks.flatten(rows.features(statistics.parent, parents)))


def blank_memory(design: Design, batch: int) -> Float[Array, "half batch"]:
    """The recurrence before it has seen a row."""
    return jnp.zeros((design.width // 2, batch))


def begin(design: Design, statistics: Statistics, moment: Moment) -> Cursor:
    """Before the first rows."""
    past = rows.no_past(statistics.child, len(moment.tick))
    recent = jax.tree.map(lambda x: jnp.broadcast_to(x, (max(design.season, 1), *x.shape)), past.last)
    return Cursor(blank_memory(design, len(moment.tick)), past, moment, recent, jnp.zeros((), int))


def child_laws(
    design: Design, statistics: Statistics, params: Params, parents: Row, trace: Trace, valid: Bool[Array, "time batch"]
) -> tuple[rows.Law, Float[Array, "half batch"]]:
    """The law of each slot of known rows, all at once, and the memory after them."""
    embedded, memory = embed_parents(design, statistics, params, parents), blank_memory(design, valid.shape[1])
    context, memory = call(
        design, statistics, params, "__call__", statistics.child, embedded, memory, trace.past, trace.moment, valid
    )
    past = trace.past if design.recurrent else rows.no_past(statistics.child, valid.size)
    return rows.laws(
        statistics.child,
        call(design, statistics, params, "row_weights"),
        context,
        trace.row,
        past,
        design.child_numeric,
    ), memory


def _gap(design: Design, statistics: Statistics, row: Row, moment: Moment) -> Float[Array, " batch"]:
    if not design.irregular:
        return jnp.full_like(moment.tick, float(design.least_gap))
    gaps, code = statistics.gaps, row.code[-1]
    drawn = jnp.where(
        rows.look_up(statistics.child.interval[-1], code),
        jnp.rint(jnp.interp(row.level[-1], gaps.positions, gaps.knots)),
        rows.look_up(gaps.values, code),
    )
    # Leave room for the rows to come.
    return jnp.maximum(
        jnp.minimum(drawn, moment.ticks_left - (moment.rows_left - 1) * float(design.least_gap)),
        float(design.least_gap),
    )


def roll_out(
    design: Design,
    statistics: Statistics,
    params: Params,
    parents: Row,
    cursor: Cursor,
    uniform: Float[Array, "time slot draw batch"],
) -> tuple[Cursor, Trace, Float[Array, "time batch"]]:
    """Generate rows one after another, each fed back; also returns the gap after each."""
    embedded, weights = (
        embed_parents(design, statistics, params, parents),
        call(design, statistics, params, "row_weights"),
    )
    batch = uniform.shape[-1]

    def step(cursor: Cursor, uniform: Array) -> tuple[Cursor, Any]:
        memory, past, moment, recent, turn = cursor
        past = past if design.recurrent else rows.no_past(statistics.child, batch)
        context, memory = call(design, statistics, params, "__call__", statistics.child, embedded, memory, past, moment)
        forced = (
            jnp.asarray(statistics.fixed_by_date)[:, networks.stamp_index(design, moment)] if design.stamped else None
        )
        row, _ = rows.draw(statistics.child, weights, context, past, uniform, design.child_numeric, forced=forced)
        gap, measured = _gap(design, statistics, row, moment), rows.look_up(statistics.child.measured, row.code)
        recent, turn = jax.tree.map(lambda ring, x: ring.at[turn].set(x), recent, row), (turn + 1) % len(recent.code)
        count = past.seen + measured
        following = Past(
            row,
            jax.tree.map(lambda ring: ring[turn], recent),
            past.mean + measured * (row.level - past.mean) / jnp.maximum(count, 1),
            count,
        )
        later = Moment(moment.tick + gap, moment.number + 1, moment.rows_left - 1, moment.ticks_left - gap)
        return Cursor(memory, following, later, recent, turn), (Trace(row, past, moment), gap)

    cursor, (trace, gaps) = jax.lax.scan(step, cursor, uniform)
    return cursor, jax.tree.map(lambda x: jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1), trace), gaps
