"""Whether generated series help a classifier where a class is scarce, beside jitter and SMOTE.

python launch/benchmark_augmenting.py [--root=UCR_FOLDER] [--sets=GunPoint,ECG200] [--seeds=5] [--scarce=5]
"""

import argparse
from typing import Any

import numpy as np
import studies
from imblearn.over_sampling import SMOTE, RandomOverSampler
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import balanced_accuracy_score

import fmd_jax
from fmd_jax.data import ucr

JITTER = 0.03


def resampled(method: str, x: np.ndarray, y: np.ndarray, seed: int) -> tuple[Any, Any]:
    """The training set with its classes made equal by one method."""
    if method == "jitter":
        more, labels = RandomOverSampler(random_state=seed).fit_resample(x, y)
        more[len(x) :] += np.random.default_rng(seed).normal(0, JITTER * x.std(), more[len(x) :].shape)
        return more, labels
    if method == "SMOTE":
        return SMOTE(random_state=seed, k_neighbors=min(np.unique(y, return_counts=True)[1].min() - 1, 5)).fit_resample(
            x, y
        )
    return (x, y) if method == "none" else fmd_jax.Augmenter(random_state=seed).fit_resample(x, y)


def main() -> None:
    """Each seed cuts one class, in turn, down to a few series. The score is balanced accuracy on the test split."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", default="", help="a local copy of the UCR archive")
    parser.add_argument("--sets", type=studies.names, default="GunPoint,ECG200,Coffee")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--scarce", type=int, default=5, help="series that the scarce class keeps")
    flags, methods, rows = parser.parse_args(), ("none", "jitter", "SMOTE", "Augmenter"), []
    for name in flags.sets:
        (x, y), (x_test, y_test) = map(fmd_jax.read_series, ucr.locate(name, flags.root))
        classes, scores = np.unique(np.asarray(y)), np.empty((len(methods), flags.seeds))
        for seed in range(flags.seeds):
            members = np.random.default_rng(seed).permutation(np.flatnonzero(y == classes[seed % len(classes)]))
            kept = [np.delete(np.asarray(part), members[flags.scarce :], 0) for part in (x, y)]
            for i, method in enumerate(methods):
                trees = ExtraTreesClassifier(300, random_state=seed).fit(*resampled(method, kept[0], kept[1], seed))
                scores[i, seed] = balanced_accuracy_score(y_test, trees.predict(x_test))
        rows.append([name, *map(studies.summary, scores)])
    print(studies.markdown(("set", *methods), rows))


if __name__ == "__main__":
    main()
