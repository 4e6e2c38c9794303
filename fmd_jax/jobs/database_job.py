"""The database side of a run: reading its tables, writing samples, and scoring them."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pandas as pd
from ml_collections import ConfigDict

from fmd_jax.data import outputs, sql
from fmd_jax.errors import InputError
from fmd_jax.schema import database_schema
from fmd_jax.tables import database
from fmd_jax.tables.database import DatabaseModel, Frames
from fmd_jax.training.choices import Choices

if TYPE_CHECKING:
    from fmd_jax.evaluation.assessment import Assessment
    from fmd_jax.evaluation.figures import Section


class Job:
    """The database that a config names, read and described."""

    def __init__(self, config: ConfigDict) -> None:
        self.config, data = config, config.data
        if not data.source:
            raise InputError("name the data: --config.data.source=FOLDER, FILE.sqlite or URL")
        self.data = database_schema.from_user(data.source, data)
        self.name, self.schema = self.data.source.name, self.data.schema
        self.test = database_schema.tables_like(self.data, data.test, data) if data.test else None
        outline = pd.DataFrame([*enumerate(self.data.source.tables), *((-1, str(x)) for x in self.data.links)])
        self.inputs = [outline, *self.data.source.tables.values(), *(self.test or {}).values()]
        if data.target and self.data.families:  # Checked now, not after training.
            from fmd_jax.evaluation import database_assessment

            database_assessment.target_of(self.data, data.target)

    def read_samples(self, path: Path) -> tuple[Frames, list[pd.DataFrame]]:
        """Generated tables, from a folder or an SQLite file, and what a run's record knows them by."""
        tables = database_schema.tables_like(self.data, path, self.config.data)
        return tables, list(tables.values())

    def fit(self, checkpoints: Path | None = None, scored: bool = False) -> DatabaseModel:
        """A model that remembers the source's formats or declarations."""
        from fmd_jax.tables.database_fit import fit

        return fit(self.data, self.config, Choices(), checkpoints)

    def assess(self, samples: Frames, model: DatabaseModel | None) -> tuple["Assessment", list["Section"]]:
        """The verdicts, and how each table's model trained."""
        from fmd_jax.evaluation import database_assessment, figures

        parts = zip(self.data.families, model.models, strict=True) if model else ()
        curves = [figures.training_curves(part.notes["history"], f"Training of {table}") for table, part in parts]
        return database_assessment.assess(self.data, samples, self.test, self.config.data), curves


def samples_path(model: DatabaseModel, workdir: Path) -> Path:
    """A folder for a model of files, and otherwise an SQLite file."""
    from_sql = any(declared.dialect for declared in database.declared_tables(model).values())
    return workdir / ("samples.sqlite" if from_sql else "samples")


def write_samples(
    model: DatabaseModel, config: ConfigDict, workdir: Path, count: int | None, given: Path | None = None
) -> Frames | None:
    """Stream tables to the workdir, and to `data.output` if there is one; return the first block, for scoring."""
    if given:
        raise InputError("a database model takes no --input; a model of two tables makes children for given parents")
    first, path, declared = None, samples_path(model, workdir), database.declared_tables(model)
    with contextlib.ExitStack() as stack:
        if path.suffix:
            own = sql.writer(stack.enter_context(outputs.writing(workdir, path.name))[0], declared)
        else:
            own = database.file_writer(model, workdir, f"{path.name}/")
        writers = [own, *[sql.writer(config.data.output, declared)] * bool(config.data.output)]
        appends = list(map(stack.enter_context, writers))
        for block in model.frames(count, config.seed):
            first = first or block
            for append in appends:
                append(block)
    return first


def write_completed(*_: Any) -> NoReturn:
    """Sequences are continued by a model of two tables."""
    raise InputError("--mode=impute needs a model of series or of two tables, not of a database")
