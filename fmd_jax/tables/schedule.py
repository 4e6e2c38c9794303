"""The calendar as the sequence generator sees it: which days are open, which end a month, and on which a row is due.

A gap in days is drawn as a number of blocks, and then as one day of the last block.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fmd_jax.tables.design import Design, Moment
from fmd_jax.tables.rows import FORBIDDEN, IMPOSSIBLE
from fmd_jax.training.layers import computed_once

# Whole weeks, so that a place in a block is a weekday, and more than a month.
BLOCK = 35
CLOSED = FORBIDDEN
DAY_FEATURES = 12
# After 28 years, dates fall on the same weekdays again.
_CYCLE = 10_227


class _Days(NamedTuple):
    day: Array
    month_end: Array
    to_next_month: Array
    weekday_rate: Array
    monthday_rate: Array


def _month_start(days: Int[np.ndarray, " day"], months_on: int = 0) -> Int[np.ndarray, " day"]:
    return (days.astype("M8[D]").astype("M8[M]") + np.timedelta64(months_on, "M")).astype("M8[D]").astype(int)


def day_of_month(days: Int[np.ndarray, " day"]) -> Int[np.ndarray, " day"]:
    """From 0, with 30 for the last day of every month."""
    return np.where(days + 1 == _month_start(days, 1), 30, days - _month_start(days))


@functools.lru_cache(8)
def _table(design: Design) -> Float[np.ndarray, "fact day"]:
    days = (design.first_day or 0) + np.arange(design.span + _CYCLE + BLOCK)
    day = day_of_month(days)
    later = np.minimum(_month_start(days, 1) + day, _month_start(days, 2) - 1)
    rates = np.array(design.weekdays)[days % 7], np.array(design.monthdays).clip(-5)[day]
    return np.array([day, day == 30, later - days, *rates], np.float32)


def _days(design: Design, tick: Array, later: Int[np.ndarray, "block 1"] | int = 0) -> _Days:
    tick = tick.astype(int)
    place = computed_once(jnp.where(tick > design.span, design.span + (tick - design.span) % _CYCLE, tick.clip(0)))
    return _Days(*computed_once([jnp.take(fact, place + later, mode="clip") for fact in _table(design)]))


def _month_later(design: Design, tick: Array) -> Array:
    return tick + _days(design, tick).to_next_month


def echo(design: Design, moment: Moment) -> tuple[Int[Array, " row"], Int[Array, " row"], Int[Array, " row"]]:
    """How many rows back the like row of a month ago is, or 0; today's rows so far; and that day's rows after it."""
    earlier = jnp.asarray(moment.earlier)
    then, today = _month_later(design, earlier) == moment.tick, (earlier == moment.tick).sum(0)
    left = then.sum(0) - today
    return jnp.where(left > 0, then.argmax(0) + left, 0), today, (left - 1).clip(0)


def features(design: Design, moment: Moment) -> list[Float[Array, " row"]]:
    """The place in the month, the time since the last row, and what happened on this day a month ago."""
    days, (lag, today, more) = _days(design, moment.tick), echo(design, moment)
    since = jnp.where(moment.number > 0, moment.tick - jnp.asarray(moment.earlier)[0], 0)
    waves = [wave(days.day * (2 * np.pi * harmonic / 31)) for harmonic in (1, 2) for wave in (jnp.sin, jnp.cos)]
    flags = [days.month_end, lag > 0, today > 0, today > 1, more > 0, (since % 7 == 0) & (since > 0)]
    return [*waves, *(2.0 * flag for flag in flags), jnp.log1p(since) / 2]


def _due(ticks: Float[Array, "recent row"], first: Float[Array, " row"]) -> Float[Array, "block row"]:
    """Which days from `first` are among `ticks`. Bits spare a comparison of all with all."""
    place = (ticks - first).clip(-1, 32).astype(jnp.int32)
    bits = jnp.where((place >= 0) & (place < 32), jnp.uint32(1) << place.astype(jnp.uint32), jnp.uint32(0))
    any_row = jax.lax.reduce(bits, np.uint32(0), jax.lax.bitwise_or, (0,))
    return jnp.pad((any_row >> np.arange(32, dtype=np.uint32)[:, None]) & 1, ((0, BLOCK - 32), (0, 0))) * 1.0


def day_logits(
    design: Design, outputs: Float[Array, "output row"], moment: Moment, block: Array, room: Array
) -> Float[Array, "block row"]:
    """For each day of `block`, counted from 1, as that of the next row. None is more than `room` days away."""
    gap = (block - 1) * BLOCK + np.arange(1, BLOCK + 1, dtype=np.float32)[:, None]
    days, earlier = _days(design, moment.tick + gap[0], np.arange(BLOCK)[:, None]), jnp.asarray(moment.earlier)
    monthly = _month_later(design, jnp.concatenate([moment.tick[None], earlier]))
    once, twice = (_due(ticks, moment.tick + gap[0]) for ticks in (monthly, _month_later(design, monthly)))
    # A day on which a row is sure to come also rules out all days after it.
    sure = [days.month_end, once, once * twice]
    passed = [np.tri(BLOCK, k=-1, dtype=np.float32) @ flag for flag in sure]
    alike = [days.day == _days(design, moment.tick).day, gap == moment.tick - earlier[0]]
    facts = [*sure, *passed, twice, *alike, days.monthday_rate, days.weekday_rate.clip(-2), jnp.log(gap.clip(1))]
    logits = outputs[:BLOCK] + 3 * sum(weight * fact for weight, fact in zip(outputs[BLOCK:], facts, strict=True))
    return logits + days.weekday_rate + IMPOSSIBLE * ((gap > room) | (gap < design.least_gap))
