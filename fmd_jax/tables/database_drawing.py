"""One block of a database, drawn table by table from its roots down."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fmd_jax.data import declarations
from fmd_jax.data.declarations import Declaration
from fmd_jax.schema import families, links
from fmd_jax.schema.grid import Index
from fmd_jax.schema.links import DANGLING, EMPTY, Link
from fmd_jax.schema.relatives import Relatives, taken, through
from fmd_jax.schema.steps import Step
from fmd_jax.tables import blocks, matching
from fmd_jax.tables.columns import IdSource
from fmd_jax.tables.model import TableModel

Rows = tuple[pd.DataFrame, Index]


def _blank(step: Step) -> pd.DataFrame:
    return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in step.columns})


def _point(drawn: Relatives, link: Link, rows: Index) -> None:
    """Write a link's keys, where no other link has. Whole numbers with gaps take the type that they had."""
    frame, dtypes = drawn.frames[link.table], dict(drawn.steps[link.table].columns)
    for name, key in zip(link.columns, link.keys, strict=True):
        values = drawn.frames[link.target][key]
        if values.dtype.kind in "iu" and (dtypes[name][0] in "fIU" or (rows < 0).any()):
            values = values.astype("float64" if dtypes[name][0] == "f" else "Int64")
        values = taken(values, rows)
        frame[name] = frame[name].where(frame[name].notna(), values) if name in frame else values


def _faults(frame: pd.DataFrame, step: Step, declared: Declaration) -> list[np.ndarray]:
    """Rows that repeat a key or break a check. A check that most rows break is beyond dropping them."""
    repeats = [links.repeats(frame, names) for names in step.uniques if set(names) <= set(frame)]
    broken = (declarations.breaking(frame, check) for check in declared.checks)
    return repeats + [rows for rows in broken if rows is not None and 2 * rows.sum() < len(rows)]


def _enter(drawn: Relatives, step: Step, rows: Rows, declared: Declaration, rng: np.random.Generator) -> Index:
    """Give drawn rows their keys, and drop those that no database would take. Returns their new places."""
    (table, owner, _), (frame, parents) = step.place, rows
    drawn.frames[table] = frame
    if owner:
        drawn.parents[table] = parents
    if owner and not step.place.is_reversed:
        _point(drawn, owner, parents)
    faults = [parents == DANGLING]
    for choice in step.choices:
        chosen = matching.choose(rng, drawn, choice, frame) if len(frame) else parents
        drawn.chosen[choice.link] = np.maximum(chosen, EMPTY)
        _point(drawn, choice.link, drawn.chosen[choice.link])
        faults.append(chosen == DANGLING)
    if owner and step.place.is_reversed:  # Its parent needs every row.
        _point(drawn, owner, pd.Index(parents).get_indexer(np.arange(len(drawn.frames[owner.table]))))
        return np.arange(len(frame))
    sound = ~np.any(faults + _faults(frame, step, declared), 0)
    drawn.frames[table] = frame[sound].reset_index(drop=True)
    drawn.parents |= {table: parents[sound]} if owner else {}
    drawn.chosen |= {link: drawn.chosen[link][sound] for link in step.place.others}
    return np.where(sound, np.cumsum(sound) - 1, DANGLING)


def _enter_root(
    drawn: Relatives, step: Step, model: TableModel, declared: Declaration, ids: IdSource, count: int
) -> Rows:
    """Draw `count` rows of a root. Returns the rows of its first child, which come with them."""
    (frame, child), key = blocks.new(model.encoding, model.generators, ids, count), model.encoding.parent_key
    parents = Link("child", key, "parent", key).rows({"parent": frame, "child": child})
    frame = frame.rename(columns=lambda name: name.removeprefix(f"{step.table}."))
    frame = frame.rename(columns={str(name): name for name, _ in step.columns})
    parents = through(_enter(drawn, step, (frame, np.full(count, EMPTY)), declared, ids.rng), parents)
    return child[parents != DANGLING].reset_index(drop=True), parents[parents != DANGLING]


def _under_parents(drawn: Relatives, step: Step, model: TableModel, ids: IdSource) -> Rows:
    """Where parents look to the children of an earlier sibling, those of the first rows are drawn first."""
    table, count, parts = step.table, len(drawn.frames[step.place.parent]), []
    earlier = any(fact.earlier for fact in step.context)
    turns = np.bitwise_count(drawn.numbers(step.place.parent)) if earlier else np.zeros(count)
    drawn.frames[table], drawn.parents[table] = _blank(step), np.zeros(0, int)
    for turn in np.unique(turns):
        low, high = np.interp([np.mean(turns < turn), np.mean(turns <= turn)], [0, 1], ids.share)
        given = families.context(drawn, step)[turns == turn].reset_index(drop=True)
        parts.append(blocks.draw(model.encoding, model.generators, IdSource(ids.rng, (low, high)), given, True)[1])
        drawn.frames[table] = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
        drawn.parents[table] = drawn.frames[table][families.ROW].to_numpy(int, na_value=EMPTY)
    order = np.argsort(drawn.parents[table], kind="stable")
    return drawn.frames[table].take(order).reset_index(drop=True), drawn.parents[table][order]


def draw(
    drawn: Relatives, models: Mapping[str, TableModel], declared: Mapping[str, Declaration], ids: IdSource, count: int
) -> dict[str, pd.DataFrame]:
    """Tables for `count` people, where `drawn` has only the kept ones as yet. Other roots are in proportion."""
    waiting: dict[str, Rows] = {}
    for table, step in drawn.steps.items():
        parent, rows = step.place.parent, (_blank(step), np.zeros(0, int))
        if step.rows and not parent:
            size = max(round(count * step.rows / drawn.steps[drawn.schema.people].rows), 1)
            model = models[step.first_child or table]
            waiting[step.first_child] = _enter_root(drawn, step, model, declared[table], ids, size)
            continue
        if table in waiting:
            rows = waiting.pop(table)
        elif step.rows and len(drawn.frames[parent]):
            rows = _under_parents(drawn, step, models[table], ids)
        _enter(drawn, step, rows, declared[table], ids.rng)
    return {table: drawn.frames[table][[name for name, _ in step.columns]] for table, step in drawn.steps.items()}
