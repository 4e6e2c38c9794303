"""Series as one padded array, from and back to the objects that users hold."""

import dataclasses
import sys
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from fmd_jax.data import names
from fmd_jax.errors import InputError, check_limit, listing

_AXES = (
    "series are (cases, time) or (cases, time, channels); "
    "pass aeon's channels-first arrays as x.transpose(0, 2, 1), and its lists as [case.T for case in x]"
)


class SeriesSet(NamedTuple):
    """NaN marks missing values and the padding after a series' last step. `labels` is None if there are none."""

    values: Float[np.ndarray, "case time channel"]
    labels: np.ndarray | None

    @property
    def lengths(self) -> Int[np.ndarray, " case"]:
        """Steps up to and including each series' last known value."""
        known = ~np.isnan(self.values).all(2)
        return np.where(known.any(1), known.shape[1] - known[:, ::-1].argmax(1), 0)

    def take(self, rows: Int[np.ndarray, " chosen"] | Bool[np.ndarray, " case"]) -> "SeriesSet":
        """Some of the cases."""
        return SeriesSet(self.values[rows], None if self.labels is None else self.labels[rows])


@dataclasses.dataclass(frozen=True)
class Form:
    """How the user held the series: with a channel axis or not, as a ragged list or not, and in what type."""

    flat: bool
    ragged_list: bool
    dtype: str

    def restore(self, series: SeriesSet) -> Any:
        """The values of `series`, held that way."""
        values = series.values[..., 0] if self.flat else series.values
        if self.ragged_list:
            return [self._typed(case[:length]) for case, length in zip(values, series.lengths, strict=True)]
        return self._typed(values)

    def _typed(self, values: np.ndarray) -> np.ndarray:
        if np.dtype(self.dtype).kind in "iu":
            values = np.clip(values, np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return values.astype(self.dtype, copy=False)


def _numbers(x: Any, place: str) -> np.ndarray:
    if np.ma.isMaskedArray(x):
        x = np.ma.filled(x.astype(float), np.nan)
    array = np.asarray(x)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind not in "OUS":
        raise InputError(f"{place} has type {array.dtype}; pass real numbers")
    if "pandas" in sys.modules:
        array = np.where(sys.modules["pandas"].isna(array), np.nan, array.astype(object))
    try:
        return array.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{place} must hold numbers only, with NaN for gaps ({error}); pass labels as y") from None


def check_size(cases: int, steps: int, channels: int) -> None:
    """Refuse a set above the stated limits."""
    check_limit("channels", channels, _AXES)
    check_limit("steps in a series", steps, "cut long recordings with config.data.cut")
    check_limit("values in a series (steps x channels)", steps * channels, "cut the series with config.data.cut")
    check_limit("values in the set (series x longest x channels)", cases * steps * channels, "train on a subset")


def pad(cases: list[Float[np.ndarray, "_ channel"]]) -> Float[np.ndarray, "case time channel"]:
    """Series of unequal lengths as one array."""
    if len(widths := {case.shape[1] for case in cases}) > 1:
        raise InputError(f"the series differ in their number of channels ({listing(sorted(widths), 5)}); {_AXES}")
    shape = (len(cases), max(map(len, cases)), cases[0].shape[1])
    check_limit(
        "values in the set (series x longest x channels)", int(np.prod(shape)), "drop or cut the longest series"
    )
    values = np.full(shape, np.nan)
    for row, case in zip(values, cases, strict=True):
        row[: len(case)] = case
    return values


def _labels(y: Any, count: int) -> np.ndarray | None:
    if y is None:
        return None
    labels = np.asarray(y)
    labels = labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels
    if labels.shape != (count,):
        raise InputError(f"there are {count} series but y has shape {labels.shape}; give one label for each series")
    empty = [i for i, label in enumerate(labels.tolist()) if label is None or str(label) == "<NA>" or label != label]
    if empty:
        raise InputError(
            f"{len(empty)} series have no label, the first being series {empty[0] + 1}; label or drop them"
        )
    labels = np.array(labels.tolist()) if labels.dtype == object else labels
    return labels if labels.dtype.kind in "biufU" else labels.astype(str)


def as_series(x: Any, y: Any = None, recording: bool = False, cut: int = 0) -> tuple[SeriesSet, Form]:
    """From an array, a frame with a row per series, or a list of series.

    With `recording`, a bare (time,) or (time, channels) array is one long series, as is a list of rows that
    are too short to `cut`.
    """
    if isinstance(x, list) and x and np.ndim(x[0]) == 1 and max(map(len, x)) < cut <= len(x):
        x = np.asarray(x)
    listed = isinstance(x, list | tuple) and len(x) > 0 and np.ndim(x[0]) > 0
    if recording and not listed and np.ndim(x) in (1, 2):
        x, listed = [x], True
    if listed:
        cases = [_numbers(case, f"series {i + 1}") for i, case in enumerate(x)]
        if any(case.ndim not in (1, 2) or not case.size for case in cases):
            raise InputError(f"every series in the list must be (time,) or (time, channels) and not empty; {_AXES}")
        flat, dtype = cases[0].ndim == 1, np.result_type(*{case.dtype for case in cases})
        values = pad([case.reshape(len(case), -1) for case in cases])
        ragged = not recording and len(set(map(len, cases))) > 1
    else:
        array = _numbers(x, "x")
        if array.ndim not in (2, 3) or not array.size or (array.ndim == 3 and array.shape[1] == 1 < array.shape[2]):
            raise InputError(f"x has shape {array.shape}, but {_AXES}. For one long recording set config.data.cut")
        check_limit("values in the set (series x longest x channels)", array.size, "train on a subset")
        flat, dtype, ragged = array.ndim == 2, array.dtype, False
        values = array.reshape(*array.shape[:2], -1).astype(float, copy=False)
    if np.isinf(values).any():
        case, step, _ = np.argwhere(np.isinf(values))[0] + 1
        raise InputError(
            f"series {case} is infinite at step {step}; replace infinities by numbers, or by NaN for a gap"
        )
    return SeriesSet(values, _labels(y, len(values))), Form(flat, ragged, dtype.name)


def cut(series: SeriesSet, length: int) -> SeriesSet:
    """Recordings as consecutive cases of `length` steps; a last one is aligned to the end if steps remain."""
    pieces = []
    for case, total in enumerate(series.lengths):
        if total < length:
            raise InputError(f"recording {case + 1} has {total} steps, fewer than config.data.cut={length}; lower it")
        pieces += [(case, start) for start in [*range(0, total - length, length), total - length]]
    cases, starts = np.array(pieces).T
    values = series.values[cases[:, None], starts[:, None] + np.arange(length)]
    pieced = SeriesSet(values, None if series.labels is None else series.labels[cases])
    return pieced.take(pieced.lengths > 0)


def checked(series: SeriesSet, cut_length: int = 0) -> SeriesSet:
    """Series fit to learn from: cut if asked, without idle padding, within the limits, none empty."""
    series = cut(series, cut_length) if cut_length else series
    lengths = series.lengths
    if not lengths.all():
        raise InputError(f"series {lengths.argmin() + 1} has no values at all; drop it")
    if (unknown := np.isnan(series.values).all((0, 1))).any():
        raise InputError(f"channel {unknown.argmax() + 1} has no values in any series; drop it")
    check_size(len(lengths), int(lengths.max()), series.values.shape[2])
    return SeriesSet(series.values[:, : lengths.max()], series.labels)


def class_codes(labels: Any, classes: np.ndarray) -> Int[np.ndarray, " case"]:
    """Positions of `labels` among `classes`. A number matches its text, so that 1, 1.0 and "1" are one label."""
    places = {names.as_text(label): i for i, label in enumerate(classes.tolist())}
    try:
        return np.array([places[names.as_text(label)] for label in np.asarray(labels).tolist()], np.int32)
    except KeyError as error:
        raise InputError(f"class {error} is not in the training data; choose from {listing(places)}") from None


def check_comparable(train: SeriesSet, other: SeriesSet, name: str) -> None:
    """Refuse a set whose channels or classes are not those of `train`."""
    if other.values.shape[2] != train.values.shape[2]:
        raise InputError(
            f"{name} has {other.values.shape[2]} channels but the training data has {train.values.shape[2]}; "
            "give matching files"
        )
    if train.labels is not None:
        if other.labels is None:
            raise InputError(f"{name} has no labels but the training data has; add them")
        try:
            class_codes(np.unique(other.labels), np.unique(train.labels))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None


def classes_of(series: SeriesSet) -> tuple[np.ndarray, Int[np.ndarray, " case"]]:
    """The sorted distinct labels and each series' position among them; one class if there are no labels."""
    classes, codes = np.unique(
        np.zeros(len(series.values), int) if series.labels is None else series.labels, return_inverse=True
    )
    check_limit("classes", len(classes), "labels must be classes, not measurements; is the label column the right one?")
    return classes, codes.astype(np.int32)


def interpolated(values: Float[np.ndarray, "case time channel"]) -> Float[np.ndarray, "case time channel"]:
    """Gaps bridged by straight lines and ends held level; 0 where a series lacks a whole channel."""
    filled, steps = values.copy(), np.arange(values.shape[1])
    for case, channel in np.argwhere(np.isnan(values).any(1)):
        known = ~np.isnan(values[case, :, channel])
        filled[case, :, channel] = np.interp(steps, steps[known], values[case, known, channel]) if known.any() else 0
    return filled
