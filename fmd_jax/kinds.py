"""The kinds of model. A new one is an entry here; its modules are imported only when it is used."""

import pkgutil
from typing import Any, NamedTuple


class Kind(NamedTuple):
    """Where a kind's parts are, as "module" or "module:name"."""

    config: str
    job: str
    restore: str
    from_format_1: str = ""


KINDS = {
    "series": Kind("config:series", "jobs.series_job", "series.model:restore", "migrations.series:from_format_1"),
    "tables": Kind("config:tables", "jobs.table_job", "tables.model:restore", "migrations.tables:from_format_1"),
    "database": Kind("config:database", "jobs.database_job", "tables.database:restore"),
}


def part(kind: str, name: str) -> Any:
    """The module or function that is the field `name` of a kind."""
    return pkgutil.resolve_name(f"fmd_jax.{getattr(KINDS[kind], name)}")
