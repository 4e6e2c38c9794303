"""SDD and SED of Sequential RC-TGAN's paper, with marginals, autocorrelation and copying."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int

from fmd_jax import spectral
from fmd_jax.data import names
from fmd_jax.schema.relational import Linked
from fmd_jax.training import devices

Scores = dict[str, float]

MOST_PARENTS = 1000
MOST_STEPS = 1024
MOST_CELLS = 2_000_000
MOST_CATEGORIES = 12
SMOOTHING = spectral.daniell(2)
COPY_AGREEMENT = 0.95


class Bins(NamedTuple):
    """A column's real deciles or commonest categories. After them come "other" and "empty"."""

    name: Any
    edges: Float[np.ndarray, " edge"] | None
    labels: list[str]

    def codes(self, column: pd.Series) -> Int[np.ndarray, " row"]:
        """The bin of each value."""
        if self.edges is not None:
            return np.where(column.isna(), MOST_CATEGORIES + 1, np.searchsorted(self.edges, _floats(column)))
        found, distinct = pd.factorize(column)
        places = pd.Index(self.labels).get_indexer([names.as_text(value) for value in distinct.tolist()])
        return np.append(np.where(places < 0, MOST_CATEGORIES, places), MOST_CATEGORIES + 1)[found]


def _floats(column: pd.Series) -> Float[np.ndarray, " row"]:
    return pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)


def _bins(frame: pd.DataFrame) -> list[Bins]:
    """For the columns that vary, other than ids and free text."""
    found = []
    for name, column in frame.items():
        counts = column.value_counts()
        if column.dtype.kind in "iuf" and len(counts) > MOST_CATEGORIES:
            found.append(Bins(name, np.unique(np.nanquantile(_floats(column), np.linspace(0.1, 0.9, 9))), []))
        elif len(counts) + column.hasnans > 1 and len(counts) <= max(counts.sum() / 2, 3):
            found.append(
                Bins(name, None, list(dict.fromkeys(map(names.as_text, counts.index[:MOST_CATEGORIES].tolist()))))
            )
    return found


class Prepared(NamedTuple):
    """Some parents with the first rows of their sequences, and the spectra of those."""

    attributes: Int[np.ndarray, "parent attribute"]
    place: Float[np.ndarray, "parent feature"]
    counts: Int[np.ndarray, "parent column bin"]
    codes: Int[np.ndarray, "parent column time"]
    values: Float[np.ndarray, "parent column time"]
    valid: Bool[np.ndarray, "parent time"]
    envelope: Float[np.ndarray, "parent column frequency"]
    density: Float[np.ndarray, "parent column frequency"]
    autocorrelation: Float[np.ndarray, "parent column lag"]

    def take(self, rows: np.ndarray | slice) -> "Prepared":
        """Some of the parents."""
        return Prepared(*(part[rows] for part in self))


@devices.program("bins")
def _spectra(codes: Array, values: Array, valid: Array, bins: int) -> tuple[Array, Array]:
    density = spectral.normalised_density(values[..., None], SMOOTHING, valid & ~jax.numpy.isnan(values))[..., 0]
    return spectral.envelope(jax.nn.one_hot(codes, bins), SMOOTHING, valid), density


def _autocorrelation(
    x: Float[np.ndarray, "parent part time"], valid: Bool[np.ndarray, "parent 1 time"]
) -> Float[np.ndarray, "parent lag"]:
    known, steps = valid & ~np.isnan(x), x.shape[-1]
    x = np.where(known, x - x.sum(-1, keepdims=True, where=known) / np.maximum(known.sum(-1, keepdims=True), 1), 0)
    products = np.fft.irfft((np.abs(np.fft.rfft(x, 2 * steps)) ** 2).sum(1), 2 * steps)[:, : min(steps // 2, 60) + 1]
    return products / np.maximum(products[:, :1], 1e-12)


def _mean(values: Any) -> float:
    return float(np.mean(values)) if np.size(values) else math.nan


def _variation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.abs(a / a.sum(-1, keepdims=True) - b / b.sum(-1, keepdims=True)).sum(-1) / 2


def _disagreement(tables: Prepared) -> float:
    """How often two sequences are in different bins at the same row."""
    both = np.broadcast_to((tables.valid[1:] & tables.valid[:-1])[:, None], tables.codes[1:].shape)
    return _mean((tables.codes[1:] != tables.codes[:-1])[both])


class Scorer:
    """Scores any number of generated tables against one real pair."""

    def __init__(self, real: Linked) -> None:
        self._real = real
        self.columns = _bins(real.child.drop(columns=[*real.child_key, real.time]))
        self.attributes = _bins(real.parent.drop(columns=list(real.parent_key)))
        self.numeric = np.array([bins.edges is not None for bins in self.columns], bool)
        self.steps = int(min(np.median(real.lengths[real.lengths > 0]), MOST_STEPS))
        self.most_parents = int(np.clip(MOST_CELLS // (self.steps * max(len(self.columns), 1)), 16, MOST_PARENTS))
        self._categories = np.array(
            [min(real.child[bins.name].nunique(dropna=False), MOST_CATEGORIES + 1) for bins in self.columns], int
        )
        self.real = self.prepare(real)

    def prepare(self, tables: Linked, shuffled: bool = False) -> Prepared:
        """With `shuffled`, each column's values are dealt out at random among all rows."""
        rng, size = np.random.default_rng(0), MOST_CATEGORIES + 2
        chosen = rng.permutation(np.flatnonzero(tables.lengths))[: self.most_parents]
        valid = np.arange(self.steps) < tables.lengths[chosen, None]
        rows = (tables.offsets[chosen, None] + np.arange(self.steps)) * valid
        shape = (len(chosen), len(self.columns), self.steps)
        codes, values, counts = np.zeros(shape, np.int8), np.zeros(shape, np.float32), np.zeros((*shape[:2], size), int)
        autocorrelation = np.zeros((*shape[:2], min(self.steps // 2, 60) + 1))
        for i, bins in enumerate(self.columns):
            column = tables.child[
                names.find_column(tables.child.columns, bins.name, "the generated child table", "as in the real one")
            ]
            column = column.take(rng.permutation(len(column))) if shuffled else column
            binned = bins.codes(column)
            codes[:, i], counts[:, i] = (
                binned[rows],
                np.bincount(tables.owner * size + binned, minlength=len(tables.parent) * size).reshape(-1, size)[
                    chosen
                ],
            )
            if bins.edges is not None:
                values[:, i] = (_floats(column)[rows] - bins.edges.mean()) / (np.ptp(bins.edges) or 1)
            parts = (
                values[:, i, None]
                if bins.edges is not None
                else (codes[:, i, None] == np.unique(codes[:, i])[:, None]).astype(np.float32)
            )
            autocorrelation[:, i] = _autocorrelation(parts, valid[:, None])
        envelope = density = np.zeros((*shape[:2], self.steps // 2 + 1))
        if self.columns:
            flat = (codes.reshape(-1, self.steps), values.reshape(-1, self.steps), np.repeat(valid, shape[1], 0))
            found = devices.map_chunks(lambda _, *chunk: _spectra(*chunk, size), rng, flat, max(8192 // self.steps, 1))
            envelope, density = (part.reshape(envelope.shape) for part in found)
        attributes, place = np.zeros((len(chosen), len(self.attributes)), int), [np.zeros((len(chosen), 1))]
        for i, bins in enumerate(self.attributes):
            column = tables.parent[
                names.find_column(tables.parent.columns, bins.name, "the generated parent table", "as in the real one")
            ].take(chosen)
            attributes[:, i] = bins.codes(column)
            if bins.edges is None:
                place.append(np.eye(size)[attributes[:, i]])
            else:
                place.append(
                    np.nan_to_num(2 * (_floats(column)[:, None] - bins.edges.mean()) / (np.ptp(bins.edges) or 1))
                )
        return Prepared(
            attributes, np.concatenate(place, 1), counts, codes, values, valid, envelope, density, autocorrelation
        )

    def by_column(self, ours: Prepared, real: Prepared) -> dict[str, np.ndarray]:
        """Each metric for each child column; NaN where it does not apply."""
        gaps = (ours.place**2).sum(1)[:, None] - 2 * ours.place @ real.place.T + (real.place**2).sum(1)
        # The noise spreads the pairs over equally near parents.
        partner = (gaps + 1e-9 * np.random.default_rng(0).random(gaps.shape)).argmin(1)
        envelopes, densities = (
            [side.swapaxes(0, 1) for side in pair]
            for pair in ((real.envelope, ours.envelope), (real.density, ours.density))
        )
        sed, kl, wasserstein, paired = jax.device_get(_divergences(*envelopes, *densities, partner, self._categories))
        lagged = np.abs(real.autocorrelation.mean(0) - ours.autocorrelation.mean(0))[:, 1:]
        return {
            "sdd_kl": np.where(self.numeric, kl, np.nan),
            "sdd_wasserstein": np.where(self.numeric, wasserstein, np.nan),
            "sed": np.where(self.numeric, np.nan, sed),
            "sed_of_deciles": np.where(self.numeric, sed, np.nan),
            "per_parent_error": paired,
            "marginals": _variation(real.counts.sum(0), ours.counts.sum(0)),
            "autocorrelation": lagged.mean(1) if lagged.size else np.full(len(self.columns), np.nan),
        }

    def _copies(self, ours: Prepared, sources: Prepared) -> float:
        """The share of sequences that agree with one of `sources` on nearly all their binned rows."""
        if not self.columns:
            return math.nan
        weights = np.random.default_rng(0).integers(2**31, size=(len(self.columns), 1))
        mine, theirs = ((side.codes * weights).sum(1).astype(np.int32) for side in (ours, sources))
        agreements = [
            ((theirs == row) & valid & sources.valid).sum(1).max() / valid.sum()
            for row, valid in zip(mine, ours.valid, strict=True)
        ]
        return float(np.mean(np.array(agreements) >= COPY_AGREEMENT))

    def score(self, ours: Prepared, real: Prepared | None = None) -> Scores:
        """All metrics, averaged over the columns that they apply to. Copies are sought in a fixed real half."""
        real = self.real if real is None else real
        scores = {name: _mean(values[~np.isnan(values)]) for name, values in self.by_column(ours, real).items()}
        histograms = [np.eye(MOST_CATEGORIES + 2)[side.attributes].sum(0) for side in (real, ours)]
        variety = _disagreement(ours) / (_disagreement(real) or math.nan)
        return {
            **scores,
            "parent_marginals": _mean(_variation(*histograms)),
            "variety": variety,
            "copies": self._copies(ours, self.real.take(slice(0, None, 2))),
        }

    @functools.cached_property
    def references(self) -> dict[str, Scores]:
        """One real half against the other, a copy of the real tables, and the real values shuffled."""
        half, other = self.real.take(slice(0, None, 2)), self.real.take(slice(1, None, 2))
        copy = self.score(self.real) | {"copies": self._copies(half, half)}
        real = self.score(other, half) if len(other.valid) else dict.fromkeys(copy, math.nan)
        return {"real": real, "copy": copy, "shuffled": self.score(self.prepare(self._real, shuffled=True))}


@devices.program()
def _divergences(
    real: Array, ours: Array, real_density: Array, our_density: Array, partner: Array, categories: Array
) -> tuple[Array, ...]:
    return (
        spectral.sed(real, ours, categories),
        spectral.sdd(real_density, our_density),
        spectral.sdd(real_density, our_density, "wasserstein"),
        spectral.per_parent_error(real[:, partner], ours, categories[:, None]),
    )
