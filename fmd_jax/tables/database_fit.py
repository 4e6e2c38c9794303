"""Fitting a database: `fit` for each table under its parent, several at a time."""

import dataclasses
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from ml_collections import ConfigDict

from fmd_jax import config as configs
from fmd_jax.data import declarations, saved_models
from fmd_jax.schema.database_schema import Described
from fmd_jax.tables import database
from fmd_jax.tables import fit as table_fit
from fmd_jax.tables.categorical import Categorical
from fmd_jax.tables.database import DatabaseModel
from fmd_jax.tables.model import TableModel
from fmd_jax.training import devices
from fmd_jax.training.choices import Choices


def _open_to_any_label(model: TableModel) -> TableModel:
    """Another table's model may draw a label that no real parent of this one had."""
    parent = tuple(
        dataclasses.replace(c, codec=dataclasses.replace(c.codec, withholds=True))
        if isinstance(c.codec, Categorical)
        else c
        for c in model.encoding.parent
    )
    return dataclasses.replace(model, encoding=dataclasses.replace(model.encoding, parent=parent))


def fit(described: Described, config: ConfigDict, choices: Choices, checkpoints: Path | None = None) -> DatabaseModel:
    """Each table learns from real rows alone, so none waits for another."""
    described.schema.check_answered()
    source, steps, cancelled = described.source, described.real.steps, threading.Event()
    kept = tuple(database.packed(table, source.tables[table]) for table in described.schema.keep)
    shared = {part: config[part] for part in ("seed", "model", "loss", "train")}
    own = configs.override(
        configs.tables(), shared | {"data": {x: config.data[x] for x in ("min_parents", "date_order")}}
    )

    def fit_one(number: int, table: str) -> TableModel:
        folder = checkpoints and checkpoints / "tables" / str(number)
        model = table_fit.fit(described.families[table], own, choices, folder, cancelled)
        return _open_to_any_label(model) if described.families[table].given else model

    workers = devices.worker_count() if jax.device_count() == 1 else 1  # Programs that span devices must take turns.
    # Threads that each restore the filters of warnings could leave those of another behind.
    with warnings.catch_warnings(), ThreadPoolExecutor(workers) as pool:
        warnings.filterwarnings("ignore", module="sklearn")
        try:
            models = tuple(pool.map(fit_one, range(len(described.families)), described.families))
        finally:
            cancelled.set()
    notes = {
        "config": configs.override(config, dict.fromkeys(configs.ADDRESSES, "")).to_dict(),
        "schema": described.schema.to_json(),
        "steps": list(steps.values()),
        "declared": {table: declarations.to_json(declared) for table, declared in source.declared.items()},
        "formats": {table: form._asdict() for table, form in source.formats.items()},
        "libraries": source.libraries,
    }
    return DatabaseModel(models, kept, saved_models.Notes(notes))
