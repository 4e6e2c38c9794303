"""Rows and parents as the features that an analyst would look at."""

import itertools

import numpy as np
import pandas as pd
from jaxtyping import Float

from fmd_jax.evaluation.detector import Features
from fmd_jax.schema import ranks
from fmd_jax.schema.grid import Grid, Values

MOST_PAIRS = 45


def _features(found: dict[str, Values], unit: np.ndarray) -> Features:
    fold = np.random.default_rng(0).permutation(unit.max(initial=0) + 1)[unit] % 2
    return Features(list(found), np.column_stack(list(found.values())), unit, fold)


def calendar(days: Values) -> dict[str, Values]:
    """The hour, weekday and day of the month of dates."""
    whole = np.floor(np.nan_to_num(days)).astype("M8[D]")
    day = np.where(np.isnan(days), np.nan, (whole - whole.astype("M8[M]")).astype(float) + 1)
    return {"hour": np.floor(days % 1 * 24 + 1e-6), "weekday": (np.floor(days) + 3) % 7, "day of the month": day}


def _of_values(grid: Grid, name: str, values: Values) -> dict[str, Values]:
    found = {name: values}
    if grid.fields[name].kind == "date":
        found |= {f"the {part} of {name}": x for part, x in calendar(values).items()}
    elif grid.fields[name].kind == "number":
        found |= {
            f"the decimals of {name}": (values % 1).round(4),
            f"the last digits of {name}": np.floor(values) % 100,
        }
    return found


def closest_pairs(real: Grid) -> list[tuple[str, str]]:
    """Pairs of numbers or of dates, the most correlated first."""
    names = [name for name, field in real.fields.items() if field.kind != "label"]
    strength = np.abs(ranks.correlations([real.get(name)[:5000] for name in names])[0]) if names else np.zeros((0, 0))
    pairs = [
        (i, j)
        for i, j in itertools.combinations(range(len(names)), 2)
        if real.fields[names[i]].kind == real.fields[names[j]].kind
    ]
    return [(names[i], names[j]) for i, j in sorted(pairs, key=lambda pair: -strength[pair])[:MOST_PAIRS]]


def of_rows(grid: Grid, pairs: list[tuple[str, str]]) -> Features:
    """Each row beside its parent and the row before it, with the differences of `pairs` of columns."""
    found = {"the row's number": grid.row_numbers.astype(float)}
    for name, field in grid.fields.items():
        values = grid.get(name)
        found |= _of_values(grid, name, values)
        if name in grid.varying:
            before = grid.previous(values)
            found[f"the change of {name}"] = (
                (values != before) * 1.0 if field.kind == "label" else (values - before).round(9)
            )
            found[f"repeats of {name}"] = pd.DataFrame({"owner": grid.owner, "x": values}).duplicated().to_numpy(float)
    found |= {f"{a} - {b}": (grid.get(a) - grid.get(b)).round(9) for a, b in pairs}
    return _features(found, grid.holders("child"))


def summaries(grid: Grid) -> dict[str, Float[np.ndarray, " parent"]]:
    """What each parent's rows amount to."""
    found = {"the number of rows": grid.lengths * 1.0}
    frame = pd.DataFrame({name: grid.below[name] for name in grid.varying})
    measured = [name for name in frame if grid.fields[name].kind != "label"]
    parts = {
        f"the share of label {i + 1} of {name}": x
        for name in frame
        if name not in measured
        for i, (_, x) in enumerate(ranks.as_numbers(name, grid.fields[name], grid.below[name]))
    }
    parts |= {
        f"the mean change of {name}": np.abs(x - grid.previous(x))
        if name in measured
        else (x != grid.previous(x)) * 1.0
        for name, x in ((name, grid.below[name]) for name in frame)
    }
    tables = [pd.DataFrame(parts).groupby(grid.owner).mean()]
    for how in ("mean", "std", "first", "last"):
        part = frame[measured if how in ("mean", "std") else list(frame)].groupby(grid.owner).agg(how)
        tables.append(part.add_prefix(f"the {how.replace('std', 'spread of')} "))
    return found | {name: x.to_numpy() for name, x in pd.concat(tables, axis=1).reindex(range(grid.parents)).items()}


def of_parents(grid: Grid, summary: dict[str, Values]) -> Features:
    """Each parent with the `summary` of its rows."""
    found = {feature: x for name, values in grid.above.items() for feature, x in _of_values(grid, name, values).items()}
    return _features(found | summary, grid.holders("parent"))
