"""Candidates for rules that are formulas: sums and products within a row, running totals, and parents' totals."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from fmd_jax.schema import rules
from fmd_jax.schema.grid import Grid, Values
from fmd_jax.schema.rules import Product, Rule, Running, Sum, Total

Matrix = Float[np.ndarray, "row column"]
# A stray row spoils a least-squares fit, so it is tried on several small samples.
TRIES = 3
MOST_TERMS = 24
_NEARLY_EXACT = 0.03


def _simple(value: float, error: float) -> float:
    """The number with the fewest digits within `error`. One over a whole number, as hours are of days, counts too."""
    inverse = 1 / round(1 / value) if 1e-12 < abs(value) < 0.5 else value
    candidates = (0.0, float(f"{value:.1g}"), inverse, *(float(f"{value:.{digits}g}") for digits in range(2, 11)))
    return next((x for x in candidates if abs(x - value) <= error), value)


def _regression(x: Matrix, y: Values) -> tuple[dict[int, float], float] | None:
    """y as a few of the columns of x and a constant, with simple weights, if that is nearly exact."""
    kept, scale = np.arange(x.shape[1]), x.std(0) + 1e-300
    for _ in range(2):
        standard = (x[:, kept] - x[:, kept].mean(0)) / scale[kept]
        inverse = np.linalg.pinv(standard.T @ standard, 1e-13, hermitian=True)
        weights = inverse @ (standard.T @ (y - y.mean()))
        noise = max(
            np.sqrt(((y - y.mean() - standard @ weights) ** 2).sum() / max(len(y) - len(kept) - 1, 1)), 1e-7 * y.std()
        )
        errors = 5 * noise * np.sqrt(inverse.diagonal().clip(0))
        clear = np.abs(weights) > errors
        kept, weights, errors = kept[clear], (weights / scale[kept])[clear], (errors / scale[kept])[clear]
        if not 0 < len(kept) <= MOST_TERMS or noise > _NEARLY_EXACT * y.std():
            return None
    simple = np.array(list(map(_simple, weights, errors)))
    return dict(zip(kept.tolist(), simple.tolist(), strict=True)), _simple(
        float((y - x[:, kept] @ simple).mean()), noise
    )


def _dependencies(x: Matrix) -> Iterator[tuple[dict[int, float], float]]:
    """Weights w and a constant c with sum(w x) + c = 0, for each column that follows from those before it."""
    order = np.argsort(np.isnan(x).mean(0), kind="stable")
    complete = np.cumprod(~np.isnan(x[:, order]), 1, bool)
    count = int((complete.sum(0) >= np.arange(x.shape[1]) + 12).sum())
    if count < 2:
        return
    rows, columns = np.flatnonzero(complete[:, count - 1]), np.sort(order[:count])
    for attempt in range(TRIES if len(rows) > 2 * count + 200 else 1):
        some = x[np.random.default_rng(attempt).permutation(rows)[: 2 * count + 200]]
        basis = np.empty((len(some), 0))
        free: list[int] = []
        for j in columns[some[:, columns].std(0) > 0]:
            rest = (some[:, j] - some[:, j].mean()) / some[:, j].std()
            rest -= basis @ (basis.T @ rest)
            if rest.std() < _NEARLY_EXACT and (found := _regression(some[:, free], some[:, j])):
                yield {free[i]: weight for i, weight in found[0].items()} | {int(j): -1.0}, found[1]
            if rest.std() > 1e-7:
                basis, free = np.column_stack([basis, rest / np.linalg.norm(rest)]), [*free, int(j)]


def _solved(weights: dict[int, float], names: list[str], free: list[str]) -> list[tuple[str, rules.Terms, float]]:
    """The relation solved for each column that is `free` to be computed; first where the others only add."""
    found = [
        (
            names[j],
            tuple((names[i], _simple(-w / own, 1e-9 * abs(w / own))) for i, w in weights.items() if i != j),
            -1 / own,
        )
        for j, own in reversed(weights.items())
        if names[j] in free
    ]
    return sorted(found, key=lambda each: sum(weight < 0 for _, weight in each[1]))


def within_rows(grid: Grid, table: str, names: list[str], free: list[str]) -> Iterator[list[Rule]]:
    """For each relation among the number and date columns `names`, its readings in order of preference."""
    x = np.column_stack([grid.get(name, table) for name in names])
    for weights, constant in _dependencies(x):
        yield [Sum(table, target, terms, constant * k + 0.0) for target, terms, k in _solved(weights, names, free)]
    usable = np.array([grid.fields[name].kind == "number" for name in names]) & ((x > 0).mean(0) > 0.5)
    for weights, constant in _dependencies(np.log(np.where((x > 0) & usable, x, np.nan))):
        powers = {i: float(round(weight)) for i, weight in weights.items() if round(weight)}
        if len(powers) > 2 and set(powers.values()) <= {1, -1}:
            factor = np.exp(constant)
            yield [
                Product(table, t, terms, _simple(factor**k, 0.01 * factor**k))
                for t, terms, k in _solved(powers, names, free)
            ]


def running(grid: Grid, total: str, terms: rules.Terms, by: str = "") -> Running:
    """With the signs that the values of `by` mostly have, and whether a first row starts from nothing."""
    rule, values = Running(total, terms), grid.get(total)
    if by:
        kinds, codes = np.unique(grid.as_keys(by), return_inverse=True)
        signs = np.nan_to_num(np.sign((values - grid.previous(values)) * rule.change(grid)))
        rule = Running(total, terms, by, tuple(kinds[np.bincount(codes, signs) < 0].tolist()))
    opening = rules.differ(values, rule.change(grid), rules.slack(grid, total, terms))[grid.starts]
    return replace(rule, from_zero=bool(opening.mean() < 0.05))


def _signed(grid: Grid, total: str, amount: str) -> Iterator[Rule]:
    yield from (Running(total, ((amount, weight),)) for weight in (1.0, -1.0))
    for by in grid.varying:
        if by not in (total, amount) and len(np.unique(grid.get(by)[:500])) <= 50:
            yield running(grid, total, ((amount, 1.0),), by)


def running_totals(grid: Grid, names: list[str]) -> Iterator[list[Rule]]:
    """For each of the number columns `names` whose change is made of others, its readings."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~grid.starts))[: 2 * len(names) + 200]
    x = np.nan_to_num(np.column_stack([grid.get(name)[rows] for name in names]))
    inverse = np.linalg.pinv(np.column_stack([x, np.ones(len(x))])) if len(rows) > len(names) + 12 else None
    for j, total in enumerate(names if inverse is not None else ()):
        change = grid.get(total) - grid.previous(grid.get(total))
        y, allowed = np.nan_to_num(change[rows]), 1.6 * (grid.fields[total].step % 1)
        for i in np.flatnonzero(
            (np.abs(np.abs(x) - np.abs(y)[:, None]) <= allowed + 1e-6 * np.abs(x[:, [j]])).mean(0) > 0.97
        ):
            if i != j:
                yield list(_signed(grid, total, names[i]))
        explained, size = np.column_stack([x, np.ones(len(x))]) @ (inverse @ y), np.abs(y).max() or 1
        left, spread = np.std([(y - explained) / size, y / size], 1)  # The squares of huge values would overflow.
        if left < _NEARLY_EXACT * spread and (found := _regression(x, y)) and j not in found[0]:
            yield [Running(total, tuple((names[i], weight) for i, weight in found[0].items()))]


def parent_totals(grid: Grid) -> Iterator[list[Rule]]:
    """For each parent column that restates its rows, its readings."""
    targets = [name for name in grid.above if grid.fields[name].kind != "label"]
    some = grid.take(np.flatnonzero(grid.lengths)[:40])
    found: dict[str, list[Rule]] = {name: [] for name in targets}
    starts = np.flatnonzero(some.starts)
    for source in [name for name in grid.varying if grid.fields[name].kind != "label" and targets]:
        values = some.get(source)
        count, total = np.add.reduceat(~np.isnan(values) * 1.0, starts), np.add.reduceat(np.nan_to_num(values), starts)
        summaries = {
            "count": count,
            "sum": total,
            "mean": total / np.maximum(count, 1),
            "first": values[starts],
            "last": values[np.append(starts[1:], len(values)) - 1],
            "min": np.fmin.reduceat(values, starts),
            "max": np.fmax.reduceat(values, starts),
        }
        if source == grid.time:  # Where sequences are single rows, these would tie with the first.
            del summaries["sum"], summaries["mean"]
        table = np.array(list(summaries.values()))
        for target in targets:
            near = np.abs(table - some.above[target]) <= 0.501 * grid.fields[target].step + 1e-9 * np.abs(table)
            found[target] += [
                Total(target, how, source) for how, share in zip(summaries, near.mean(1), strict=True) if share > 0.9
            ]
    return (readings for readings in found.values() if readings)
