"""Tables or series as named columns of floats: what rules are found in, and what samples are compared on."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from fmd_jax.data import names
from fmd_jax.data.series_set import SeriesSet
from fmd_jax.errors import InputError
from fmd_jax.schema import amounts, clock, dates, rarity
from fmd_jax.schema.description import Column, Schema
from fmd_jax.schema.relational import Linked

Values = Float[np.ndarray, " row"]
Index = Int[np.ndarray, " row"]


class Field(NamedTuple):
    """A "number" is rounded to `step` (0 if it is not), a "date" counts days from 1970, and a "label" is a place
    in `labels`, those of the most parents first, or one past them if it is unknown. The first `common` of them
    are so widespread that other real data would have them too.
    """

    kind: str
    step: float = 0.0
    labels: tuple[str, ...] = ()
    public: bool = False
    common: int = 0


@dataclass(frozen=True)
class Grid:
    """Columns `above` have a value for each parent, and those `below` for each row; NaN is a gap. Ids are left out.

    A child column that is constant within the real parents stands in both. Rows are in order of `owner` and `time`.
    `people` is as in `Linked`.
    """

    fields: dict[str, Field]
    above: dict[str, Values]
    below: dict[str, Values]
    owner: Index
    parents: int
    time: str = ""
    people: Int[np.ndarray, " parent"] | None = None

    @functools.cached_property
    def lengths(self) -> Int[np.ndarray, " parent"]:
        """Each parent's number of rows."""
        return np.bincount(self.owner, minlength=self.parents)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Which rows are their parent's first."""
        return np.diff(self.owner, prepend=-1) != 0

    @property
    def row_numbers(self) -> Index:
        """Each row's place among its parent's, from 0."""
        return np.arange(len(self.owner)) - (np.cumsum(self.lengths) - self.lengths)[self.owner]

    @property
    def varying(self) -> list[str]:
        """The columns that change within a parent."""
        return [name for name in self.below if name not in self.above]

    def get(self, name: str, table: str = "child") -> Values:
        """A column for each parent, or for each row if `table` is "child"."""
        if table == "parent":
            return self.above[name]
        return self.below[name] if name in self.below else self.above[name][self.owner]

    def as_keys(self, name: str, table: str = "child") -> Values:
        """A column in which a gap is a value that equals itself: infinity."""
        return np.nan_to_num(self.get(name, table), nan=np.inf)

    def owners(self, table: str) -> Index:
        """Whose each value of a column of `table` is."""
        return np.arange(self.parents) if table == "parent" else self.owner

    def holders(self, table: str) -> Index:
        """`owners`, as the people that privacy counts."""
        return self.owners(table) if self.people is None else self.people[self.owners(table)]

    def previous(self, values: Values) -> Values:
        """The value in the row before; NaN in a parent's first."""
        return np.where(self.starts, np.nan, np.roll(values, 1))

    def summary(self, values: Values, how: str) -> Float[np.ndarray, " parent"]:
        """Each parent's "sum", "mean", "std", "min", "max", "first", "last" or "count" of a column of rows."""
        found = pd.Series(values, copy=False).groupby(self.owner).agg(how)
        return found.reindex(range(self.parents), fill_value=0 if how in ("sum", "count") else np.nan).to_numpy(float)

    def pooled(self) -> "Grid":
        """With all labels that are not common as one."""
        ends = {name: field.common if field.kind == "label" else np.inf for name, field in self.fields.items()}
        above, below = (
            {name: np.minimum(x, ends[name]) for name, x in part.items()} for part in (self.above, self.below)
        )
        fields = {name: x._replace(labels=(*x.labels[: x.common], "(rare)")) for name, x in self.fields.items()}
        return replace(self, fields=fields, above=above, below=below)

    def take(self, parents: Int[np.ndarray, " chosen"], longest: float = np.inf) -> "Grid":
        """Some parents, in their order here, with at most the `longest` first rows of each."""
        places = np.full(self.parents, -1)
        places[np.sort(parents)] = np.arange(len(parents))
        rows = np.flatnonzero((places[self.owner] >= 0) & (self.row_numbers < longest))
        above = {name: values[places >= 0] for name, values in self.above.items()}
        below = {name: values[rows] for name, values in self.below.items()}
        people = None if self.people is None else self.people[places >= 0]
        owner = places[self.owner[rows]]
        return replace(self, above=above, below=below, owner=owner, parents=len(parents), people=people)

    def some(self, rows: int, least_parents: int = 60) -> "Grid":
        """Random parents with about `rows` rows in all. Sequences are cut short only to have `least_parents`."""
        order = np.random.default_rng(0).permutation(self.parents)
        count = int(np.searchsorted(np.maximum(self.lengths[order], 1).cumsum(), rows, "right"))
        least = min(least_parents, self.parents)
        return self.take(order[:count]) if count >= least else self.take(order[:least], max(rows // least, 8))


def resolution(values: Values) -> float:
    """The largest of 1, 0.1, .. 0.000001 that the values are multiples of, or 0."""
    some = values[np.isfinite(values)][:5000]
    steps = (10.0**-digits for digits in range(7))
    return (
        next((s for s in steps if np.allclose(some / s, np.rint(some / s), 2e-7 * (s < 1), 1e-6)), 0.0)
        if np.abs(some).max(initial=0) > 1e-5
        else 0.0
    )


def days(stamps: Int[np.ndarray, " row"]) -> Values:
    """Nanoseconds as days."""
    return np.where(stamps == dates.NOT_A_DATE, np.nan, stamps / dates.DAY)


def floats(values: pd.Series, owner: Index, column: Column, known: Field | None = None) -> tuple[Values, Field]:
    """A described column as a grid has it; labels are numbered as in `known`, if that is given."""
    place = f"column {column.name!r}"
    if column.type == "number":
        found = amounts.read(values, place, amounts.described(column))
        return found, known or Field("number", resolution(found), public=column.public)
    if column.type == "date":
        order, like = dates.order_of(column.spelling), dates.Spelling("text", column.spelling)
        read = dates.read(values, place, order, required=True, like=like if column.spelling else None)
        if read is None and clock.is_filled(values).any():
            raise InputError(f"{place} must hold dates, as in the real data")
        return days(read[0]) if read else np.full(len(values), np.nan), known or Field(
            "date", 1e-6, public=column.public
        )
    codes, distinct = pd.factorize(values)
    texts = np.array([names.as_text(value) for value in distinct.tolist()], object)
    holders = rarity.holders(codes, owner, len(texts))
    labels = tuple(dict.fromkeys(texts[np.argsort(-holders, kind="stable")]))
    field = known or Field(
        "label", 1.0, labels, column.public, int((holders >= np.clip(owner.max() // 20, 1, 8)).sum())
    )
    places = pd.Index(field.labels, dtype=object).get_indexer(texts)
    return np.append(np.where(places < 0, len(field.labels), places), np.nan)[codes], field


def times(fitted: clock.Clock, ticks: Index) -> Values:
    """Ticks as days, or as the numbers that they stand for."""
    stamps = fitted.stamps(ticks)
    return days(stamps) if fitted.spelling else stamps / 10.0**fitted.decimals


def ticks_at(fitted: clock.Clock, values: Values) -> Index:
    """The inverse of `times`, to the nearest tick. A gap counts as 0."""
    scale = dates.DAY if fitted.spelling else 10.0**fitted.decimals
    return fitted.nearest(np.rint((np.nan_to_num(values) * scale).clip(-9.2e18, 9.2e18)).astype(np.int64))


def name_of(schema: Schema, table: str, name: Any) -> str:
    """A column's name in a grid."""
    clash = (
        table == "parent" and table in schema.tables and any(column.name == name for column in schema.tables["child"])
    )
    return f"parent.{name}" if clash else str(name)


def of_tables(tables: Linked, schema: Schema, like: Grid | None = None) -> Grid:
    """Tables that `schema` describes. With `like`, labels are numbered as there."""
    time = times(tables.clock, tables.ticks)
    fields = {str(tables.time): Field("date", 1e-6) if tables.clock.spelling else Field("number", resolution(time))}
    found: dict[str, dict[str, Values]] = {"parent": {}, "child": {str(tables.time): time}}
    for table, columns in schema.tables.items():
        frame = tables.parent if table == "parent" else tables.child
        for column in columns:
            kept_key = column.role == "key" and table == next(iter(schema.tables))
            if column.type not in ("", "id") and (column.role == "attribute" or kept_key):
                name, values = (
                    name_of(schema, table, column.name),
                    frame[names.find_column(frame, column.name, f"the {table} table", "as in the real data")],
                )
                found[table][name], fields[name] = floats(
                    values,
                    tables.whose(np.arange(len(frame)) if table == "parent" else tables.owner),
                    column,
                    like.fields[name] if like else None,
                )
    grid = Grid(
        like.fields if like else fields,
        found["parent"],
        found["child"],
        tables.owner,
        len(tables.parent),
        str(tables.time),
        tables.people,
    )
    for name, values in found["child"].items():
        if name in like.above if like else name != grid.time and tables.is_constant_within_parents(pd.Series(values)):
            grid.above[name] = grid.summary(values, "first")
    return grid


def of_series(series: SeriesSet, channels: list[str], like: Grid | None = None) -> Grid:
    """A parent for each series, and a column for each channel."""
    owner, step = np.nonzero(np.arange(series.values.shape[1]) < series.lengths[:, None])
    below = dict(zip(channels, series.values[owner, step].T, strict=True))
    fields = like.fields if like else {name: Field("number", resolution(values)) for name, values in below.items()}
    return Grid(fields, {}, below, owner, len(series.values))
