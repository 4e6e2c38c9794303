"""The `Encoding` of linked tables, from their schema."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from fmd_jax.errors import InputError, listing
from fmd_jax.schema import description, rarity, relational, rule_text, rules, table_schema
from fmd_jax.schema import grid as grids
from fmd_jax.schema.grid import Grid, Index
from fmd_jax.schema.relational import Linked
from fmd_jax.tables import calendar, categorical, columns, price_lists, roundness
from fmd_jax.tables import encoding as encodings
from fmd_jax.tables import timeline as timelines
from fmd_jax.tables.categorical import Categorical
from fmd_jax.tables.columns import Column, Options
from fmd_jax.tables.encoding import Cells, Encoding, Groups
from fmd_jax.tables.numeric import Numeric

MOST_GROUP_SIZES = 200


def _fit_columns(
    frame: pd.DataFrame, owner: Index, schema: description.Schema, table: str, options: Options, dates: Cells
) -> list[Column]:
    """With their hidden ones. A date may count from any of `dates`, to which it is then added."""
    described, found = {column.name: column for column in schema.tables.get(table, schema.tables["child"])}, []
    for name, values in frame.items():
        column = columns.fit(values, owner, described[name], options, dates)
        column = dataclasses.replace(column, alias=grids.name_of(schema, table, name))
        if column.clock:
            dates[column.place] = column.read(values, "")
        elif isinstance(column.codec, Numeric) and column.varies_freely and options.ranks:
            numbers = column.read(values, "")
            if steps := roundness.steps_of(numbers[~np.isin(numbers, column.codec.mass_values)], column.codec.step):
                found.append(Column(f"roundness of {column.place}", "", Categorical(steps), roundness_of=column.place))
        zones = columns.zone_columns(values, owner, column.clock, options.min_parents)
        found += [column, *(dataclasses.replace(zone, alias=f"zone of {column.place}") for zone in zones)]
    return found


def _without_rare_keys(rule: rules.Lookup, grid: Grid, least: int, made_up: int) -> rules.Lookup:
    keys, values = np.array(rule.keys), np.array(rule.values)
    codes = pd.Index(keys).get_indexer(grid.as_keys(rule.source, rule.table))
    kept = rarity.holders(codes, grid.holders(rule.table), len(keys)) >= least
    if grid.fields[rule.source].kind == "label":
        kept &= (keys >= 0) & (keys != made_up)
    if grid.fields[rule.target].kind == "label":
        kept &= values >= 0
    return dataclasses.replace(rule, keys=tuple(keys[kept].tolist()), values=tuple(values[kept].tolist()))


def _fit_rules(encoding: Encoding, grid: Grid, schema: description.Schema, least: int) -> tuple[rules.Rule, ...]:
    """The schema's rules in this encoding's codes, but for those that the clock alone keeps."""
    drawn, found = {c.place: c for c in (*encoding.parent, *encoding.lifted, *encoding.child)}, []
    public = {grids.name_of(schema, table, c.name) for table, own in schema.tables.items() for c in own if c.public}
    for rule in (rule_text.parse(line, grid) for line in schema.rules or ()):
        if isinstance(rule, rules.Lookup):
            codec = drawn[rule.source].codec if rule.source in drawn else None
            made_up = len(codec.values) if isinstance(codec, Categorical) else -1
            rule = _without_rare_keys(rule, grid, 1 if {rule.source, rule.target} <= public else least, made_up)
        if getattr(rule, "keys", True) and set(rules.results([rule]) or rules.columns_of(rule)) & set(drawn):
            found.append(rule)
    return tuple(found)


def _with_price_lists(child: list[Column], grid: Grid, spared: set[str], options: Options) -> tuple[Column, ...]:
    """A number may depend on the time, and on the first few columns before it."""
    slots, time = encodings.slots_of(tuple(child), grid, "child"), grid.below[grid.time]
    periods = tuple(
        np.unique(np.quantile(time, np.arange(1, price_lists.PERIODS) / price_lists.PERIODS).round()).tolist()
    )
    candidates, found = {grid.time: np.searchsorted(periods, time)}, []
    for column in child:
        if isinstance(column.codec, Numeric) and column.varies_freely and not column.clock:
            data = column.codec, grid.below[column.place], grid.holders("child"), options.min_parents
            chosen = () if column.place in spared else price_lists.choose(*data, candidates)
            chosen = chosen or (price_lists.FIRST_ROW,) * price_lists.first_rows_differ(*data, grid.starts)
            column = dataclasses.replace(column, depends_on=chosen, periods=periods * (grid.time in chosen))
            if (context := encodings.context_of(column, grid, slots)) is not None:
                column = dataclasses.replace(column, codec=price_lists.fitted(*data, context, options.rng))
        if column.radices and not column.depends_on and len(candidates) < price_lists.MOST_CANDIDATES:
            candidates[column.place] = slots[column.place].codes[0].clip(0)
        found.append(column)
    return tuple(found)


def _groups(tables: Linked, renewed: list[Any], lifted: pd.DataFrame, least: int) -> Groups | None:
    """A group is named by the ids of a composite key, but for the last if there is nothing else."""
    members = tuple(name for name in tables.parent_key if name not in renewed)
    if not (named := renewed if members else renewed[:-1]):
        return None
    (group,) = relational.key_codes([tables.parent[named]])
    sizes = np.sort(np.bincount(group))
    if sizes[-1] == 1:
        return None
    places = np.linspace(0, len(sizes) - 1, min(len(sizes), MOST_GROUP_SIZES)).round().astype(int)
    blurred = rarity.blurred(sizes * 1.0, np.arange(len(sizes)), places, least)
    steady = (frame.groupby(group).nunique(dropna=False).max() == 1 for frame in (tables.parent, lifted))
    shared = dict.fromkeys(name for part in steady for name in part.index[part] if name not in members)
    return Groups(tuple(np.rint(blurred).astype(int).tolist()), tuple(shared), members)


def fit(
    tables: Linked, schema: description.Schema, last: int, config: ConfigDict, rng: np.random.Generator
) -> Encoding:
    """Every encoding. In a flat table the lifted columns are shown in the parent table too."""
    least, private = config.data.min_parents, table_schema.private_texts(table_schema.with_values(tables, schema))
    options = Options(config.model.modes, config.model.ranks, least, config.data.date_order, rng, private)
    below = {column.name: column for column in schema.tables["child"]}
    above = {column.name: column for column in schema.tables.get("parent", below.values())}
    renewed = [name for name in tables.parent_key if above[name].type == "id"]
    own, first = tables.child.drop(columns=[*tables.child_key, tables.time]), timelines.first_rows(tables.lengths)
    lifted = [name for name in own if tables.is_constant_within_parents(own[name])]
    varying = own.drop(columns=lifted)
    dated = varying[[name for name in varying if below[name].type != "id" and tables.clock.spelling]]
    derived = calendar.find(dated, tables.clock.stamps(tables.ticks), tables.whose(tables.owner), least)

    dates: Cells = {}
    people = tables.whose(np.arange(len(first)))
    parent = _fit_columns(tables.parent.drop(columns=renewed), people, schema, "parent", options, dates)
    inherited = _fit_columns(own[lifted].take(first), people[tables.owner[first]], schema, "child", options, dates)
    rows, owner = tables.all_rows()
    holder = tables.whose(owner)
    dates = {name: np.append(days, np.nan)[owner] for name, days in dates.items()}
    if tables.clock.spelling:
        dates = {str(tables.time): grids.times(tables.clock, np.append(tables.ticks, tables.keyless_ticks))} | dates
    child = _fit_columns(rows[varying.columns.drop([c.name for c in derived])], holder, schema, "child", options, dates)
    for zone in columns.zone_columns(rows[tables.time], holder, tables.clock, least):
        steady = tables.is_constant_within_parents(pd.Series(zone.read(tables.child[tables.time], "")))
        (inherited if steady else child).append(zone)
    empty = [*tables.child_key, *(name for name in lifted if tables.keyless[name].isna().all())]
    encoding = Encoding(
        parent=tuple(parent),
        lifted=tuple(inherited),
        child=tuple(child),
        calendar=tuple(derived),
        keys=tuple(Column(n, str(tables.parent[n].dtype), categorical.identifier(tables.parent[n])) for n in renewed),
        timeline=timelines.regular(tables.clock, last),
        parent_names=(*tables.parent.columns, *lifted * tables.flat),
        child_names=tuple(tables.child.columns),
        parent_key=tables.parent_key,
        child_key=tables.child_key,
        time=tables.time,
        keyless=len(tables.keyless) / len(tables.child),
        blanks=tuple((name, str(rows[name].dtype)) for name in empty if len(tables.keyless)),
        groups=_groups(tables, renewed, own[lifted].take(first), least),
    )
    grid = encodings.grid_of(encoding, tables)
    kept = _fit_rules(encoding, grid, schema, least)
    # Labels say what kind of row it is, so they come first; a result comes after what it is made of.
    results = rules.formula_results(kept)
    child.sort(key=lambda c: 1 if c.clock else 2 if c.place in results else c.varies_freely)
    child = [column for column in child if column.roundness_of not in results]
    # The generator adds up running totals itself, by the common map.
    added = {name for rule in kept if isinstance(rule, rules.Running) for name in rules.columns_of(rule)}
    drawn = _with_price_lists(child, grid, {*results, *added}, options) if options.ranks else tuple(child)
    timeline = timelines.fit(tables, grid, kept, last, options)
    return dataclasses.replace(encoding, child=drawn, rules=kept, timeline=timeline)


def reused(earlier: Encoding, fresh: Encoding, last: int) -> Encoding:
    """`earlier`, for training further on the tables of `fresh`: in their period, and with ids that avoid theirs."""
    if (earlier.parent_names, earlier.child_names, str(earlier.clock)) != (
        fresh.parent_names,
        fresh.child_names,
        str(fresh.clock),
    ):
        raise InputError(
            f"start was fitted to rows {earlier.clock} with the columns "
            f"{listing([*earlier.parent_names, *earlier.child_names])}; give tables like those"
        )
    forms = {c.name: getattr(c.codec, "form", None) for c in (*fresh.parent, *fresh.lifted, *fresh.child)}

    def renewed(column: Column) -> Column:
        if not (isinstance(column.codec, Categorical) and column.codec.form and forms.get(column.name)):
            return column
        return dataclasses.replace(column, codec=dataclasses.replace(column.codec, form=forms[column.name]))

    parts: Any = {part: tuple(map(renewed, getattr(earlier, part))) for part in ("parent", "lifted", "child")}
    return dataclasses.replace(earlier, keys=fresh.keys, timeline=earlier.timeline.moved(fresh.clock, last), **parts)
