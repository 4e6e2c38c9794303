"""The table side of a run: reading or simulating its tables, writing samples, and scoring them."""

import contextlib
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from fmd_jax import files, loading, spectral
from fmd_jax.data import relational, table_files
from fmd_jax.data.relational import Linked
from fmd_jax.data.simulated import simulate
from fmd_jax.errors import InputError
from fmd_jax.evaluation import entry
from fmd_jax.tables import schema
from fmd_jax.tables.model import TableModel

if TYPE_CHECKING:
    from fmd_jax.evaluation.entry import Metrics


def _read(path: Path | None, config: ConfigDict, model: TableModel | None = None) -> pd.DataFrame | None:
    """With a `model`, its text columns stay text even if this file shows only numbers in them."""
    text = [name for name, kind in schema.declared_types(config.data.types).items() if kind != "number"]
    text += (
        [column.name for column in (*model.schema.parent_columns, *model.schema.child) if column.dtype == "str"]
        if model
        else []
    )
    key = relational.key_names(config.data.key)
    return None if path is None else table_files.read_table(path, key=key, text=text, decimal=config.data.decimal)


class Job:
    """The data that a config names, read and checked."""

    def __init__(self, config: ConfigDict) -> None:
        self.config, data = config, config.data
        self.inputs = [Path(path).expanduser() for path in (data.parent, data.child) if path]
        self.simulated = bool(data.chain and not self.inputs)
        if self.simulated:
            self.name, self.flat = data.chain, False
            self.tables = relational.link(*simulate(data.chain, data.parents, data.steps, data.states), "id", "step")
        elif data.child:
            self.name, self.flat = self.inputs[-1].stem, not data.parent
            self.tables = self._link(None if self.flat else self.inputs[0], self.inputs[-1])
        else:
            raise InputError(
                "name the data: --config.data.child=FILE, and --config.data.parent=FILE unless the table is flat"
            )

    def _link(self, parent: Path | None, child: Path) -> Linked:
        data = self.config.data
        return relational.link(
            _read(parent, self.config), _read(child, self.config), data.key, data.time, data.date_order
        )

    def sample_files(self, path: Path) -> list[Path]:
        """The files that hold the samples at `path`."""
        return [file for file in entry.table_paths(path) if file]

    def read_samples(self, path: Path, cut: bool = False) -> Linked:
        """Generated tables, from a folder or one flat file."""
        return self._link(*entry.table_paths(path))

    def fit(self, checkpoints: Path | None = None) -> TableModel:
        """A model that remembers the input's format."""
        from fmd_jax.tables.fit import fit

        model = fit(self.tables, self.flat, self.config, checkpoints)
        suffix = self.inputs[-1].suffix.lower().replace(".pq", ".parquet") if self.inputs else ""
        return dataclasses.replace(
            model, notes=loading.Notes({**model.notes, "suffix": suffix if suffix in entry.TABLE_SUFFIXES else ".csv"})
        )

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


def write_samples(
    model: TableModel, config: ConfigDict, workdir: Path, count: int | None, given: Path | None = None
) -> Linked | None:
    """Stream tables to CSV, and to the input's format if that is another; return the first block, for scoring."""
    first = None
    with files.atomic(samples_path(model, workdir)) as folder, contextlib.ExitStack() as stack:
        folder.mkdir()
        suffixes = {".csv", model.notes.get("suffix", ".csv")}
        writers = [
            [stack.enter_context(table_files.writer(folder / f"{name}{suffix}")) for suffix in suffixes]
            for name in ("parent", "child")
        ]
        for block in model.stream(count, config.seed, _read(given, config, model)):
            first = first or block
            for table, appends in zip(block, writers, strict=True):
                for append in appends:
                    append(table)
    if first is None or not len(first[1]):
        return None
    return relational.link(*first, list(model.schema.child_key), model.schema.time, known_clock=model.schema.clock)


def write_completed(
    model: TableModel, config: ConfigDict, workdir: Path, source: Path, steps: int | None, draws: int
) -> list[Path]:
    """Continue the sequences in `source`, a child file or a folder with a parent file too, by `steps` rows."""
    if steps is None:
        raise InputError("give --count, the number of rows to add to each sequence")
    parent, child = entry.table_paths(source)
    paths = [workdir / f"continued{f'-{i + 1}' * (draws > 1)}{model.notes.get('suffix', '.csv')}" for i in range(draws)]
    for path, rows in zip(
        paths,
        model.extend(_read(child, config, model), steps, _read(parent, config, model), draws, config.seed),
        strict=True,
    ):
        with files.atomic(path) as scratch, table_files.writer(scratch) as append:
            append(rows)
    return paths
