"""Saved models: one folder of arrays and JSON."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.traverse_util
import jax

from fmd_jax import files
from fmd_jax.errors import InputError
from fmd_jax.training import checkpoints, devices


class Notes(Mapping[str, Any]):
    """JSON data that is read-only and hashable, as the static part of a pytree must be."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self._texts = {name: json.dumps(value) for name, value in content.items()}

    def __getitem__(self, name: str) -> Any:
        return json.loads(self._texts[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def __hash__(self) -> int:
        return hash(frozenset(self._texts.items()))


def save(path: files.PathLike, kind: str, tree: Any, description: dict[str, Any]) -> None:
    """Write a model's arrays and description. Only an earlier model or an empty folder is replaced."""
    folder = Path(path)
    ours = {checkpoints.DESCRIPTION, checkpoints.ARRAYS}
    if folder.is_file() or (folder.is_dir() and {entry.name for entry in folder.iterdir()} not in (set(), ours)):
        raise InputError(f"{path} exists and holds something other than a saved model; choose a new folder")
    arrays = {
        jax.tree_util.keystr(place, simple=True, separator="/"): leaf for place, leaf in jax.tree.leaves_with_path(tree)
    }
    if devices.is_writer():
        checkpoints.write(folder, arrays, {"kind": kind, **description})


def load(path: files.PathLike) -> Any:
    """The `SeriesModel` or `TableModel` saved in `path`, or in its `model` folder if it is a workdir."""
    devices.enable_compile_cache()
    inner = Path(path) / "model"
    flat, description = checkpoints.read(inner if inner.is_dir() else path)
    arrays = flax.traverse_util.unflatten_dict(flat, sep="/")
    if description.get("kind") == "series":
        from fmd_jax.series import model as series_model

        return series_model.restore(arrays, description)
    if description.get("kind") == "tables":
        from fmd_jax.tables import model as table_model

        return table_model.restore(arrays, description)
    raise InputError(f"{path} is a training checkpoint, not a model; run the same command again to finish it")
