"""Finding the foreign keys that nobody declared, from names and values."""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fmd_jax.data import names
from fmd_jax.schema import dates, identifiers, links, relational
from fmd_jax.schema.links import STRAY_SHARE, Frames, Link

MOST_ROWS = 50_000


class _Key(NamedTuple):
    """`telling` values are unlike those that any column of small numbers or short labels has."""

    table: str
    name: Any
    values: set[str]
    telling: bool


def _stems(name: Any) -> set[str]:
    """The words of a name without their plural endings."""
    return {re.sub(r"(ies|y|e?s|e)$", "", re.sub("ss(es)?$", "", word)) for word in names.words(name)}


def _names_table(column: Any, table: str) -> bool:
    """As customer_id, CustomerID and customerid do for customers."""
    own = _stems(table)
    return bool(own) and (own <= _stems(column) or own == _stems(names.plain(column).removesuffix("id")))


def _texts(column: pd.Series) -> set[str]:
    return set(relational.spelt(column)[1]) - {""}


def _may_be_key(column: pd.Series) -> bool:
    return column.dtype.kind in "iuOM" or (column.dtype.kind == "f" and not (column.dropna() % 1).any())


def _keys(frames: Frames) -> Iterator[_Key]:
    """Columns that come first or are named as ids, and have one row for nearly each value."""
    for table, frame in frames.items():
        for i, (name, column) in enumerate(frame.items()):
            named = identifiers.sounds_identifying(name) or _names_table(name, table)
            if (named or not i) and _may_be_key(column) and column.nunique() >= (1 - STRAY_SHARE) * max(len(column), 1):
                values = _texts(column)
                numbers = pd.to_numeric(pd.Series(list(values)), errors="coerce")
                dated = column.dtype.kind != "i" and dates.looks_dated(column)
                telling = not dated and (numbers.isna().any() or numbers.min() > len(values))
                yield _Key(table, name, values, bool(telling))


def _evidence(table: str, name: Any, values: set[str], key: _Key) -> int:
    """0 for no link. With the strongest, a link stands even if some keys dangle, so that they are reported."""
    inside, same = len(values & key.values) / len(values), names.plain(name) == names.plain(key.name)
    identifying = identifiers.sounds_identifying(name)
    if names.plain(name) == "id" or (table, name) == (key.table, key.name):
        return 0
    rest = _stems(name) - _stems(key.table)
    if _names_table(name, key.table) and (same or identifying or rest <= _stems(key.name)) and inside > 0.5:
        return 4 if same or rest <= {"id"} else 3 * (inside == 1)
    if same and inside > (0.5 if key.telling or identifying else 1 - 1e-9):
        return 2
    numerals = all(text.isdigit() for text in itertools.islice(values, 100))
    return int(key.telling and inside == 1 and len(values) > 2 and (identifying or not numerals))


def _single(frames: Frames, taken: Collection[tuple[str, Any]], kept: Collection[str]) -> Iterator[Link]:
    keys, order = list(_keys(frames)), list(frames)

    def rank(key: _Key) -> tuple[Any, ...]:
        """Of two tables that have the same keys, the higher one owns them."""
        return _names_table(key.name, key.table), len(key.values), key.table in kept, -order.index(key.table)

    for table, frame in frames.items():
        for name, column in frame.items():
            if (table, name) in taken or not _may_be_key(column) or not (values := _texts(column[:MOST_ROWS])):
                continue
            own = next((key for key in keys if key[:2] == (table, name)), None)
            found = [
                (_evidence(table, name, values, key), rank(key), i)
                for i, key in enumerate(keys)
                if not own or rank(key) > rank(own)
            ]
            # Were a kept table to name real rows of another, it would give their ids away.
            if found and (best := max(found))[0] > 2 * (table in kept and keys[best[2]].table not in kept):
                yield Link(table, (name,), keys[best[2]].table, (keys[best[2]].name,))


def _share_inside(ours: pd.DataFrame, theirs: pd.DataFrame) -> float:
    own, known = relational.key_codes([ours, theirs])
    return float(np.isin(own, known).mean())


def _composite(frames: Frames, table: str, target: str) -> Link | None:
    """As many columns of the same names as single out a row of the target for nearly every row."""
    ours, theirs = frames[table], frames[target]
    some, pairs = ours.sample(min(len(ours), MOST_ROWS), random_state=0), dict[Any, Any]()
    shared = {name: found[0] for name in theirs if (found := names.matching(ours, name)) and names.plain(name) != "id"}
    for key, name in shared.items() if len(shared) > 1 and min(len(ours), len(theirs)) else ():
        filled = _may_be_key(theirs[key]) and not (theirs[key].hasnans or ours[name].hasnans)
        if filled and _share_inside(some[[*pairs.values(), name]], theirs[[*pairs, key]]) >= 1 - STRAY_SHARE:
            pairs[key] = name
    if len(pairs) < 2 or links.repeats(theirs, pairs).mean() > STRAY_SHARE:
        return None
    (first, *others), rng = pairs.values(), np.random.default_rng(0)
    shuffled = some[[first, *others]].assign(**{str(first): rng.permutation(some[first].to_numpy())})
    if _share_inside(shuffled[[first, *others]], theirs[list(pairs)]) > 1 - 5 * STRAY_SHARE:
        # All combinations exist. Tills of a shop are then still parents, but the days of two panels are not.
        dated = any(dates.looks_dated(theirs[key]) for key in pairs)
        if dated or not links.repeats(ours, pairs.values()).any() or list(pairs) != list(theirs)[: len(pairs)]:
            return None
    return Link(table, tuple(pairs.values()), target, tuple(pairs))


def find(frames: Frames, known: list[Link], kept: Collection[str]) -> list[Link]:
    """Links besides the `known` ones. Those of several columns never close a cycle."""
    found = list(_single(frames, {(link.table, name) for link in known for name in link.columns}, kept))

    def leads_to(table: str, target: str, seen: tuple[str, ...] = ()) -> bool:
        onward = {link.target for link in known + found if link.table == table} - set(seen)
        return table == target or any(leads_to(each, target, (*seen, table)) for each in onward)

    for table, target in itertools.permutations(reversed(list(frames)), 2):
        direct = any((link.table, link.target) == (table, target) for link in known + found)
        if table not in kept and not direct and not leads_to(target, table):
            found += filter(None, [_composite(frames, table, target)])
    return found
