"""Tables in CSV, TSV and Parquet files."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fmd_jax import files
from fmd_jax.data import delimited, numbers
from fmd_jax.errors import InputError, check_limit

PARQUET = (".parquet", ".pq")
_AMOUNT = r"[-+(]?[$€£¥]? ?[-+]?[\d.,]+ ?[$€£¥%)]?$"


def _typed(cells: pd.Series, texts: numbers.Texts, mark: str, place: str) -> pd.Series:
    """Numbers if all cells are; text if they plainly are not; an error in between."""
    as_typed = cells.mask(cells == "")
    distinct = pc.unique(texts).drop_null()
    if not len(distinct):
        return (
            as_typed
            if as_typed.nunique() > 1 or as_typed.isin(["None", "none"]).any()
            else pd.Series(np.nan, cells.index)
        )
    if numbers.are_codes(distinct):
        return as_typed
    other = "," if mark == "." else "."
    mark = other if not numbers.spelt_with(distinct, mark).all() and numbers.spelt_with(distinct, other).all() else mark
    if not numbers.spelt_with(distinct, mark).all():
        amounts = numbers.matches(distinct, _AMOUNT) & ~numbers.matches(distinct, r"\d+\.\d+\.\d+$")
        if len(distinct) < 10 or amounts.mean() < 0.7:
            return as_typed
    try:
        values = numbers.parse(texts, mark, lambda row: f"{place}, row {row + 1}")
    except InputError as error:
        raise InputError(f"{error}. If the column holds labels, set config.data.types={cells.name}:category") from None
    if numbers.matches(distinct, rf".*[{mark}eE]").any():
        return pd.Series(values)
    return pd.Series(values).astype("Int64" if texts.null_count else "int64")


def read_parquet(path: Path) -> pd.DataFrame:
    """A Parquet file as a frame; a named index becomes columns."""
    try:
        shape = pyarrow.parquet.read_metadata(path)
        check_limit("cells in a table", shape.num_rows * shape.num_columns, f"use a part of {path}")
        frame = pd.read_parquet(path)
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file ({str(error)[:100]}); save it again") from None
    return frame.reset_index(drop=not any(frame.index.names))


def read_table(
    path: files.PathLike, *, key: Sequence[str] = (), text: Sequence[str] = (), decimal: str = ""
) -> pd.DataFrame:
    """Read a CSV, TSV or Parquet table without guessing wrongly.

    Codes such as 007 stay text, as do NA and None in a text column; dates stay as they are spelt.

    Args:
      path: the file. Its separator, decimal mark and any title above the header are found.
      key: key columns. They mark the header, and stay as typed unless all are plain integers.
      text: columns to keep as text whatever they look like.
      decimal: "." or ",", for a file that could be read either way.
    """
    file = delimited.existing(path)
    if file.suffix.lower() in PARQUET:
        return read_parquet(file)
    sheet = delimited.open_sheet(file, decimal)
    cells, forced = delimited.read_cells(sheet, key), set(map(delimited.plain, text))
    for name in [name for name in cells if delimited.plain(name) in map(delimited.plain, key)]:
        if not cells[name].str.fullmatch(r"(-?[1-9]\d*|0)(\.0)?|").all():
            forced.add(delimited.plain(name))
    texts = {name: numbers.as_texts(cells[name]) for name in cells if delimited.plain(name) not in forced}
    mark = decimal or numbers.decimal_mark(texts.values(), sheet.separator, str(file))
    return pd.DataFrame(
        {
            name: _typed(column, texts[name], mark, f"{file}, column {name!r}")
            if name in texts
            else column.mask(column == "")
            for name, column in cells.items()
        }
    )


@contextlib.contextmanager
def writer(path: Path, separator: str = "") -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends frames to a new file, in the format that its suffix names."""
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(path.open("wb"))
        parquet: list[pyarrow.parquet.ParquetWriter] = []

        def append_parquet(frame: pd.DataFrame) -> None:
            table = pa.Table.from_pandas(frame, preserve_index=False)
            if not parquet:
                # A text column that is empty so far has no type yet.
                fields = [field.with_type(pa.string()) if field.type == pa.null() else field for field in table.schema]
                parquet.append(
                    stack.enter_context(pyarrow.parquet.ParquetWriter(stream, pa.schema(fields, table.schema.metadata)))
                )
            parquet[0].write_table(table.cast(parquet[0].schema))

        def append_text(frame: pd.DataFrame) -> None:
            mark = separator or ("\t" if path.suffix.lower() == ".tsv" else ",")
            if not stream.tell():
                stream.write(frame.iloc[:0].to_csv(sep=mark, index=False, lineterminator="\n").encode())
            spelt = {
                str(i): column if column.dtype.kind in "iuf" else column.astype("string")
                for i, (_, column) in enumerate(frame.items())
            }
            table = pa.Table.from_pandas(pd.DataFrame(spelt), preserve_index=False)
            # Arrow quotes either every text or none.
            awkward = any(
                pc.any(pc.match_substring_regex(c, f'["\r\n{mark}]')).as_py()
                for c in table.columns
                if "string" in str(c.type)
            )
            style = "needed" if awkward else "none"
            pyarrow.csv.write_csv(
                table, stream, pyarrow.csv.WriteOptions(include_header=False, delimiter=mark, quoting_style=style)
            )

        yield append_parquet if path.suffix.lower() in PARQUET else append_text
