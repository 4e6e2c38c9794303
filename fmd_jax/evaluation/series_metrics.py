"""FID, DTW, CCA and SD of FMD-GAN's paper, with usefulness, variety and copying. docs/metrics.md defines them."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from fmd_jax.data import series_set
from fmd_jax.data.series_set import SeriesSet
from fmd_jax.evaluation import novelty, probes
from fmd_jax.evaluation.dtw import dtw
from fmd_jax.schema import outliers
from fmd_jax.training import devices

Index = Int[np.ndarray, " case"]
Scores = dict[str, float]

MOST_SERIES = 2000
MOST_VALUES = 4_000_000
MOST_PAIRED = 60
DTW_CELLS = 2.5e8
LONGEST_DTW = 600

_dtw = devices.program()(dtw)


class Prepared(NamedTuple):
    """Series in the training set's scale and length, with gaps bridged and zeros after their ends."""

    x: Float[np.ndarray, "case time channel"]
    codes: Index
    lengths: Index

    def take(self, rows: np.ndarray | slice) -> "Prepared":
        """Some of the cases."""
        return Prepared(*(part[rows] for part in self))


def most_series(values_in_each: int) -> int:
    """How many series of one set are scored."""
    return int(np.clip(MOST_VALUES // values_in_each, 32, MOST_SERIES))


class Scorer:
    """Scores any number of sample sets on equal terms.

    Without a test set, the classifier and encoder are fitted to one half of the training set, and the other
    half stands in for the test set.
    """

    def __init__(self, train: SeriesSet, test: SeriesSet | None) -> None:
        self.given, self.has_test = (train, test), test is not None
        self.classes, _ = series_set.classes_of(train)
        self.centre, self.spread = outliers.moments(train.values)
        self.whole = self._prepare(train, "the training set", 10)
        # Where each of those stands in the training set.
        self.order = np.random.default_rng(0).permutation(len(train.values))[: len(self.whole.x)]
        if test is not None:
            self.train, self.test = self.whole, self._prepare(test, "the test set")
        else:
            order = np.argsort(self.whole.codes, kind="stable")
            self.train, self.test = (
                self.whole.take(np.sort(order[::2])),
                self.whole.take(np.sort(order[1::2] if len(order) > 1 else order)),
            )
        self.limit = most_series(train.values[0].size)
        self.test = self.test.take(slice(self.limit))
        # Small networks use one core each, so they train side by side, and beside whatever the caller does.
        self._pool = ThreadPoolExecutor(devices.worker_count())
        self._classify = self._pool.submit(self._classifier, self.train)
        self._embed = self._pool.submit(probes.fit, probes.Encoder(), self.train.x, self.train.codes)
        self.sources = self.whole.x[novelty.distinct(self.whole.x)]
        some = np.arange(min(len(self.sources), 500))
        fresh = self.test.x[:500] if self.has_test else self.sources[some]
        self._spacing = novelty.spacing(fresh, self.sources, among=not self.has_test)

    def _classifier(self, series: Prepared) -> Callable[[np.ndarray], np.ndarray]:
        if len(self.classes) < 2:
            return lambda x: np.full(len(x), np.nan)
        return probes.fit(probes.Classifier(len(self.classes)), series.x, series.codes)

    def _accuracy(self, classify: Callable[[np.ndarray], np.ndarray], series: Prepared) -> float:
        return float(np.mean(classify(series.x) == series.codes)) if len(self.classes) > 1 else math.nan

    def _prepare(self, series: SeriesSet, name: str, allowance: int = 1) -> Prepared:
        series_set.check_comparable(self.given[0], series, name)
        _, steps, channels = self.given[0].values.shape
        series = series.take(
            np.random.default_rng(0).permutation(len(series.values))[: allowance * most_series(steps * channels)]
        )
        lengths, x = np.minimum(series.lengths, steps), np.zeros((len(series.values), steps, channels), np.float32)
        scaled = (series.values[:, :steps] - self.centre) / np.where(self.spread > 0, self.spread, 1)
        x[:, : scaled.shape[1]] = series_set.interpolated(scaled).clip(-1e6, 1e6)
        codes = (
            np.zeros(len(x), np.int32)
            if self.given[0].labels is None
            else series_set.class_codes(series.labels, self.classes)
        )
        return Prepared(x * series_set.inside(lengths, steps), codes, lengths.astype(np.int32))

    def prepare(self, samples: SeriesSet) -> Prepared:
        """At most `most_series` of the samples, ready to score."""
        return self._prepare(samples, "the sample set")

    def embed(self, series: Prepared) -> Float[np.ndarray, "case width"]:
        """The LSTM embeddings that FID compares."""
        return self._embed.result()(series.x)

    def _nearest_of_same_class(
        self, samples: Prepared, count: int, distance: Callable[[Prepared, Prepared], np.ndarray]
    ) -> float:
        """Each test series to its nearest sample of its class, and the reverse. Every method brings equally many."""
        count = min(count, len(self.train.x))
        ours, theirs = samples.take(slice(count)), self.test.take(slice(count))
        rows, columns = np.nonzero(ours.codes[:, None] == theirs.codes)
        if not len(rows):
            return math.nan
        table = np.full((len(ours.x), len(theirs.x)), np.inf)
        table[rows, columns] = distance(ours.take(rows), theirs.take(columns))
        return float(np.mean([nearest[np.isfinite(nearest)].mean() for nearest in (table.min(0), table.min(1))]))

    def _warping_distance(self, samples: Prepared) -> float:
        stride = -(-samples.x.shape[1] // LONGEST_DTW)
        cells = samples.x[0, ::stride].size * len(samples.x[0, ::stride])

        def distance(a: Prepared, b: Prepared) -> np.ndarray:
            pairs = (a.x[:, ::stride], b.x[:, ::stride], -(-a.lengths // stride), -(-b.lengths // stride))
            return devices.map_chunks(lambda _, *chunk: _dtw(*chunk), np.random.default_rng(0), pairs, 64) * stride**0.5

        return self._nearest_of_same_class(
            samples, int(np.clip((DTW_CELLS * len(self.classes) / cells) ** 0.5, 6, MOST_PAIRED)), distance
        )

    def _variety(self, samples: Prepared) -> float:
        def deviation(series: Prepared) -> float:
            groups = [series.x[series.codes == code] for code in np.unique(series.codes)]
            freedom = len(series.x) - len(groups)
            return math.sqrt(sum(((x - x.mean(0)) ** 2).sum() for x in groups) / freedom) if freedom else math.nan

        return deviation(samples) / (deviation(self.whole) or math.nan)

    def _copying(self, distances: Float[np.ndarray, " case"]) -> Scores:
        usual = float(np.median(self._spacing)) or math.nan
        return {
            "novelty": float(np.median(distances)) / usual,
            "copies": float(np.mean(distances < novelty.COPY_RADIUS * usual)) + 0 * usual,
        }

    def score(self, samples: Prepared, usefulness: bool = True) -> Scores:
        """All metrics of one sample set. `usefulness` trains a classifier on it, which is the slow part."""
        taught = self._pool.submit(self._classifier, samples) if usefulness else None
        count = int(np.clip((MOST_VALUES * len(self.classes) / samples.x[0].size) ** 0.5, 6, MOST_PAIRED))
        return {
            "dtw": self._warping_distance(samples),
            "fid": probes.frechet_distance(self.embed(samples), self.embed(self.test)),
            "cca": self._accuracy(self._classify.result(), samples),
            "sd": self._nearest_of_same_class(
                samples, count, lambda a, b: np.linalg.norm(power_spectra(a.x) - power_spectra(b.x), axis=1).mean(1)
            ),
            "tstr": math.nan if taught is None else self._accuracy(taught.result(), self.test),
            "variety": self._variety(samples),
            **self._copying(novelty.nearest(samples.x, self.sources)[0]),
        }

    @functools.cached_property
    def references(self) -> dict[str, Scores]:
        """What fresh real data scores, what a copy of the training set scores, and what a per-class Gaussian scores."""
        gaussian = self.score(gaussian_samples(self.train, min(self.limit, 1000)))
        accuracy = self._accuracy(self._classify.result(), self.test)
        copy = {**self.score(self.train.take(slice(self.limit)), usefulness=False), "tstr": accuracy}
        real = {**copy, "cca": accuracy, "variety": self._variety(self.test), **self._copying(self._spacing)}
        return {
            "real": real,
            "copy": copy,
            "gaussian": gaussian,
        }


def power_spectra(x: Float[np.ndarray, "case time channel"]) -> Float[np.ndarray, "case frequency channel"]:
    """|FFT|^2, scaled to sum to 1."""
    power = np.abs(np.fft.rfft(x, axis=1)) ** 2
    return power / (power.sum(1, keepdims=True) + 1e-20)


def gaussian_samples(train: Prepared, count: int) -> Prepared:
    """Draws from a Gaussian with each class's mean and full covariance."""
    rng = np.random.default_rng(0)
    drawn = train.take(rng.integers(len(train.x), size=count))
    for code in np.unique(drawn.codes):
        members, rows = train.x[train.codes == code][:MOST_SERIES], drawn.codes == code
        mixture = rng.standard_normal((rows.sum(), len(members)), np.float32) / max(len(members) - 1, 1) ** 0.5
        drawn.x[rows] = members.mean(0) + np.tensordot(mixture, members - members.mean(0), 1)
    return drawn._replace(x=drawn.x * series_set.inside(drawn.lengths, drawn.x.shape[1]))
