"""Series models of format 1 as format 2."""

from typing import Any

import numpy as np

from fmd_jax.migrations import clocks
from fmd_jax.schema.description import Column, Schema


def _renamed(params: dict[str, Any]) -> dict[str, Any]:
    """Layers were initialised by their names."""
    return {
        name.removesuffix("_zero").replace("Linear_", "Dense_"): _renamed(x) if isinstance(x, dict) else x
        for name, x in params.items()
    }


def _design(old: dict[str, Any]) -> dict[str, Any]:
    shared = {name: old[name] for name in ("classes", "states", "aligned", "ragged")}
    shared["windowing"] = [old["window"], old["hop"], old["fft"]]
    denoiser = {"class": "PaperDenoiser", "context": {"class": "Context", "width": old["width"], **shared}}
    if not old["paper"]:
        denoiser |= {"class": "PatchDenoiser", "patch": old["patch"], "dilations": old["dilations"]}
    decoder = {"class": "PaperDecoder"} if old["paper"] else None
    return {"denoiser": denoiser, "decoder": decoder, "units": old["width"] // old["patch"] or 1, **shared}


def from_format_1(arrays: dict[str, Any], stored: dict[str, Any]) -> None:
    """Rewrite both in place."""
    stored["design"] = _design(stored["design"])
    arrays |= {part: _renamed(arrays[part]) for part in ("params", "one_step") if part in arrays}
    del arrays["process"]["states"]["majority_class"]
    scale, notes = arrays["units"], stored["notes"]
    scale |= {"reach": np.full(len(scale["centre"]), np.inf), "furthest": np.full(len(scale["centre"]), np.inf)}
    clocks.from_format_1(notes.get("layout", {}).get("clock"))
    channels = [Column(f"channel {i + 1}", "channel", "number") for i in range(len(scale["centre"]))]
    notes["schema"] = Schema("series", {"series": channels}, "array").to_json()
