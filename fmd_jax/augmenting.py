"""`fmd_jax.Augmenter`: more series for a classifier, as a sampler of imbalanced-learn's kind."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from fmd_jax import config as configs
from fmd_jax import fitting
from fmd_jax.data import series_set
from fmd_jax.errors import InputError, check_count


class Augmenter(BaseEstimator):
    """Adds generated series to a training set. In a pipeline of imbalanced-learn it acts in `fit` only.

    Args:
      sampling_strategy: "auto" fills each class up to the largest; None keeps the proportions; {label: number}
        gives the totals of some classes.
      multiply: each class's total is then multiplied by this.
      random_state: the seed of training and sampling.
      config: as in `fit_series`.
    """

    def __init__(
        self,
        sampling_strategy: str | Mapping[Any, int] | None = "auto",
        multiply: float = 1,
        random_state: Any = 0,
        config: configs.ConfigLike = None,
    ) -> None:
        self.sampling_strategy, self.multiply = sampling_strategy, multiply
        self.random_state, self.config = random_state, config

    def _missing(self, classes: np.ndarray, counts: np.ndarray) -> dict[Any, int]:
        strategy, totals = self.sampling_strategy, counts.copy()
        if isinstance(strategy, Mapping):
            wanted = [check_count(f"the total of class {label}", total) for label, total in strategy.items()]
            totals[series_set.class_codes(list(strategy), classes)] = wanted
        elif strategy == "auto":
            totals[:] = counts.max()
        elif strategy is not None:
            raise InputError(f"sampling_strategy must be 'auto', None or {{label: number}}, not {strategy!r}")
        if not 1 <= self.multiply < math.inf or (totals < counts).any():
            raise InputError("an Augmenter only adds: multiply must be at least 1, and no total under its class's size")
        return dict(zip(classes.tolist(), (np.rint(totals * self.multiply) - counts).astype(int).tolist(), strict=True))

    def fit_resample(self, x: Any, y: Any) -> tuple[Any, Any]:
        """`x` and `y` with the new series after them, in their own types. `model_` is None if none were needed."""
        series, form = series_set.as_series(x, y)
        if series.labels is None:
            raise InputError("an Augmenter needs a class for each series")
        self.sampling_strategy_, self.model_ = self._missing(*np.unique(series.labels, return_counts=True)), None
        if not any(self.sampling_strategy_.values()):
            return x, y
        given = self.random_state
        seed = int(given if isinstance(given, int | np.integer) else check_random_state(given).randint(2**31))
        # Codes, because classes may be any numbers, and fractions would be read as targets.
        classes, codes = series_set.classes_of(series)
        self.model_ = fitting.fit_series(form.restore(series), codes, seed=seed, config=self.config)
        new, drawn = self.model_.sample(dict(enumerate(self.sampling_strategy_.values())), seed)
        return _extended(x, new), _extended(y, classes[drawn])


def _extended(old: Any, new: Any) -> Any:
    if hasattr(old, "iloc"):
        import pandas as pd

        more = pd.DataFrame(new, columns=old.columns) if old.ndim == 2 else pd.Series(new, name=old.name)
        return pd.concat([old, more.astype(old.dtypes)], ignore_index=True)
    if isinstance(old, list | tuple):
        return [*old, *(new.tolist() if isinstance(new, np.ndarray) else new)]
    old = np.asarray(old)
    # Series that were padded with NaN come back only as long as the longest of them.
    new = new.reshape(len(new), -1, *old.shape[2:]) if old.ndim > 1 else new
    padded = np.full((len(new), *old.shape[1:]), np.nan if old.dtype.kind == "f" else 0).astype(old.dtype)
    padded[tuple(map(slice, new.shape))] = new
    return np.concatenate([old, padded])
