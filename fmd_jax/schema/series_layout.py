"""The schema of series in rows and columns: whether there is a header, wide or long, and each column's role."""

import collections
import dataclasses
import itertools
import re
from typing import Any

import numpy as np
import pandas as pd

from fmd_jax.data import names, numbers
from fmd_jax.data.delimited import Sheet
from fmd_jax.errors import InputError
from fmd_jax.schema import dates, description, identifiers
from fmd_jax.schema.description import Column, Schema
from fmd_jax.schema.series_options import NONE, Options

_USUAL = {
    "label": ("label", "class", "target"),
    "id": ("id", "series", "seriesid", "case", "caseid", "uniqueid", "itemid"),
    "time": ("time", "timestamp", "datetime", "date", "step", "ds"),
}
TARGETS = (*_USUAL["label"], "y")
_ROLES = "name it in config.data.label, .id, .time or .ignore, or give it a role in the schema"


def _as_floats(cells: list[str]) -> np.ndarray:
    return pd.to_numeric(
        pd.Series([cell.strip().replace(",", ".") for cell in cells], dtype=object), "coerce"
    ).to_numpy(float)


def _are_numbers(cells: list[str]) -> np.ndarray:
    texts = numbers.as_texts(cells)
    return numbers.spelt_with(texts, ".") | numbers.spelt_with(texts, ",")


def _order(cells: list[str]) -> int:
    """2 if the numbers are evenly spaced, 1 if they only rise or only fall, and otherwise 0."""
    steps = np.diff(_as_floats([cell for cell in cells if cell.strip()]))
    if len(steps) < 2 or not ((steps > 0).all() or (steps < 0).all()):
        return 0
    return 1 + bool(np.ptp(steps) <= 1e-6 * abs(steps[0]))


def _heads_steps(cells: list[str], later: list[list[str]], place: str) -> bool:
    """Whether a row of numbers is a header, such as years or wavelengths, and not the first series."""
    firsts = [row[0] for row in later]
    if names.plain(cells[0]) in (*TARGETS, *_USUAL["id"], ""):
        return True
    worded = not _are_numbers(cells[:1])[0] and cells[0] not in firsts
    if worded and len(firsts) > 2 and _are_numbers(firsts).all():
        return True
    order, usual = _order(cells[1:]), np.median([_order(row[1:]) for row in later] or [2])
    if order > usual and (worded or (order == 2 and _order(cells) == 2 and len(cells) > 3)):
        return True
    if order > usual and len(cells) > 10 - 3 * order and len(later) > 1:
        rest = _as_floats([cell for row in later for cell in row[1:]])
        if order == 2 or not np.nanmin(rest) <= np.nanmedian(_as_floats(cells[1:])) <= np.nanmax(rest):
            return True
    if worded and order and len(set(firsts)) < len(firsts) / 2:
        raise InputError(
            f"{place}: the first row may be a header or a series; set config.data.layout to 'wide' or 'ucr'"
        )
    return False


def first_series(sheet: Sheet, layout: str) -> int | None:
    """The line of the first series if no header comes before it, else None."""
    head = list(itertools.islice(sheet.rows(), 30))
    widest = max((len(cells) for _, cells in head), default=0)
    for i, (line, cells) in enumerate(head):
        filled = [cell for cell in cells[1:] if cell.strip()]
        if _are_numbers(filled or cells[:1]).mean() >= 0.5 and (filled or widest == 1):
            later = [row for _, row in head[i + 1 :]]
            return None if filled and layout != "ucr" and _heads_steps(cells, later, str(sheet.path)) else line
        if len(filled) + 1 >= widest and len(head) > 1:
            return None
    return None


def numbered(columns: list[Any]) -> list[Any]:
    """The columns whose names differ only in a number, such as t0 to t47, if they are most."""
    stems = [re.sub(r"-?\d[\d.,]*", "0", names.plain(name)) for name in columns]
    stem, count = collections.Counter(stems).most_common(1)[0] if stems else ("", 0)
    return (
        [name for name, own in zip(columns, stems, strict=True) if own == stem]
        if count > max(2, len(columns) / 2)
        else []
    )


def _floats(column: pd.Series) -> pd.Series:
    """NaN where a cell is no plain number."""
    return (
        column.astype(float)
        if column.dtype.kind in "biuf"
        else pd.Series(_as_floats(column.astype("string").fillna("").tolist()))
    )


def _is_text(column: pd.Series) -> bool:
    some = column.iloc[:200].astype("string")
    return (
        column.dtype.kind not in "biuf"
        and not numbers.matches(numbers.as_texts(some), r"\W*([A-Z]{3} )?\d").any()
        and some.nunique() > 0
        and not _are_numbers(some.fillna("").tolist()).all()
    )


def _is_dated(column: pd.Series) -> bool:
    try:
        return dates.read(column.iloc[:50], "") is not None
    except InputError:
        return True


def _is_label(column: pd.Series) -> bool:
    """Text or whole numbers that repeat."""
    return column.duplicated().any() and (_is_text(column) or bool((_floats(column.drop_duplicates()) % 1 == 0).all()))


def _is_serial(values: pd.Series) -> bool:
    """Whole numbers that count, or that rise and are all equally long codes."""
    steps, whole = values.diff()[1:], (values % 1 == 0).all()
    return bool(whole and ((steps == 1).all() or ((steps > 0).all() and 100 <= values.min() > values.max() / 10)))


def _runs_within(ids: pd.Series, times: pd.Series) -> bool:
    """Whether each id has the same evenly spaced times, one row for each, as in a panel."""
    values = _floats(times)
    if values.hasnans or not 2 < values.nunique() <= len(values) / 1.5 or not _is_label(ids):
        return False
    steps = values.groupby(ids.to_numpy()).diff().dropna()
    return (
        len(steps) > len(values) / 2 and steps.min() > 0 and bool(np.isclose(steps, steps.median(), 0.05).mean() > 0.9)
    )


class _Roles:
    """Roles that are settled one after another."""

    def __init__(self, frame: pd.DataFrame, options: Options, given: Schema, place: str) -> None:
        self.frame, self.columns = frame, description.columns_for(given, "series", list(frame), place)
        for known in options.like.tables["series"] if options.like else ():
            for name in names.matching(frame, known.name):
                self.columns[name] = Column(name, known.role)
        self.closed = {role for role in _USUAL if getattr(options, role) == NONE}
        wanted = [(role, getattr(options, role)) for role in _USUAL] + [
            ("ignore", n) for n in names.split(options.ignore)
        ]
        for role, name in wanted:
            if name not in ("", NONE):
                self.columns[names.find_column(frame, name, place, f"config.data.{role}")].role = role

    def having(self, role: str) -> list[Any]:
        return [name for name, column in self.columns.items() if column.role == role]

    def offer(self, role: str, candidates: Any) -> None:
        """Give the first of the candidates the role, if no column has it."""
        if role not in self.closed and not self.having(role):
            for name in itertools.islice(candidates, 1):
                self.columns[name].role = role

    def usual(self, *words: str) -> list[Any]:
        return [name for name in self.having("") if names.plain(name) in words]


def _find_id_and_time(roles: _Roles) -> None:
    frame = roles.frame
    roles.offer("id", roles.usual(*_USUAL["id"]))
    roles.offer("time", roles.usual(*_USUAL["time"]))
    steps = set(numbered(roles.having("")))
    others = [name for name in roles.having("") if name not in steps][:8]
    roles.offer("time", (name for name in others if frame[name].dtype.kind != "f" and _is_dated(frame[name])))
    for time in roles.having("time"):
        if frame[time].duplicated().any():
            roles.offer(
                "id", (n for n in others if n != time and _is_label(frame[n]) and not frame.duplicated([n, time]).any())
            )
        return
    for id in roles.having("id") or others[:3]:
        if timing := [name for name in others if name != id and _runs_within(frame[id], frame[name])]:
            roles.offer("id", [id])
            roles.offer("time", timing if roles.having("id") else [])
            return


def _settle_long(roles: _Roles) -> None:
    frame, ids = roles.frame, roles.having("id")

    def is_steady(name: Any) -> bool:
        return bool(ids) and frame[name].groupby(frame[ids[0]]).nunique().max() <= 1

    # A target that changes is what is to be forecast.
    roles.offer("label", (n for n in roles.usual(*_USUAL["label"]) if names.plain(n) != "target" or is_steady(n)))
    roles.offer("label", (name for name in roles.having("") if _is_text(frame[name]) and is_steady(name)))
    for name in roles.having(""):
        if _is_text(frame[name]) or identifiers.are_numbers(_floats(frame[name].iloc[:5000]).rename(name)):
            roles.columns[name].question = f"it is no measurement; {_ROLES}"
        else:
            roles.columns[name].role = "channel"


def _settle_wide(roles: _Roles) -> None:
    frame, targets = roles.frame, roles.usual(*TARGETS)
    roles.offer(
        "label", (name for name in targets if _is_text(frame[name]) or _is_label(frame[name]) or len(frame) < 4)
    )
    steps = set(numbered(roles.having(""))) or {
        name
        for name in roles.having("")
        if name not in targets and not _is_text(frame[name]) and not identifiers.sounds_identifying(name)
    }
    for name in roles.having(""):
        values = frame[name]
        if name in steps:
            roles.columns[name].role = "step"
        elif values.is_unique and (
            _is_text(values) or identifiers.sounds_identifying(name) or _is_serial(_floats(values))
        ):
            roles.offer("id", [name])
        elif _is_text(values):
            roles.offer("label", [name])
        if not roles.columns[name].role:
            roles.columns[name].question = f"it is neither a step nor plainly a class or an id; {_ROLES}"


def _steps_in_order(columns: list[Column]) -> list[Column]:
    """Steps that were sorted as text, such as t1, t10, t2, go by their numbers. Falling ones may be lags, and stay."""
    steps = [column for column in columns if column.role == "step"]
    parts = [re.fullmatch(r"([^\d-]*)(\d+)", str(column.name)) for column in steps]
    places = [int(part[2]) for part in parts if part and parts[0] and part[1] == parts[0][1]]
    if len(set(places)) < len(steps) or places == sorted(places, reverse=True):
        return columns
    ordered = (steps[i] for i in np.argsort(places))
    return [next(ordered) if column.role == "step" else column for column in columns]


def describe(frame: pd.DataFrame, options: Options, place: str) -> Schema:
    """A table is long if it has a time column or repeated ids, and otherwise has a row for each series."""
    given = description.given(options.schema, "series")
    roles, layout = _Roles(frame, options, given, place), options.layout or given.layout
    if options.like and len(roles.having("")) <= 1 and options.like.layout in ("wide", "long"):
        layout = options.like.layout
    if layout == "wide":
        roles.offer("id", roles.usual(*_USUAL["id"]))
    else:
        _find_id_and_time(roles)
    repeated = any(frame[name].duplicated().any() for name in roles.having("id"))
    if not layout:
        layout = "long" if roles.having("time") or repeated or options.cut > len(roles.having("")) else "wide"
        stems = {re.sub(r"[-\d.,]", "", names.plain(name)) for name in numbered(roles.having(""))}
        if repeated and not roles.having("time") and stems & {"", "t", *_USUAL["time"]}:
            roles.columns[
                roles.having("id")[0]
            ].question = (
                "it repeats, but the other columns are named like steps; set config.data.layout to 'wide' or 'long'"
            )
    (_settle_long if layout == "long" else _settle_wide)(roles)
    if layout == "long" and not roles.having("id") and not options.cut:
        next(iter(roles.columns.values())).question = (
            "the rows are steps in time but have no id; set config.data.id, or config.data.cut for one long "
            "recording, or config.data.layout=wide if each row is a series"
        )
    types = {"label": "category", "id": "id", "step": "number", "channel": "number"}
    columns = [dataclasses.replace(c, type=types.get(c.role, c.type)) for c in roles.columns.values()]
    for column in columns:
        if column.role == ("step" if layout == "long" else "channel") or (column.role == "time" and layout == "wide"):
            column.role = {"step": "channel", "channel": "step", "time": "ignore"}[column.role]
    return Schema("series", {"series": _steps_in_order(columns)}, layout)
