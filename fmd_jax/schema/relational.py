"""A parent table and its child rows, checked, linked and put in order of time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from fmd_jax.data import frames, names
from fmd_jax.errors import InputError, check_limit, listing
from fmd_jax.schema import clock, identifiers
from fmd_jax.schema.description import Column

Key = str | Sequence[str]
Index = Int[np.ndarray, " row"]


class Linked(NamedTuple):
    """Child rows are sorted by parent, then time. `owner` is each one's row in `parent`.

    Rows whose key is empty belong to no sequence, and stand apart in `keyless`. Where parents are themselves
    someone's rows, `people` says whose.
    """

    parent: pd.DataFrame
    child: pd.DataFrame
    parent_key: tuple[Any, ...]
    child_key: tuple[Any, ...]
    time: Any
    owner: Index
    ticks: Index
    clock: clock.Clock
    keyless: pd.DataFrame
    keyless_ticks: Int[np.ndarray, " keyless"]
    flat: bool
    people: Int[np.ndarray, " parent"] | None = None

    def whose(self, parents: Index) -> Index:
        """The people that privacy counts, for rows of `parent`. The place past its end is that of keyless rows."""
        return parents if self.people is None else np.append(self.people, self.people.max() + 1)[parents]

    @property
    def lengths(self) -> Int[np.ndarray, " parent"]:
        """Each parent's number of rows."""
        return np.bincount(self.owner, minlength=len(self.parent))

    @property
    def offsets(self) -> Int[np.ndarray, " parent"]:
        """Where each parent's rows begin."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def first(self) -> Index:
        """For each row, the first row of its parent."""
        return self.offsets[self.owner]

    @property
    def key(self) -> list[Any]:
        """As `link` takes it."""
        return joined_key(self.parent_key, self.child_key)

    def all_rows(self) -> tuple[pd.DataFrame, Index]:
        """The child rows and the keyless ones, and whose they are. The keyless may all be one person's."""
        if not len(self.keyless):
            return self.child, self.owner
        unknown = np.full(len(self.keyless), len(self.parent))
        return pd.concat([self.child, self.keyless], ignore_index=True), np.append(self.owner, unknown)

    def is_constant_within_parents(self, column: pd.Series) -> bool:
        """Whether a child column is really an attribute of the parent."""
        codes = pd.factorize(column)[0]
        return self.lengths.max() > 1 and bool((codes == codes[self.first]).all())


def joined_key(parent_key: Sequence[Any], child_key: Sequence[Any]) -> list[Any]:
    """The inverse of `key_pairs`."""
    return [ours if ours == theirs else f"{ours}={theirs}" for ours, theirs in zip(parent_key, child_key, strict=False)]


def key_pairs(key: Key) -> list[tuple[Any, Any]]:
    """Each key column's name in the parent and in the child. They differ where the key reads "id=customer_id"."""
    sides = [name.split("=") if isinstance(name, str) else [name] for name in names.split(key)]
    return [(side[0], side[-1]) for side in sides]


def spelt(column: pd.Series) -> tuple[Index, list[str]]:
    """A key column as places among its distinct texts."""
    codes, distinct = pd.factorize(column)
    return codes, [names.as_text(value).strip() for value in distinct.tolist()]


def key_codes(tables: list[pd.DataFrame]) -> list[Index]:
    """Numbers for the keys of several tables, in order of appearance, equal where the keys read alike; -1 if empty."""
    combined = np.zeros(sum(map(len, tables)), np.int64)
    for i in range(tables[0].shape[1]):
        places: dict[str, int] = {}
        parts = [
            np.array([*(places.setdefault(text, len(places)) if text else -1 for text in texts), -1])[codes]
            for codes, texts in (spelt(table.iloc[:, i]) for table in tables)
        ]
        part = np.concatenate(parts)
        filled = (part >= 0) & (combined >= 0)
        combined[filled], combined[~filled] = pd.factorize((combined * len(places) + part)[filled])[0], -1
    return np.split(combined, np.cumsum(list(map(len, tables)))[:-1])


def example(frame: pd.DataFrame, key: tuple[Any, ...], rows: np.ndarray) -> str:
    """The key of the first of the marked `rows`, for a message."""
    return ", ".join(f"{name}={frame[name].iloc[rows.argmax()]}" for name in key) + f" in row {rows.argmax() + 1}"


def _counterpart(known: pd.Series, other: pd.DataFrame, known_is_parent: bool, time: Any = None) -> Any:
    """The one column of `other` that holds the same keys under another name. Small numbers may match by chance."""
    ours = set(spelt(known)[1]) - {""}

    def holds_keys(column: pd.Series) -> bool:
        a, b = set(names.words(known.name)), set(names.words(column.name))
        if column.dtype.kind != "O" and not (a <= b or b <= a or identifiers.sounds_identifying(column.name)):
            return False
        theirs = set(spelt(column)[1]) - {""}
        parents, children = (ours, theirs) if known_is_parent else (theirs, ours)
        return (known_is_parent or column.is_unique) and bool(children) and children <= parents

    found = [name for name, column in other.items() if name != time and holds_keys(column)]
    if len(found) != 1:
        raise InputError(
            f"the {'child' if known_is_parent else 'parent'} table has no column {known.name!r} (the key); its "
            f"{other.shape[1]} columns are {listing(other)}. Give both names as in key='id=customer_id'"
        )
    return found[0]


def _key_columns(
    parent: pd.DataFrame | None, child: pd.DataFrame, time: Any, ours: Any, theirs: Any
) -> tuple[Any, Any]:
    if parent is None:
        return (names.find_column(child, theirs, "the child table", "the key"),) * 2
    above, below = names.matching(parent, ours), names.matching(child, theirs)
    if ours == theirs and len(above) + len(below) == 1:
        return (
            (above[0], _counterpart(parent[above[0]], child, True, time))
            if above
            else (_counterpart(child[below[0]], parent, False), below[0])
        )
    return names.find_column(parent, ours, "the parent table", "the key"), names.find_column(
        child, theirs, "the child table", "the key"
    )


def _owners(
    parent: pd.DataFrame, child: pd.DataFrame, parent_key: tuple[Any, ...], child_key: tuple[Any, ...]
) -> Index:
    own, owner = key_codes([parent[list(parent_key)], child[list(child_key)]])
    if (bad := pd.Series(own).duplicated().to_numpy() | (own < 0)).any():
        raise InputError(
            f"the parent table has {bad.sum():,} repeated or empty keys, such as "
            f"{example(parent, parent_key, bad)}; keep one row for each key"
        )
    if (orphans := owner >= len(parent)).any():
        raise InputError(
            f"{orphans.sum():,} child rows have one of {owner.max() + 1 - len(parent):,} keys that no parent has, "
            f"such as {example(child, child_key, orphans)}; add the parents, or drop the rows or empty their keys. "
            "If the child calls the key otherwise, give both names as in key='id=customer_id'"
        )
    return owner


def link(
    parent: Any,
    child: Any,
    key: Key,
    time: Any,
    date_order: str = "",
    known_clock: clock.Clock | None = None,
    time_column: Column | None = None,
) -> Linked:
    """Without `parent`, it is made of the keys that the child has. Times are read on `known_clock` if given."""
    child, flat = frames.checked(child, "the child table"), parent is None
    parent = None if flat else frames.checked(parent, "the parent table")
    pairs = [(key, key)] if isinstance(key, str) and key in child.columns else key_pairs(key)
    if not pairs or time == "" or time is None:
        raise InputError(
            "name the key and the time column: key= and time=, or --config.data.key and --config.data.time"
        )
    time = names.find_column(child, time, "the child table", "the time")
    if any(names.plain(theirs) == names.plain(time) for _, theirs in pairs):
        raise InputError(f"{time!r} is given as both key and time; the key names a sequence, and time orders its rows")
    parent_key, child_key = zip(*(_key_columns(parent, child, time, *pair) for pair in pairs), strict=True)
    if flat:
        (owner,) = key_codes([child[list(child_key)]])
        codes, firsts = np.unique(owner, return_index=True)
        parent = child[list(child_key)].iloc[firsts[codes >= 0]].reset_index(drop=True)
    else:
        owner = _owners(parent, child, parent_key, child_key)
    if not (owner >= 0).any():
        raise InputError("the child table has no rows with a key; give a table with data")
    check_limit("rows of one parent", int(np.bincount(owner + 1)[1:].max()), "split the sequence under several keys")
    place = f"the time column {time!r}"
    if known_clock:
        fitted, ticks = known_clock, known_clock.ticks(child[time], place)
    else:
        fitted, ticks = clock.fit(child[time], place, date_order, time_column)
    loose, order = np.split(np.lexsort((ticks, owner)), [np.count_nonzero(owner < 0)])
    rows, keyless = (child.take(places).reset_index(drop=True) for places in (order, loose))
    return Linked(
        parent, rows, parent_key, child_key, time, owner[order], ticks[order], fitted, keyless, ticks[loose], flat
    )
