"""The table side of a run: reading or simulating its tables, writing samples, and scoring them."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from ml_collections import ConfigDict

from fmd_jax import spectral
from fmd_jax.data import names, outputs, table_files
from fmd_jax.data.simulated import simulate
from fmd_jax.data.text_files import Format
from fmd_jax.errors import InputError
from fmd_jax.schema import relational, table_schema
from fmd_jax.schema.relational import Linked
from fmd_jax.tables.model import TableModel
from fmd_jax.training.choices import Choices

if TYPE_CHECKING:
    from fmd_jax.evaluation.assessment import Assessment
    from fmd_jax.evaluation.figures import Section

_PLAIN = Format(".csv", ",")


def _files(path: Path) -> list[Path]:
    return [Path(file) for file in table_schema.pair(path) if file]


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
        if data.target:  # Checked now, not after training.
            known = [
                c.name for table in self.schema.tables.values() for c in table if c.type != "id" and c.role != "ignore"
            ]
            names.find_column(dict.fromkeys(known), data.target, "the data, without its ids,", "config.data.target")
        self.test = table_schema.linked_like(self.data, data.test, data) if data.test else None
        self.inputs += _files(Path(data.test).expanduser()) if data.test else []

    def read_samples(self, path: Path) -> tuple[Linked, list[Path]]:
        """Generated tables, from a folder or one flat file, and what a run's record knows them by."""
        return table_schema.linked_like(self.data, path, self.config.data), _files(path)

    def fit(self, checkpoints: Path | None = None, scored: bool = False) -> TableModel:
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

    def assess(self, samples: Linked, model: TableModel | None) -> tuple["Assessment", list["Section"]]:
        """The verdicts, and how the model trained."""
        from fmd_jax.evaluation import figures, table_assessment

        data = self.config.data
        return table_assessment.assess(
            self.tables, self.schema, samples, self.test, data.min_parents, data.target, self.analytic_envelope
        ), [figures.training_curves(model.notes["history"])] if model else []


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
    first, parents = None, table_schema.read_pair((given, None), config.data, model.schema)[0]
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
    parent, child = table_schema.read_pair(source, config.data, model.schema)
    ending, form = _formats(model).popitem()
    targets = outputs.numbered("continued", ending, draws, workdir, source)
    with outputs.writing(workdir, *targets) as scratches:
        for scratch, rows in zip(scratches, model.extend(child, steps, parent, draws, config.seed), strict=True):
            with table_files.writer(scratch, form) as append:
                append(rows)
    return [workdir / name for name in targets]
