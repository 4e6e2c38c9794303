"""Boosted trees that tell samples from real data, tested on parents or blocks of time that they did not train on."""

import math
from typing import NamedTuple

import numpy as np
import scipy.stats
from jaxtyping import Float, Int
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.tree import DecisionTreeClassifier

from fmd_jax.errors import listing
from fmd_jax.evaluation.verdicts import UNKNOWN, Evidence, graded

MOST_CELLS = 600_000
LEAST_UNITS = 10
# How far the AUC may pass that of real data, besides its sampling error.
LIMITS = (0.08, 0.22)


class Features(NamedTuple):
    """Named features. Rows of one `unit` depend on each other; all of one `fold`, 0 or 1, are tested together."""

    names: list[str]
    values: Float[np.ndarray, "row feature"]
    unit: Int[np.ndarray, " row"]
    fold: Int[np.ndarray, " row"]

    def take(self, rows: np.ndarray) -> "Features":
        """Some of the rows."""
        return Features(self.names, self.values[rows], self.unit[rows], self.fold[rows])

    @property
    def units(self) -> int:
        """The number of independent units."""
        return len(np.unique(self.unit))


class Detection(NamedTuple):
    """An AUC of 0.5 cannot tell the two apart. `tells` are the features that do."""

    auc: float
    accuracy: float
    tells: list[str]


_NOTHING = Detection(math.nan, math.nan, [])


def auc(scores: Float[np.ndarray, " row"], positive: np.ndarray) -> float:
    """The chance that a positive row scores above another."""
    return float((scipy.stats.rankdata(scores)[positive].mean() - (positive.sum() + 1) / 2) / (~positive).sum())


def auc_error(a: int, b: int) -> float:
    """The standard error of an AUC near 0.5 between `a` and `b` independent units."""
    return math.sqrt((a + b) / (12 * a * b))


def trees(rows: int, regression: bool = False) -> HistGradientBoostingClassifier:
    """The model that the detector and the test of usefulness fit."""
    kind = HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier
    leaf = int(np.clip(rows // 15, 2, 30))
    return kind(
        learning_rate=0.2,
        max_iter=30,
        max_depth=5,
        min_samples_leaf=leaf,
        max_bins=127,
        early_stopping=False,
        random_state=0,
    )


def finite(values: Float[np.ndarray, "row feature"]) -> Float[np.ndarray, "row feature"]:
    """Each feature's ranks, with gaps lowest: all that trees see, at any scale."""
    return scipy.stats.rankdata(np.where(np.isnan(values), -np.inf, values), "dense", axis=0).astype(np.float32)


def detect(real: Features, other: Features, name_tells: bool = True) -> Detection:
    """NaN if either side has too few units."""
    rng, most = np.random.default_rng(0), int(np.clip(MOST_CELLS // len(real.names) // 2, 1500, 6000))
    real, other = (side.take(rng.permutation(len(side.unit))[:most]) for side in (real, other))
    if (
        min(real.units, other.units) < LEAST_UNITS // 2
        or min(np.bincount(x.fold, minlength=2).min() for x in (real, other)) < 2
    ):
        return _NOTHING
    x, fold = finite(np.concatenate([real.values, other.values])), np.append(real.fold, other.fold)
    y, found = np.arange(len(x)) >= len(real.unit), []
    for test in (fold == 0, fold == 1):
        chances = trees(int((~test).sum())).fit(x[~test], y[~test]).predict_proba(x[test])[:, 1]
        right = (chances > y[~test].mean()) == y[test]
        found.append((auc(chances, y[test]), (right[y[test]].mean() + right[~y[test]].mean()) / 2))
    tells = []
    if name_tells:
        tree = DecisionTreeClassifier(
            max_depth=4, min_samples_leaf=max(len(x) // 100, 3), class_weight="balanced", random_state=0
        )
        weights = tree.fit(x, y).feature_importances_
        tells = [real.names[i] for i in np.argsort(-weights)[:4] if weights[i] > 0.1 * weights.max()]
    mean_auc, mean_accuracy = np.mean(found, 0).tolist()
    return Detection(mean_auc, mean_accuracy, tells)


def halves(real: Features) -> tuple[Features, Features]:
    """Every other unit of each fold."""
    first = np.zeros(len(real.unit), bool)
    for fold in (0, 1):
        first |= np.isin(real.unit, np.unique(real.unit[real.fold == fold])[::2])
    return real.take(first), real.take(~first)


def judge(
    what: str, train: Features, test: Features | None, samples: Features
) -> tuple[Evidence, Detection, Detection]:
    """Samples against the training data, beside what the test set or half of the training data scores."""
    if min(train.units, samples.units) < LEAST_UNITS:
        reason = (
            f"Telling {what} apart takes {LEAST_UNITS} sequences a side; there are {train.units} real and "
            f"{samples.units} generated."
        )
        return Evidence(UNKNOWN, reason), _NOTHING, _NOTHING
    ours, usual = detect(train, samples), detect(*((train, test) if test else halves(train)), name_tells=False)
    if math.isnan(ours.auc):
        return Evidence(UNKNOWN, f"The generated {what} could not be split for a detector."), ours, usual
    excess = ours.auc - np.nanmax([usual.auc, 0.5]) - 2 * auc_error(train.units, samples.units)
    reason = (
        f"A detector tells generated {what} from real ones with AUC {ours.auc:.2f} (unseen real data: {usual.auc:.2f})"
    )
    reason += f", by {listing(ours.tells)}." if excess > LIMITS[0] else "."
    return graded(float(excess), LIMITS, reason, *ours.tells * int(excess > LIMITS[0])), ours, usual
