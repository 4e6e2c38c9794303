"""A time column as whole ticks on the coarsest grid that holds all its values."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from fmd_jax.data import dates, numbers
from fmd_jax.errors import InputError

DAY = 86_400 * 10**9
Ticks = Int[np.ndarray, " row"]
_MOST_DECIMALS = 9


@dataclasses.dataclass(frozen=True)
class Clock:
    """Tick n is `origin + n step` in `unit`.

    The unit is "number" (times 10^-decimals), "nanosecond", "weekday" (Monday to Friday), "month", or
    "month end". For the last three, `offset` nanoseconds are added to the day.
    """

    unit: str
    origin: int
    step: int
    offset: int = 0
    decimals: int = 0
    dtype: str = ""
    spelling: dates.Spelling | None = None

    def stamps(self, ticks: Ticks) -> Ticks:
        """Nanoseconds, or for numbers whole multiples of 10^-decimals."""
        count = self.origin + np.asarray(ticks, np.int64) * self.step
        if self.unit in ("number", "nanosecond"):
            return count
        if self.unit == "weekday":
            days = np.busday_offset(np.datetime64("1970-01-01"), count)
        else:
            days = (count + (self.unit == "month end")).astype("M8[M]").astype("M8[D]") - (self.unit == "month end")
        return days.astype("M8[ns]").view(np.int64) + self.offset

    def write(self, ticks: Ticks) -> pd.Series:
        """The column that `ticks` stand for."""
        if self.spelling:
            spelt = self.spelling.write(self.stamps(ticks))
            return spelt.astype(self.dtype) if self.dtype.lower().startswith(("int", "uint")) else spelt
        stamps = self.stamps(ticks)
        return pd.Series(stamps / 10**self.decimals if self.decimals else stamps, copy=False).astype(self.dtype)

    def ticks(self, column: pd.Series, place: str) -> Ticks:
        """The nearest ticks of another column on this clock."""
        order = "" if not self.spelling else "dmy" if self.spelling.format.startswith("%d") else "mdy"
        stamps, spelling = _stamps(_as_meant(column, place), place, order, self.decimals)
        if (spelling is None) != (self.spelling is None):
            raise InputError(f"{place} must hold {'dates' if self.spelling else 'numbers'}, as in the training data")
        return (_counts(self.unit, stamps) - self.origin + self.step // 2) // self.step

    def periods(self) -> tuple[float, ...]:
        """A day, a week and a year in ticks, where the grid can show them."""
        lengths = {
            "nanosecond": (DAY, 7 * DAY, 365.25 * DAY),
            "weekday": (5, 260.89),
            "month": (12,),
            "month end": (12,),
        }
        return tuple(length / self.step for length in lengths.get(self.unit, ()) if length / self.step >= 2)


def from_json(description: dict[str, Any]) -> Clock:
    """The inverse of `dataclasses.asdict`."""
    return Clock(**{**description, "spelling": description["spelling"] and dates.Spelling(**description["spelling"])})


def _counts(unit: str, stamps: Ticks) -> Ticks:
    if unit in ("number", "nanosecond"):
        return stamps
    days = stamps.view("M8[ns]").astype("M8[D]")
    return np.busday_count("1970-01-01", days) if unit == "weekday" else days.astype("M8[M]").view(np.int64)


def _stamps(column: pd.Series, place: str, order: str, decimals: int) -> tuple[Ticks, dates.Spelling | None]:
    if column.isna().any():
        raise InputError(
            f"{place} is empty in {column.isna().sum():,} rows, the first being row {column.isna().argmax() + 1}; "
            "fill or drop them"
        )
    if column.dtype.kind in "iuf":
        if not np.isfinite(column.to_numpy(float)).all():
            raise InputError(f"{place} holds infinities; drop those rows")
        return (np.rint(column.to_numpy(float) * 10**decimals) if decimals else column.round().to_numpy()).astype(
            np.int64
        ), None
    found = dates.read(column, place, order, required=True)
    if found is None or (found[0] == dates.NOT_A_DATE).any():
        example = column.iloc[0 if found is None else (found[0] == dates.NOT_A_DATE).argmax()]
        raise InputError(f"{place} must hold numbers or dates such as 2024-01-31, not {example!r}")
    return found


def _calendar_unit(stamps: Ticks) -> tuple[str, int]:
    """The unit and offset of distinct, sorted stamps."""
    days = stamps.view("M8[ns]").astype("M8[D]")
    months, time_of_day = days.astype("M8[M]"), stamps % DAY
    if len(stamps) > 1 and np.ptp(time_of_day) == 0:
        if ((days + 1).astype("M8[M]") != months).all():
            return "month end", int(time_of_day[0])
        if np.ptp(into_month := stamps - months.astype("M8[ns]").view(np.int64)) == 0:
            return "month", int(into_month[0])
        if len(stamps) > 7 and np.is_busday(days).all() and np.gcd.reduce(np.diff(stamps)) == DAY:
            return "weekday", int(time_of_day[0])
    return "nanosecond", 0


def _as_meant(column: pd.Series, place: str) -> pd.Series:
    """Text that holds numbers as numbers, and integers such as 20240131 or 202401 as the text of dates."""
    if column.hasnans:
        return column
    if column.dtype.kind == "O" and numbers.spelt_with(numbers.as_texts(column.iloc[:100].astype(str)), ".").all():
        if column.astype(str).str.fullmatch(r"-?\d{1,19}").all():
            column = column.astype(np.int64)
        else:
            column = pd.Series(
                numbers.parse(numbers.as_texts(column.astype(str)), ".", lambda i: f"{place}, row {i + 1}")
            )
    for form, low, high in (
        (("%Y%m%d", 19000101, 21001231), ("%Y%m", 190001, 210012)) if column.dtype.kind in "iu" else ()
    ):
        if (
            column.between(low, high).all()
            and pd.to_datetime(column.drop_duplicates().astype(str), format=form, errors="coerce").notna().all()
        ):
            return column.astype(str)
    return column


def fit(column: pd.Series, place: str, order: str = "") -> tuple[Clock, Ticks]:
    """The clock of a column of numbers or dates, and its ticks."""
    given, column, decimals = column.dtype, _as_meant(column, place), 0
    if column.dtype.kind == "f":
        values = column.dropna().to_numpy(float)
        room = int(np.clip(15 - np.log10(np.abs(values).max(initial=0) + 1), 0, _MOST_DECIMALS))
        decimals = next((d for d in range(room) if np.allclose(values, values.round(d), 0, 10.0 ** -(d + 4))), room)
    stamps, spelling = _stamps(column, place, order, decimals)
    distinct = np.sort(pd.unique(stamps))
    unit, offset = _calendar_unit(distinct) if spelling else ("number", 0)
    counts = _counts(unit, distinct)
    origin, step = int(counts[0]), int(max(np.gcd.reduce(counts - counts[0]), 1))
    return Clock(unit, origin, step, offset, decimals, str(given if spelling else column.dtype), spelling), (
        _counts(unit, stamps) - origin
    ) // step
