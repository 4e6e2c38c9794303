"""`fmd_jax.read_table`: a file's cells as numbers where that loses nothing, and otherwise as typed."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fmd_jax import files
from fmd_jax.data import delimited, names, numbers, table_files
from fmd_jax.data.text_files import Format
from fmd_jax.schema import dates


def _typed(cells: pd.Series, texts: numbers.Texts, mark: str, place: str) -> pd.Series:
    as_typed, distinct = cells.mask(cells == ""), pc.unique(texts).drop_null()
    if not len(distinct):
        labels = as_typed.nunique() > 1 or as_typed.isin(["None", "none"]).any()
        return as_typed if labels else pd.Series(np.nan, cells.index)
    if numbers.are_codes(distinct) or dates.numeral_format(distinct) == "%m.%Y":
        return as_typed
    if numbers.matches(distinct, r"-?\d+$").all():
        with contextlib.suppress(pa.ArrowInvalid):  # Digits beyond 64 bits stay text.
            whole = pd.Int64Dtype().__from_arrow__(texts.cast(pa.int64()))
            return pd.Series(whole, dtype="Int64" if texts.null_count else "int64")
        return as_typed
    fitting = [each for each in (mark, ".", ",") if numbers.spelt_with(distinct, each).all()]
    if not fitting:
        return as_typed
    values = pd.Series(numbers.parse(texts, fitting[0], lambda row: f"{place}, row {row + 1}"))
    if numbers.matches(distinct, rf".*[{fitting[0]}eE]").any():
        return values
    return values.astype("Int64" if texts.null_count else "int64")


def read(
    path: files.PathLike, key: Sequence[str] = (), text: Sequence[str] = (), decimal: str = ""
) -> tuple[pd.DataFrame, Format]:
    """`read_table`, and the file's format."""
    if table_files.is_parquet(path):
        return table_files.read_parquet(path), table_files.PARQUET
    sheet = table_files.open_sheet(path, decimal)
    cells, forced = delimited.read_cells(sheet, key), set(map(names.plain, text))
    for name in [name for wanted in key for name in names.matching(cells, wanted)]:
        if not cells[name].str.fullmatch(r"(-?[1-9]\d*|0)(\.0)?|").all():
            forced.add(names.plain(name))
    texts = {name: numbers.as_texts(cells[name]) for name in cells if names.plain(name) not in forced}
    mark = decimal or numbers.decimal_mark(texts.values(), sheet.format.separator, str(path))
    typed = {
        name: _typed(column, texts[name], mark, f"{path}, column {name!r}")
        if name in texts
        else column.mask(column == "")
        for name, column in cells.items()
    }
    return pd.DataFrame(typed), sheet.format._replace(decimal=mark)


def read_table(
    path: files.PathLike, *, key: Sequence[str] = (), text: Sequence[str] = (), decimal: str = ""
) -> pd.DataFrame:
    """Read a table from a text, .xlsx or Parquet file without guessing wrongly.

    Codes such as 007 stay text, as do NA and None in a text column. Dates, and amounts such as $5.00, stay as
    they are spelt; fitting reads them.

    Args:
      path: the file. Its encoding, separator, decimal mark and any title above the header are found.
      key: key columns. They mark the header, and stay as typed unless all are plain integers.
      text: columns to keep as text whatever they look like.
      decimal: "." or ",", for a file that could be read either way.
    """
    return read(path, key, text, decimal)[0]
