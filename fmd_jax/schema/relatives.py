"""The tables of a database, real or drawn, with the rows that each row points to, and what follows from those."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fmd_jax.schema import grid as grids
from fmd_jax.schema import relational
from fmd_jax.schema.description import Column, Schema
from fmd_jax.schema.grid import Values
from fmd_jax.schema.links import DANGLING, EMPTY, Frames, Link, pointing_to
from fmd_jax.schema.relational import Index
from fmd_jax.schema.steps import Fact, Labels, Path, Step

LONGEST_PATH = 4


def taken(values: pd.Series, rows: Index) -> pd.Series:
    """Empty where a row is negative."""
    return values.reset_index(drop=True).reindex(rows).reset_index(drop=True)


def through(places: Index, rows: Index) -> Index:
    """`places[rows]`, where `EMPTY` stays so."""
    return np.append(places, EMPTY)[rows]


def label_places(values: pd.Series, labels: Labels) -> Index:
    """Each value's place among the `labels`, or one past them."""
    codes, texts = relational.spelt(values)
    places = np.append(pd.Index(labels, dtype=object).get_indexer(texts), -1)[codes]
    return np.where(places < 0, len(labels), places)


@dataclasses.dataclass
class Relatives:
    """`parents` has the parent's row for each row of a table, and `chosen` the target's for each other link."""

    schema: Schema
    steps: dict[str, Step]
    frames: dict[str, pd.DataFrame]
    parents: dict[str, Index] = dataclasses.field(default_factory=dict)
    chosen: dict[Link, Index] = dataclasses.field(default_factory=dict)

    def column(self, table: str, name: Any) -> Column:
        """As the schema has it. A link to a kept table is as good as a category."""
        found = next(column for column in self.schema.tables[table] if column.name == name)
        return Column(name, "attribute", "category") if found.role == "link" else found

    def floats(self, table: str, name: Any) -> Values:
        """A column of numbers or dates."""
        values = self.frames[table][name]
        return grids.floats(values, np.arange(len(values)), self.column(table, name))[0] if len(values) else np.empty(0)

    def line(self, table: str) -> list[str]:
        """A table, its parent, and so on up to the root."""
        return [table, *self.line(self.steps[table].place.parent)] if table else []

    def _hops(self, table: str) -> dict[str, tuple[str, Index]]:
        hops = {str(link): (link.target, rows) for link, rows in self.chosen.items() if link.table == table}
        return hops | ({"": (self.steps[table].place.parent, self.parents[table])} if table in self.parents else {})

    def follow(self, table: str, path: Path) -> Index:
        """The row that `path` leads to from each of a table's."""
        rows = np.arange(len(self.frames[table]))
        for hop in path:
            table, places = self._hops(table)[hop]
            rows = through(places, rows)
        return rows

    def paths(self, table: str, start: Path = ()) -> Iterator[tuple[Path, str]]:
        """Each short path from a table, and the table that it leads to."""
        yield start, table
        for hop, (target, _) in self._hops(table).items() if len(start) < LONGEST_PATH else ():
            yield from self.paths(target, (*start, hop))

    def ancestors(self, table: str, ancestor: str) -> Index:
        """Each row's row in a table of its `line`."""
        return self.follow(table, ("",) * self.line(table).index(ancestor))

    def people(self, table: str) -> Index:
        """Each row's row in the root. Those that lead to none may all be one person's."""
        root = self.line(table)[-1]
        rows = self.ancestors(table, root)
        return np.where(rows < 0, len(self.frames[root]), rows)

    def numbers(self, table: str) -> Index:
        """Each row's place among those of its parent."""
        step, frame = self.steps[table], self.frames[table]
        parents = self.parents.get(table, np.full(len(frame), EMPTY))
        keys: list[Any] = [label_places(frame[name], labels) for name, labels in step.sorting]
        order = np.lexsort([*reversed(keys if step.time is None else [self.floats(table, step.time)]), parents])
        places = np.arange(len(order)) - np.searchsorted(parents[order], parents[order])
        return places[np.argsort(order)] * (parents >= 0)

    def sibling(self, table: str, numbers: Index, wanted: Index) -> Index:
        """For each row, that of the same parent whose number is `wanted`; `EMPTY` for a first row."""
        order = np.lexsort((numbers, self.parents[table]))
        return np.where(numbers > 0, order[(np.argsort(order) - numbers + wanted).clip(0)], EMPTY)

    def _summary(self, fact: Fact) -> pd.Series:
        parents, count = self.parents[fact.table], len(self.frames[self.steps[fact.table].place.parent])
        if fact.how == "count":
            return pd.Series(pointing_to(parents, count))
        if fact.how == "mode":
            codes, texts = relational.spelt(self.frames[fact.table][fact.column])
            pairs = pd.DataFrame({"parent": parents, "code": codes})[codes >= 0].value_counts().reset_index()
            usual = pairs.drop_duplicates("parent").set_index("parent")["code"].reindex(range(count), fill_value=EMPTY)
            return taken(pd.Series(texts, dtype=object), usual.to_numpy())
        if fact.how == "share":
            matches = label_places(self.frames[fact.table][fact.column], (fact.label,)) == 0
            return pd.Series(matches * 1.0).groupby(parents).mean().reindex(range(count), fill_value=0.0)
        found = pd.Series(self.floats(fact.table, fact.column)).groupby(parents).agg(fact.how).reindex(range(count))
        if self.column(fact.table, fact.column).type != "date":
            return found
        return pd.to_datetime((found * 86_400).round(), unit="s")

    def known(self, parent: str, fact: Fact) -> pd.Series:
        """A fact for each row of `parent`.

        The earlier sibling of row n is n without its lowest bit, so a few passes draw the children of all.
        """
        if fact.earlier:
            numbers = self.numbers(parent)
            return taken(self._summary(fact), self.sibling(parent, numbers, numbers & (numbers - 1)))
        if fact.how:
            return taken(self._summary(fact), self.ancestors(parent, self.steps[fact.table].place.parent))
        return taken(self.frames[fact.table][fact.column], self.ancestors(parent, fact.table))


def joined(schema: Schema, steps: dict[str, Step], frames: Frames) -> Relatives:
    """Whole tables, but for rows whose keys dangle."""
    found = Relatives(schema, steps, dict(frames))
    for table, step in steps.items():
        _, owner, others = place = step.place
        rows = {link: link.rows(found.frames) for link in (*filter(None, [owner]), *others)}
        if owner and place.is_reversed:
            held, rows[owner] = rows[owner], np.full(len(frames[table]), EMPTY)
            rows[owner][held[held >= 0]] = np.flatnonzero(held >= 0)
        sound = np.all([np.ones(len(frames[table]), bool), *(each != DANGLING for each in rows.values())], 0)
        found.frames[table] = frames[table][sound].reset_index(drop=True)
        found.parents |= {table: rows[owner][sound]} if owner else {}
        found.chosen |= {link: rows[link][sound] for link in others}
    return found
