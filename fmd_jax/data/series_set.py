"""Series as one padded array, from and back to the objects that users hold."""

import dataclasses
import sys
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from fmd_jax.data import names
from fmd_jax.errors import InputError, check_limit, listing

MOST_WINDOWED_VALUES = 8_000_000
_AXES = (
    "series are (cases, time) or (cases, time, channels); "
    "pass aeon's channels-first arrays as x.transpose(0, 2, 1), and its lists as [case.T for case in x]"
)


class SeriesSet(NamedTuple):
    """NaN marks missing values and the padding after a series' last step. Other fields may be None.

    `labels` are classes, and `targets` numbers in their place. Before a recording is cut, it may have a label for
    each step. `covariates` have one step if they hold for a whole series. Once it is cut, each window shares steps
    with `overlap` others on each side.
    """

    values: Float[np.ndarray, "case time channel"]
    labels: np.ndarray | None
    targets: Float[np.ndarray, " case"] | None = None
    covariates: Float[np.ndarray, "case #time covariate"] | None = None
    overlap: int | None = None

    @property
    def y(self) -> np.ndarray | None:
        """The labels or the targets."""
        return self.labels if self.targets is None else self.targets

    @property
    def lengths(self) -> Int[np.ndarray, " case"]:
        """Steps up to and including each series' last known value."""
        known = ~np.isnan(self.values).all(2)
        return np.where(known.any(1), known.shape[1] - known[:, ::-1].argmax(1), 0)

    def take(self, rows: Int[np.ndarray, " chosen"] | Bool[np.ndarray, " case"]) -> "SeriesSet":
        """Some of the cases."""
        labels, targets, covariates = (None if part is None else part[rows] for part in self[1:4])
        return SeriesSet(self.values[rows], labels, targets, covariates, self.overlap)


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


def inside(lengths: Int[np.ndarray, " case"], steps: int) -> Bool[np.ndarray, "case time 1"]:
    """The steps that are no padding."""
    return (np.arange(steps) < lengths[:, None])[..., None]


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


def _labels(y: Any, count: int, steps: int = 0) -> np.ndarray | None:
    """One for each series or, where recordings have so many `steps`, one for each of those."""
    if y is None:
        return None
    if steps and isinstance(y, list) and len(y) == count and np.ndim(y[0]) == 1 and len(y[0]) > 1:
        y = [np.pad(np.asarray(own), (0, max(steps - len(own), 0)), "edge") for own in y]
    labels = np.asarray(y)
    if steps > 1 and labels.size == count * steps and (count == 1 or labels.shape == (count, steps)):
        return np.reshape(_labels(labels.ravel(), labels.size), (count, steps))  # type: ignore[arg-type]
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


def as_covariates(given: Any, cases: int, steps: int) -> Float[np.ndarray, "case #time covariate"]:
    """From (cases[, k]), (cases, time, k), a list of (time, k) or, for one series, (time[, k])."""
    if isinstance(given, list | tuple) and len(given) and np.ndim(given[0]) == 2:
        padded = pad([_numbers(case, "covariates") for case in given])
        given = np.where(inside(np.array(list(map(len, given))), padded.shape[1]), padded, 0)
    array = _numbers(given, "covariates").astype(float)
    found = array.reshape(len(array), 1, -1) if array.ndim in (1, 2) and array.size else array
    found = found.swapaxes(0, 1) if cases == 1 and array.ndim in (1, 2) and len(array) == steps else found
    if found.ndim != 3 or len(found) != cases or found.shape[1] not in (1, steps) or not found.size:
        raise InputError(f"covariates has shape {array.shape}; give ({cases}, k), or ({cases}, {steps}, k) by step")
    if not np.isfinite(found).all():
        raise InputError(
            f"series {np.argwhere(~np.isfinite(found))[0, 0] + 1} has an empty or infinite covariate; fill it"
        )
    check_limit("channels", found.shape[2], "give fewer covariates")
    return found


def with_targets(series: SeriesSet, declared: bool) -> SeriesSet:
    """With its labels as targets, if that is `declared` or they are fractions of which most differ."""
    labels = series.labels
    if labels is None or not (
        declared
        or (labels.dtype.kind == "f" and (labels % 1).any() and len(np.unique(labels)) > max(labels.size / 2, 12))
    ):
        return series
    return series._replace(labels=None, targets=as_covariates(labels, len(labels), 1).ravel())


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
    return SeriesSet(values, _labels(y, len(values), values.shape[1] * bool(cut or recording))), Form(
        flat, ragged, dtype.name
    )


def _commonest(labels: np.ndarray) -> np.ndarray:
    """Of each row; of two as common, the one that is first in order."""
    classes, codes = np.unique(labels, return_inverse=True)
    ordered = np.sort(codes.reshape(labels.shape), 1)
    places = np.arange(ordered.shape[1])
    run = places - np.maximum.accumulate(places * (np.diff(ordered, prepend=-1) != 0), 1)
    return classes[ordered[np.arange(len(ordered)), run.argmax(1)]]


def cut(series: SeriesSet, length: int, stride: int = 0) -> SeriesSet:
    """Windows of `length` steps, one every `stride` or else end to end; a last one is aligned to the end.

    Where they would take more than `MOST_WINDOWED_VALUES`, the stride grows, but they overlap at least fourfold.
    A window has the label of most of its steps.
    """
    totals, channels = series.lengths, series.values.shape[2]
    if totals.min() < length:
        raise InputError(
            f"recording {totals.argmin() + 1} has {totals.min()} steps, fewer than config.data.cut={length}; lower it"
        )
    # An odd stride does not keep landing on one phase of a cycle.
    affordable = min(int(totals.sum()) * length * channels // MOST_WINDOWED_VALUES, length // 4) | 1
    stride = max(stride or length, affordable)
    each = [np.append(np.arange(0, total - length, stride), total - length) for total in totals]
    cases, steps = (
        np.repeat(np.arange(len(each)), list(map(len, each))),
        np.concatenate(each)[:, None] + np.arange(length),
    )
    _, labels, targets, covariates, _ = series

    def windows(part: Any) -> Any:
        return part if part is None else part[cases[:, None], steps] if part.ndim > 1 < part.shape[1] else part[cases]

    labels = _commonest(windows(labels)) if labels is not None and labels.ndim > 1 else windows(labels)
    pieced = SeriesSet(windows(series.values), labels, windows(targets), windows(covariates), (length - 1) // stride)
    return pieced if pieced.lengths.all() else pieced.take(pieced.lengths > 0)


def apart(series: SeriesSet) -> SeriesSet:
    """Of windows, some that do not overlap."""
    return series.take(np.arange(0, len(series.values), series.overlap + 1)) if series.overlap else series


def checked(series: SeriesSet, cut_length: int = 0, stride: int = 0) -> SeriesSet:
    """Series fit to learn from: cut if asked, without idle padding, within the limits, none empty."""
    if stride and not cut_length:
        raise InputError("config.data.stride is the distance between windows; set config.data.cut to their length")
    series = cut(series, cut_length, stride) if cut_length else series
    lengths = series.lengths
    if not lengths.all():
        raise InputError(f"series {lengths.argmin() + 1} has no values at all; drop it")
    if (unknown := np.isnan(series.values).all((0, 1))).any():
        raise InputError(f"channel {unknown.argmax() + 1} has no values in any series; drop it")
    check_size(len(lengths), int(lengths.max()), series.values.shape[2])
    covariates = None if series.covariates is None else series.covariates[:, : lengths.max()]
    return series._replace(values=series.values[:, : lengths.max()], covariates=covariates)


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
    check_limit(
        "classes", len(classes), "is the label column the right one? For measurements set config.data.targets=true"
    )
    return classes, codes.astype(np.int32)


def interpolated(values: Float[np.ndarray, "case time channel"]) -> Float[np.ndarray, "case time channel"]:
    """Gaps bridged by straight lines and ends held level; 0 where a series lacks a whole channel."""
    filled, steps = values.copy(), np.arange(values.shape[1])
    for case, channel in np.argwhere(np.isnan(values).any(1)):
        known = ~np.isnan(values[case, :, channel])
        filled[case, :, channel] = np.interp(steps, steps[known], values[case, known, channel]) if known.any() else 0
    return filled
