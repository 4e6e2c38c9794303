"""When a parent's rows fall. The generators count in steps: ticks of the clock or, for irregular events, days."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from fmd_jax.data.json_fields import frozen
from fmd_jax.schema import clock, description, rarity, rules
from fmd_jax.schema import grid as grids
from fmd_jax.schema.clock import Clock
from fmd_jax.schema.dates import DAY
from fmd_jax.schema.grid import Grid, Index, Values
from fmd_jax.schema.relational import Linked
from fmd_jax.tables import columns, numeric
from fmd_jax.tables.columns import Column, Options
from fmd_jax.tables.schedule import BLOCK, CLOSED

PerParent = Int[np.ndarray, " parent"]
_LEAST_DAYS = 14
_EXPECTED_TO_CLOSE = 20


@dataclasses.dataclass(frozen=True)
class Timeline:
    """A parent has a `count` of rows and a `start`, and each row a `gap` to the next. Steps run from 0 to `last`.

    `start` counts from the parent's column `anchor` or, if `from_end`, back from the latest possible step.
    With a `first_day`, steps are days, `gap` counts blocks of them, `hour` is the time of day if there is one,
    and `weekdays` are log rates. If `open_ended`, an empty gap ends a sequence, and `count` only sets its pace.
    Otherwise a sequence that the end of the period cuts off may have a `pace`, in steps a row, which gives its count.
    """

    clock: Clock
    count: Column
    start: Column
    gap: Column
    last: int
    least_gap: int
    from_end: bool
    anchor: str = ""
    usual_anchor: float = 0.0
    open_ended: bool = False
    first_day: int | None = None
    hour: Column | None = None
    distinct: bool = False
    weekdays: tuple[float, ...] = ()
    pace: Column | None = None

    @property
    def parent_columns(self) -> tuple[Column, ...]:
        """What a parent draws of it, in order."""
        return (*filter(None, [self.pace]), self.count, self.start)

    def moved(self, other: Clock, last: int) -> "Timeline":
        """For the period of another clock, up to its tick `last`."""
        if self.first_day is None:
            return dataclasses.replace(self, clock=other, last=last)
        first, final = (other.stamps(np.array([0, last])) // DAY).tolist()
        return dataclasses.replace(self, clock=other, first_day=first, last=final - first)

    def steps(self, ticks: Index) -> Index:
        """Of ticks."""
        return ticks if self.first_day is None else self.clock.stamps(ticks) // DAY - self.first_day

    def hours(self, ticks: Index) -> Values:
        """The time of day, in the clock's steps."""
        return (self.clock.stamps(ticks) % DAY // self.clock.step).astype(float)

    def ticks(self, steps: Index, hours: Values | None, owner: Index, after: PerParent | None = None) -> Index:
        """The inverse of `steps` and `hours`, in order within each parent, and not before its tick `after`."""
        if self.first_day is None:
            return steps
        stamps, grid = (self.first_day + steps) * DAY, self.clock
        if hours is None:
            return grid.nearest(stamps + grid.stamps(np.zeros(1, int)) % DAY)
        ticks = grid.nearest(stamps + hours.astype(np.int64) * grid.step + grid.origin % grid.step)
        ticks = ticks[np.lexsort((ticks, owner))]
        ticks = ticks if after is None else np.maximum(ticks, after[owner] + self.distinct)
        spacing = np.arange(len(ticks)) * self.distinct
        return pd.Series(ticks - spacing).groupby(owner).cummax().to_numpy() + spacing

    def step_at(self, grid: Grid, name: str, side: int = 0) -> Values:
        """A parent's date, year or number as the first step not before it if `side` is 1, else the last not after."""
        values, dated = grid.above[name], grid.fields[name].kind == "date"
        if dated and not self.clock.spelling:
            values = rules.years_of(values)
        elif self.clock.spelling and not dated:
            years = np.nan_to_num(values - 1970).clip(-290, 290).astype(int) + (side < 0)
            values = np.where(
                np.isnan(values), np.nan, years.astype("M8[Y]").astype("M8[D]").astype(float) - 1e-6 * (side < 0)
            )
        ticks = grids.ticks_at(self.clock, values)
        found = grids.times(self.clock, ticks)
        return np.where(
            np.isnan(values), np.nan, self.steps(ticks + (found < values) * (side > 0) - (found > values) * (side <= 0))
        )

    def window(self, grid: Grid, wanted: tuple[rules.Rule, ...]) -> tuple[Values, Values]:
        """The first and last step that the rules leave to each parent; infinite if they say nothing."""
        low, high = np.full(grid.parents, -np.inf), np.full(grid.parents, np.inf)
        for rule in wanted:
            if isinstance(rule, rules.Order) and rule.high == grid.time and rule.low in grid.above:
                low = np.fmax(low, self.step_at(grid, rule.low, 1))
            elif isinstance(rule, rules.Order) and rule.low == grid.time and rule.high in grid.above:
                high = np.fmin(high, self.step_at(grid, rule.high, -1))
        return low, high

    def ends(self, grid: Grid, wanted: tuple[rules.Rule, ...]) -> Values:
        """The last step that is open to each parent."""
        return np.minimum(self.window(grid, wanted)[1], self.last)

    def has_free_lengths(self, wanted: tuple[rules.Rule, ...]) -> bool:
        """Whether a parent may have a few rows more or less than it drew."""
        return self.count.varies_freely and not any(isinstance(r, rules.Total) and r.how == "count" for r in wanted)

    def origins(self, grid: Grid) -> Values:
        """What `start` counts from."""
        if not self.anchor:
            return np.zeros(grid.parents)
        return np.nan_to_num(self.step_at(grid, self.anchor), nan=self.usual_anchor)

    def latest_start(self, lengths: PerParent) -> PerParent:
        """The last step from which sequences still end within the real period."""
        return self.last - np.maximum(lengths - 1, 0) * self.least_gap * (not self.open_ended)

    def start_values(self, grid: Grid, steps: Index) -> Values:
        """What `start` holds for each parent. A childless one borrows another's, which nobody sees."""
        first = first_rows(grid.lengths)
        owner = grid.owner[first]
        return (
            self.latest_start(grid.lengths[owner]) - steps[first]
            if self.from_end
            else steps[first] - self.origins(grid)[owner]
        )

    def starts(self, grid: Grid, drawn: Values, lengths: PerParent, earliest: Values) -> PerParent:
        """The inverse of `start_values`. A start outside the period is mirrored into it, so that none pile up."""
        latest = np.maximum(self.latest_start(lengths), 0)
        steps = latest - drawn if self.from_end else drawn + self.origins(grid)
        steps = np.maximum(steps, -1 - steps)
        steps = np.minimum(steps, 2 * latest + 1 - steps).clip(0)
        return self.opened(np.maximum(steps, earliest).astype(np.int64))

    def paces(self, grid: Grid, steps: Index, wanted: tuple[rules.Rule, ...]) -> Values:
        """What `pace` holds for each parent: NaN unless its next row would have been due after the end."""
        first, final, ends = grid.summary(steps, "first"), grid.summary(steps, "last"), self.ends(grid, wanted)
        is_cut_off = ends - final < np.maximum((final - first) / np.maximum(grid.lengths - 1, 1), 1)
        return np.where(is_cut_off, (np.maximum(ends, final) - first + 1) / np.maximum(grid.lengths, 1), np.nan)

    def parent_values(self, grid: Grid, steps: Index, wanted: tuple[rules.Rule, ...]) -> list[Values]:
        """What the `parent_columns` hold. A parent with a pace borrows the count of one that stopped by itself."""
        counts, starts = grid.lengths.copy(), self.start_values(grid, steps)
        if not self.pace:
            return [counts, starts]
        paces = self.paces(grid, steps, wanted)
        if len(stopped := counts[np.isnan(paces) & (counts > 0)]):
            counts[~np.isnan(paces)] = np.random.default_rng(0).choice(stopped, (~np.isnan(paces)).sum())
        return [paces, counts, starts]

    def lengths(self, counts: PerParent, paces: Values, starts: PerParent, ends: Values) -> PerParent:
        """The inverse of `paces`. The drawn `counts` stand where there is none, or it would give too many rows.

        A count that does not fit before the end wraps around. Cut short, sequences would pile up there.
        """
        room = np.maximum(ends - starts, 0)
        paced = np.rint((room + 1) / paces).clip(1)
        if self.least_gap and not self.open_ended:
            fitting = room // self.least_gap + 1
            wrapped = (counts - 1) % np.maximum(fitting - bool(self.pace), 1) + 1
            counts, paced = np.where((starts <= ends) & (counts > 0), wrapped, counts), np.minimum(paced, fitting)
        return np.where((paced <= self.count.span[1]) & (counts > 0), paced, counts).astype(np.int64)

    def opened(self, steps: Index) -> Index:
        """The next step that is not on a weekday without real rows."""
        for _ in self.weekdays:
            steps = steps + (np.array(self.weekdays)[(steps + (self.first_day or 0)) % 7] == CLOSED)
        return steps

    def gap_values(self, steps: Index, owner: Index) -> Values:
        """What `gap` holds for each row. Unless sequences are open-ended, a last row's is not used."""
        gaps, followed = gaps_of(steps, owner)
        gaps = gaps if self.first_day is None else -(-gaps // BLOCK)
        return np.where(followed, gaps, np.nan if self.open_ended else np.resize(gaps[followed], len(gaps)))


def from_json(stored: dict[str, Any]) -> Timeline:
    """The inverse of `dataclasses.asdict`."""
    hidden: Any = {
        name: columns.from_json(stored[name]) for name in ("count", "start", "gap", "hour", "pace") if stored.get(name)
    }
    return Timeline(**frozen(stored) | hidden | {"clock": clock.from_json(stored["clock"])})


def regular(grid: Clock, last: int) -> Timeline:
    """One row at each tick, and nothing to draw."""
    one = Column("one", "int64", numeric.only_masses(np.ones(1), ()))
    return Timeline(grid, one, one, one, last, 1, False)


def gaps_of(steps: Index, owner: Index) -> tuple[Index, Bool[np.ndarray, " row"]]:
    """Steps from each row to the next, and which rows have a next."""
    return np.diff(steps, append=0), np.append(owner[1:] == owner[:-1], False)


def first_rows(lengths: PerParent) -> PerParent:
    """Each parent's first child row; a childless one borrows another's."""
    offsets = np.cumsum(lengths) - lengths
    return np.where(lengths > 0, offsets, offsets[np.resize(np.flatnonzero(lengths), len(lengths))])


def in_shared_period(tables: Linked, least: int) -> tuple[Linked, int]:
    """Ticks counted from a start, and the last tick, that are no one parent's. A few rows may fall outside."""
    low, high = rarity.bounds(tables.ticks.astype(float), tables.whose(tables.owner), least)
    start = min(max(int(np.ceil(low)), 0), int(tables.ticks.max()))
    moved = tables._replace(
        clock=tables.clock.starting_at(start), ticks=tables.ticks - start, keyless_ticks=tables.keyless_ticks - start
    )
    return moved, int(np.clip(int(high) - start, 0, moved.ticks.max()))


def log_rates(places: Index, all_places: Index, size: int) -> tuple[float, ...]:
    """How much commoner than in the period as a whole each place in a cycle is among the rows."""
    seen = np.bincount(places, minlength=size)
    expected = np.bincount(all_places, minlength=size) * len(places) / len(all_places)
    rates = np.log((seen + _EXPECTED_TO_CLOSE / 4) / (expected + _EXPECTED_TO_CLOSE / 4)).round(2)
    return tuple(np.where((seen == 0) & (expected >= _EXPECTED_TO_CLOSE), CLOSED, rates).tolist())


def _goes_by_days(tables: Linked, gaps: Index) -> bool:
    """Dates do, and so do finer stamps that favour some hours or weekdays and follow no one interval."""
    grid, stamps = tables.clock, tables.clock.stamps(tables.ticks)
    if not grid.spelling or grid.unit == "month" or np.ptp(stamps) < _LEAST_DAYS * DAY:
        return False
    if grid.unit == "weekday" or grid.step >= DAY:
        return grid.step == (1 if grid.unit == "weekday" else DAY) and grid.stride == 1
    hour = max(grid.step, DAY // 24)
    cycles = np.bincount(stamps % DAY // hour, minlength=DAY // hour), np.bincount(stamps // DAY % 7, minlength=7)
    uneven = any(seen.min() < 0.75 * seen.mean() - 3 * seen.mean() ** 0.5 for seen in cycles)
    return uneven and pd.Series(gaps[gaps > 0]).value_counts(normalize=True).max() < 0.5


def _runs_to_the_end(grid: Grid, steps: Index, ends: Values) -> bool:
    """Whether the period cuts sequences off, rather than that they have some number of rows and stop."""
    gaps, followed = gaps_of(steps, grid.owner)
    longest = np.nan_to_num(grid.summary(np.where(followed, gaps, np.nan), "max"))
    return bool((ends - grid.summary(steps, "last") <= longest)[grid.owner].mean() > 0.9)


def _anchored(timeline: Timeline, grid: Grid, steps: Index) -> Timeline:
    """With the parent's column that foretells its start best, if one does."""
    dated = bool(timeline.clock.spelling)
    yearly = dated or rules.are_years(grid, grid.time, "child")
    candidates = []
    for name in grid.above:
        kind = grid.fields[name].kind
        if yearly if kind == "date" else kind == "number" and (not dated or rules.are_years(grid, name, "parent")):
            known = pd.Series(timeline.step_at(grid, name)).dropna()
            if len(known) > grid.parents / 2:
                candidates.append(
                    dataclasses.replace(timeline, from_end=False, anchor=name, usual_anchor=float(round(known.mean())))
                )
    return columns.least_spread({each: each.start_values(grid, steps) for each in (timeline, *candidates)})


def _paced(
    timeline: Timeline,
    grid: Grid,
    wanted: tuple[rules.Rule, ...],
    paces: Values,
    least: int,
    encoded: Callable[..., Column],
) -> Timeline:
    """With a pace, if that tells more about the sequences that are cut off than their count does."""
    cut = ~np.isnan(paces)
    shared = len(np.unique(grid.holders("parent")[cut])) >= max(least, 1)
    if timeline.open_ended or timeline.from_end or not (shared and timeline.has_free_lengths(wanted)):
        return timeline
    if columns.least_spread({"count": np.log(grid.lengths[cut]), "pace": np.log(paces[cut])}) == "count":
        return timeline
    pace = encoded("pace", paces, np.arange(grid.parents))
    return dataclasses.replace(timeline, pace=pace if pace.radices else None)


def fit(tables: Linked, grid: Grid, wanted: tuple[rules.Rule, ...], last: int, options: Options) -> Timeline:
    """For tables that are `in_shared_period` up to the tick `last`, and are shown by `grid`."""

    def hidden(name: str, values: Values, owner: Index) -> Column:
        number = description.Column(name, type="number")
        return columns.fit(pd.Series(values, name=name), tables.whose(owner), number, options._replace(ranks=True))

    (gaps, followed), owner = gaps_of(tables.ticks, tables.owner), tables.owner
    timeline, count = regular(tables.clock, last), hidden("rows", tables.lengths, np.arange(grid.parents))
    gap = hidden("gap", gaps[followed], owner[followed]) if followed.any() else timeline.gap
    timeline = dataclasses.replace(timeline, count=count, least_gap=int(gap.span[0]))
    if gap.radices and _goes_by_days(tables, gaps[followed]):
        timeline = dataclasses.replace(timeline, first_day=0, distinct=timeline.least_gap > 0).moved(tables.clock, last)
        days, first = timeline.steps(tables.ticks), timeline.first_day or 0
        timeline = dataclasses.replace(
            timeline,
            least_gap=int(hidden("gap", gaps_of(days, owner)[0][followed], owner[followed]).span[0]),
            hour=hidden("time of day", timeline.hours(tables.ticks), owner)
            if tables.clock.unit != "weekday" and tables.clock.step < DAY
            else None,
            weekdays=log_rates((days + first) % 7, (first + np.arange(timeline.last + 1)) % 7, 7),
        )
    steps = timeline.steps(tables.ticks)
    if gap.radices:
        open_ended = timeline.has_free_lengths(wanted) and _runs_to_the_end(grid, steps, timeline.ends(grid, wanted))
        timeline = dataclasses.replace(timeline, open_ended=open_ended)
        used = followed | open_ended
        gap = hidden("gap", timeline.gap_values(steps, owner)[used], owner[used]).with_a_slot()
    variety = [
        len(np.unique(dataclasses.replace(timeline, from_end=end).start_values(grid, steps))) for end in (False, True)
    ]
    timeline = _anchored(dataclasses.replace(timeline, gap=gap, from_end=variety[1] < variety[0]), grid, steps)
    start = hidden("start", timeline.start_values(grid, steps), owner[first_rows(grid.lengths)])
    timeline = dataclasses.replace(timeline, start=start)
    return _paced(timeline, grid, wanted, timeline.paces(grid, steps, wanted), options.min_parents, hidden)
