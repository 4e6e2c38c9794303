"""Series in rows and columns: UCR files without a header, and wide or long tables with one."""

import dataclasses
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fmd_jax.data import clock, delimited, numbers, series_set, table_files
from fmd_jax.data.archive_formats import Parsed
from fmd_jax.data.delimited import Sheet
from fmd_jax.data.series_set import SeriesSet
from fmd_jax.errors import InputError, check_limit

NO_LABEL = "none"


class Names(NamedTuple):
    """The label, id and time columns; empty if not given."""

    label: Any
    id: Any
    time: Any


_USUAL = Names(
    ("label", "class", "target"),
    ("id", "series", "seriesid", "case", "caseid"),
    ("time", "timestamp", "datetime", "date", "step"),
)


def _numeric_share(cells: list[str]) -> float:
    texts = numbers.as_texts(cells)
    return float((numbers.spelt_with(texts, ".") | numbers.spelt_with(texts, ",")).mean())


def _first_series(sheet: Sheet) -> int | None:
    """The line of the first series if no header comes before it, else None."""
    head = list(itertools.islice(sheet.rows(), 30))
    widest = max((len(cells) for _, cells in head), default=0)
    for line, cells in head:
        filled = [cell.strip() for cell in cells[1:] if cell.strip()]
        steps = [cell for cell in [cells[0].strip(), *filled] if cell.isdigit()]
        counting = (
            len(steps) > 2
            and not 1 < int(steps[0]) < 1000
            and set(np.diff(list(map(int, steps[-len(filled) :])))) == {1}
        )
        counting = counting and (int(steps[-1]) > 1000 or set(np.diff(list(map(int, steps)))) == {1})
        # Steps may be headed by numbers, such as years or wavelengths; the first cell then gives the header away.
        named = delimited.plain(cells[0]) in (*_USUAL.label, *_USUAL.id, "", "y") and len(cells) > 1
        firsts = [later[0] for number, later in head if number > line]
        odd_one = len(cells) == widest and len(firsts) > 2 and _numeric_share(firsts) == 1 > _numeric_share(cells[:1])
        if (counting and len(steps) >= len(cells) - 2) or (filled and (named or odd_one)):
            return None
        if _numeric_share(filled or cells[:1]) >= 0.5 and (filled or widest == 1):
            return line
        if len(filled) + 1 >= widest and len(head) > 1:
            return None
    return None


def _read_ucr(sheet: Sheet, first: int, labelled: bool, cut: int, decimal: str) -> Parsed:
    lines, rows = zip(*((line, cells) for line, cells in sheet.rows() if line >= first), strict=True)
    # Rows too short to cut are the steps of one recording.
    recording = cut > max(map(len, rows))
    labelled &= len(rows[0]) > 1 and not recording
    sizes = np.array([len(cells) - labelled for cells in rows])
    texts, ends = numbers.as_texts([cell for cells in rows for cell in cells[labelled:]]), sizes.cumsum()
    mark = decimal or numbers.decimal_mark([texts], sheet.separator, str(sheet.path))

    def place(cell: int) -> str:
        row = np.searchsorted(ends, cell, "right")
        return f"{sheet.path}, line {lines[row]}, column {cell - ends[row] + sizes[row] + 1 + labelled}"

    values = series_set.pad([row[:, None] for row in np.split(numbers.parse(texts, mark, place), ends[:-1])])
    layout: dict[str, Any] = {"format": "ucr", "separator": sheet.separator, "decimal": mark}
    if not labelled:
        if recording and values.shape[1] > 1:
            layout = {
                "format": "long",
                "separator": sheet.separator,
                "columns": ["id", *(f"channel {i + 1}" for i in range(values.shape[1]))],
                "names": Names("", "id", ""),
            }
        return values.transpose(2, 0, 1) if recording else values, None, layout
    firsts = [cells[0] for cells in rows]
    labels = numbers.labels_from(firsts, mark)
    if len(set(firsts)) > max(0.9 * len(rows), 12) or (
        labels.dtype == object and len(set(firsts)) == len(rows) > 3 and _numeric_share(firsts) == 1
    ):
        raise InputError(
            f"{sheet.path}: the first column differs in nearly every row, so it is no class label; "
            f"set config.data.label={NO_LABEL} if there are none"
        )
    return values, labels, layout


def _resolve(frame: pd.DataFrame, given: Names, place: str) -> Names:
    def find(role: str, name: str, usual: tuple[str, ...]) -> Any:
        if name and name != NO_LABEL:
            return delimited.find_column(frame.columns, name, place, f"config.data.{role}")
        named = set(map(delimited.plain, given))
        return "" if name else next((column for column in frame if delimited.plain(column) in set(usual) - named), "")

    return Names(*map(find, Names._fields, given, _USUAL))


def _values(frame: pd.DataFrame, separator: str, decimal: str, path: Path) -> tuple[np.ndarray, str]:
    if all(dtype.kind in "biuf" for dtype in frame.dtypes):
        return frame.to_numpy(float, na_value=np.nan), "."
    texts = numbers.as_texts(pd.concat([column.astype("string") for _, column in frame.items()]))
    mark = decimal or numbers.decimal_mark([texts], separator, str(path))
    try:
        flat = numbers.parse(
            texts,
            mark,
            lambda cell: f"{path}, column {frame.columns[cell // len(frame)]!r}, row {cell % len(frame) + 1}",
        )
    except InputError as error:
        raise InputError(
            f"{error}. If the column is no measurement, name it in config.data.label, .id or .time"
        ) from None
    return flat.reshape(-1, len(frame)).T, mark


def _positions(times: pd.Series, case: np.ndarray, place: str, order: str) -> tuple[np.ndarray, dict[str, Any]]:
    """Each row's step within its series. On a regular grid, absent rows become gaps."""
    fitted, ticks = clock.fit(times, place, order)
    rows = pd.DataFrame({"case": case, "tick": ticks})
    if (repeated := rows.duplicated()).any():
        raise InputError(
            f"{place}: {repeated.sum():,} rows repeat a time within their series, such as {times[repeated].iloc[0]}; "
            "is config.data.id right?"
        )
    by_case = rows.groupby("case")["tick"]
    offsets, gaps = (
        ticks - by_case.transform("min").to_numpy(),
        rows.sort_values("tick").groupby("case")["tick"].diff().dropna(),
    )
    stride = int(gaps.median()) if len(gaps) else 1
    regular = not (offsets % stride).any() and pd.Series(offsets // stride + 1).groupby(case).max().sum() <= 3 * len(
        rows
    )
    step = offsets // stride if regular else by_case.rank().to_numpy(int) - 1
    starts = pd.Series(ticks - step * stride, pd.MultiIndex.from_arrays([case, step]), "Int64")
    return step, {"clock": dataclasses.asdict(fitted), "stride": stride, "starts": starts}


def _read_frame(
    frame: pd.DataFrame, given: Names, cut: int, separator: str, decimal: str, order: str, path: Path
) -> Parsed:
    names = _resolve(frame, given, str(path))
    if (
        given.label == names.label == names.time == ""
        and not cut
        and not (names.id != "" and frame[names.id].duplicated().any())
    ):
        # Only in a wide table: in a long one, y is a channel.
        names = names._replace(label=next((column for column in frame if delimited.plain(column) == "y"), ""))
    measured = frame.drop(columns=[name for name in names if name != ""])
    if measured.empty:
        raise InputError(f"{path} has a header but no measurements; give a file with data")
    values, mark = _values(measured, separator, decimal, path)
    labels = None
    if names.label != "":
        labels = frame[names.label].to_numpy() if not separator else numbers.labels_from(frame[names.label], mark)
    layout = {
        "format": "wide",
        "decimal": mark,
        "separator": separator,
        "columns": list(map(str, frame.columns)),
        "names": list(map(str, names)),
    }
    if names.id != "":
        layout["ids"] = frame[names.id].drop_duplicates().to_numpy()
    repeated = names.id != "" and frame[names.id].duplicated().any()
    if names.time == "" and not repeated and cut <= values.shape[1]:
        return values[..., None], labels, layout
    if names.id == "" and not cut:
        raise InputError(
            f"{path} has the time column {names.time!r} but no id; "
            "set config.data.id, or config.data.cut for one long recording"
        )
    case = (
        np.zeros(len(frame), int)
        if names.id == ""
        else pd.factorize(frame[names.id].mask(frame[names.id].astype(str) == ""))[0]
    )
    if (case < 0).any():
        raise InputError(
            f"{path}: {names.id!r} is empty in {(case < 0).sum():,} rows, the first being row {case.argmin() + 1}; "
            "fill or drop them"
        )
    if names.time == "":
        step = pd.Series(case).groupby(case).cumcount().to_numpy()
    else:
        times = (
            frame[names.time].str.replace(",", ".")
            if separator and mark == "," and _numeric_share(frame[names.time][:50].tolist()) == 1
            else frame[names.time]
        )
        step, timing = _positions(times, case, f"{path}, column {names.time!r}", order)
        layout |= timing
    shape = (case.max() + 1, step.max() + 1, values.shape[1])
    check_limit(
        "values in the set (series x longest x channels)", int(np.prod(shape)), "drop or cut the longest series"
    )
    series = np.full(shape, np.nan)
    series[case, step] = values
    if labels is not None:
        firsts = labels[np.unique(case, return_index=True)[1]]
        if (changing := (labels != firsts[case]) & ~pd.isna(firsts[case])).any():
            raise InputError(
                f"{path}, row {changing.argmax() + 1}: {names.label!r} changes within a series; "
                "give each series one label, or drop the column"
            )
        labels = firsts
    if names.id == "":
        layout |= {"columns": ["id", *layout["columns"]], "names": [str(names.label), "id", str(names.time)]}
    return series, labels, {**layout, "format": "long"}


def read(path: Path, names: Names, cut: int, decimal: str, date_order: str) -> Parsed:
    """A table is long if it has a time column or repeated ids, and otherwise has a row for each series."""
    if path.suffix.lower() in table_files.PARQUET:
        return _read_frame(table_files.read_parquet(path), names, cut, "", decimal, date_order, path)
    sheet, wanted = delimited.open_sheet(path, decimal), [name for name in names if name not in ("", NO_LABEL)]
    if not wanted and (first := _first_series(sheet)):
        return _read_ucr(sheet, first, names.label != NO_LABEL, cut, decimal)
    return _read_frame(delimited.read_cells(sheet, wanted), names, cut, sheet.separator, decimal, date_order, path)


def write(path: Path, blocks: Iterable[SeriesSet], layout: dict[str, Any]) -> None:
    """Write blocks of series to a new wide or long table with the input's columns.

    Ids count from 1 and times from the earliest real one, unless the layout still has the real "ids" and "starts".
    """
    names, done = Names(*layout["names"]), 0
    measured = [column for column in layout["columns"] if column not in names]
    with table_files.writer(path, layout["separator"]) as append:
        for block in blocks:
            values = block.values
            if layout["format"] == "wide":
                case, rows = np.arange(len(values)), values[..., 0]
            else:
                case, step = np.nonzero(np.arange(values.shape[1]) < block.lengths[:, None])
                rows = values[case, step]
            columns = measured if len(measured) == rows.shape[1] else [f"t{i}" for i in range(rows.shape[1])]
            extras: dict[str, Any] = {
                names.id: layout["ids"][case] if "ids" in layout else done + case + 1,
                names.label: None if block.labels is None else block.labels[case],
            }
            if names.time:
                # "starts" holds each real row's tick less its steps' strides; a new row follows the one before it.
                starts = (
                    layout["starts"].reindex(pd.MultiIndex.from_arrays([case, step])).ffill().to_numpy(np.int64)
                    if "starts" in layout
                    else 0
                )
                extras[names.time] = clock.from_json(layout["clock"]).write(starts + step * layout["stride"])
            extras.pop("", None)
            frame = pd.concat([pd.DataFrame(extras), pd.DataFrame(rows, columns=columns)], axis=1)
            if layout.get("decimal") == ",":
                frame = frame.apply(lambda x: x.astype("str").str.replace(".", ",") if x.dtype.kind == "f" else x)
            append(frame[layout["columns"]] if columns is measured else frame)
            done += len(values)
