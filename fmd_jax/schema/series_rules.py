"""The rules of tables, between the channels of series."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float
from ml_collections import ConfigDict

from fmd_jax.data import series_set
from fmd_jax.errors import LIMITS
from fmd_jax.schema import description, keeping, outliers, rule_text, rules
from fmd_jax.schema import grid as grids
from fmd_jax.schema.rules import Rule
from fmd_jax.schema.series_files import Source

Values = Float[np.ndarray, "case time channel"]
# A lookup would store real values, and the other kinds are about parents.
KINDS = rules.Order | rules.Rising | rules.Sum | rules.Product | rules.Running
MOST_VALUES = 2_000_000


def _grid(source: Source, data: ConfigDict) -> tuple[grids.Grid, int]:
    """Of one series in so many. A step that several windows share would vouch for itself."""
    series = source.series if data.keep_strays else outliers.without_strays(source.series)
    apart = series_set.apart(series)
    every = apart.values.size // MOST_VALUES + 1
    grid = grids.of_series(
        apart.take(np.arange(0, len(apart.values), every)), source.schema.channels(apart.values.shape[2])
    )
    return grid, every * round(len(series.values) / len(apart.values))


def settle(source: Source, data: ConfigDict, given: description.SchemaLike = None) -> Source:
    """With rules in its schema: those of the `given` schema or else of the data, with the config's changes."""
    (grid, every), listed = _grid(source, data), description.given(given or data.schema, "series").rules

    def place(_: str, row: int) -> str:
        return f"series {grid.owner[row] * every + 1}, step {grid.row_numbers[row] + 1}"

    listed = [] if listed is None and len(grid.fields) > LIMITS["columns in a table"] else listed
    lines = rule_text.settled(grid, listed, data, KINDS, place)
    return source._replace(schema=dataclasses.replace(source.schema, rules=lines))


def parsed(source: Source, data: ConfigDict) -> tuple[Rule, ...]:
    """The rules of a settled schema."""
    grid = _grid(source, data)[0] if source.schema.rules else None
    return tuple(rule_text.parse(line, grid) for line in source.schema.rules or () if grid)


def mended(
    values: Values,
    wanted: tuple[Rule, ...],
    steps: dict[str, float],
    given: Bool[np.ndarray, "case time channel"] | bool = False,
) -> Values:
    """So that the `wanted` rules hold, with each named channel on its step. Values that are `given` stay."""
    if not wanted:
        return values
    columns, fixed = (x.reshape(-1, len(steps)).T.copy() for x in (values, np.isnan(values) | given))
    fields, owner = {name: grids.Field("number", step) for name, step in steps.items()}, np.indices(values.shape[:2])[0]
    grid = grids.Grid(fields, {}, dict(zip(steps, columns, strict=True)), owner.ravel(), len(values))
    draft = keeping.Draft(grid, dict(zip(steps, fixed, strict=True)), {}, np.random.default_rng(0), smooth=True)
    keeping.keep(list(wanted), draft)
    return columns.T.reshape(values.shape)
