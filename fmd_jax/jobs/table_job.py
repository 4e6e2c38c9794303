"""The table side of a run: reading or simulating its tables, writing samples, and scoring them."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from fmd_jax import spectral
from fmd_jax.data import table_files
from fmd_jax.data.simulated import simulate
from fmd_jax.data.text_files import Format
from fmd_jax.errors import InputError
from fmd_jax.evaluation import entry
from fmd_jax.jobs import outputs
from fmd_jax.schema import relational, table_schema
from fmd_jax.schema.description import Schema
from fmd_jax.schema.relational import Linked
from fmd_jax.tables.model import TableModel
from fmd_jax.training.choices import Choices

if TYPE_CHECKING:
    from fmd_jax.evaluation.entry import Metrics

_PLAIN = Format(".csv", ",")


def _read(path: Path | None, table: str, config: ConfigDict, schema: Schema) -> pd.DataFrame | None:
    """Columns that were text in training stay text, even if this file shows only numbers in them."""
    return None if path is None else table_schema.read(path, table, config.data, schema)[0]


class Job:
    """The data that a config names, read and described."""

    def __init__(self, config: ConfigDict) -> None:
        self.config, data = config, config.data
        self.inputs = [Path(path).expanduser() for path in (data.parent, data.child) if path]
        self.simulated = bool(data.chain and not self.inputs)
        if self.simulated:
            tables = simulate(data.chain, data.parents, data.steps, data.states)
            self.name, self.data = data.chain, table_schema.from_user(*tables, data, key="id", time="step")
        elif data.child:
            self.name, self.data = (
                self.inputs[-1].name.split(".")[0],
                table_schema.from_user(data.parent or None, data.child, data),
            )
        else:
            raise InputError(
                "name the data: --config.data.child=FILE, and --config.data.parent=FILE unless the table is flat"
            )
        self.tables, self.schema = self.data.tables, self.data.schema

    def sample_files(self, path: Path) -> list[Path]:
        """The files that hold the samples at `path`."""
        return [file for file in entry.table_paths(path) if file]

    def read_samples(self, path: Path) -> Linked:
        """Generated tables, from a folder or one flat file."""
        paths = zip(entry.table_paths(path), ("parent", "child"), strict=True)
        parent, child = (_read(file, table, self.config, self.schema) for file, table in paths)
        return relational.link(parent, child, self.tables.key, self.tables.time, known_clock=self.tables.clock)

    def fit(self, checkpoints: Path | None = None) -> TableModel:
        """A model that remembers the input's format."""
        from fmd_jax.tables.fit import fit

        return fit(self.data, self.config, Choices(), checkpoints)

    def analytic_envelope(self, steps: int) -> np.ndarray | None:
        """The mean true envelope of a simulated database."""
        if not self.simulated:
            return None
        row = spectral.chains.first_row(
            self.config.data.chain, self.tables.parent["alpha"].to_numpy()[:2000], self.config.data.states
        )
        return np.asarray(jax.jit(spectral.chains.analytic_envelope)(row, spectral.frequencies(steps))).mean(0)

    def assess(self, samples: Linked, model: TableModel | None) -> tuple["Metrics", str]:
        """The metrics and the report."""
        from fmd_jax.evaluation import figures, report, table_metrics, verdicts

        scorer = table_metrics.Scorer(self.tables)
        prepared = scorer.prepare(samples)
        metrics = entry.side_by_side(scorer.score(prepared), scorer.references)
        sections = figures.table_sections(scorer, prepared, self.analytic_envelope(scorer.steps))
        sections += [figures.training_curves(model.notes["history"])] if model else []
        remark = (
            "Beside the samples: one half of the real parents against the other, a copy, and the real values "
            "shuffled. For distances, lower is better."
        )
        return metrics, report.render(self.name, remark, verdicts.for_tables(metrics), metrics, sections)


def samples_path(model: TableModel, workdir: Path) -> Path:
    """The folder of parent.csv and child.csv."""
    return workdir / "samples"


def _formats(model: TableModel) -> dict[str, Format]:
    """Plain CSV and, if the input was of another kind or encoding, that too, by the ending of their names."""
    form = Format(**model.notes.get("format") or _PLAIN._asdict())
    suffix = form.suffix.replace(".pq", ".parquet") or ".csv"
    ending = suffix if form.encoding == "utf-8" or suffix != ".csv" else f".{form.encoding}.csv"
    return {".csv": _PLAIN} | ({ending: form} if ending != ".csv" else {})


def write_samples(
    model: TableModel, config: ConfigDict, workdir: Path, count: int | None, given: Path | None = None
) -> Linked | None:
    """Stream tables to their files; return the first block, for scoring."""
    first, parents = None, _read(given, "parent", config, model.schema)
    files = [
        (i, f"samples/{table}{ending}", form)
        for i, table in enumerate(("parent", "child"))
        for ending, form in _formats(model).items()
    ]
    with outputs.writing(workdir, *(name for _, name, _ in files)) as paths, contextlib.ExitStack() as stack:
        writers = [
            (i, stack.enter_context(table_files.writer(path, form)))
            for path, (i, _, form) in zip(paths, files, strict=True)
        ]
        for block in model.frames(count, config.seed, parents):
            first = first or block
            for i, append in writers:
                append(block[i])
    if first is None or not len(first[1]):
        return None
    return relational.link(*first, model.encoding.key, model.encoding.time, known_clock=model.encoding.clock)


def write_completed(
    model: TableModel, config: ConfigDict, workdir: Path, source: Path, steps: int | None, draws: int
) -> list[Path]:
    """Continue the sequences in `source`, a child file or a folder with a parent file too, by `steps` rows."""
    if steps is None:
        raise InputError("give --count, the number of rows to add to each sequence")
    paths = zip(entry.table_paths(source), ("parent", "child"), strict=True)
    parent, child = (_read(file, table, config, model.schema) for file, table in paths)
    ending, form = _formats(model).popitem()
    names = outputs.numbered("continued", ending, draws, workdir, source)
    with outputs.writing(workdir, *names) as scratches:
        for scratch, rows in zip(scratches, model.extend(child, steps, parent, draws, config.seed), strict=True):
            with table_files.writer(scratch, form) as append:
                append(rows)
    return [workdir / name for name in names]
