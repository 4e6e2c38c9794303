"""Stored JSON as the fields of a frozen dataclass."""

from typing import Any


def _tuples(items: list[Any] | tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_tuples(item) if isinstance(item, list | tuple) else item for item in items)


def frozen(stored: dict[str, Any]) -> dict[str, Any]:
    """With lists as tuples, at any depth, so that they hash. An inner dict is left to its own class."""
    return dict(zip(stored, _tuples(list(stored.values())), strict=True))
