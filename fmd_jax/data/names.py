"""Matching the names of columns, and values that are spelt in several ways."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from fmd_jax.errors import InputError, listing


def plain(name: object) -> str:
    """A column name without letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", str(name)).casefold()


def folded(label: object) -> str:
    """A label without letter case, outer spaces and the choice among Unicode's forms."""
    return unicodedata.normalize("NFKC", str(label)).strip().casefold()


def words(name: object) -> list[str]:
    """The words of a name in snake case, camel case or prose."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))]


def split(names: str | Sequence[Any]) -> list[Any]:
    """Names from a list, or from text that joins them by commas."""
    return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else list(names)


def matching(columns: Iterable[Any], name: object) -> list[Any]:
    """The columns that `name` may mean."""
    columns = list(columns)
    return [name] if name in columns else [column for column in columns if plain(column) == plain(name)]


def find_column(columns: Iterable[Any], name: object, place: str, role: str) -> Any:
    """The column that `name` means."""
    columns = list(columns)
    if len(matches := matching(columns, name)) != 1:
        problem = "several columns like" if matches else "no column"
        raise InputError(f"{place} has {problem} {name!r} ({role}); its {len(columns)} columns are {listing(columns)}")
    return matches[0]


def as_text(value: Any) -> str:
    """A label or key as text, so that 1, 1.0 and "1" are the same."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
