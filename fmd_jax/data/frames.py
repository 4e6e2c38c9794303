"""Tables as users hold them, in pandas, Polars or Arrow: checked, as pandas, and back."""

import base64
import contextlib
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fmd_jax.errors import InputError, check_limit


def is_frame(given: Any) -> bool:
    """Whether `given` is a table of pandas, or of any library that speaks Arrow."""
    return isinstance(given, pd.DataFrame) or (hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns"))


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """Integers and booleans with gaps keep their type."""
    frame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        exact = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
        if exact and column.null_count and name in frame:
            dtype = (
                "boolean"
                if pa.types.is_boolean(column.type)
                else str(column.type).replace("u", "U").replace("int", "Int")
            )
            frame[name] = pd.api.types.pandas_dtype(dtype).__from_arrow__(column)
    return frame


def unindexed(frame: pd.DataFrame) -> pd.DataFrame:
    """The named levels of the index become columns, unless they are columns already."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)


def checked(given: Any, place: str) -> pd.DataFrame:
    """A frame within the limits, with distinct column names and a plain index. A named index becomes columns."""
    if not is_frame(given):
        raise InputError(
            f"{place} must be a pandas, Polars or Arrow table, not {type(given).__name__}; "
            "fmd_jax.read_table reads files"
        )
    frame = as_pandas(given)
    if frame.columns.has_duplicates:
        raise InputError(f"{place} has two columns named {frame.columns[frame.columns.duplicated()][0]!r}; rename one")
    for what, size in (("columns", frame.shape[1]), ("rows", len(frame)), ("cells", frame.size)):
        check_limit(f"{what} in a table", size, f"use a part of {place}")
    frame = unindexed(frame)
    for name, column in frame.items():
        first = column.dropna().iloc[:1].tolist() if column.dtype == object else []
        if not isinstance(name, str | int) or any(isinstance(x, bytes | list | dict | set | np.ndarray) for x in first):
            raise InputError(
                f"{place}, column {name!r}: names and cells must be plain text, numbers or dates; convert or drop it"
            )
        if isinstance(column.dtype, pd.ArrowDtype):
            frame[name] = from_arrow(pa.table({"": pa.array(column)}))[""]
    return frame


def _as_arrow(given: Any) -> pa.Table:
    return given.to_arrow() if hasattr(given, "to_arrow") else pa.table(given)


def as_pandas(given: Any) -> pd.DataFrame:
    """Any table for which `is_frame` holds."""
    return given if isinstance(given, pd.DataFrame) else from_arrow(_as_arrow(given))


def kind_of(given: Any) -> dict[str, str] | None:
    """What `restore` needs, as JSON; None for pandas."""
    if isinstance(given, pd.DataFrame) or not is_frame(given):
        return None
    types = pa.schema([(field.name, field.type) for field in _as_arrow(given).schema])
    return {"library": type(given).__module__.split(".")[0], "types": base64.b64encode(types.serialize()).decode()}


def restore(frame: pd.DataFrame, kind: dict[str, str] | None) -> Any:
    """`frame` in the library, and with the types, of the table that `kind` was taken from."""
    if kind is None:
        return frame
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(kind["types"]))):
        if field.name in table.column_names:
            with contextlib.suppress(pa.ArrowInvalid):  # New ids may need a wider type.
                table = table.set_column(
                    table.column_names.index(field.name), field, table[field.name].cast(field.type)
                )
    if kind["library"] != "polars":
        return table
    import polars

    return polars.from_arrow(table)
