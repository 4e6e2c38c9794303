"""Foreign keys: as the lines of a schema, and as the rows that they point to."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fmd_jax.data import names
from fmd_jax.errors import InputError, listing
from fmd_jax.schema import relational
from fmd_jax.schema.relational import Index

Frames = Mapping[str, pd.DataFrame]
EMPTY, DANGLING = -1, -2
# Tables that only agree in several columns, as two records of one season do, may have this share of odd rows.
STRAY_SHARE = 0.02


def _side(table: str, columns: tuple[Any, ...]) -> str:
    return f"{table}.{columns[0]}" if len(columns) == 1 else f"{table}.({', '.join(map(str, columns))})"


class Link(NamedTuple):
    """The `columns` of `table` hold the `keys` of a row of `target`."""

    table: str
    columns: tuple[Any, ...]
    target: str
    keys: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{_side(self.table, self.columns)} -> {_side(self.target, self.keys)}"

    def rows(self, frames: Frames) -> Index:
        """For each row, the first of the target that has its key, or `EMPTY` or `DANGLING`."""
        sides = [frames[self.target][list(self.keys)], frames[self.table][list(self.columns)]]
        theirs, ours = relational.key_codes(sides)
        codes, firsts = np.unique(theirs, return_index=True)
        places = np.full(max(ours.max(initial=0), theirs.max(initial=0)) + 2, DANGLING)
        places[codes], places[-1] = firsts, EMPTY
        return places[ours]


def pointing_to(rows: Index, count: int) -> Index:
    """How many of the `rows` point to each of a target's `count`."""
    return np.bincount(rows[rows >= 0], minlength=count)


def repeats(frame: pd.DataFrame, columns: Iterable[Any]) -> np.ndarray:
    """The rows whose filled key an earlier row has."""
    keys = frame[list(columns)]
    return (keys.duplicated() & keys.notna().all(axis=1)).to_numpy()


def find_table(tables: Iterable[str], name: str, role: str) -> str:
    """The table that `name` means."""
    tables = list(tables)
    if len(found := names.matching(tables, name.strip())) != 1:
        raise InputError(f"the database has no table {name.strip()!r} ({role}); its tables are {listing(tables, 50)}")
    return found[0]


def matched(frames: Frames, table: str, columns: Iterable[Any], role: str) -> tuple[str, tuple[Any, ...]]:
    """A table and some of its columns, as the data spells them."""
    table = find_table(frames, table, role)
    return table, tuple(names.find_column(frames[table], name, f"the table {table}", role) for name in columns)


def _read_side(text: str, frames: Frames, role: str) -> tuple[str, tuple[Any, ...]]:
    """Names may hold dots, brackets and commas themselves, so a side is first tried whole."""
    splits = [(text[:i].strip(), text[i + 1 :].strip()) for i, letter in enumerate(text) if letter == "."]
    table, rest = next((split for split in reversed(splits) if names.matching(frames, split[0])), splits[0])
    whole = names.matching(frames[find_table(frames, table, role)], rest)
    listed = [
        re.sub(rf"(?i)^{re.escape(table)}\.", "", name)
        for name in names.split(rest.removeprefix("(").removesuffix(")"))
    ]
    return matched(frames, table, whole or listed, role)


def parse(line: str, frames: Frames) -> Link:
    """The inverse of `str`."""
    sides = str(line).split("->")
    if len(sides) == 2 and all("." in side for side in sides):
        ours, theirs = (_read_side(side, frames, f"in the link {line!r}") for side in sides)
        if len(ours[1]) == len(theirs[1]) > 0:
            return Link(*ours, *theirs)
    raise InputError(
        f"the link {line!r} cannot be read; write 'child.a -> parent.id' or 'child.(a, b) -> parent.(a, b)'"
    )


def check(link: Link, rows: Index, frames: Frames) -> None:
    """Refuse a link whose target is not one row."""
    allowed, remedy = STRAY_SHARE * (len(link.columns) > 1), "or name the link in config.data.without_links"
    if (twice := repeats(frames[link.target], link.keys)).sum() > allowed * len(twice):
        raise InputError(
            f"in the link '{link}', {link.target} has {twice.sum():,} repeated keys, such as "
            f"{relational.example(frames[link.target], link.keys, twice)}; keep one row for each key, {remedy}"
        )
    if (orphans := rows == DANGLING).sum() > allowed * len(rows):
        raise InputError(
            f"in the link '{link}', {orphans.sum():,} rows have a key that {link.target} lacks, such as "
            f"{relational.example(frames[link.table], link.columns, orphans)}; drop them or empty their keys, {remedy}"
        )
