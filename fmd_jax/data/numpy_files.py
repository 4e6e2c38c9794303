"""Series in .npy and .npz files."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fmd_jax.data.series_set import Form, SeriesSet
from fmd_jax.errors import InputError, listing


def read(path: Path) -> tuple[Any, Any, dict[str, Any]]:
    """The series, their labels or None, and the layout that `write` takes."""
    try:
        stored = np.load(path, allow_pickle=False)
        arrays = {"X": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{path} is not a NumPy file of plain arrays (pickled objects are never loaded); "
            "save numbers, padded with NaN"
        ) from None
    x = next((name for name in arrays if name.lower() in ("x", "data", "arr_0") or len(arrays) == 1), None)
    y = next((name for name in arrays if name.lower() in ("y", "labels", "arr_1")), None)
    if x is None or (y is None and len(arrays) > 1):
        raise InputError(f"{path} holds {listing(arrays)}; name the series X and the labels y")
    return (
        arrays[x],
        arrays[y] if y else None,
        {"format": "npy" if isinstance(stored, np.ndarray) else "npz", "names": [x, y]},
    )


def write(path: Path, blocks: Iterable[SeriesSet], count: int, form: Form, layout: dict[str, Any]) -> None:
    """Write `count` series to a new file, holding one block at a time."""

    def write_values(stream: Any) -> list[Any]:
        labels = []
        for i, block in enumerate(blocks):
            values = Form(form.flat, False, form.dtype).restore(block)
            if i == 0:
                header = {"descr": values.dtype.str, "fortran_order": False, "shape": (count, *values.shape[1:])}
                np.lib.format.write_array_header_1_0(stream, header)
            stream.write(values.tobytes())
            labels.append(block.labels)
        return labels

    if layout["format"] == "npy":
        with path.open("wb") as stream:
            write_values(stream)
        return
    x, y = layout["names"]
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open(f"{x}.npy", "w", force_zip64=True) as member:
            labels = write_values(member)
        if labels[0] is not None:
            with archive.open(f"{y}.npy", "w", force_zip64=True) as member:
                np.save(member, np.concatenate(labels))
