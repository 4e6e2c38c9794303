"""Columns that only restate the date, such as its weekday. They are computed, not drawn."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from fmd_jax.schema import rarity
from fmd_jax.schema.grid import Field, Values, resolution
from fmd_jax.tables import categorical, columns

_PARTS = ("day_of_week", "hour", "quarter", "month", "day", "week", "day_of_year", "year")


def _part(name: str, stamps: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
    codes, distinct = pd.factorize(stamps)
    moments = pd.DatetimeIndex(distinct.view("M8[ns]"))
    return np.asarray(moments.isocalendar()["week"] if name == "week" else getattr(moments, name), np.int64)[codes]


@dataclasses.dataclass(frozen=True)
class CalendarColumn:
    """The column is `values[i]` where the date's `part` is `seen[i]`."""

    name: Any
    dtype: str
    part: str
    seen: tuple[int, ...]
    values: tuple[Any, ...]

    @property
    def field(self) -> Field:
        """The description in a grid."""
        numbers = all(isinstance(value, int | float) for value in self.values)
        return Field("number", resolution(np.array(self.values, float))) if numbers else Field("label", 1.0)

    def numbers(self, stamps: Int[np.ndarray, " row"]) -> Values:
        """The column as the floats of a grid."""
        column = self.write(stamps)
        if self.field.kind == "number":
            return column.to_numpy(float)
        return pd.Index(dict.fromkeys(self.values)).get_indexer(column).astype(float)

    def write(self, stamps: Int[np.ndarray, " row"]) -> pd.Series:
        """The column for these dates. An unseen part continues a count, or else takes the nearest seen value."""
        part, seen = _part(self.part, stamps), np.array(self.seen)
        if all(type(value) is int for value in self.values) and np.ptp(np.array(self.values) - seen) == 0:
            return columns.cast(pd.Series(part + self.values[0] - self.seen[0]), self.dtype)
        values = columns.cast(pd.Series(self.values, dtype=object), self.dtype)
        return values.take(np.searchsorted((seen[1:] + seen[:-1]) / 2, part)).reset_index(drop=True)


def find(
    frame: pd.DataFrame, stamps: Int[np.ndarray, " row"], owner: Int[np.ndarray, " row"], least_holders: int
) -> list[CalendarColumn]:
    """The columns that are exact functions of one part of the date, with enough dates to be sure and no rare text."""
    if frame.empty:
        return []
    found, parts = [], {name: _part(name, stamps) for name in _PARTS}
    moments = len(pd.unique(stamps))
    for name, column in frame.items():
        codes, distinct = pd.factorize(column)
        if not 1 < len(distinct) <= 366 or (codes < 0).any() or column.dtype.kind not in "biufO":
            continue
        if column.dtype.kind == "O" and rarity.holders(codes, owner, len(distinct)).min() < least_holders:
            continue
        for part_name, part in parts.items():
            table = np.full(part.max() + 1, -1)
            table[part] = codes
            seen = np.flatnonzero(table >= 0)
            values = categorical.plain_values(distinct.take(table[seen]))
            counts = values == seen.tolist()
            if (table[part] == codes).all() and (counts or (moments >= 2 * len(seen) and len(part) >= len(seen) + 30)):
                shared = np.flatnonzero(rarity.holders(part, owner, len(table))[seen] >= least_holders)
                kept = tuple(seen[shared].tolist()), tuple(values[i] for i in shared)
                found += [CalendarColumn(name, str(column.dtype), part_name, *kept)] if len(shared) else []
                break
    return found
