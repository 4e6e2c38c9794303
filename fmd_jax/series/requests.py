"""What a user asks of `SeriesModel.sample`, checked: how many series of each class, or each one's own conditions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from fmd_jax.data import series_set
from fmd_jax.errors import InputError, check_count, listing
from fmd_jax.series.chains import Paths
from fmd_jax.series.generator import Design

Count = int | Mapping[Any, int] | None


def class_counts(
    count: Count, trained: Int[np.ndarray, " classes"], labels: tuple[Any, ...] | None
) -> Int[np.ndarray, " classes"]:
    """A number shared out like the `trained` counts, or those of {label: number}."""
    if not isinstance(count, Mapping):
        exact = trained / trained.sum() * check_count("count", trained.sum() if count is None else count)
        counts = exact.astype(np.int64)
        counts[np.argsort(counts - exact, kind="stable")[: round(exact.sum() - counts.sum())]] += 1
        return counts
    if labels is None:
        raise InputError("this model was trained without labels; give count as one number")
    counts = np.zeros_like(trained)
    for label, wanted in count.items():
        counts[series_set.class_codes([label], np.array(labels))] += check_count(f"the count of class {label}", wanted)
    return counts


def number_of(count: Count, given: dict[str, Any]) -> int | None:
    """The number of series that `count` and the `given` arrays agree on; None if there are none."""
    sizes = {
        name: len(x) if hasattr(x, "__len__") and not isinstance(x, str) else 1
        for name, x in given.items()
        if x is not None
    }
    if not sizes:
        return None
    if count is not None:
        sizes["count"] = sum(count.values()) if isinstance(count, Mapping) else check_count("count", count)
    if len(set(sizes.values()) - {1}) > 1 or sizes.get("count", max(sizes.values())) != max(sizes.values()):
        found = listing(f"{name}: {size}" for name, size in sizes.items())
        raise InputError(f"give one row for each series, or one for all; the numbers are {found}")
    return max(sizes.values())


def paths(given: Any, design: Design) -> Paths:
    """(cases, windows), or one path."""
    found = np.atleast_2d(given)
    if (
        found.ndim != 2
        or found.dtype.kind not in "iu"
        or not found.size
        or not 0 <= found.min() <= found.max() < design.states
    ):
        raise InputError(
            f"states must be (cases, windows) of whole numbers from 0 to {design.states - 1}, as state_paths gives"
        )
    return found.astype(np.int32)


def length_of(windows: int, length: int, trained: int, design: Design) -> int:
    """The steps that paths of so many `windows` span: `length` if that is not 0, else the `trained` if they fit."""
    window, hop, _ = design.windowing
    if length and windows < design.windowing.count(length):
        raise InputError(f"{length} steps have {design.windowing.count(length)} windows, and states has only {windows}")
    return length or (0 if windows == design.windowing.count(trained) else (windows - 1) * hop + window)


def covariates(given: Any, by_step: bool) -> Float[np.ndarray, "case #time covariate"]:
    """Laid out as in the fit. Those by step may be (time, k) for all series."""
    listed = isinstance(given, list | tuple) and len(given) and np.ndim(given[0]) == 2
    shape: Any = (len(given), max(map(len, given)), 0) if listed else np.shape(given) or (0,)
    cases, steps = shape[:2] if len(shape) == 3 else (1, shape[0]) if by_step else (shape[0], 1)
    return series_set.as_covariates(given, cases, steps)


def length_by_step(steps: int, length: int, trained: int) -> int:
    """The length that covariates of so many `steps` allow: `length` if that is not 0, else theirs."""
    if length > steps:
        raise InputError(f"{length} steps are asked for, and the covariates have only {steps}")
    return length or (0 if steps == trained else steps)
