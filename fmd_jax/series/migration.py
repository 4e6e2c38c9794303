"""Series models of format 1 as format 2."""

from typing import Any

import numpy as np

from fmd_jax.schema.description import Column, Schema


def from_format_1(arrays: dict[str, Any], stored: dict[str, Any]) -> None:
    """Rewrite both in place."""
    scale, notes = arrays["units"], stored["notes"]
    scale |= {"reach": np.full(len(scale["centre"]), np.inf), "furthest": np.full(len(scale["centre"]), np.inf)}
    clock = notes.get("layout", {}).get("clock")
    if clock and clock["unit"] == "month end":
        clock.update(unit="month", offset=clock["offset"] + 30 * 86_400 * 10**9)
    channels = [Column(f"channel {i + 1}", "channel", "number") for i in range(len(scale["centre"]))]
    notes["schema"] = Schema("series", {"series": channels}, "array").to_json()
