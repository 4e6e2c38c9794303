"""A database as users hold it: frames or files by name, a folder of files, an SQLite file or a URL."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from ml_collections import ConfigDict

from fmd_jax.data import frames, sql, table_files, text_files
from fmd_jax.data.declarations import Declaration
from fmd_jax.data.text_files import Format
from fmd_jax.errors import InputError, check_limit
from fmd_jax.schema import table_schema, typed_tables
from fmd_jax.schema.description import Schema

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".pq")


class Source(NamedTuple):
    """Tables by name, with the `formats` of those in files, the `libraries` of frames, and what SQL `declared`."""

    name: str
    tables: dict[str, pd.DataFrame]
    formats: dict[str, Format]
    libraries: dict[str, Any]
    declared: dict[str, Declaration]


def _files_in(folder: Path) -> dict[str, Path]:
    """Each is named as its file is. Hidden files, Excel's locks and notes for readers are no tables."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        ending = "".join(text_files.suffixes(path))
        is_table = table_files.is_parquet(path) or (path.is_file() and ending.startswith(_TABLE_SUFFIXES))
        if is_table and not re.match(r"(?i)\.|~\$|(readme|licen[cs]e)\b.*\.txt$", path.name):
            name = path.name[: len(path.name) - len(ending)]
            if found.setdefault(name, path) != path:
                raise InputError(f"{folder} has both {found[name].name} and {path.name}; keep one file for each table")
    return found


def read(given: Any, data: ConfigDict, schema: Schema) -> Source:
    """Columns of files that `schema` or the config declares to be no numbers stay text."""
    name, is_path = "database", isinstance(given, str | os.PathLike) and not sql.is_url(given)
    if is_path and (folder := Path(given).expanduser()).is_dir():
        name, given = folder.resolve().name, _files_in(folder)
    elif is_path or sql.is_url(given):
        tables, declared = sql.read(given)
        return Source(sql.name_of(given), tables, {}, {}, declared)
    if not isinstance(given, Mapping) or not all(isinstance(table, str) for table in given):
        raise InputError("a database is a dict of tables by their names, a folder, an SQLite file or a URL")
    check_limit("tables in a database", len(given), "give those that you need")
    source = Source(name, {}, {}, {}, {})
    for table, content in given.items():
        if isinstance(content, str | os.PathLike):
            types = {c.name: c.type for c in schema.tables.get(table, []) if c.role not in ("key", "link")}
            types |= {x.removeprefix(f"{table}."): kind for x, kind in table_schema.declared_types(data.types).items()}
            text = [column for column, kind in types.items() if kind in ("category", "id")]
            source.tables[table], source.formats[table] = typed_tables.read(content, (), text, data.decimal)
        else:
            source.tables[table] = (
                frames.as_pandas(content) if frames.is_frame(content) else frames.checked(content, table)
            )
            source.libraries[table] = frames.kind_of(content)
    return source
