"""`fit_series`, `fit_tables` and `fit_database`: read the data, assemble the parts, and train."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import optax
from ml_collections import ConfigDict

from fmd_jax import config as configs
from fmd_jax.schema.description import SchemaLike
from fmd_jax.training import choices
from fmd_jax.training.choices import Choices, Loss

if TYPE_CHECKING:
    from fmd_jax.evaluation.selection import Watch
    from fmd_jax.schema.series_files import Source
    from fmd_jax.series.model import SeriesModel
    from fmd_jax.tables.database import DatabaseModel
    from fmd_jax.tables.model import TableModel


def _settings(
    base: ConfigDict, start: Any, config: configs.ConfigLike, seed: int | None, steps: int | None
) -> ConfigDict:
    """Going on from `start`, its model's settings are the base."""
    earlier = {part: start.notes["config"][part] for part in ("model", "loss")} if start else {}
    return configs.resolve(configs.override(base, earlier), config, seed, steps)


def guarded_fit(
    source: "Source", config: ConfigDict, parts: Choices, checkpoints: Path | None = None, watch: "Watch | None" = None
) -> "SeriesModel":
    """Fit series that are already read, keeping no checkpoint that copies."""
    from fmd_jax.evaluation import selection
    from fmd_jax.series.fit import fit

    close = config.train.allow_copies or config.sample.strength > 0  # Variations are meant to be.
    select = functools.partial(selection.reviewer, allow_copies=close, watch=watch)
    return fit(source, config, select, parts, checkpoints)


def fit_series(
    x: Any,
    y: Any = None,
    *,
    seed: int | None = None,
    steps: int | None = None,
    config: configs.ConfigLike = None,
    schema: SchemaLike = None,
    covariates: Any = None,
    denoiser: nn.Module | None = None,
    optimiser: optax.GradientTransformation | None = None,
    losses: Mapping[str, Loss] | None = None,
    start: "SeriesModel | None" = None,
) -> "SeriesModel":
    """Fit FMD-GAN.

    Args:
      x: (cases, time) or (cases, time, channels) as an array, a list of series of unequal lengths, a table or a
        file. NaN is a missing value. With `config.data.cut`, one recording (time[, channels]).
      y: a label or a numeric target for each series, a label for each step of a recording, or None.
      seed: overrides `config.seed`.
      steps: overrides `config.train.steps`.
      config: a config, the name of a bundled one, or changes such as {"model.states": 4}.
      schema: an edited result of `infer_schema`, or its file.
      covariates: numbers that the series depend on: (cases, k), or (cases, time, k) by step.
      denoiser: a Flax module, `(noisy, level, condition) -> velocity`, in place of the recipe's.
      optimiser: in place of the recipe's and its schedule. Each phase keeps its own state of it.
      losses: more losses by name, each `(fake, real) -> number` on normalised (batch, time, channel) series.
      start: a model whose networks, states and classes are trained further on these series.
    """
    from fmd_jax.schema import series_files, series_options, series_rules
    from fmd_jax.series.model import SeriesModel

    parts = choices.checked(denoiser, optimiser, losses, start, SeriesModel)
    settings = _settings(configs.series(), start, config, seed, steps)
    source = series_files.from_user(x, y, series_options.of(settings.data, schema), covariates=covariates)
    return guarded_fit(series_rules.settle(source, settings.data, schema), settings, parts)


def fit_tables(
    parent: Any,
    child: Any = None,
    *,
    key: Any = "",
    time: Any = "",
    seed: int | None = None,
    steps: int | None = None,
    config: configs.ConfigLike = None,
    schema: SchemaLike = None,
    optimiser: optax.GradientTransformation | None = None,
    losses: Mapping[str, Loss] | None = None,
    start: "TableModel | None" = None,
) -> "TableModel":
    """Fit Sequential RC-TGAN. Tables are pandas, Polars or Arrow ones, or files.

    Args:
      parent: one row for each key. For one flat table pass None, or pass that table alone; its columns that
        are constant within a key then become the parent.
      child: rows with a key and a time, in any order.
      key: the column or columns that link the two; "id=customer_id" where the names differ.
      time: the child's column of numbers or dates that orders each parent's rows.
      seed: overrides `config.seed`.
      steps: overrides `config.train.steps`.
      config: a config, the name of a bundled one, or changes such as {"data.types": "zip:category"}.
      schema: an edited result of `infer_schema`, or its file. It names the key and the time too.
      optimiser: in place of Adam, its schedule and the decay of the weights. Each phase keeps its own state of it.
      losses: more losses by name, each `(fake, real) -> number` on encoded (batch, time, feature) windows.
      start: a model whose networks and encodings are trained further on these tables.
    """
    from fmd_jax.schema import table_schema
    from fmd_jax.tables.fit import fit
    from fmd_jax.tables.model import TableModel

    parts = choices.checked(None, optimiser, losses, start, TableModel)
    settings = _settings(configs.tables(), start, config, seed, steps)
    return fit(
        table_schema.from_user(parent, child, settings.data, schema or (start.schema if start else None), key, time),
        settings,
        parts,
    )


def fit_database(
    source: Any,
    *,
    links: Sequence[str] | str = (),
    times: Mapping[str, Any] | None = None,
    keep: Sequence[str] | str = (),
    seed: int | None = None,
    steps: int | None = None,
    config: configs.ConfigLike = None,
    schema: SchemaLike = None,
    optimiser: optax.GradientTransformation | None = None,
) -> "DatabaseModel":
    """Fit a whole database, with one model of `fit_tables` for each table and its parent.

    Args:
      source: frames or files by table name, a folder of files, an SQLite file or an SQLAlchemy URL. It is only read.
      links: foreign keys such as "trans.account_id -> account.account_id", besides those declared or found.
      times: by table, the column that orders a parent's rows, or None for no order. By default it is found.
      keep: public lists, such as a table of regions, which pass through unchanged.
      seed: overrides `config.seed`.
      steps: overrides `config.train.steps`, for each table.
      config: a config, or changes such as {"data.people": "customer"}.
      schema: an edited result of `infer_schema`, or its file.
      optimiser: in place of Adam, its schedule and the decay of the weights.
    """
    from fmd_jax.schema import database_schema
    from fmd_jax.tables import database, database_fit

    parts = choices.checked(None, optimiser, None, None, database.DatabaseModel)
    settings = configs.resolve(configs.database(), config, seed, steps)
    described = database_schema.from_user(source, settings.data, schema, links, times, keep)
    return database_fit.fit(described, settings, parts)
