"""A model as one folder of arrays and JSON."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from fmd_jax import files
from fmd_jax.data import checkpoints
from fmd_jax.errors import InputError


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
    folder = files.real_path(path)
    if folder.exists() and not (folder.is_dir() and _is_replaceable(folder)):
        raise InputError(f"{path} exists and holds something other than a saved model; choose a new folder")
    if jax.process_index() == 0:
        checkpoints.write(folder, checkpoints.named_leaves(tree), {"kind": kind, **description})


def _is_replaceable(folder: Path) -> bool:
    names = {entry.name for entry in folder.iterdir()}
    if names != {checkpoints.DESCRIPTION, checkpoints.ARRAYS}:
        return not names
    return (folder / checkpoints.DESCRIPTION).read_bytes().startswith(b'{"format_version"')
