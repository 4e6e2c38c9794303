"""Clocks of format 1 as format 2."""

from typing import Any

_DAY = 86_400 * 10**9


def from_format_1(clock: dict[str, Any] | None) -> None:
    """Rewrite in place. The end of a month was a unit of its own."""
    if clock and clock["unit"] == "month end":
        clock.update(unit="month", offset=clock["offset"] + 30 * _DAY)
