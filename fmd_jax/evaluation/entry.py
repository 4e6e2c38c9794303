"""`fmd_jax.evaluate` and `fmd_jax.report`: judge the output of any generator."""

import os
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fmd_jax import config as configs
from fmd_jax import files
from fmd_jax.evaluation import verdicts
from fmd_jax.evaluation.assessment import Assessment, Metrics
from fmd_jax.schema import description, series_files, series_options


def _series(real: Any, samples: Any, test: Any, data: ConfigDict, schema: description.SchemaLike) -> Assessment:
    from fmd_jax.evaluation import series_assessment

    def read(given: Any, options: series_options.Options) -> series_files.Source:
        x, y = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        return series_files.from_user(x, y, options)

    train = read(real, series_options.of(data, schema))
    others = series_options.of(data).reading_like(train.schema)
    unseen = None if test is None else read(test, others).series
    scorer = series_assessment.scorer_for(train.series, unseen)
    return series_assessment.assess(scorer, train.schema, read(samples, others.uncut()).series)


def _tables(
    real: Any, samples: Any, test: Any, data: ConfigDict, schema: description.SchemaLike, key: Any, time: Any
) -> Assessment:
    from fmd_jax.evaluation import table_assessment
    from fmd_jax.schema import table_schema

    train = table_schema.from_user(*table_schema.pair(real), data, schema, key, time, with_rules=False)
    ours, unseen = (
        None if given is None else table_schema.linked_like(train, given, data) for given in (samples, test)
    )
    assert ours is not None
    return table_assessment.assess(train.tables, train.schema, ours, unseen, data.min_parents, data.target)


def _database(real: Any, samples: Any, test: Any, data: ConfigDict, schema: description.SchemaLike) -> Assessment:
    from fmd_jax.evaluation import database_assessment
    from fmd_jax.schema import database_schema

    train = database_schema.from_user(real, data, schema)
    unseen = None if test is None else database_schema.tables_like(train, test, data)
    return database_assessment.assess(train, database_schema.tables_like(train, samples, data), unseen, data)


def _assess(
    real: Any, samples: Any, test: Any, key: Any, time: Any, config: configs.ConfigLike, schema: Any, **data: str
) -> Assessment:
    changes = {f"data.{name}": value for name, value in data.items() if value}
    if description.is_database(real, configs.changes_of(config), schema):
        data_fields = configs.override(configs.resolve(configs.database(), config), changes).data
        return _database(real, samples, test, data_fields, schema)
    if key or description.kind_of(schema) == "tables":
        return _tables(
            real,
            samples,
            test,
            configs.override(configs.resolve(configs.tables(), config), changes).data,
            schema,
            key,
            time,
        )
    settings = configs.override(
        configs.resolve(configs.series(), config), changes | ({"data.time": time} if time else {})
    )
    return _series(real, samples, test, settings.data, schema)


def evaluate(
    real: Any,
    samples: Any,
    test: Any = None,
    *,
    key: Any = "",
    time: Any = "",
    date_order: str = "",
    target: str = "",
    config: configs.ConfigLike = None,
    schema: description.SchemaLike = None,
) -> Metrics:
    """Each metric for `samples`, beside those of three references; docs/metrics.md explains them.

    Args:
      real: the training data. Series are a file, an array or a pair (x, y). Tables are a pair (parent, child) of
        frames or files, one flat table, or a folder that holds parent.csv and child.csv. A database is as in
        `infer_schema`.
      samples: generated data, likewise.
      test: real data that training did not see, likewise.
      key: for tables, as in `fit_tables`.
      time: likewise.
      date_order: as in `config.data`.
      target: the column of a table whose prediction shows how useful the samples are.
      config: as in a fit; its `data` fields count.
      schema: that of the real data, if it was edited.
    """
    return _assess(real, samples, test, key, time, config, schema, date_order=date_order, target=target).metrics


def report(
    real: Any,
    samples: Any,
    test: Any = None,
    *,
    folder: files.PathLike | None = None,
    key: Any = "",
    time: Any = "",
    date_order: str = "",
    target: str = "",
    config: configs.ConfigLike = None,
    schema: description.SchemaLike = None,
) -> dict[str, dict[str, str]]:
    """The grade and reason of each verdict. The arguments are those of `evaluate`.

    With a `folder`, it also gets report.html, verdicts.json and metrics.json. No file of yours is replaced.
    """
    found = _assess(real, samples, test, key, time, config, schema, date_order=date_order, target=target)
    if folder is not None:
        from fmd_jax.data import outputs
        from fmd_jax.evaluation import page

        title = Path(real).name if isinstance(real, str | os.PathLike) and "://" not in str(real) else "Generated data"
        outputs.write_texts(files.real_path(folder), page.texts(title, found))
    return verdicts.to_json(found.verdicts)
