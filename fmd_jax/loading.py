"""`fmd_jax.load`: open a saved model of any kind and any released format."""

import importlib
from typing import Any

import flax.traverse_util

from fmd_jax import files
from fmd_jax.data import checkpoints
from fmd_jax.errors import InputError


def load(path: files.PathLike) -> Any:
    """The `SeriesModel` or `TableModel` saved in `path`, or in its `model` folder if it is a workdir."""
    inner = files.real_path(path) / "model"
    flat, description, version = checkpoints.read(inner if inner.is_dir() else path)
    if description.get("kind") not in ("series", "tables"):
        raise InputError(f"{path} is a training checkpoint, not a model; run the same command again to finish it")
    arrays = flax.traverse_util.unflatten_dict(flat, sep="/")
    if version == 1:
        importlib.import_module(f"fmd_jax.{description['kind']}.migration").from_format_1(arrays, description)
    return importlib.import_module(f"fmd_jax.{description['kind']}.model").restore(arrays, description)
