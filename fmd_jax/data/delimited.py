"""Delimited text as people save it: finding the separator and the header, and naming columns loosely."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fmd_jax import files
from fmd_jax.errors import InputError, check_limit, listing

_LINES_TO_SNIFF = 60


class Sheet(NamedTuple):
    """A text file and its separator, which is " " for any run of spaces."""

    path: Path
    text: str
    separator: str

    def rows(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """The number of each line that has content, and its cells."""
        lines = (line.strip(" \n") for line in _lines(self.text)) if self.separator == " " else _lines(self.text)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)
        try:
            yield from ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
        except csv.Error as error:
            raise InputError(f"{self.path}, line {reader.line_num}: {error}; is a quotation mark unclosed?") from None


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def existing(path: files.PathLike) -> Path:
    """`path`, if it is a file with content and within the size limit."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(
            f"{file} is a folder; give a file" if file.is_dir() else f"{file} does not exist; check the path"
        )
    if not file.stat().st_size:
        raise InputError(f"{file} is empty; give a file with data")
    check_limit("bytes in a file", file.stat().st_size, f"use a part of {file}")
    return file


def read_text(path: Path) -> str:
    """UTF-8 text, with any line ends."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8, such as 'CSV UTF-8'"
        ) from None


def open_sheet(path: Path, decimal: str = "") -> Sheet:
    """Choose the separator that splits the most of the first lines into equally many cells."""
    text = read_text(path)
    head = list(itertools.islice((line for line in _lines(text) if line.strip(" \t\n,;|")), _LINES_TO_SNIFF))
    if not head:
        raise InputError(f"{path} is empty; give a file with data")

    def agreement(separator: str) -> int:
        try:
            widths = [len(cells) for cells in csv.reader(head, delimiter=separator, skipinitialspace=True)]
        except csv.Error:
            return 0
        split = collections.Counter(width for width in widths if width > 1)
        return (
            max(split.values())
            if split and (2 * split.total() > len(widths) or (widths[-1] > 1 and len(widths) < 6))
            else 0
        )

    best = max("\t;|,".replace(decimal, ""), key=agreement)
    spaced = (
        agreement(" ")
        and re.search(r"(^| )[-+.\d]+([eE][-+]?\d+)? ", head[-1].strip() + " ")
        and " " in head[len(head) > 2].strip()
    )
    return Sheet(path, text, best if agreement(best) else " " if spaced else "\t")


def plain(name: object) -> str:
    """A column name without letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", str(name)).casefold()


def find_column(columns: Sequence[object] | pd.Index, name: object, place: str, role: str) -> object:
    """The column that `name` means."""
    matches = [name] if name in list(columns) else [column for column in columns if plain(column) == plain(name)]
    if len(matches) != 1:
        problem = "several columns like" if matches else "no column"
        raise InputError(f"{place} has {problem} {name!r} ({role}); its {len(columns)} columns are {listing(columns)}")
    return matches[0]


def header_of(sheet: Sheet, wanted: Sequence[str] = ()) -> tuple[int, list[str]]:
    """The first row with the `wanted` names or, failing that, the first as wide as the table: titles are narrower."""
    head = list(itertools.islice(sheet.rows(), _LINES_TO_SNIFF))
    if not head:
        raise InputError(f"{sheet.path} is empty; give a file with data")
    for line, cells in head:
        if wanted and set(map(plain, wanted)) <= set(map(plain, cells)):
            return line, cells
    filled = [sum(bool(cell.strip()) for cell in [cells[0] or "index", *cells[1:]]) for _, cells in head]
    first = next(i for i, count in enumerate(filled) if count >= sorted(filled)[len(filled) // 2])
    # A row of bare numbers is data, so the one before it is a header that lacks some names.
    numbers_only = not re.search(r"[^\W\d_]", "".join(head[first][1]))
    return head[
        first - 1
        if first and numbers_only and filled[first - 1] > 1 and len(head[first - 1][1]) == len(head[first][1])
        else first
    ]


def read_cells(sheet: Sheet, wanted: Sequence[str] = ()) -> pd.DataFrame:
    """The table as stripped text, without titles, blank rows, or nameless columns that are empty or an index."""
    line, names = header_of(sheet, wanted)
    body = sheet.text[sum(map(len, itertools.islice(_lines(sheet.text), line))) :]
    if sheet.separator == " ":
        body = re.sub(r" +", " ", re.sub(r"(?m)^ +| +$", "", body))
    elif f'{sheet.separator} "' in body:
        body = re.sub(f'{re.escape(sheet.separator)} +"(?!")', f'{sheet.separator}"', body)
    places, uneven = [str(i) for i in range(len(names))], []

    def skip(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f' \t"{sheet.separator}'):
            uneven.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        io.BytesIO(body.encode() + b"\n"),
        pyarrow.csv.ReadOptions(column_names=places, block_size=1 << 26, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=sheet.separator, newlines_in_values=True, invalid_row_handler=skip),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
    )
    if uneven:
        first = uneven[0]
        number = line + 1 + body[: max(f"\n{body}\n".find(f"\n{first.text}\n"), 0)].count("\n")
        raise InputError(
            f"{sheet.path}, line {number}: {first.actual_columns} cells where the header (line {line}) has "
            f"{len(names)}, "
            f"in {first.text[:60]!r}; mend or remove the {len(uneven)} such line(s)"
        )
    if any(pc.any(pc.match_substring(column, "\n")).as_py() for column in table.columns):
        # Arrow lets an unclosed quotation mark swallow the rest of the file.
        collections.deque(sheet.rows(strict=True), maxlen=0)
    frame = pa.table([pc.utf8_trim_whitespace(column) for column in table.columns], places).to_pandas()
    filled = frame != ""
    names = [name.strip() for name in names]
    kept = [i for i, name in enumerate(names) if name not in ("", "Unnamed: 0") or (i > 0 and filled.iloc[:, i].any())]
    frame = frame.iloc[filled.any(axis=1).to_numpy(), kept].reset_index(drop=True)
    frame.columns = [names[i] or f"column {i + 1}" for i in kept]
    if frame.columns.has_duplicates:
        raise InputError(
            f"{sheet.path} has two columns named {frame.columns[frame.columns.duplicated()][0]!r}; rename one"
        )
    return frame
