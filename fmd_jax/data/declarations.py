"""How an SQL table is declared, as data that a model can hold, and the same table declared again elsewhere."""

import contextlib
import datetime
import re
import sqlite3
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import sqlalchemy as sa
from jaxtyping import Bool

from fmd_jax.data.json_fields import frozen

Names = tuple[Any, ...]
# Each before its base class.
_NUMBERS = (sa.BigInteger, sa.SmallInteger, sa.Integer, sa.Double, sa.Float, sa.Numeric)
_OTHERS = (sa.Boolean, sa.DateTime, sa.Date, sa.Time, sa.Uuid, sa.Text, sa.String)
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (*_NUMBERS, *_OTHERS)}
_WHOLE_BITS = {"SmallInteger": 15, "Integer": 31}
_OF_VALUES = {
    "integer": "BigInteger",
    "floating": "Double",
    "boolean": "Boolean",
    "datetime64": "DateTime",
    "datetime": "DateTime",
    "date": "Date",
}
_ACTION = "(?i)cascade|restrict|set null|set default|no action"


class Type(NamedTuple):
    """A column's type as its database has it `spelt`, and as a `kind` of SQLAlchemy's with its `sizes`."""

    kind: str
    sizes: tuple[Any, ...] = ()
    spelt: str | None = None
    required: bool = False


class Reference(NamedTuple):
    """A foreign key, and what it does when its target is deleted or updated."""

    columns: Names
    target: str
    keys: Names
    on_delete: str | None = None
    on_update: str | None = None


class Declaration(NamedTuple):
    """`checks` are conditions in the SQL of `dialect`. `indexes` have a name, columns and whether they are unique."""

    types: dict[Any, Type]
    key: Names = ()
    uniques: tuple[Names, ...] = ()
    references: tuple[Reference, ...] = ()
    checks: tuple[str, ...] = ()
    indexes: tuple[tuple[str, Names, bool], ...] = ()
    dialect: str = ""

    @property
    def distinct(self) -> list[Names]:
        """All sets of columns in which no two rows agree."""
        return [*filter(None, [self.key]), *self.uniques, *(columns for _, columns, unique in self.indexes if unique)]


def to_json(declared: Declaration) -> dict[str, Any]:
    """The inverse of `from_json`."""
    return declared._asdict() | {"types": list(declared.types.items())}


def from_json(stored: dict[str, Any]) -> Declaration:
    """A stored declaration."""
    fields = frozen(stored)
    fields["types"] = {name: Type(*kind) for name, kind in fields["types"]}
    fields["references"] = tuple(map(Reference._make, fields["references"]))
    return Declaration(**fields)


def type_of(values: pd.Series) -> Type:
    """For a column that came from no database."""
    kind = _OF_VALUES.get(pd.api.types.infer_dtype(values), "Text")
    return Type(kind, (True,) * isinstance(values.dtype, pd.DatetimeTZDtype))


def _type(column: Any, spelt: str) -> Type:
    found = column["type"]
    kind = next((name for name, base in _KINDS.items() if isinstance(found, base)), "Text")
    fields = {"Numeric": ("precision", "scale"), "String": ("length",), "DateTime": ("timezone",)}.get(kind, ())
    return Type(kind, tuple(getattr(found, field) for field in fields), spelt, not column["nullable"])


def reflect(connection: sa.Connection, table: str) -> Declaration:
    """From the database itself. Indexes on expressions, or on some rows only, are passed over."""
    inspector, dialect = sa.inspect(connection), connection.dialect
    with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):
        columns, foreign = inspector.get_columns(table), inspector.get_foreign_keys(table)
        indexes = inspector.get_indexes(table, include_auto_indexes=True)
    if dialect.name == "sqlite":  # It takes any words as a type, and SQLAlchemy keeps only their sense.
        query = sa.text("SELECT name, type FROM pragma_table_xinfo(:table)")
        spelt = {row.name: row.type for row in connection.execute(query, {"table": table})}
    else:
        spelt = {c["name"]: "TEXT" if c["type"]._isnull else c["type"].compile(dialect) for c in columns}
    key, plain = tuple(inspector.get_pk_constraint(table)["constrained_columns"]), []
    for index in indexes:
        partial = any(name.endswith("_where") for name in index.get("dialect_options", ()))
        if all(index["column_names"]) and not partial:
            implied = "duplicates_constraint" in index or str(index["name"]).startswith("sqlite_autoindex")
            plain.append(("" if implied else str(index["name"]), tuple(index["column_names"]), bool(index["unique"])))
    return Declaration(
        {column["name"]: _type(column, spelt[column["name"]]) for column in columns},
        key,
        tuple(names for name, names, _ in plain if not name and names != key),
        tuple(
            Reference(
                tuple(each["constrained_columns"]),
                each["referred_table"],
                tuple(each["referred_columns"]),
                *map(each.get("options", {}).get, ("ondelete", "onupdate")),
            )
            for each in foreign
        ),
        tuple(check["sqltext"] for check in inspector.get_check_constraints(table)),
        tuple(index for index in plain if index[0]),
        dialect.name,
    )


def rows_of(frame: pd.DataFrame, dialect: str) -> Iterator[tuple[Any, ...]]:
    """As values that a driver takes. SQLite has dates as ISO text."""

    def cells(column: pd.Series) -> list[Any]:
        values = column.astype(object).where(column.notna(), None).tolist()
        first = next((value for value in values if value is not None), None)
        as_text = isinstance(first, datetime.timedelta) or (dialect == "sqlite" and isinstance(first, datetime.date))
        return [None if value is None else str(value) for value in values] if as_text else values

    return zip(*(cells(column) for _, column in frame.items()), strict=True)


def _quoted(name: Any) -> str:
    return '"' + str(name).replace('"', '""') + '"'


def breaking(frame: pd.DataFrame, check: str) -> Bool[np.ndarray, " row"] | None:
    """The rows that break a check, tried in a scratch database in memory; None if SQLite cannot evaluate it."""
    used = frame[[name for name in frame if str(name).casefold() in check.casefold()]]
    # Without PostgreSQL's casts, its comparisons are SQLite's too.
    condition = re.sub(r"::(double precision|character varying|timestamp with\w* time zone|\w+)", "", check)
    with contextlib.closing(sqlite3.connect(":memory:")) as scratch, contextlib.suppress(sqlite3.Error):
        scratch.execute(f"CREATE TABLE t ({', '.join(map(_quoted, used))})")
        scratch.executemany(f"INSERT INTO t VALUES ({', '.join('?' * used.shape[1])})", rows_of(used, "sqlite"))
        return np.array([bool(x) for (x,) in scratch.execute(f"SELECT NOT ({condition}) FROM t ORDER BY rowid")], bool)
    return None


class _Spelt(sa.types.UserDefinedType):
    cache_ok = True

    def __init__(self, text: str) -> None:
        self.text = text

    def get_col_spec(self, **_: Any) -> str:
        return self.text


def _sql_type(declared: Type, values: pd.Series, dialect: str) -> Any:
    """The declared type, widened if made-up ids do not fit it. In SQLite everything fits."""
    kind, sizes, known = declared.kind, declared.sizes, values.dropna()
    if dialect == "sqlite":
        spelt = _KINDS[kind]().compile() if declared.spelt is None else declared.spelt
        return _Spelt(re.findall(r"^\w*(?: \w+)*(?: ?\(\d+(?:, ?\d+)?\))?", spelt)[0])
    if kind == "String" and sizes[0] and known.astype(str).str.len().gt(sizes[0]).any():
        return sa.Text()
    if values.dtype.kind in "iuf":
        top = np.abs(known.to_numpy(float)).max(initial=0)
        if kind in _WHOLE_BITS and top >= 2 ** _WHOLE_BITS[kind]:
            return sa.BigInteger()
        if kind == "Numeric" and sizes[0] and top >= 10 ** (sizes[0] - (sizes[1] or 0)):
            return sa.Numeric()
    return sa.Uuid(as_uuid=False) if kind == "Uuid" else _KINDS[kind](*sizes)


def _checks(name: str, declared: Declaration, frame: pd.DataFrame, dialect: str) -> Iterator[sa.CheckConstraint]:
    for check in declared.checks:
        broken = breaking(frame, check)
        readable = dialect == declared.dialect or (broken is not None and "::" not in check)
        if readable and ";" not in check and (broken is None or not broken.any()):
            yield sa.CheckConstraint(sa.text(check.replace(":", r"\:")))
        else:
            warnings.warn(f"the samples of {name} are written without the check {check}", stacklevel=2)


def tables_for(
    declared: Mapping[str, Declaration], frames: Mapping[str, pd.DataFrame], dialect: str
) -> dict[str, sa.Table]:
    """Tables that take `frames`, with the constraints whose columns are all there."""
    metadata, tables = sa.MetaData(), dict[str, sa.Table]()

    def columns(table: str, names: Names) -> list[Any]:
        present = list(frames.get(table, ()))
        return [tables[table].c[f"c{present.index(name)}"] for name in names] if set(names) <= set(present) else []

    for name, frame in frames.items():
        own = declared[name]
        made = [
            sa.Column(
                str(column),
                _sql_type(own.types[column], values, dialect),
                key=f"c{i}",
                nullable=not own.types[column].required,
                autoincrement=False,
            )
            for i, (column, values) in enumerate(frame.items())
        ]
        tables[name] = table = sa.Table(name, metadata, *made, *_checks(name, own, frame, dialect))
        for kind, names in ((sa.PrimaryKeyConstraint, own.key), *((sa.UniqueConstraint, x) for x in own.uniques)):
            if found := columns(name, names):
                table.append_constraint(kind(*found))
        for title, names, unique in own.indexes:
            if found := columns(name, names):
                sa.Index(title, *found, unique=unique)
    for name, table in tables.items():
        for names, target, keys, *actions in declared[name].references:
            if (ours := columns(name, names)) and (theirs := columns(target, keys)):
                delete, update = (x if re.fullmatch(_ACTION, x or "") else None for x in actions)
                table.append_constraint(sa.ForeignKeyConstraint(ours, theirs, ondelete=delete, onupdate=update))
    return tables
