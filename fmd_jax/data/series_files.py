"""Series files of every format: read, and written back in kind."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from fmd_jax import files
from fmd_jax.data import series_set
from fmd_jax.data.series_set import Form, SeriesSet
from fmd_jax.errors import InputError, listing

# What a writer needs in order to repeat the input's format, as JSON: "format", "suffix" and that format's own.
Layout = dict[str, Any]
UCR_LAYOUT: Layout = {"format": "ucr", "suffix": ".tsv", "separator": "\t"}


def _read_numpy(path: Path) -> tuple[Any, Any, Layout]:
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


def read(
    path: files.PathLike,
    *,
    label: str = "",
    id: str = "",
    time: str = "",
    cut: int = 0,
    decimal: str = "",
    date_order: str = "",
    as_given: bool = False,
) -> tuple[SeriesSet, Form, Layout]:
    """The series in a file, cut and checked unless wanted `as_given`; how Python gets them; and how to write more."""
    from fmd_jax.data import archive_formats, delimited, series_sheets

    file = delimited.existing(path)
    suffix = file.suffix.lower()
    if suffix in (".npy", ".npz"):
        x, y, layout = _read_numpy(file)
    elif suffix in (".ts", ".arff"):
        x, y, layout = (archive_formats.read_ts if suffix == ".ts" else archive_formats.read_arff)(file)
    else:
        x, y, layout = series_sheets.read(file, series_sheets.Names(label, id, time), cut, decimal, date_order)
    try:
        if layout["format"] not in ("npy", "npz") and x.shape[2] == 1:
            x = x[..., 0]
        series, form = series_set.as_series(
            x, y, recording=cut > 0 and layout["format"] in ("npy", "npz") and y is None
        )
        return series if as_given else series_set.checked(series, cut), form, {**layout, "suffix": file.suffix}
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def read_series(path: files.PathLike, **options: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Series and labels from a file of any supported format, ready for `fit_series`.

    The series are (cases, time) or (cases, time, channels), with NaN for gaps and after the end of short
    ones. The options are `label`, `id`, `time`, `cut`, `decimal` and `date_order`, as in `config.data`.
    """
    series, form, _ = read(path, **options)
    return form.restore(series), series.labels


def rounded(
    values: Float[np.ndarray, "case time channel"], spread: Float[np.ndarray, " channel"]
) -> Float[np.ndarray, "case time channel"]:
    """Values to seven digits of each channel's `spread`, which is all that a float32 network can mean."""
    return np.stack(
        [
            np.round(x, max(6 - int(np.floor(np.log10(s))), 0)) if s > 0 else x
            for x, s in zip(np.moveaxis(values, -1, 0), spread, strict=True)
        ],
        -1,
    )


def _write_numpy(path: Path, blocks: Iterable[SeriesSet], count: int, form: Form, layout: Layout) -> None:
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


def write(
    path: Path,
    blocks: Iterable[SeriesSet],
    count: int,
    form: Form,
    layout: Layout,
    classes: tuple[Any, ...] | None,
    ragged: bool,
) -> None:
    """Write `count` series atomically, holding one block at a time."""
    with files.atomic(path) as scratch:
        if layout["format"] in ("npy", "npz"):
            _write_numpy(scratch, blocks, count, form, layout)
        elif layout["format"] in ("wide", "long"):
            from fmd_jax.data import series_sheets

            series_sheets.write(scratch, blocks, layout)
        else:
            from fmd_jax.data import series_text

            series_text.write(scratch, blocks, layout, classes, ragged)
