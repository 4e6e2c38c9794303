"""The schema of a parent table and its child rows: what each column is, and what must be asked."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from fmd_jax import files
from fmd_jax.data import frames, names, table_files
from fmd_jax.data.text_files import Format
from fmd_jax.errors import InputError, listing
from fmd_jax.schema import amounts, clock, dates, description, identifiers, rarity, relational, rule_text, typed_tables
from fmd_jax.schema.description import Column, Schema
from fmd_jax.schema.relational import Linked

# This many values that no two parents share are no list of categories.
MANY_VALUES = 20
LEAST_KEPT_SHARE = 0.35
_NUMBER_OBJECTS = ("integer", "floating", "mixed-integer-float", "decimal")
_REMEDIES = "name it in config.data.public if it is no secret, else in .ignore, or in .types as NAME:id"


class Described(NamedTuple):
    """Linked tables without their ignored columns, and their schema.

    `format` is that of the child's file, and `frames` says what library each came in. The parents are
    always `given` if another model draws them.
    """

    tables: Linked
    schema: Schema
    format: Format | None = None
    frames: tuple[Any, Any] = (None, None)
    given: bool = False


def declared_types(text: str) -> dict[str, str]:
    """From "zip:category,born:date" to a type for each name."""
    pairs = {name.strip(): kind.strip() for name, _, kind in (item.rpartition(":") for item in names.split(text))}
    if "" in pairs or not set(pairs.values()) <= set(description.TYPES):
        raise InputError(
            f"config.data.types must read column:type,column:type with types among {listing(description.TYPES)}, "
            f"not {text!r}"
        )
    return pairs


def _key_and_time(data: ConfigDict, given: Schema, key: relational.Key = "", time: Any = "") -> tuple[Any, Any]:
    below = given.with_role("child", "key")
    listed = relational.joined_key(given.with_role("parent", "key") or below, below)
    return key or data.key or listed, next(
        (x for x in (time, data.time, *given.with_role("child", "time")) if x != ""), ""
    )


def read(
    path: files.PathLike, table: str, data: ConfigDict, given: Schema, key: relational.Key = ""
) -> tuple[pd.DataFrame, Format]:
    """The "parent" or "child" table in a file. Columns that are declared to be no numbers stay text."""
    types = {column.name: column.type for column in given.tables.get(table, []) if column.role != "key"}
    text = [name for name, kind in (types | declared_types(data.types)).items() if kind in ("category", "id")]
    keys = [pair[table == "child"] for pair in relational.key_pairs(_key_and_time(data, given, key)[0])]
    return typed_tables.read(path, keys, text, data.decimal)


def _as_date(values: pd.Series, column: Column, data: ConfigDict) -> Column | None:
    place, some = "its text", values[clock.is_filled(values)]
    if not column.type and values.dtype.kind in "iuf" and some.iloc[:5000].nunique() < 3:
        return None
    if not column.type and not dates.read(some, place, data.date_order):
        return None
    return clock.fit(some, place, data.date_order, column)[0].described(column)


def _as_amount(values: pd.Series, column: Column, data: ConfigDict, form: Format | None) -> Column | None:
    """Text that is all numbers. Bare whole ones may be codes, so they must be many and of several lengths."""
    if values.dtype.kind in "iuf" or (values.dtype == object and pd.api.types.infer_dtype(values) in _NUMBER_OBJECTS):
        return dataclasses.replace(column, type="number")
    distinct = pd.Series(values.dropna().unique()).astype("string")
    if not column.type:
        share, bare = amounts.share(distinct.iloc[:5000]), distinct.str.fullmatch(r"[\d ]+").all()
        if bare and (identifiers.sounds_identifying(column.name) or distinct.str.len().nunique() == 1):
            return None
        if share < 0.7 or (len(distinct) < 10 and (bare or share < 1)):
            return None
        if len(distinct) < MANY_VALUES and len(amounts.units(distinct)) > 1:
            return None
    spelling = amounts.spelling_of(values, "it", data.decimal, form)
    return dataclasses.replace(
        column, type="number", unit=column.unit or spelling.unit, spelling=column.spelling or spelling.pattern
    )


def _as_label(values: pd.Series, owner: np.ndarray, column: Column, least: int) -> Column:
    codes, distinct = pd.factorize(values)
    rare = rarity.holders(codes, owner, len(distinct)) < least
    named = identifiers.sounds_identifying(column.name)
    if named and not column.type and values.dtype.kind == "O" and rare[codes[codes >= 0]].mean() > 0.5:
        return dataclasses.replace(column, type="id")
    if not (rare.any() and rare.all()):
        return dataclasses.replace(column, type="category", note=f"{rare.sum():,} rare withheld" if rare.any() else "")
    evident = (
        named or len(distinct) >= MANY_VALUES or identifiers.look_like(list(map(names.as_text, distinct.tolist())))
    )
    if evident and not column.type:
        return dataclasses.replace(column, type="id")
    return dataclasses.replace(column, question=f"no value is shared by {least} parents; {_REMEDIES}")


def as_numbers(
    values: pd.Series, column: Column, date_order: str, place: str = ""
) -> tuple[np.ndarray, clock.Clock | None]:
    """A number column as floats, or a date column as ticks with its clock; NaN for gaps."""
    place = place or f"column {column.name!r}"
    if column.type == "number":
        return amounts.read(values, place, amounts.described(column)), None
    ticks, filled = np.full(len(values), np.nan), clock.is_filled(values)
    fitted, ticks[filled] = clock.fit(values[filled], place, date_order, column)
    return ticks, fitted


def attribute(
    values: pd.Series, owner: np.ndarray, column: Column, data: ConfigDict, form: Format | None = None
) -> Column:
    """The first type that fits, of date, number, and category or id."""
    least, found = 1 if column.public else data.min_parents, None
    if column.type == "id":
        return column
    if not clock.is_filled(values).any():
        return dataclasses.replace(column, type="number" if values.dtype.kind in "iuf" else "category")
    labels = (
        values.dtype.kind == "b" or isinstance(values.dtype, pd.CategoricalDtype) or identifiers.are_numbers(values)
    )
    if column.type == "date" or not (column.type or labels):
        found = _as_date(values, column, data)
    if not found and (column.type == "number" or not (column.type or labels)):
        found = _as_amount(values, column, data, form)
    if not found:
        return _as_label(values, owner, column, least)
    numbers, _ = as_numbers(values, found, data.date_order, "it")
    known = ~np.isnan(numbers)
    if least > 1 and rarity.kept_share(numbers[known], owner[known], least) < LEAST_KEPT_SHARE:
        found.question = f"most of its range is reached by fewer than {least} parents; {_REMEDIES}"
    return found


def attributes(
    frame: pd.DataFrame, owner: np.ndarray, columns: dict[Any, Column], data: ConfigDict, form: Format | None
) -> None:
    """Describe the `columns` that are attributes, in a file of `form`. What cannot be read becomes a question."""
    for name, column in columns.items():
        if column.role == "attribute":
            try:
                columns[name] = attribute(frame[name], owner, column, data, form)
            except InputError as error:
                column.question = f"{error}. If it holds labels, name it in config.data.types as NAME:category"


def private_texts(columns: Iterable[tuple[pd.Series, Column]]) -> set[str]:
    """The names and ids that no other column may give away. Very short ones would match by chance."""
    found: set[str] = set()
    for values, column in columns:
        if column.type == "id" and values.dtype.kind == "O":
            found.update(text for text in map(str, values.dropna().unique().tolist()) if len(text) > 3)
    return found


def with_values(tables: Linked, schema: Schema) -> Iterator[tuple[pd.Series, Column]]:
    """The columns that are not ignored."""
    for table, columns in schema.tables.items():
        frame = tables.parent if table == "parent" else tables.child
        yield from ((frame[column.name], column) for column in columns if column.role != "ignore")


def mark_references(columns: list[tuple[pd.Series, Column]]) -> None:
    """A category of other rows' names or ids, such as a manager, is an id too."""
    private = private_texts(columns)
    for values, column in columns:
        if private and column.role == "attribute" and column.type in ("", "category") and not column.public:
            named = [str(value) in private for value in values.dropna().unique().tolist()]
            if 2 * sum(named) > len(named):
                column.type, column.note, column.question = "id", "repeats the values of an id", ""


def key_types(keys: pd.DataFrame, least: int) -> list[str]:
    """Of a key's columns, those whose values many parents share are kept as categories; the others are renewed.

    If that is none of them, the first is, as the shop of a shop and a till.
    """
    variety = keys.nunique()
    renewed = [identifiers.sounds_identifying(name) or count * least > len(keys) for name, count in variety.items()]
    renewed[int(np.argmax(variety >= min(least, variety.max())))] |= not any(renewed)
    return ["id" if new else "category" for new in renewed]


def declare(tables: dict[str, dict[Any, Column]], data: ConfigDict) -> None:
    """Apply the config's fields. A name means that column of any table, and "table.name" that of one."""
    changes: list[tuple[str, str, str, Any]] = [
        (name, "types", "type", kind) for name, kind in declared_types(data.types).items()
    ]
    changes += [(name, "public", "public", True) for name in names.split(data.public)]
    changes += [(name, "ignore", "role", "ignore") for name in names.split(data.ignore)]
    columns = [(table, column) for table, own in tables.items() for column in own.values()]
    for name, setting, field, value in changes:
        found = [c for table, c in columns if names.plain(name) in map(names.plain, (c.name, f"{table}.{c.name}"))]
        if not found:
            names.find_column(dict.fromkeys(c.name for _, c in columns), name, "the data", f"config.data.{setting}")
        for column in found:
            setattr(column, field, value)


def describe(
    parent: Any,
    child: Any,
    data: ConfigDict,
    given: Schema,
    key: relational.Key = "",
    time: Any = "",
    forms: tuple[Format | None, Format | None] = (None, None),
) -> Described:
    """Link the tables and infer all that `given` and the `data` fields leave open. Doubts become questions."""
    both = {"parent": parent, "child": child} if parent is not None else {"child": child}
    both = {table: frames.checked(frame, f"the {table} table") for table, frame in both.items()}
    columns = {
        table: description.columns_for(given, table, list(frame), f"the {table} table") for table, frame in both.items()
    }
    declare(columns, data)
    key, time = _key_and_time(data, given, key, time)
    timing = next((columns["child"][name] for name in names.matching(both["child"], time)), None)
    tables = relational.link(both.get("parent"), both["child"], key, time, data.date_order, time_column=timing)
    for column in (column for table in columns.values() for column in table.values()):
        column.role = "ignore" if column.role == "ignore" else "attribute"
    for table, keys in (("parent", tables.parent_key), ("child", tables.child_key)):
        for name, kind in (
            zip(keys, key_types(tables.parent[list(tables.parent_key)], data.min_parents), strict=True)
            if table in columns
            else ()
        ):
            columns[table][name] = dataclasses.replace(columns[table][name], role="key", type=kind)
    columns["child"][tables.time] = tables.clock.described(
        dataclasses.replace(columns["child"][tables.time], role="time")
    )
    if len(tables.parent) < data.min_parents:
        columns["child"][tables.child_key[0]].question = (
            f"it has {len(tables.parent)} value(s), and nothing is learnt from fewer than {data.min_parents} parents; "
            "if the data is no secret, set config.data.min_parents=1"
        )
        data = ConfigDict({**data.to_dict(), "min_parents": 1})
    attributes(tables.parent, np.arange(len(tables.parent)), columns.get("parent", {}), data, forms[0])
    attributes(*tables.all_rows(), columns["child"], data, forms[1])
    size = f"{len(tables.parent):,} parents with {len(tables.child):,} rows"
    size += f", and {len(tables.keyless):,} rows without a key" if len(tables.keyless) else ""
    schema = Schema("tables", {table: list(found.values()) for table, found in columns.items()}, size=size)
    mark_references(list(with_values(tables, schema)))
    above, below = (schema.with_role(table, "ignore") for table in ("parent", "child"))
    kept = tables._replace(
        parent=tables.parent.drop(columns=above),
        child=tables.child.drop(columns=below),
        keyless=tables.keyless.drop(columns=below),
    )
    return Described(kept, schema)


def from_user(
    parent: Any,
    child: Any,
    data: ConfigDict,
    schema: description.SchemaLike = None,
    key: relational.Key = "",
    time: Any = "",
    with_rules: bool = True,
) -> Described:
    """`describe` for frames or files, and the rules. One table alone is a flat child table."""
    given, above, form = description.given(schema or data.schema, "tables"), None, None
    parent, child = (None, parent) if child is None else (parent, child)
    kinds = frames.kind_of(child if parent is None else parent), frames.kind_of(child)
    if isinstance(parent, str | os.PathLike):
        parent, above = read(parent, "parent", data, given, key)
    if isinstance(child, str | os.PathLike):
        child, form = read(child, "child", data, given, key)
    tables, found, *_ = describe(parent, child, data, given, key, time, (above, form))
    if with_rules and not found.has_questions:
        found = rule_text.settle(tables, found, given.rules, data)
    return Described(tables, found, form, kinds)


def pair(given: Any) -> tuple[Any, Any]:
    """The parent, or None, and the child of a pair, of a folder with files of those names, or of one flat table."""
    if isinstance(given, tuple | list):
        return given[0], given[1]
    if not isinstance(given, str | os.PathLike) or not (folder := Path(given).expanduser()).is_dir():
        return None, given
    parent, child = (
        min(folder.glob(f"{name}.*"), key=lambda path: (path.name != f"{name}.csv", path.name), default=None)
        for name in ("parent", "child")
    )
    if child is None and not table_files.is_parquet(folder):
        raise InputError(f"{given} has no file named child, such as child.csv")
    return parent, child or folder


def read_pair(given: Any, data: ConfigDict, schema: Schema) -> list[Any]:
    """The frames of a `pair`. Columns that are text in `schema` stay text, even if a file shows only numbers."""
    parts = zip(pair(given), ("parent", "child"), strict=True)
    return [
        read(part, table, data, schema)[0] if isinstance(part, str | os.PathLike) else part for part, table in parts
    ]


def linked_like(real: Described, given: Any, data: ConfigDict) -> Linked:
    """Other tables with the columns of the `real` ones, linked on a clock of their own."""
    (parent, child), time = read_pair(given, data, real.schema), real.schema[f"child.{real.tables.time}"]
    order = dates.order_of(time.spelling)
    return relational.link(
        parent, child, real.tables.key, time.name, order, time_column=Column(time.name, type=time.type)
    )
