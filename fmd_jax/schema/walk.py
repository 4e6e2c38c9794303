"""The order in which a database is drawn, and under which parent each table is."""

import contextlib
import graphlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from fmd_jax.errors import InputError
from fmd_jax.schema import identifiers
from fmd_jax.schema.links import Frames, Link
from fmd_jax.schema.relational import Index


class Place(NamedTuple):
    """A table is drawn under the parent that `owner` joins it to, and its `others` links choose among existing rows.

    The link may be the parent's own, if each row of the table has exactly one row that points to it.
    """

    table: str
    owner: Link | None
    others: tuple[Link, ...]

    @property
    def is_reversed(self) -> bool:
        """Whether the parent holds the key."""
        return self.owner is not None and self.owner.table != self.table

    @property
    def parent(self) -> str:
        """Empty for a root."""
        return "" if self.owner is None else self.owner.table if self.is_reversed else self.owner.target


def _graph(places: Collection[Place]) -> graphlib.TopologicalSorter:
    tables = {place.table for place in places}
    needs = {p.table: [x for x in (p.parent, *(link.target for link in p.others)) if x in tables] for p in places}
    graph = graphlib.TopologicalSorter(needs)
    graph.prepare()
    return graph


def _ordered(places: Collection[Place], frames: Frames) -> list[Place]:
    """Of the tables that can come next, the largest does, so that its siblings follow what it drew."""
    graph, by_name, ready, order = _graph(places), {place.table: place for place in places}, list[str](), []
    while graph.is_active():
        ready = sorted([*ready, *graph.get_ready()], key=lambda x: (by_name[x].is_reversed, len(frames[x]), x))
        order.append(by_name[ready.pop()])
        graph.done(order[-1].table)
    return order


def _without_cycles(places: list[Place], rows: Mapping[Link, Index], frames: Frames) -> list[Place]:
    try:
        return _ordered(places, frames)
    except graphlib.CycleError as error:
        ring = error.args[1]
        steps = set(zip(ring[1:], ring, strict=False))
        weakest = max((x for x in rows if (x.table, x.target) in steps), key=lambda x: np.mean(rows[x] < 0))
        raise InputError(
            f"the links run in a cycle, {' -> '.join(reversed(ring))}, so no table can be drawn first; "
            f"drop one, as with config.data.without_links='{weakest}', and its keys will point nowhere"
        ) from None


def _people(order: list[Place], frames: Frames) -> str:
    """The largest table with contact details and rows below it, or else the root with the most rows below it.

    Of equal roots, that is the one which their common child names first.
    """
    drawn, above = {place.table for place in order}, dict[str, set[str]]()
    for place in order:
        above[place.table] = {place.table}.union(*(above.get(link.target, ()) for link in place.others))

    def claim(place: Place) -> tuple[int, bool, int, int]:
        table, links = place.table, [link for other in order for link in other.others if link.target == place.table]
        below = sum(len(frames[other]) for other in drawn - {table} if table in above[other])
        personal = bool(below) and sum(map(identifiers.sounds_personal, frames[table])) > 2
        position = min((list(frames[link.table]).index(link.columns[0]) for link in links), default=0)
        is_root = len(frames[table]) > 0 and above[table] == {table}
        return personal * len(frames[table]), is_root, below, -position

    return max(order, key=claim).table


def _is_one_to_one(link: Link, rows: Index, frames: Frames) -> bool:
    return np.array_equal(np.sort(rows), np.arange(len(frames[link.target])))


def plan(frames: Frames, rows: Mapping[Link, Index], kept: Collection[str], people: str) -> tuple[list[Place], str]:
    """The tables that are not `kept`, in order, and the table of people, which is found if it is empty."""
    used = {link: found for link, found in rows.items() if (found >= 0).any()}
    if stray := [link for link in used if link.table in kept and link.target not in kept]:
        raise InputError(
            f"{stray[0].table} is kept, but '{stray[0]}' points to rows that are not; keep both or neither"
        )
    drawn = [Place(t, None, tuple(link for link in used if link.table == t)) for t in frames if t not in kept]
    if not any(len(frames[place.table]) for place in drawn):
        raise InputError("the database has no table with rows to learn from; give one that is not kept")
    order = _without_cycles(drawn, used, frames)
    people, places = people or _people(order, frames), dict[str, Place]()

    def line(table: str) -> list[str]:
        return [table, *line(places[table].parent)] if table else []

    def weakness(link: Link) -> tuple[float, bool, int, bool, int]:
        ancestors, position = line(link.target), list(frames[link.table]).index(link.columns[0])
        alone = _is_one_to_one(link, used[link], frames)
        return round(float(np.mean(used[link] < 0)), 1), people not in ancestors, -len(ancestors), alone, position

    for table, _, links in order:
        owner = min((x for x in links if x.target not in kept and table != people), key=weakness, default=None)
        # A link whose columns the parent supplies holds by itself.
        others = tuple(x for x in links if not (owner and set(x.columns) <= set(owner.columns)))
        places[table] = Place(table, owner, others)
    for link in [link for place in places.values() for link in place.others if link.target in places]:
        ours, theirs = places[link.table], places[link.target]
        if _is_one_to_one(link, used[link], frames) and link.target != people and not theirs.is_reversed:
            turned = places | {
                link.table: ours._replace(others=tuple(x for x in ours.others if x != link)),
                link.target: Place(link.target, link, (*filter(None, [theirs.owner]), *theirs.others)),
            }
            with contextlib.suppress(graphlib.CycleError):
                _graph(turned.values())
                places = turned
    return _ordered(places.values(), frames), people
