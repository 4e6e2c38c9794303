"""Dates as nanoseconds, and back in the spelling or type that they came in."""

import dataclasses
import datetime
import re

import numpy as np
import pandas as pd
from jaxtyping import Int

from fmd_jax.data import numbers
from fmd_jax.errors import InputError

NOT_A_DATE = np.iinfo(np.int64).min
_DAYS = [
    *(f"%Y{s}%m{s}%d" for s in "-/."),
    *(f"{a}{s}{b}{s}{year}" for year in ("%Y", "%y") for s in "/.-" for a, b in (("%d", "%m"), ("%m", "%d"))),
    *(f"%d{s}{month}{s}{year}" for month in ("%b", "%B") for s in " -" for year in ("%Y", "%y")),
    *(f"{month} %d{comma} %Y" for month in ("%b", "%B") for comma in (",", "")),
]
_TIMES = ["", *(f"{s}%H:%M{rest}" for s in " T" for rest in ("", ":%S", ":%S.%f")), " %I:%M %p", " %I:%M:%S %p"]
_FORMATS = [day + time for day in _DAYS for time in _TIMES]
_FORMATS += ["%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%b-%y", "%H:%M:%S", "%H:%M"]
_ZONE = r"(?<=:\d\d)(\.\d+)?( ?(?:Z|[A-Z]{3,4}|[-+]\d\d:?\d\d))$"


@dataclasses.dataclass(frozen=True)
class Spelling:
    """`dtype` is the pandas type, "date" for date objects, or "text", which `format` and the rest describe."""

    dtype: str
    format: str = ""
    zone: str = ""
    padded: bool = True
    fraction_digits: int = 6
    wall_clock: bool = False

    def write(self, stamps: Int[np.ndarray, " row"]) -> pd.Series:
        """The inverse of `read`."""
        codes, distinct = pd.factorize(stamps)
        moments = pd.Series(distinct.view("M8[ns]"))
        if self.dtype == "text":
            spelt = moments.dt.strftime(self.format)
            if self.format.endswith("%f"):
                spelt = (spelt + (moments.dt.nanosecond.fillna(0).astype(int).astype(str).str.zfill(3))).str[
                    : self.fraction_digits - 9 or None
                ]
            if not self.padded:
                spelt = spelt.str.replace(r"(?<![\d:])0(?=\d[/. :,-])", "", regex=True)
            spelt = spelt + self.zone
        elif self.dtype == "date":
            spelt = moments.dt.date
        elif self.dtype.startswith("period"):
            spelt = moments.astype(self.dtype)
        elif self.dtype.startswith("timedelta"):
            spelt = pd.Series(distinct.view("m8[ns]")).astype(self.dtype)
        elif self.zone:
            local = self.zone if self.wall_clock else "UTC"
            zoned = moments.dt.tz_localize(local, ambiguous=np.ones(len(moments), bool), nonexistent="shift_forward")
            spelt = zoned.astype(self.dtype)
        else:
            spelt = moments.astype(self.dtype)
        return spelt.take(codes).reset_index(drop=True)


def _nanoseconds(moments: pd.Series, place: str) -> Int[np.ndarray, " row"]:
    try:
        return moments.dt.as_unit("ns").to_numpy().view(np.int64)
    except (pd.errors.OutOfBoundsDatetime, OverflowError):
        raise InputError(
            f"{place} has dates from {moments.min()} to {moments.max()}; "
            "they must lie in 1678 to 2261, so leave placeholders empty"
        ) from None


def _fits(text: str, form: str) -> bool:
    try:
        datetime.datetime.strptime(re.sub(r"(:\d\d\.\d{6})\d+", r"\1", text), form)
    except ValueError:
        return False
    return True


def _read_text(
    column: pd.Series, place: str, order: str, required: bool
) -> tuple[Int[np.ndarray, " row"], Spelling] | None:
    codes, found = pd.factorize(column)
    texts = numbers.as_texts(pd.Series(found).astype(str)).to_pandas()
    dated = texts[texts.str.contains(r"\d", na=False)]
    if not len(dated):
        return None
    first = dated.iloc[0]
    zones = texts.dropna().str.extract(_ZONE)[1].dropna().unique() if re.search(_ZONE, first) else []
    forms = [
        form
        for form in [*_FORMATS, *[{6: "%Y%m", 8: "%Y%m%d"}.get(len(first), "%Y-%m")] * required]
        if _fits(re.sub(_ZONE, r"\1", first), form)
    ]
    forms = [
        form
        for form in forms
        if not form.startswith({"dmy": ("%m/%d", "%m.%d", "%m-%d"), "mdy": ("%d/%m", "%d.%m", "%d-%m")}.get(order, ()))
    ]
    if not forms:
        return None
    # One offset is kept as written; several, as around a change to summer time, become UTC.
    bare, zone = (
        (texts.str.replace(_ZONE, r"\1", regex=True), zones[0])
        if len(zones) == 1
        else (texts, "+00:00" * (len(zones) > 1))
    )
    readings = {
        form: pd.to_datetime(bare, format=form + "%z" * (len(zones) > 1), errors="coerce", utc=True).dt.tz_localize(
            None
        )
        for form in forms
    }
    if re.match(r"\d{4}-\d\d-\d\d", first) and (readings[forms[0]].isna() & texts.notna()).any():
        longest = re.sub(_ZONE, r"\1", max(texts.dropna(), key=len))
        form = next((form for form in _FORMATS if _fits(longest, form)), forms[0])
        readings = {form: pd.to_datetime(bare, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None)}
    failures = {form: moments.isna() & texts.notna() for form, moments in readings.items()}
    form, *rivals = sorted(readings, key=lambda form: failures[form].sum())
    if failures[form].any():
        if not required and (failures[form].mean() > 0.5 or form.endswith("%y")):
            return None
        raise InputError(
            f"{place}: {texts[failures[form]].iloc[0]!r} is not a date spelt like {first!r}; spell all dates one way"
        )
    for rival in rivals:
        if not failures[rival].any() and not readings[rival].equals(readings[form]):
            raise InputError(
                f"{place}: in {first!r} either the day or the month may come first; "
                "set config.data.date_order to 'dmy' or 'mdy'"
            )
    padded = not numbers.matches(numbers.as_texts(bare), r"(.*[^\d:])?\d[/. :,-]").any()
    digits = len(re.sub(_ZONE, r"\1", max(texts.dropna(), key=len)).rpartition(".")[2])
    spelling = Spelling("text", form, zone, padded, digits if form.endswith("%f") else 6)
    return np.append(_nanoseconds(readings[form], place), NOT_A_DATE)[codes], spelling


def read(
    column: pd.Series, place: str, order: str = "", required: bool = False
) -> tuple[Int[np.ndarray, " row"], Spelling] | None:
    """Nanoseconds (NOT_A_DATE where empty) and their spelling, or None if the column holds no dates."""
    dtype = column.dtype
    if isinstance(dtype, pd.PeriodDtype):
        return _nanoseconds(column.dt.to_timestamp(), place), Spelling(str(dtype))
    if isinstance(dtype, pd.DatetimeTZDtype):
        # Local midnights are evenly spaced on the wall clock, and hours are in UTC.
        wall = column.dt.tz_localize(None)
        daily = (wall - wall.dt.normalize()).nunique() == 1
        return _nanoseconds(wall if daily else column.dt.tz_convert(None), place), Spelling(
            str(dtype), zone=str(dtype.tz), wall_clock=bool(daily)
        )
    if dtype.kind in "Mm":
        return _nanoseconds(column, place), Spelling(str(dtype))
    if dtype.kind in "biuf":
        return None
    kind = pd.api.types.infer_dtype(column) if dtype == np.dtype(object) else "string"
    if kind == "datetime" and column.dropna().iloc[0].tzinfo:
        return read(pd.to_datetime(column, utc=True), place)
    if kind in ("date", "datetime"):
        return _nanoseconds(pd.to_datetime(column), place), Spelling("date" if kind == "date" else "datetime64[ns]")
    return _read_text(column, place, order, required)
