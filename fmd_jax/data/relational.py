"""A parent table and its child rows, checked, linked and put in order of time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Int

from fmd_jax.data import clock, delimited
from fmd_jax.errors import InputError, check_limit

Key = str | Sequence[str]


class Linked(NamedTuple):
    """Child rows are sorted by parent, then time. `owner` is each one's row in `parent`."""

    parent: pd.DataFrame
    child: pd.DataFrame
    parent_key: tuple[Any, ...]
    child_key: tuple[Any, ...]
    time: Any
    owner: Int[np.ndarray, " row"]
    ticks: Int[np.ndarray, " row"]
    clock: clock.Clock

    @property
    def lengths(self) -> Int[np.ndarray, " parent"]:
        """Each parent's number of rows."""
        return np.bincount(self.owner, minlength=len(self.parent))

    @property
    def offsets(self) -> Int[np.ndarray, " parent"]:
        """Where each parent's rows begin."""
        return np.cumsum(self.lengths) - self.lengths


def key_names(key: Key) -> list[str]:
    """A key's columns, from a list or from names joined by commas."""
    return [name.strip() for name in key.split(",") if name.strip()] if isinstance(key, str) else list(key)


def checked_frame(frame: Any, place: str) -> pd.DataFrame:
    """A frame within the limits, with distinct column names and a plain index. A named index becomes columns."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(
            f"{place} must be a pandas DataFrame, not {type(frame).__name__}; fmd_jax.read_table reads files"
        )
    if frame.columns.has_duplicates:
        raise InputError(f"{place} has two columns named {frame.columns[frame.columns.duplicated()][0]!r}; rename one")
    for what, size in (("columns", frame.shape[1]), ("rows", len(frame)), ("cells", frame.size)):
        check_limit(f"{what} in a table", size, f"use a part of {place}")
    frame = frame.reset_index(drop=any(name is None or name in frame.columns for name in frame.index.names))
    for name, column in frame.items():
        first = column.dropna().iloc[:1].tolist() if column.dtype == object else []
        if not isinstance(name, str | int) or any(
            isinstance(cell, bytes | list | dict | set | np.ndarray) for cell in first
        ):
            raise InputError(
                f"{place}, column {name!r}: names and cells must be plain text, numbers or dates; convert or drop it"
            )
        if isinstance(column.dtype, pd.ArrowDtype):
            frame[name] = pa.array(column).to_pandas().set_axis(frame.index)
    return frame


def _key_codes(tables: list[tuple[pd.DataFrame, tuple[Any, ...], str]]) -> list[Int[np.ndarray, " row"]]:
    """Numbers for the keys of several tables, in order of appearance, equal where the keys read alike."""
    combined = np.zeros(sum(len(frame) for frame, _, _ in tables), np.int64)
    for i in range(len(tables[0][1])):
        places: dict[str, int] = {}
        parts = []
        for frame, key, place in tables:
            codes, distinct = pd.factorize(frame[key[i]])
            spelt = [str(int(v) if isinstance(v, float) and v.is_integer() else v).strip() for v in distinct.tolist()]
            codes = np.array([*(places.setdefault(text, len(places)) if text else -1 for text in spelt), -1])[codes]
            if (empty := codes < 0).any():
                raise InputError(
                    f"{place} has {empty.sum():,} rows with an empty {key[i]!r}, the first being row "
                    f"{empty.argmax() + 1}; fill or drop them"
                )
            parts.append(codes)
        combined = pd.factorize(combined * len(places) + np.concatenate(parts))[0]
    return np.split(combined, np.cumsum([len(frame) for frame, _, _ in tables])[:-1])


def _example(frame: pd.DataFrame, key: tuple[Any, ...], rows: np.ndarray) -> str:
    return ", ".join(f"{name}={frame[name].iloc[rows.argmax()]}" for name in key) + f" in row {rows.argmax() + 1}"


def link(
    parent: pd.DataFrame | None,
    child: pd.DataFrame,
    key: Key,
    time: str,
    date_order: str = "",
    known_clock: clock.Clock | None = None,
) -> Linked:
    """Without `parent`, it is made of the keys that the child has. Times are read on `known_clock` if given."""
    child = checked_frame(child, "the child table")
    names = [key] if isinstance(key, str) and key in child.columns else key_names(key)
    if not names or time == "" or time is None:
        raise InputError(
            "name the key and the time column: key= and time=, or --config.data.key and --config.data.time"
        )
    child_key = tuple(delimited.find_column(child.columns, name, "the child table", "the key") for name in names)
    time_name = delimited.find_column(child.columns, time, "the child table", "the time")
    if time_name in child_key:
        raise InputError(
            f"{time_name!r} is given as both key and time; the key names a sequence, and time orders its rows"
        )
    if not len(child):
        raise InputError("the child table has no rows; give a table with data")
    if parent is None:
        (owner,) = _key_codes([(child, child_key, "the child table")])
        parent, parent_key = (
            child[list(child_key)].iloc[np.unique(owner, return_index=True)[1]].reset_index(drop=True),
            child_key,
        )
    else:
        parent = checked_frame(parent, "the parent table")
        parent_key = tuple(delimited.find_column(parent.columns, name, "the parent table", "the key") for name in names)
        own, owner = _key_codes([(parent, parent_key, "the parent table"), (child, child_key, "the child table")])
        if (repeated := pd.Series(own).duplicated().to_numpy()).any():
            raise InputError(
                f"the parent table has {repeated.sum():,} repeated keys, such as "
                f"{_example(parent, parent_key, repeated)}; keep one row for each"
            )
        if (orphans := owner >= len(parent)).any():
            raise InputError(
                f"{orphans.sum():,} child rows have one of {owner.max() + 1 - len(parent):,} keys that no parent has, "
                f"such as {_example(child, child_key, orphans)}; add the parents or drop the rows"
            )
    place = f"the time column {time_name!r}"
    fitted, ticks = (
        (known_clock, known_clock.ticks(child[time_name], place))
        if known_clock
        else clock.fit(child[time_name], place, date_order)
    )
    order = np.lexsort((ticks, owner))
    check_limit("rows of one parent", int(np.bincount(owner).max()), "split the sequence under several keys")
    return Linked(
        parent,
        child.take(order).reset_index(drop=True),
        parent_key,
        child_key,
        time_name,
        owner[order],
        ticks[order],
        fitted,
    )
