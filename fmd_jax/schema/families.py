"""A table of a database and its parent, as the two tables that `fit_tables` takes.

Hidden columns stand in for keys. The parent's columns carry their table's name.
"""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from fmd_jax.schema import dates, relational
from fmd_jax.schema.description import Column, Schema
from fmd_jax.schema.grid import Values
from fmd_jax.schema.links import Link, pointing_to
from fmd_jax.schema.relational import Linked
from fmd_jax.schema.relatives import Relatives, label_places, taken, through
from fmd_jax.schema.steps import Choice, Fact, Labels, Step

Columns = dict[Any, tuple[pd.Series, Column]]
ROW, PLACE, RARE = "(row)", "(place)", "(rare)"
# A link points where the row before did, to a row that is akin to the parent, or to any.
AGAIN, AKIN, ANY = "again", "akin", "any"
RANKS = 8


def hidden_name(what: str, link: Link, trait: Any = None) -> str:
    """Of a link's "kind", "key", "popularity" or "rank" in a trait or, in the target, its "count"."""
    owner = f"{link.table}." * (what == "count")
    return f"{what}({owner}{'+'.join(map(str, link.columns))}{'' if trait is None else f'.{trait}'})"


def key_texts(relatives: Relatives, link: Link) -> pd.Series:
    """The key of each row of the target, as one text."""
    parts = [
        np.array([*texts, ""])[codes]
        for codes, texts in (relational.spelt(relatives.frames[link.target][key]) for key in link.keys)
    ]
    return pd.Series(map("+".join, zip(*parts, strict=True)), dtype=object)


def trait_values(relatives: Relatives, link: Link, name: Any, labels: Labels) -> Values:
    """What the rows of a target are ranked by."""
    if relatives.column(link.target, name).type == "category":
        return label_places(relatives.frames[link.target][name], labels) * 1.0
    return np.nan_to_num(relatives.floats(link.target, name), nan=np.inf)


def _popularity(relatives: Relatives, link: Link) -> np.ndarray:
    return pointing_to(relatives.chosen[link], len(relatives.frames[link.target]))


def _ranks(values: Values, rows: relational.Index) -> pd.Series:
    return np.ceil(taken(pd.Series(values), rows).rank(pct=True) * RANKS)


def _stand_ins(relatives: Relatives, choice: Choice) -> dict[str, tuple[pd.Series, str]]:
    """Ranks take the place of the target's values, which may be one person's however many rows point to them."""
    link, rows = choice.link, relatives.chosen[choice.link]
    kind = np.where(rows >= 0, np.array(ANY, object), np.array(None))
    if choice.ours:
        ours, theirs = relatives.follow(link.table, choice.ours), relatives.follow(link.target, choice.theirs)
        kind[(ours == through(theirs, rows)) & (ours >= 0)] = AKIN
    if choice.listed is not None:
        keys = key_texts(relatives, link)
        found = {hidden_name("key", link): (taken(keys.where(keys.isin(choice.listed), RARE), rows), "category")}
    else:
        found = {hidden_name("popularity", link): (_ranks(_popularity(relatives, link), rows), "number")}
        for name, labels in choice.traits:
            values = trait_values(relatives, link, name, labels)
            ranked = taken(pd.Series(values), rows) if labels else _ranks(values, rows)
            found[hidden_name("rank", link, name)] = ranked, "number"
        if link.table in relatives.parents:
            numbers = relatives.numbers(link.table)
            kind[(rows >= 0) & (rows == through(rows, relatives.sibling(link.table, numbers, numbers - 1)))] = AGAIN
    return {hidden_name("kind", link): (pd.Series(kind, dtype=object), "category")} | found


def drawn_columns(relatives: Relatives, table: str) -> Columns:
    """All that is drawn for each row: its own columns, what stands in for its choices, and its popularity."""
    step, frame = relatives.steps[table], relatives.frames[table]
    own = [column for column in relatives.schema.tables[table] if column.role not in ("link", "ignore")]
    found = {column.name: (frame[column.name], column) for column in own}
    for choice in step.choices:
        found |= {
            name: (x, Column(name, type=kind, public=True)) for name, (x, kind) in _stand_ins(relatives, choice).items()
        }
    counts = {hidden_name("count", link): _popularity(relatives, link) for link in step.counted}
    return found | {name: (pd.Series(x), Column(name, type="number")) for name, x in counts.items()}


def described(relatives: Relatives, fact: Fact) -> Column:
    """The column of a fact."""
    if fact.how in ("count", "share"):
        return Column(str(fact), type="number")
    source = relatives.column(fact.table, fact.column)
    plain = Column("", type=source.type, public=source.public) if fact.how else source
    return dataclasses.replace(plain, name=str(fact))


def context(relatives: Relatives, step: Step) -> pd.DataFrame:
    """What is known of each parent when a table is drawn."""
    parent = step.place.parent
    facts = {str(fact): relatives.known(parent, fact) for fact in step.context}
    return pd.DataFrame({ROW: np.arange(len(relatives.frames[parent])), **facts})


def root_of(steps: dict[str, Step], table: str) -> str:
    """The root that a table's model draws too, if any. For a root without children that is itself."""
    parent = steps[table].place.parent
    return table if not parent else parent if steps[parent].first_child == table else ""


def modelled(steps: dict[str, Step]) -> list[str]:
    """The tables that have a model of their own."""
    return [table for table, step in steps.items() if step.rows and not step.first_child]


def _parent_columns(relatives: Relatives, table: str) -> tuple[Columns, list[str]]:
    """And the key among them. A root keeps a composite one, whose groups the model then keeps."""
    step, root = relatives.steps[table], root_of(relatives.steps, table)
    if not root:
        frame = context(relatives, step)
        found = {str(fact): (frame[str(fact)], described(relatives, fact)) for fact in step.context}
        return {ROW: (frame[ROW], Column(ROW, type="id"))} | found, [ROW]
    found = {f"{root}.{name}": pair for name, pair in drawn_columns(relatives, root).items()}
    key = [name for name, (_, column) in found.items() if column.role == "key"]
    if len(key) > 1 and any(set(key) == {f"{root}.{x}" for x in names} for names in relatives.steps[root].uniques):
        return found, key
    return {ROW: (pd.Series(np.arange(len(relatives.frames[root]))), Column(ROW, type="id"))} | found, [ROW]


def family(relatives: Relatives, table: str) -> tuple[Linked, Schema]:
    """A table under its parent. A root without children gets one blank row for each of its own."""
    step, (above, key) = relatives.steps[table], _parent_columns(relatives, table)
    parents = relatives.parents.get(table, np.arange(len(relatives.frames[table])))
    below = {name: (taken(above[name][0], parents), above[name][1]) for name in key}
    below |= drawn_columns(relatives, table) if step.place.parent else {}
    time = PLACE if step.time is None else step.time
    if step.time is None:
        below[PLACE] = pd.Series(relatives.numbers(table)), Column(PLACE, type="number")
    roles, timing = dict.fromkeys(key, "key") | {time: "time"}, below[time][1]
    parent, child = (pd.DataFrame({name: x for name, (x, _) in side.items()}) for side in (above, below))
    tables = relational.link(parent, child, key, time, dates.order_of(timing.spelling), time_column=timing)
    columns = {
        part: [dataclasses.replace(c, name=name, role=roles.get(name, "attribute")) for name, (_, c) in side.items()]
        for part, side in (("parent", above), ("child", below))
    }
    people = None if root_of(relatives.steps, table) else relatives.people(step.place.parent)
    return tables._replace(people=people), Schema("tables", columns)
