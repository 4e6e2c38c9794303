"""A fitted Sequential RC-TGAN: an immutable pytree whose methods call the pure functions."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import flax.struct
import numpy as np
import pandas as pd

from fmd_jax import files, loading
from fmd_jax.data import delimited, relational
from fmd_jax.errors import InputError, check_count, check_limit
from fmd_jax.tables import counting, sampling, windows
from fmd_jax.tables import schema as schemas
from fmd_jax.tables.columns import Slots
from fmd_jax.tables.generator import Gaps, Statistics
from fmd_jax.tables.networks import Design
from fmd_jax.tables.rows import Vocabulary
from fmd_jax.tables.schema import Schema
from fmd_jax.training.wgan import Params

Tables = tuple[pd.DataFrame, pd.DataFrame]
CELLS_PER_BLOCK = 8_000_000
MOST_PARENTS_PER_BLOCK = 50_000


@flax.struct.dataclass
class TableModel:
    """Made by `fmd_jax.fit_tables` or `fmd_jax.load`."""

    statistics: Statistics
    params: Params
    schema: Schema = flax.struct.field(pytree_node=False)
    design: Design = flax.struct.field(pytree_node=False)
    notes: loading.Notes = flax.struct.field(pytree_node=False)

    def _given_parents(self, parents: Any) -> pd.DataFrame:
        frame = relational.checked_frame(parents, "parents")
        known = list(dict.fromkeys([*self.schema.parent_names, *(column.name for column in self.schema.lifted)]))
        frame = frame.set_axis(
            [delimited.find_column(known, name, "the parent table", "given in parents") for name in frame], axis=1
        )
        key = list(self.schema.parent_key)
        if set(key) <= set(frame) and (bad := frame.duplicated(key) | frame[key].isna().any(axis=1)).any():
            raise InputError(
                f"parents has {bad.sum():,} repeated or empty keys, the first in row {bad.argmax() + 1}; "
                "leave the key out to get new ones"
            )
        return frame

    def stream(self, count: int | None = None, seed: int = 0, parents: pd.DataFrame | None = None) -> Iterator[Tables]:
        """The tables of `sample`, in blocks of bounded size."""
        if count is not None and parents is not None:
            raise InputError("give either a count or parents, not both")
        frame = None if parents is None else self._given_parents(parents)
        total = check_count("count", self.notes["parents"] if count is None else count) if frame is None else len(frame)
        rng, schema, rows_done = np.random.default_rng(check_count("seed", seed)), self.schema, 0
        block = int(
            np.clip(CELLS_PER_BLOCK / len(schema.child_names) / self.design.mean_length, 1, MOST_PARENTS_PER_BLOCK)
        )
        for first in range(0, max(total, 1), block):
            # With nothing asked for, one parent is drawn for the types of the columns.
            size = max(min(block, total - first), 1)
            given = (
                pd.DataFrame(index=range(size))
                if frame is None or not total
                else frame.iloc[first : first + size].reset_index(drop=True)
            )
            slots = sampling.draw_parents(
                rng, self.design, self.statistics, self.params, schemas.encode_parents(schema, given)
            )
            drawn = schemas.decode_parents(schema, slots, first, given)
            ends = np.maximum(drawn.starts + (drawn.lengths - 1) * schema.least_gap, schema.last)
            children, ticks = sampling.draw_children(
                rng, self.design, self.statistics, self.params, slots, drawn.lengths, drawn.starts, ends
            )
            tables = drawn.table, schemas.decode_children(schema, drawn, children, ticks, rows_done)
            rows_done += len(ticks)
            yield tables if total else (tables[0].iloc[:0], tables[1].iloc[:0])

    def sample(self, count: int | None = None, seed: int = 0, parents: pd.DataFrame | None = None) -> Tables:
        """A new parent table and its child table, with the columns, types and spellings of the real ones.

        Args:
          count: the number of parents; by default as many as were trained on.
          seed: the same seed and count give the same tables.
          parents: in place of `count`, the parents to make children for. Columns left out are drawn.
        """
        parent, child = (
            pd.concat(blocks, ignore_index=True) for blocks in zip(*self.stream(count, seed, parents), strict=True)
        )
        return parent, child

    def extend(
        self,
        child: pd.DataFrame,
        rows: int,
        parents: pd.DataFrame | None = None,
        draws: int | None = None,
        seed: int = 0,
    ) -> pd.DataFrame | list[pd.DataFrame]:
        """`rows` further rows for each sequence in `child`, which itself is not repeated.

        Attributes that `parents` does not give are drawn. With `draws`, a list of that many alternatives.
        """
        schema, rng = self.schema, np.random.default_rng(check_count("seed", seed))
        frame = None if parents is None else self._given_parents(parents)
        tables = relational.link(frame, child, list(schema.child_key), schema.time, known_clock=schema.clock)
        names = {
            delimited.find_column(tables.child.columns, name, "the child table", "as in training"): name
            for name in schema.child_names
        }
        tables = tables._replace(child=tables.child.rename(columns=names))
        lengths = (tables.lengths > 0) * check_count("rows", rows)
        check_limit("rows in a table", int(lengths.sum()), "ask for fewer rows")
        parent_slots, child_slots = schemas.encode(schema, tables)
        last = np.maximum(tables.offsets + tables.lengths - 1, 0)
        inherited = {
            name: tables.child[name].take(last).reset_index(drop=True)
            for name in (*schema.child_key, *(c.name for c in schema.lifted))
        }
        # How long a sequence is meant to run is not known from its beginning.
        parent_slots.codes[len(parent_slots.codes) - len(schema.count.radices) - len(schema.start.radices) :] = -1

        def alternative() -> pd.DataFrame:
            drawn = sampling.draw_parents(rng, self.design, self.statistics, self.params, parent_slots)
            given = windows.sequences(self.statistics, tables, drawn, counting.fill_withheld(child_slots, rng))
            # The step to the first new row is one that the sequence has made before.
            earlier = np.maximum(last - rng.integers(np.maximum(tables.lengths - 1, 1)), 0)
            gap = np.where(
                (tables.lengths > 1) & self.design.irregular, tables.ticks[earlier] - tables.ticks[earlier - 1], 0
            )
            starts = tables.ticks[last] + np.maximum(gap, schema.least_gap)
            ends = np.maximum(
                starts + rows * max(int(2 * self.design.span / self.design.mean_length), schema.least_gap), schema.last
            )
            slots, ticks = sampling.draw_children(
                rng, self.design, self.statistics, self.params, Slots(*drawn), lengths, starts, ends, given
            )
            return schemas.decode_children(
                schema, schemas.Parents(tables.parent, inherited, lengths, starts), slots, ticks, 0
            )

        return alternative() if draws is None else [alternative() for _ in range(check_count("draws", draws, 1))]

    def save(self, path: files.PathLike) -> None:
        """Write one portable folder, which `fmd_jax.load` opens. It holds no training rows."""
        static = {
            "schema": dataclasses.asdict(self.schema),
            "design": dataclasses.asdict(self.design),
            "notes": dict(self.notes),
        }
        loading.save(path, "tables", self, static)


def restore(arrays: dict[str, Any], description: dict[str, Any]) -> TableModel:
    """The inverse of `TableModel.save`."""
    counted, design = arrays["statistics"], description["design"]
    statistics = Statistics(
        Vocabulary(**counted["parent"]),
        Vocabulary(**counted["child"]),
        Gaps(**counted["gaps"]),
        counted["fixed_by_date"],
    )
    design = Design(**{**design, "periods": tuple(design["periods"])})
    return TableModel(
        statistics,
        arrays["params"],
        schemas.from_json(description["schema"]),
        design,
        loading.Notes(description["notes"]),
    )
