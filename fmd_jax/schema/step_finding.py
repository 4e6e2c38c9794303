"""What the data says about each table of a database: the order of its rows, and what they depend on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from fmd_jax.schema import families, links, ranks, rarity, relational, table_schema
from fmd_jax.schema import grid as grids
from fmd_jax.schema.description import Column
from fmd_jax.schema.grid import Values
from fmd_jax.schema.links import Link
from fmd_jax.schema.relatives import Relatives, taken, through
from fmd_jax.schema.steps import Choice, Fact, Labels, Path

MOST_FACTS = 10
MOST_TRAITS = 3
MOST_SHARES = 6
# A parent with more columns than this shows only the telling ones.
MOST_OWN_FACTS = 24
MOST_SORTED_LABELS = 16


def _content(relatives: Relatives, table: str) -> list[Any]:
    """The columns that say something about a row: no ids, and of the links only those to kept tables."""
    others = relatives.steps[table].place.others
    listed = [link.columns[0] for link in others if link.target in relatives.schema.keep and len(link.columns) == 1]
    own = [c.name for c in relatives.schema.tables[table] if c.role not in ("link", "ignore") and c.type != "id"]
    return own + listed


def time_of(relatives: Relatives, table: str) -> Any:
    """What completes the table's key, or else its first date, or else a number that counts up. None has a gap."""
    frame, parents = relatives.frames[table], relatives.parents[table]
    columns = [c for c in relatives.schema.tables[table] if c.role == "attribute" and not frame[c.name].hasnans]
    linked = {c.name for c in relatives.schema.tables[table] if c.role == "link"}
    rests = [set(names) - linked for names in relatives.steps[table].uniques if set(names) & linked]

    def counts_up(values: Values) -> bool:
        order = np.lexsort((values, parents))
        gaps = np.diff(values[order])[(np.diff(parents[order]) == 0) & (parents[order][1:] >= 0)]
        return bool(len(gaps)) and pd.Series(gaps[gaps > 0].round(6)).value_counts().max() > 2 / 3 * len(gaps)

    def completes_key(column: Column) -> bool:
        codes = frame[column.name].dtype.kind in "iu" and column.type == "category"
        ordered = column.type in ("date", "number") or (codes and counts_up(frame[column.name].to_numpy(float)))
        return {column.name} in rests and ordered

    measured = {
        c.name: relatives.floats(table, c.name) for c in columns if c.type in ("date", "number") and not c.question
    }
    filled = [name for name, values in measured.items() if not np.isnan(values).any()]
    dated = [name for name in filled if relatives.column(table, name).type == "date"]
    counting = [name for name in filled if counts_up(measured[name])]
    return next(iter([*(c.name for c in columns if completes_key(c)), *dated, *counting]), None)


def _common_labels(values: pd.Series, people: np.ndarray, least: int) -> Labels:
    codes, texts = relational.spelt(values)
    holders = rarity.holders(codes, people, len(texts))
    return tuple(dict.fromkeys(texts[i] for i in np.argsort(-holders, kind="stable") if holders[i] >= least))


def sorting_of(relatives: Relatives, table: str, least: int) -> tuple[tuple[Any, Labels], ...]:
    """An order for rows without a time, in which a label that parents have exactly once comes first."""
    found = []
    for name in _content(relatives, table):
        values = relatives.frames[table][name]
        labels = _common_labels(values, relatives.people(table), least)
        if 1 < len(labels) <= (MOST_SORTED_LABELS if relatives.column(table, name).type == "category" else 2):
            codes, texts = relational.spelt(values)
            counts = pd.Series(codes).groupby(relatives.parents[table]).value_counts()
            once = dict(zip(texts, np.bincount(counts.index.get_level_values(1) + 1, counts == 1)[1:], strict=False))
            found.append((-max(once[x] for x in labels), name, tuple(sorted(labels, key=lambda x: -once[x]))))
    return tuple((name, labels) for _, name, labels in sorted(found, key=lambda entry: entry[0]))


def _as_numbers(values: pd.Series, column: Column) -> list[Values]:
    floats, field = grids.floats(values, np.arange(len(values)), column)
    return [x for _, x in ranks.as_numbers("", field, floats)] + [np.isnan(floats) * 1.0] * bool(values.hasnans)


def _of_rows(relatives: Relatives, table: str) -> list[Values]:
    frame = relatives.frames[table]
    return [x for name in _content(relatives, table) for x in _as_numbers(frame[name], relatives.column(table, name))]


def _kinship(relatives: Relatives, link: Link) -> tuple[Path, Path]:
    """A path through the parent and one from the target that mostly meet, and far more often than by chance."""
    rows, best = relatives.chosen[link], (0.0, (), ())
    ours: Any = ((path, end) for path, end in relatives.paths(link.table) if path[:1] == ("",))
    for path, end in ours:
        reached = relatives.follow(link.table, path)[rows >= 0]
        for other in (other for other, table in relatives.paths(link.target) if table == end):
            theirs = through(relatives.follow(link.target, other), rows[rows >= 0])
            shuffled = np.random.default_rng(0).permutation(theirs)
            meet, chance = (np.mean((reached == x) & (x >= 0)) for x in (theirs, shuffled))
            best = max(best, (meet - chance, path, other)) if meet > (1 + chance) / 2 else best  # type: ignore[assignment]
    return best[1:]


def choice_of(relatives: Relatives, link: Link, least: int) -> Choice:
    """How the real rows chose."""
    table, rows = link.table, relatives.chosen[link]
    parents = relatives.parents.get(table, np.arange(len(rows)))
    pairs = pd.DataFrame({"parent": parents, "row": rows})[(parents >= 0) & (rows >= 0)]
    choice = Choice(link, None, (), *_kinship(relatives, link), distinct=not pairs.duplicated().any())
    if link.target in relatives.schema.keep:
        keys = taken(families.key_texts(relatives, link), rows)
        return choice._replace(listed=_common_labels(keys, relatives.people(table), least))
    ours, parent = _of_rows(relatives, table), relatives.steps[table].place.parent
    ours += [np.append(x, np.nan)[parents] for x in _of_rows(relatives, parent)] if parent else []
    target, names, traits = relatives.frames[link.target], _content(relatives, link.target), []
    candidates = [
        [np.append(x, np.nan)[rows] for x in _as_numbers(target[name], relatives.column(link.target, name))]
        for name in names
    ]
    for name in (names[i] for i in ranks.telling(candidates, ours, 0, MOST_TRAITS)):
        labelled = relatives.column(link.target, name).type == "category"
        labels = _common_labels(target[name], relatives.people(link.target), least) if labelled else ()
        traits.append((name, labels[: families.RANKS]))
    return choice._replace(traits=tuple(traits))


def _summaries(relatives: Relatives, table: str, least: int, earlier: bool = False) -> Iterator[Fact]:
    yield Fact(table, None, "count", earlier)
    linked = {column.name for column in relatives.schema.tables[table] if column.role == "link"}
    for name in (name for name in _content(relatives, table) if not (earlier and name in linked)):
        kind = "date" if name == relatives.steps[table].time else relatives.column(table, name).type
        for how in {"category": ["mode"], "date": ["min", "max"]}.get(kind, ["mean"]):
            yield Fact(table, name, how, earlier)
        if kind == "category":
            labels = _common_labels(relatives.frames[table][name], relatives.people(table), least)
            yield from (Fact(table, name, "share", earlier, label) for label in labels[:MOST_SHARES])


def context_of(relatives: Relatives, table: str, data: ConfigDict) -> tuple[Fact, ...]:
    """The parent's columns, the ancestors' dates, and the other facts that tell most about the parent's rows."""
    steps, parent = relatives.steps, relatives.steps[table].place.parent
    line, people, parents = relatives.line(parent), relatives.people(parent), relatives.parents[table]
    facts = [Fact(ancestor, name) for ancestor in line for name in _content(relatives, ancestor)]
    narrow = len(_content(relatives, parent)) <= MOST_OWN_FACTS
    sure = [f for f in facts if (narrow and f.table == parent) or relatives.column(f.table, f.column).type == "date"]
    for other in list(steps)[: list(steps).index(table)]:
        if steps[other].rows and steps[other].place.parent in line:
            facts += _summaries(relatives, other, data.min_parents)
    facts += _summaries(relatives, table, data.min_parents, earlier=True) if relatives.numbers(parent).any() else []
    candidates = {}
    for fact in dict.fromkeys(sure + facts):
        values, column = relatives.known(parent, fact), families.described(relatives, fact)
        if values.notna().any() and not table_schema.attribute(values, people, column, data).question:
            candidates[fact] = _as_numbers(values, column)
    own = pd.DataFrame(dict(enumerate(_of_rows(relatives, table))), index=range(len(parents)))
    means = own.groupby(parents).mean().reindex(range(len(people)))
    targets = [links.pointing_to(parents, len(people)) * 1.0, *means.to_numpy(float).T]
    chosen = ranks.telling(list(candidates.values()), targets, len(set(sure) & set(candidates)), MOST_FACTS)
    return tuple(list(candidates)[i] for i in chosen)


def uniques_of(table: str, frames: links.Frames, declared: list[Any], drawn: list[Link]) -> tuple[tuple[Any, ...], ...]:
    """The declared sets of columns and, of the links to `drawn` tables, the keys and those that never repeat."""
    keys = [link.keys for link in drawn if link.target == table] + [x.columns for x in drawn if x.table == table]
    present = (names for names in [*declared, *keys] if set(names) <= set(frames[table]))
    return tuple(dict.fromkeys(names for names in present if not links.repeats(frames[table], names).any()))
