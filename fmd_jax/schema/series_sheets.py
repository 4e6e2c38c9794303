"""Series from and to rows and columns: UCR files without a header, and wide or long tables with one."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fmd_jax.data import numbers, series_set, table_files
from fmd_jax.data.delimited import Sheet
from fmd_jax.data.series_set import SeriesSet
from fmd_jax.data.text_files import Format
from fmd_jax.errors import InputError, check_limit
from fmd_jax.schema import amounts, clock, identifiers, outliers, rarity
from fmd_jax.schema.description import Column, Schema
from fmd_jax.schema.series_options import NONE, Options


class Parsed(NamedTuple):
    """Series as (case, time, channel) with their labels, and what `write` needs, as JSON.

    `origin` holds the real ids and times. It serves filling in, and is never stored.
    """

    values: np.ndarray
    labels: np.ndarray | None
    layout: dict[str, Any]
    origin: dict[str, Any]


def read_ucr(sheet: Sheet, first: int, options: Options) -> Parsed:
    """A row for each series from the line `first`, with its label first unless there is none."""
    lines, rows = zip(*((line, cells) for line, cells in sheet.rows() if line >= first), strict=True)
    # Rows too short to cut are the steps of one recording.
    recording = options.cut > max(map(len, rows))
    labelled = options.label != NONE and len(rows[0]) > 1 and not recording
    sizes = np.array([len(cells) - labelled for cells in rows])
    texts, ends = numbers.as_texts([cell for cells in rows for cell in cells[labelled:]]), sizes.cumsum()
    mark = options.decimal or numbers.decimal_mark([texts], sheet.format.separator, str(sheet.path))

    def place(cell: int) -> str:
        row = np.searchsorted(ends, cell, "right")
        return f"{sheet.path}, line {lines[row]}, column {cell - ends[row] + sizes[row] + 1 + labelled}"

    values = series_set.pad([row[:, None] for row in np.split(numbers.parse(texts, mark, place), ends[:-1])])
    layout: dict[str, Any] = {"format": "ucr", "decimal": mark}
    if recording and values.shape[1] > 1:
        channels = [f"channel {i + 1}" for i in range(values.shape[1])]
        layout |= {"format": "long", "columns": ["id", *channels], "names": ["", "id", ""]}
    if not labelled:
        return Parsed(values.transpose(2, 0, 1) if recording else values, None, layout, {})
    firsts = [cells[0] for cells in rows]
    labels = numbers.labels_from(firsts, mark)
    measured = labels.dtype == object and numbers.spelt_with(numbers.as_texts(firsts), mark).all()
    distinct = len(set(firsts))
    if not options.targets and (distinct > max(0.9 * len(rows), 12) or (measured and distinct == len(rows) > 3)):
        raise InputError(
            f"{sheet.path}: the first column differs in nearly every row, so it is no class label; "
            f"set config.data.label={NONE} if there are none, or config.data.targets=true if it holds numeric targets"
        )
    return Parsed(values, labels, layout, {})


def _measurements(
    frame: pd.DataFrame, columns: list[Column], form: Format, decimal: str, place: str
) -> tuple[np.ndarray, str]:
    """(row, column) floats, and the decimal mark. Columns that have a unit get their spelling."""
    typed = [frame[column.name].dtype.kind in "biuf" for column in columns]
    if all(typed):
        return frame[[column.name for column in columns]].to_numpy(float, na_value=np.nan), "."
    texts = numbers.as_texts(pd.concat([frame[column.name].astype("string") for column in columns]))
    mark = decimal or numbers.decimal_mark([texts], form.separator, place)
    if numbers.spelt_with(texts, mark).all():
        flat = numbers.parse(
            texts, mark, lambda i: f"{place}, column {columns[i // len(frame)].name!r}, row {i % len(frame) + 1}"
        )
        return flat.reshape(-1, len(frame)).T, mark
    found = []
    for column in columns:
        where, values = f"{place}, column {column.name!r}", frame[column.name]
        spelling = amounts.spelling_of(values, where, decimal or mark.strip(".")) if values.dtype.kind == "O" else None
        if spelling and spelling.unit:
            column.spelling, column.unit = column.spelling or spelling.pattern, column.unit or spelling.unit
        found.append(amounts.read(values, where, spelling))
    return np.stack(found, 1), mark


def _positions(ticks: np.ndarray, case: np.ndarray) -> tuple[np.ndarray, float, bool]:
    """Each row's step within its series, the ticks in a step, and whether they lie on a grid, where gaps show."""
    rows = pd.DataFrame({"case": case, "tick": ticks})
    offsets = ticks - rows.groupby("case")["tick"].transform("min").to_numpy()
    gaps = rows.sort_values("tick").groupby("case")["tick"].diff().dropna()
    stride = int(gaps.median()) if len(gaps) else 1
    if not (offsets % stride).any() and pd.Series(offsets // stride + 1).groupby(case).max().sum() <= 3 * len(rows):
        return offsets // stride, stride, True
    return rows.groupby("case")["tick"].rank().to_numpy(int) - 1, float(gaps.mean()), False


def _timing(
    times: pd.Series, case: np.ndarray, column: Column, order: str, place: str
) -> tuple[np.ndarray, dict[str, Any], dict[str, Any], Column]:
    """Each row's step; the clock for new series; the real times; and the column's description."""
    fitted, ticks = clock.fit(times, place, order, column)
    if (repeated := pd.DataFrame({"case": case, "tick": ticks}).duplicated().to_numpy()).any():
        raise InputError(
            f"{place}: {repeated.sum():,} rows repeat a time within their series, such as {times[repeated].iloc[0]}; "
            "is config.data.id right?"
        )
    step, stride, regular = _positions(ticks, case)
    starts = pd.Series(
        ticks - np.rint(step * stride).astype(np.int64), pd.MultiIndex.from_arrays([case, step]), "Int64"
    )
    origin = {"clock": dataclasses.asdict(fitted), "stride": stride, "starts": starts}
    start = fitted.write(np.array([np.ceil(rarity.bounds(ticks * 1.0, case, outliers.LEAST_SERIES)[0])], np.int64))
    if not regular:
        # Series that start at different phases, such as days of the month, may each be regular.
        longest = case == np.bincount(case).argmax()
        own, own_ticks = clock.fit(times[longest], place, order, fitted.described(column))
        if _positions(own_ticks, case[longest])[2]:
            fitted, stride = own, _positions(own_ticks, case[longest])[1]
    fitted = fitted.starting_at(int(fitted.ticks(start, place)[0]))
    return step, {"clock": dataclasses.asdict(fitted), "stride": stride}, origin, fitted.described(column)


def read_frame(frame: pd.DataFrame, schema: Schema, form: Format, options: Options, place: str) -> Parsed:
    """The series of a table with a header. Spellings and the clock are entered in `schema`."""
    columns = schema.tables["series"]
    label, id, time = (next(iter(schema.with_role("series", role)), "") for role in ("label", "id", "time"))
    measured = [column for column in columns if column.role in ("step", "channel")]
    if not measured or not len(frame):
        raise InputError(f"{place} has a header but no measurements; give a file with data")
    values, mark = _measurements(frame, measured, form, options.decimal, place)
    labels = None
    if label != "":
        labels = numbers.labels_from(frame[label], mark) if form.separator else frame[label].to_numpy()
    layout: dict[str, Any] = {
        "format": schema.layout,
        "decimal": mark,
        "columns": [str(column.name) for column in columns if column.role not in ("", "ignore")],
        "names": [str(label), str(id), str(time)],
        "spellings": {str(column.name): [column.spelling, column.unit] for column in measured if column.spelling},
    }
    origin: dict[str, Any] = {}
    if id != "":
        origin["ids"] = (frame[id] if schema.layout == "wide" else frame[id].drop_duplicates()).to_numpy()
        layout["id_form"] = dataclasses.asdict(identifiers.form_of(frame[id]))
        layout["id_is_number"] = frame[id].dtype.kind in "iuf"
    if schema.layout == "wide":
        return Parsed(values[..., None], labels, layout, origin)
    case = np.zeros(len(frame), int) if id == "" else pd.factorize(frame[id].mask(frame[id].astype(str) == ""))[0]
    if (case < 0).any():
        raise InputError(
            f"{place}: {id!r} is empty in {(case < 0).sum():,} rows, the first being row {case.argmin() + 1}; "
            "fill or drop them"
        )
    if time == "":
        step = pd.Series(case).groupby(case).cumcount().to_numpy()
    else:
        numeric = mark == "," and numbers.spelt_with(numbers.as_texts(frame[time][:50]), mark).all()
        times = frame[time].str.replace(",", ".") if numeric else frame[time]
        where = [column.name for column in columns].index(time)
        step, timing, real, columns[where] = _timing(
            times, case, columns[where], options.date_order, f"{place}, column {time!r}"
        )
        layout, origin = layout | timing, origin | real
    shape = (case.max() + 1, step.max() + 1, values.shape[1])
    check_limit(
        "values in the set (series x longest x channels)", int(np.prod(shape)), "drop or cut the longest series"
    )
    series = np.full(shape, np.nan)
    series[case, step] = values
    if id == "":
        layout |= {"columns": ["id", *layout["columns"]], "names": [str(label), "id", str(time)]}
    if options.cut and labels is not None and not pd.isna(labels).any():
        by_step = np.full(shape[:2], np.nan)
        by_step[case, step] = np.arange(len(labels))
        # An absent row has the label of the one before it.
        return Parsed(series, labels[pd.DataFrame(by_step.T).ffill().to_numpy(int).T], layout, origin)
    return Parsed(
        series, None if labels is None else _one_label_each(labels, case, f"{place}, column {label!r}"), layout, origin
    )


def _one_label_each(labels: np.ndarray, case: np.ndarray, place: str) -> np.ndarray:
    firsts = labels[np.unique(case, return_index=True)[1]]
    if (changing := (labels != firsts[case]) & ~pd.isna(firsts[case])).any():
        raise InputError(
            f"{place}, row {changing.argmax() + 1}: the label changes within a series; give each series one label, "
            "set config.data.cut, or name the column in config.data.ignore"
        )
    return firsts


def _ids(layout: dict[str, Any], rng: np.random.Generator, done: int, count: int, total: int) -> np.ndarray:
    if "ids" in layout:
        return layout["ids"][done : done + count]
    if "id_form" not in layout or not count:
        return done + 1 + np.arange(count)
    made = identifiers.from_json(layout["id_form"]).make(rng, count, (done / total, (done + count) / total))
    return (pd.to_numeric(made) if layout["id_is_number"] else made).to_numpy()


def _as_frame(block: SeriesSet, ids: np.ndarray, layout: dict[str, Any]) -> pd.DataFrame:
    (label, id, time), values = layout.get("names", ("label", "", "")), block.values
    if layout["format"] == "long":
        case, step = np.nonzero(np.arange(values.shape[1]) < block.lengths[:, None])
        rows = values[case, step]
    else:
        case, rows = np.arange(len(values)), values[..., 0]
    measured = [column for column in layout.get("columns", ()) if column not in (label, id, time)]
    as_given = len(measured) == rows.shape[1]
    frame = pd.DataFrame(rows, columns=measured if as_given else [f"t{i}" for i in range(rows.shape[1])])
    for name, spelling in layout.get("spellings", {}).items() if as_given else ():
        frame[name] = amounts.Spelling(*spelling).write(frame[name].to_numpy())
    extras: dict[str, Any] = {id: ids[case], **({} if block.labels is None else {label: block.labels[case]})}
    if time:
        ticks = np.rint(step * layout["stride"]).astype(np.int64)
        if "starts" in layout:  # Each real row's tick less its steps' strides; a new row follows the one before it.
            ticks += layout["starts"].reindex(pd.MultiIndex.from_arrays([case, step])).ffill().to_numpy(np.int64)
        extras[time] = clock.from_json(layout["clock"]).write(ticks)
    extras.pop("", None)
    frame = pd.concat([pd.DataFrame(extras), frame], axis=1)
    return frame[layout["columns"]] if as_given else frame


def write(path: Path, blocks: Iterable[SeriesSet], count: int, layout: dict[str, Any], form: Format, seed: int) -> None:
    """Write `count` series to a new table with the input's columns. Ids are new unless the layout has real ones."""
    rng, done = np.random.default_rng(seed), 0
    with table_files.writer(path, form, header=layout["format"] != "ucr") as append:
        for block in blocks:
            append(_as_frame(block, _ids(layout, rng, done, len(block.values), count), layout))
            done += len(block.values)
