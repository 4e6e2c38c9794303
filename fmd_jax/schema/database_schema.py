"""The schema of a whole database: its links, what each column is, and each table under its parent."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from fmd_jax import config as configs
from fmd_jax.data import declarations, frames, names
from fmd_jax.data.declarations import Declaration, Reference
from fmd_jax.errors import InputError, listing
from fmd_jax.schema import (
    clock,
    database_files,
    dates,
    description,
    families,
    link_finding,
    links,
    relatives,
    rule_text,
    rules,
    step_finding,
    table_schema,
    walk,
)
from fmd_jax.schema import grid as grids
from fmd_jax.schema.database_files import Source
from fmd_jax.schema.description import Column, Schema
from fmd_jax.schema.links import Frames, Link
from fmd_jax.schema.relatives import Relatives
from fmd_jax.schema.steps import Step

Columns = dict[str, dict[Any, Column]]


class Described(NamedTuple):
    """The `source` without what is ignored and with every table declared, and `families` for those with a model."""

    source: Source
    real: Relatives
    links: list[Link]
    families: dict[str, table_schema.Described]

    @property
    def schema(self) -> Schema:
        """As users see it."""
        return self.real.schema


def _columns(source: Source, given: Schema, data: ConfigDict) -> tuple[Columns, dict[str, pd.DataFrame]]:
    """What the user says of each column, and the tables without those that are ignored. A whole table may be."""
    given.tables = {links.find_table(source.tables, x, "in the schema"): own for x, own in given.tables.items()}
    plain = {name: frames.unindexed(x) for name, x in source.tables.items()}
    columns = {name: description.columns_for(given, name, list(x), f"the table {name}") for name, x in plain.items()}
    ignored = names.split(data.ignore)
    whole = {name: found[0] for name in ignored if (found := names.matching(columns, name))}
    table_schema.declare(columns, ConfigDict(data.to_dict() | {"ignore": [x for x in ignored if x not in whole]}))
    tables = {}
    for table, own in columns.items():
        for column in own.values():
            column.role = "ignore" if column.role == "ignore" or table in whole.values() else "attribute"
        if unused := [name for name, column in own.items() if column.role == "ignore"]:
            plain[table] = plain[table].drop(columns=unused)
        if len(plain[table].columns):
            tables[table] = frames.checked(plain[table], f"the table {table}")
    return columns, tables


def _link_of(tables: Frames, table: str, reference: Reference) -> Link | None:
    """None if it speaks of what is missing or ignored."""
    try:
        ours = links.matched(tables, table, reference.columns, "")
        return Link(*ours, *links.matched(tables, reference.target, reference.keys, ""))
    except InputError:
        return None


def _links(source: Source, given: Schema, added: list[str], data: ConfigDict, kept: list[str]) -> list[Link]:
    """Those of the schema or, if it has no list, the declared and the found ones; with the user's changes."""
    tables = source.tables
    known = [links.parse(line, tables) for line in (*(given.links or ()), *added, *rule_text.lines(data.links))]
    dropped = [links.parse(line, tables) for line in rule_text.lines(data.without_links)]
    if given.links is None:
        declared = (_link_of(tables, table, x) for table, own in source.declared.items() for x in own.references)
        known += filter(None, declared)
        known += link_finding.find(tables, known + dropped, kept)
    return [link for link in dict.fromkeys(known) if link not in dropped]


def _declaration(source: Source, table: str, found: list[Link]) -> Declaration:
    """The source's own, without dropped links, or else one of the table's types, keys and exact links."""
    tables, own = source.tables, [link for link in found if link.table == table]
    if declared := source.declared.get(table):
        pairs = ((_link_of(tables, table, each), each) for each in declared.references)
        return declared._replace(references=tuple(Reference(*x[1:], *each[3:]) for x, each in pairs if x and x in own))
    exact = [link for link in found if not links.repeats(tables[link.target], link.keys).any()]
    keys = list(dict.fromkeys(link.keys for link in exact if link.target == table))
    types = {name: declarations.type_of(values) for name, values in tables[table].items()}
    for link in own:  # Whole numbers with gaps may have become floats.
        types |= {
            x: declarations.type_of(tables[link.target][key]) for x, key in zip(link.columns, link.keys, strict=True)
        }
    references = tuple(Reference(*link[1:]) for link in own if link in exact)
    return Declaration(types, keys[0] if keys else (), tuple(keys[1:]), references)


def _mark_keys(step: Step, frame: pd.DataFrame, columns: dict[Any, Column], data: ConfigDict) -> None:
    """A key of one column gets new ids, unless it is a date. In a root, so does part of a composite one."""
    for unique in step.uniques:
        own = [name for name in unique if columns[name].role != "link"]
        if len(unique) == 1 and own and not dates.looks_dated(frame[own[0]]):
            columns[own[0]].role, columns[own[0]].type = "key", "id"
        elif len(unique) > 1 and own and not step.place.parent:
            kinds = table_schema.key_types(frame[own], data.min_parents) if len(own) == len(unique) else ["id"]
            for name, kind in zip(own[-len(kinds) :], kinds, strict=True):
                columns[name].role, columns[name].type = "key", kind


def _describe_columns(real: Relatives, columns: Columns, data: ConfigDict, source: Source) -> None:
    for table, step in real.steps.items():
        people, first = real.people(table), next(c for c in columns[table].values() if c.role != "ignore")
        if 0 < len(np.unique(people)) < data.min_parents:
            first.question = (
                f"its table has rows of {len(np.unique(people))} of {real.line(table)[-1]}, and nothing is learnt from "
                f"fewer than {data.min_parents}; leave the table out with config.data.ignore"
            )
        elif step.rows:
            _mark_keys(step, real.frames[table], columns[table], data)
            table_schema.attributes(real.frames[table], people, columns[table], data, source.formats.get(table))
        for column in columns[table].values() if table != real.schema.people and not step.place.parent else ():
            column.question += f". If {table} is a public list, name it in config.data.keep" * bool(column.question)
    real.schema.tables = {table: list(own.values()) for table, own in columns.items()}
    table_schema.mark_references(
        [(real.frames[t][c.name], c) for t in real.steps for c in columns[t].values() if c.role in ("key", "attribute")]
    )


def _times(given: Schema, data: ConfigDict, times: Mapping[str, Any], tables: Frames) -> dict[str, Any]:
    """The time, or None, of each table for which the user says."""
    listed = {table: next(iter(given.with_role(table, "time")), None) for table in given.tables if table in tables}
    pairs = [item.partition(":")[::2] for item in names.split(data.times)]
    found = {table: name for table, name in listed.items() if all(c.role for c in given.tables[table]) or name}
    for table, name in (*pairs, *times.items()):
        table, named = links.matched(tables, table, [] if name in (None, "") else [name], "among the times")
        found[table] = next(iter(named), None)
    return found


def _set_time(real: Relatives, table: str, times: dict[str, Any], data: ConfigDict) -> None:
    columns = real.schema.tables[table]
    time = times[table] if table in times else step_finding.time_of(real, table)
    # A time that comes with the key is the parent's.
    for i in (i for i, column in enumerate(columns) if column.name == time and column.role != "link"):
        given = dataclasses.replace(columns[i], role="time", note="", question="")
        given.type = given.type if given.type in ("date", "number") else ""
        fitted, _ = clock.fit(real.frames[table][time], f"the time column '{table}.{time}'", data.date_order, given)
        columns[i], real.steps[table] = fitted.described(given), real.steps[table]._replace(time=time)


def _rule_lines(lines: list[str], tables: list[str]) -> dict[str, list[str]]:
    """Each table's own, from lines such as "loan: amount = duration * payments"."""
    found: dict[str, list[str]] = {table: [] for table in tables}
    for line in lines:
        homes = [table for table in tables if line.startswith(f"{table}:")]
        if not homes and line != "all":
            raise InputError(f"the rule {line!r} must begin with one of {listing(f'{table}:' for table in tables)}")
        for table in homes or tables:
            found[table].append(line.removeprefix(f"{table}:").strip())
    return found


def _is_own(rule: rules.Rule, step: Step) -> bool:
    """A rule among given facts alone is another table's, and a row's place bounds nothing."""
    columns = set(rules.columns_of(rule))
    idle = isinstance(rule, rules.Order | rules.Unique) and families.PLACE in columns
    return bool(columns - set(map(str, step.context))) and not idle


def _families(real: Relatives, given: Schema, data: ConfigDict) -> dict[str, table_schema.Described]:
    """With their rules, which also go into the schema."""
    tables, found, real.schema.rules = families.modelled(real.steps), {}, []
    listed, added, dropped = (
        _rule_lines(x, tables) for x in (given.rules or [], *map(rule_text.lines, (data.rules, data.without_rules)))
    )
    for table in tables:
        linked, schema = families.family(real, table)
        changes = {"data.rules": ";".join(added[table]), "data.without_rules": ";".join(dropped[table])}
        own = configs.override(configs.tables(), changes).data
        schema = rule_text.settle(linked, schema, None if given.rules is None else listed[table], own)
        grid = grids.of_tables(linked, schema)
        schema.rules = [x for x in schema.rules or () if _is_own(rule_text.parse(x, grid), real.steps[table])]
        found[table] = table_schema.Described(linked, schema, given=not families.root_of(real.steps, table))
        real.schema.rules += [f"{table}: {line}" for line in schema.rules or ()]
    return found


def _steps(source: Source, places: list[walk.Place], found: list[Link]) -> dict[str, Step]:
    steps, drawn = {}, [link for link in found if any(place.table == link.target for place in places)]
    for place in places:
        table, frame = place.table, source.tables[place.table]
        children = [other.table for other in places if other.parent == table and not other.is_reversed]
        declared = source.declared[table].distinct if table in source.declared else []
        steps[table] = Step(
            place,
            len(frame),
            tuple((name, str(values.dtype)) for name, values in frame.items()),
            step_finding.uniques_of(table, source.tables, declared, drawn),
            first_child="" if place.parent else max(children, key=lambda x: len(source.tables[x]), default=""),
            counted=tuple(link for other in places for link in other.others if link.target == table),
        )
    return steps


def from_user(
    content: Any,
    data: ConfigDict,
    schema: description.SchemaLike = None,
    added: Sequence[str] | str = (),
    times: Mapping[str, Any] | None = None,
    keep: Sequence[str] | str = (),
) -> Described:
    """Read a database, and infer all that the arguments, the `data` fields and `schema` leave open."""
    given = description.given(schema or data.schema, "database")
    source = database_files.read(content, data, given)
    columns, tables = _columns(source, given, data)
    source = source._replace(tables=tables)
    listed = (*given.keep, *names.split(keep), *names.split(data.keep))
    kept = list(dict.fromkeys(links.find_table(tables, name, "to keep") for name in listed))
    found = _links(source, given, rule_text.lines(added) if isinstance(added, str) else list(added), data, kept)
    rows = {link: link.rows(tables) for link in found}
    for link in (link for link in found if link.table not in kept):
        links.check(link, rows[link], tables)
    named = data.people or given.people
    places, people = walk.plan(tables, rows, kept, named and links.find_table(set(tables) - set(kept), named, "people"))
    for link in (link for link in found if (rows[link] >= 0).any()):
        owns = any(link == place.owner for place in places)
        for name in link.columns:
            column = columns[link.table][name]
            column.role, column.type = "link", ""
            column.note = f"drawn with {link.target}" if owns else column.note or f"chosen among {link.target}"
    result = Schema("database", {}, links=list(map(str, found)), people=people, keep=kept)
    real = relatives.joined(result, _steps(source, places, found), tables)
    total = sum(map(len, tables.values()))
    strays = total - sum(map(len, real.frames.values()))
    result.size = f"{len(tables)} tables with {total:,} rows" + f", less {strays:,} that match no parent" * bool(strays)
    _describe_columns(real, columns, data, source)
    stated, filled = _times(given, data, times or {}, tables), [t for t, step in real.steps.items() if step.rows]
    for table in (table for table in filled if table in real.parents):
        _set_time(real, table, stated, data)
    source = source._replace(declared={t: _declaration(source, t, found) for t in tables})
    if result.has_questions:
        return Described(source, real, found, {})
    for table in filled:
        step = real.steps[table]
        if step.time is None and step.place.parent:
            real.steps[table] = step = step._replace(sorting=step_finding.sorting_of(real, table, data.min_parents))
        choices = tuple(step_finding.choice_of(real, link, data.min_parents) for link in step.place.others)
        context = () if families.root_of(real.steps, table) else step_finding.context_of(real, table, data)
        real.steps[table] = step._replace(choices=choices, context=context)
    return Described(source, real, found, _families(real, given, data))


def tables_like(real: Described, content: Any, data: ConfigDict) -> dict[str, pd.DataFrame]:
    """Another database with the `real` one's tables and columns. It may leave out the kept tables."""
    other = database_files.read(content, data, real.schema).tables
    found = {table: real.source.tables[table] for table in real.schema.keep}
    for table, step in real.real.steps.items():
        frame = other[links.find_table(other, table, "as in the real data")]
        own = {names.find_column(frame, x, f"the table {table}", "as in the real data"): x for x, _ in step.columns}
        found[table] = frames.checked(frame[list(own)].rename(columns=own), f"the table {table}")
    return found
