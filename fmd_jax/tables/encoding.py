"""Linked tables as slots and back, by way of a `Grid` of floats in which rules can be kept."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fmd_jax.data import names
from fmd_jax.data.json_fields import frozen
from fmd_jax.schema import grid as grids
from fmd_jax.schema import relational, rules
from fmd_jax.schema.clock import Clock
from fmd_jax.schema.grid import Field, Grid, Index, Values
from fmd_jax.schema.relational import Linked
from fmd_jax.schema.rules import Rule
from fmd_jax.tables import columns, numeric, price_lists, roundness
from fmd_jax.tables import timeline as timelines
from fmd_jax.tables.calendar import CalendarColumn
from fmd_jax.tables.categorical import Categorical
from fmd_jax.tables.columns import Column, IdSource, Slots
from fmd_jax.tables.timeline import Timeline

# The first slot of a parent, where there are keyless rows: whether it only stands in for one.
_STAND_IN = Column("keyless", "bool", Categorical((False, True)))
# In a grid, beside the columns: the exact times, which floats cannot hold.
TICKS = "\0ticks"
Cells = dict[str, Values]


class Groups(NamedTuple):
    """Parents that share part of their key, as the tills of a shop do, come in groups of one of these `sizes`.

    A group has one value of each `shared` column, and its parents differ in the `members` of the key.
    """

    sizes: tuple[int, ...]
    shared: tuple[Any, ...]
    members: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The parent generator draws `parent` and `lifted`, the child's draws `child`, and each a part of the `timeline`.

    `lifted` are child columns that are constant within a parent. Of a key's columns, `keys` get new values; any
    others are attributes among `parent`. There are `keyless` rows without a key for each row with one; `blanks`
    are their empty columns, with types.
    """

    parent: tuple[Column, ...]
    lifted: tuple[Column, ...]
    child: tuple[Column, ...]
    calendar: tuple[CalendarColumn, ...]
    keys: tuple[Column, ...]
    timeline: Timeline
    parent_names: tuple[Any, ...]
    child_names: tuple[Any, ...]
    parent_key: tuple[Any, ...]
    child_key: tuple[Any, ...]
    time: Any
    keyless: float = 0.0
    blanks: tuple[tuple[Any, str], ...] = ()
    rules: tuple[Rule, ...] = ()
    groups: Groups | None = None

    @property
    def clock(self) -> Clock:
        """Of the time column."""
        return self.timeline.clock

    @property
    def parent_columns(self) -> tuple[Column, ...]:
        """All that the parent generator draws, in order."""
        return (*[_STAND_IN] * bool(self.keyless), *self.parent, *self.lifted, *self.timeline.parent_columns)

    @property
    def child_columns(self) -> tuple[Column, ...]:
        """All that the sequence generator draws, in order."""
        return (*self.child, *filter(None, [self.timeline.hour]), self.timeline.gap)

    @property
    def key(self) -> list[Any]:
        """As `relational.link` takes it."""
        return relational.joined_key(self.parent_key, self.child_key)

    @functools.cached_property
    def fields(self) -> dict[str, Field]:
        """Of a grid."""
        time = Field("date", 1e-6) if self.clock.spelling else Field("number", 10.0**-self.clock.decimals)
        drawn = {column.place: column.field for column in (*self.parent, *self.lifted, *self.child)}
        return {str(self.time): time} | drawn | {str(column.name): column.field for column in self.calendar}


def to_json(encoding: Encoding) -> dict[str, Any]:
    """The inverse of `from_json`."""
    return dataclasses.asdict(encoding) | {"rules": list(map(rules.to_json, encoding.rules))}


def from_json(stored: dict[str, Any]) -> Encoding:
    """A stored encoding."""
    fields = frozen(stored)
    fields |= {name: tuple(map(columns.from_json, fields[name])) for name in ("parent", "lifted", "child", "keys")}
    fields["rules"] = tuple(map(rules.from_json, stored.get("rules", ())))
    fields["calendar"] = tuple(CalendarColumn(**frozen(column)) for column in fields["calendar"])
    fields["timeline"] = timelines.from_json(fields["timeline"])
    fields["groups"] = fields.get("groups") and Groups(*fields["groups"])
    return Encoding(**fields)


def read(wanted: tuple[Column, ...], frame: pd.DataFrame) -> Cells:
    """The floats of those columns that the frame has."""
    cells = {
        column.place: column.read(frame[name], f"column {name!r}")
        for column in wanted
        for name in names.matching(frame, column.name if column.zone_of is None else column.zone_of)[:1]
        if not column.roundness_of
    }
    for column in (column for column in wanted if column.roundness_of in cells):
        cells[column.place] = 1.0 * roundness.of(cells[column.roundness_of], _steps(column))
    return cells


def _steps(column: Column) -> tuple[float, ...]:
    assert isinstance(column.codec, Categorical)
    return column.codec.values


def timed(encoding: Encoding, above: Cells, parents: int, owner: Index, ticks: Index) -> Grid:
    """A grid whose rows have only their times as yet, and what follows from those."""
    below = {TICKS: ticks, str(encoding.time): grids.times(encoding.clock, ticks)}
    below |= {str(column.name): column.numbers(encoding.clock.stamps(ticks)) for column in encoding.calendar}
    return Grid(encoding.fields, above, below, owner, parents, str(encoding.time))


def grid_of(encoding: Encoding, tables: Linked) -> Grid:
    """Real tables as floats."""
    above = read(encoding.parent, tables.parent) | read(
        encoding.lifted, tables.child.take(timelines.first_rows(tables.lengths))
    )
    grid = timed(encoding, above, len(tables.parent), tables.owner, tables.ticks)
    grid.below.update(read(encoding.child, tables.child))
    return dataclasses.replace(grid, people=tables.people)


def context_of(column: Column, grid: Grid, earlier: Mapping[str, Slots]) -> Index | None:
    """Of a column's rows, from the slots of the columns before it."""
    if column.depends_on == (price_lists.FIRST_ROW,):
        return grid.starts - 1
    codes = [
        np.searchsorted(column.periods, grid.below[name]) if name == grid.time else earlier[name].codes[0]
        for name in column.depends_on
    ]
    return price_lists.joined(codes) if codes else None


def slots_of(wanted: tuple[Column, ...], grid: Grid, table: str) -> dict[str, Slots]:
    """A column that the grid lacks is not given, and nor is one whose anchor it lacks."""
    owner, present = grid.owners(table), {"", *grid.above, *(grid.below if table == "child" else ())}
    found = {column.place: column.unknown(len(owner)) for column in wanted}
    for column in (column for column in wanted if {column.place, column.anchor} <= present):
        anchor = grid.get(column.anchor, table) if column.anchor else None
        found[column.place] = column.slots(
            grid.get(column.place, table), owner, anchor, context_of(column, grid, found)
        )
    return found


def parent_slots(encoding: Encoding, grid: Grid, timing: bool = False) -> Slots:
    """With `timing`, the number of each parent's rows and their start are given too."""
    line, owner = encoding.timeline, np.arange(grid.parents)
    genuine = [_STAND_IN.slots(np.zeros(grid.parents), owner)] * bool(encoding.keyless)
    timed = [column.unknown(grid.parents) for column in line.parent_columns]
    if timing:
        values = line.parent_values(grid, line.steps(grid.below[TICKS]), encoding.rules)
        timed = [column.slots(x.astype(float), owner) for column, x in zip(line.parent_columns, values, strict=True)]
    own = slots_of((*encoding.parent, *encoding.lifted), grid, "parent").values()
    return columns.join([*genuine, *own, *timed], grid.parents)


def child_slots(encoding: Encoding, grid: Grid) -> Slots:
    """Of all rows."""
    line, ticks = encoding.timeline, grid.below[TICKS]
    hours = [line.hour.slots(line.hours(ticks), grid.owner)] if line.hour else []
    gaps = line.gap.slots(line.gap_values(line.steps(ticks), grid.owner).astype(float), grid.owner)
    return columns.join([*slots_of(encoding.child, grid, "child").values(), *hours, gaps], len(ticks))


def stand_ins(parents: Slots, models: Index) -> Slots:
    """A parent for each keyless row: one of `parents`, marked as a stand-in."""
    chosen = parents.take(models)
    chosen.codes[0] = 1
    return chosen


def fill(wanted: tuple[Column, ...], parts: list[Slots], grid: Grid, table: str) -> None:
    """Enter drawn slots in the grid."""
    cells, forms = grid.above if table == "parent" else grid.below, {c.roundness_of: c for c in wanted}
    slots = {column.place: part for column, part in zip(wanted, parts, strict=False)}
    for column, part in zip(wanted, parts, strict=False):
        anchor = grid.get(column.anchor, table) if column.anchor else None
        values = column.drawn(part, anchor, context_of(column, grid, slots))
        if form := forms.get(column.place):
            assert isinstance(column.codec, numeric.Numeric)
            rounded = roundness.given(
                values, cells[form.place].astype(int), _steps(form), numeric.hashed(part.positions[0])
            )
            fits = (
                (part.codes[0] < column.codec.intervals)
                & (column.codec.low <= rounded)
                & (rounded <= column.codec.high)
            )
            values = np.where(fits, rounded, values)
        cells[column.place] = values


def write_parents(
    encoding: Encoding, grid: Grid, ids: IdSource, given: pd.DataFrame
) -> tuple[pd.DataFrame, dict[Any, pd.Series]]:
    """The parent table, and the columns that the children repeat. Values that were `given` come back as they were."""
    own, lifted = (columns.write_all(part, grid.above, ids) for part in (encoding.parent, encoding.lifted))
    own |= {column.name: column.write(np.zeros(grid.parents), ids) for column in encoding.keys}
    may_be_empty = {column.name for column in (*encoding.parent, *encoding.lifted) if column.may_be_empty}
    for name, values in given.items():
        home = own if name in own else lifted
        home[name] = values.where(values.notna(), home[name]) if values.hasnans and name not in may_be_empty else values
    keys = {theirs: own[ours] for ours, theirs in zip(encoding.parent_key, encoding.child_key, strict=True)}
    return pd.DataFrame({name: (lifted | own)[name] for name in encoding.parent_names}), lifted | keys


def write_children(
    encoding: Encoding, inherited: Mapping[Any, pd.Series], owner: Index, cells: Cells, ids: IdSource
) -> pd.DataFrame:
    """The child table, with the input's columns in the input's order."""
    values = {name: pd.Series(x.array.take(owner), dtype=x.dtype, copy=False) for name, x in inherited.items()}
    values |= columns.write_all(encoding.child, cells, ids)
    values |= {column.name: column.write(encoding.clock.stamps(cells[TICKS])) for column in encoding.calendar}
    values[encoding.time] = encoding.clock.write(cells[TICKS], values.get(f"zone of {encoding.time}"))
    return pd.DataFrame({name: values[name] for name in encoding.child_names}, copy=False)
