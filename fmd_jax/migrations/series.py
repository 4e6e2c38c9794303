"""Series models of format 1 as format 2."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np

from fmd_jax.migrations import clocks
from fmd_jax.schema.description import Column, Schema
from fmd_jax.series import networks
from fmd_jax.training import devices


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


def _with_new_layers(params: dict[str, Any], denoiser: nn.Module, shape: tuple[int, ...]) -> dict[str, Any]:
    """The paper's denoiser has more layers now. With weights of zero they add nothing."""
    x, one = np.zeros((1, *shape), np.float32), np.ones(1, np.int32)
    path = np.zeros((1, denoiser.context.windowing.count(shape[0])), np.int32)
    wanted = jax.eval_shape(denoiser.init, devices.key(0), x, one * 1.0, networks.Condition(one, path, one, x))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), wanted["params"]) | params


def from_format_1(arrays: dict[str, Any], stored: dict[str, Any]) -> None:
    """Rewrite both in place."""
    stored["design"] = _design(stored["design"])
    if "one_step" in arrays:
        arrays["tuned"] = arrays.pop("one_step")
    flat, states = arrays["process"]["basis"], arrays["process"]["states"]
    for part in {"params", "tuned"} & set(arrays):
        arrays[part] = _renamed(arrays[part])
        denoiser = networks.from_json(stored["design"]["denoiser"])
        arrays[part]["denoiser"] = _with_new_layers(arrays[part]["denoiser"], denoiser, flat["power"].shape)
    del states["majority_class"]
    states["chain"] = {
        "first": states.pop("first"),
        "moves": states["chain"][:, :, None, None],
        "pooled": states.pop("pooled"),
    }
    notes, ones = stored["notes"], np.ones(len(arrays["units"]["centre"]))
    flat |= dict.fromkeys(("mix", "unmix"), np.diag(ones).astype(np.float32))
    arrays["units"] |= {"reach": ones * np.inf, "furthest": ones * np.inf, "exponent": ones, "pivot": ones}
    arrays["texture"] = dict.fromkeys(("step", "lattice", "origin", "calm"), 0 * ones)
    arrays["covariates"] = dict.fromkeys(("centre", "spread", "quantiles"), ones[:0]) | {
        "by_step": np.array(False),
        "step": np.array(0.0),
    }
    clocks.from_format_1(notes.get("layout", {}).get("clock"))
    stored |= {"channels": [f"channel {i + 1}" for i in range(len(ones))], "rules": []}
    columns = [Column(name, "channel", "number") for name in stored["channels"]]
    notes["schema"] = Schema("series", {"series": columns}, "array").to_json()
