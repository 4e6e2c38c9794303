"""`fmd_jax.infer_schema`: what fitting would make of the data, without fitting."""

from typing import Any

from fmd_jax import config as configs
from fmd_jax.schema import description, series_files, series_options
from fmd_jax.schema.description import Schema, SchemaLike


def infer_schema(
    first: Any,
    second: Any = None,
    *,
    key: Any = "",
    time: Any = "",
    config: configs.ConfigLike = None,
    schema: SchemaLike = None,
) -> Schema:
    """Each column's role, type, unit, spelling and clock. Print it, edit it or `save` it, and pass it to a fit.

    What cannot be decided is shown as a question, which a fit would raise.

    Args:
      first: with `key`, the parent table or one flat table; otherwise series. Frames, arrays or file names.
        A dict of tables is a database, and so is any source of `fit_database` with `config="database"`.
      second: the child table, or the labels of the series.
      key: as in `fit_tables`.
      time: as in `fit_tables`; for series, the time column.
      config: as in a fit; its `data` fields count.
      schema: an earlier schema, whose filled fields are kept.
    """
    changes = configs.changes_of(config)
    if description.is_database(first, changes, schema):
        from fmd_jax.schema import database_schema

        return database_schema.from_user(first, configs.resolve(configs.database(), changes).data, schema).schema
    if not (key or dict(configs.fields(changes)).get("data.key") or description.kind_of(schema) == "tables"):
        from fmd_jax.schema import series_rules

        data = configs.resolve(configs.series(), changes).data
        options = series_options.of(data, schema)._replace(time=time or data.time)
        return series_rules.settle(series_files.from_user(first, second, options, answered=False), data, schema).schema
    from fmd_jax.schema import table_schema

    data = configs.resolve(configs.tables(), changes).data
    return table_schema.from_user(first, second, data, schema, key, time).schema
