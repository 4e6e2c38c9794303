"""The series side of a run: reading its files, writing samples in kind, and scoring them."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from ml_collections import ConfigDict

from fmd_jax import fitting
from fmd_jax.data import outputs, series_set, ucr
from fmd_jax.data.series_set import SeriesSet
from fmd_jax.errors import InputError
from fmd_jax.schema import series_files, series_options
from fmd_jax.series.model import SeriesModel
from fmd_jax.training.choices import Choices

if TYPE_CHECKING:
    from fmd_jax.evaluation.assessment import Assessment
    from fmd_jax.evaluation.figures import Section


class Job:
    """The data that a config names, read and checked."""

    def __init__(self, config: ConfigDict) -> None:
        self.config, data = config, config.data
        if not (data.train or data.name):
            raise InputError(
                "name the data: --config.data.train=FILE, or --config.data.name with a set of the UCR archive"
            )
        train, test = (data.train, "") if data.train else ucr.locate(data.name, data.root)
        self.inputs = [Path(path).expanduser() for path in (train, data.test or test) if path]
        self.name = self.inputs[0].name.split(".")[0] if data.train else data.name
        self.data = series_files.read(self.inputs[0], series_options.of(data), answered=False)
        self.train, self.schema = self.data.series, self.data.schema
        self.test = self._read(self.inputs[1], data.cut) if self.inputs[1:] else None
        if not data.train and self.train.values.shape[2] == 1:
            self.data = self.data._replace(layout=series_files.UCR_LAYOUT)

    def sample_files(self, path: Path) -> list[Path]:
        """The files that hold the samples at `path`."""
        return [path]

    def _read(self, path: Path, cut: int) -> SeriesSet:
        series = series_files.read(
            path, series_options.of(self.config.data).reading_like(self.schema)._replace(cut=cut)
        ).series
        series_set.check_comparable(self.train, series, str(path))
        return series

    def read_samples(self, path: Path) -> SeriesSet:
        """Generated series, which must be comparable with the training set."""
        return self._read(path, 0)

    def fit(self, checkpoints: Path | None = None) -> SeriesModel:
        """A model that remembers the input's format."""
        return fitting.guarded_fit(self.data, self.config, Choices(), checkpoints)

    def assess(self, samples: SeriesSet, model: SeriesModel | None) -> tuple["Assessment", list["Section"]]:
        """The verdicts, and the figures that need the model."""
        from fmd_jax.evaluation import series_assessment, series_figures

        found = series_assessment.assess(self.train, self.schema, samples, self.test, self.config.data.cut > 0)
        if model is None:
            return found, []
        rows = np.arange(min(len(self.train.values), 100))
        real, ours = (
            model.state_paths(side.values[rows * len(side.values) // len(rows)]) for side in (self.train, samples)
        )
        return found, [series_figures.states(real, ours, self.train.values.shape[1])]


def _layout(model: SeriesModel) -> series_files.Layout:
    return model.notes.get("layout", series_files.NUMPY_LAYOUT)


def samples_path(model: SeriesModel, workdir: Path) -> Path:
    """samples.EXT, in the input's format."""
    return workdir / f"samples{_layout(model)['suffix']}"


def write_samples(
    model: SeriesModel, config: ConfigDict, workdir: Path, count: int | None, given: Path | None = None
) -> SeriesSet:
    """Stream samples to their file; return the first block, for scoring."""
    if given:
        raise InputError("--input gives parents to a table model; to fill in series use --mode=impute")
    total = int(model.length_counts.sum()) if count is None else count
    first: list[SeriesSet] = []
    layout, spread = _layout(model), model.units.spread

    def blocks() -> Iterator[SeriesSet]:
        for block in model.stream(total, config.seed, config.sample.steps, config.sample.length or None):
            if layout["format"] not in ("npy", "npz"):
                block = block._replace(values=series_files.rounded(block.values, spread))
            if not first:
                first.append(block)
            yield block

    with outputs.writing(workdir, samples_path(model, workdir).name) as (path,):
        series_files.write(path, blocks(), total, model.form, layout, model.labels, model.design.ragged, config.seed)
    return first[0]


def write_completed(
    model: SeriesModel, config: ConfigDict, workdir: Path, source: Path, steps: int | None, draws: int
) -> list[Path]:
    """Fill the gaps of the series in `source`, and forecast `steps` more; one file for each draw."""
    options = series_options.of(config.data).reading_like(model.schema)._replace(cut=0)
    series, _, form, layout, origin = series_files.read(source, options, as_given=True)
    lengths = series.lengths if model.design.ragged or steps else np.full(len(series.values), series.values.shape[1])
    padded = np.pad(series.values, ((0, 0), (0, steps or 0), (0, 0)), constant_values=np.nan)
    cases = [case[: length + (steps or 0)] for case, length in zip(padded, lengths, strict=True)]
    names = outputs.numbered("imputed", layout["suffix"], draws, workdir, source)
    classes = None if series.labels is None else tuple(np.unique(series.labels).tolist())
    with outputs.writing(workdir, *names) as paths:
        for path, filled in zip(paths, model.impute(cases, series.labels, draws, config.seed), strict=True):
            block = SeriesSet(series_set.pad(list(filled)), series.labels)
            series_files.write(path, [block], len(cases), form, layout | origin, classes, len(set(lengths)) > 1)
    return [workdir / name for name in names]
