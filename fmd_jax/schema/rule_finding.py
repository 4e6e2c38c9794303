"""Finding the rules of real data: those that hold but for a stray few rows, where chance cannot explain that."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fmd_jax.schema import formula_finding, rules
from fmd_jax.schema.grid import Grid
from fmd_jax.schema.rules import Lookup, Order, Rising, Rule, Steady, Unique

STRAY_SHARE = 0.001
# With each column shuffled, at least this many rows, and this share of them, must break a rule.
LEAST_EVIDENCE = 15
LEAST_SHUFFLED_SHARE = 0.02
MOST_CELLS = 600_000
_SCREENED_ROWS = 400


def _matrix(grid: Grid, table: str, names: list[str], rows: np.ndarray) -> np.ndarray:
    return np.column_stack([grid.get(name, table)[rows] for name in names])


def _orders(grid: Grid, table: str, names: list[str], own: list[str]) -> Iterator[Sequence[Rule]]:
    rows = np.random.default_rng(0).permutation(len(grid.owners(table)))[:_SCREENED_ROWS]
    x, dated = _matrix(grid, table, names, rows), np.array([grid.fields[name].kind == "date" for name in names])
    yearly = np.array([dated.any() and rules.are_years(grid, name, table) for name in names])
    in_years = np.where(dated, rules.years_of(np.where(dated, x, np.nan)), x)
    for i, low in enumerate(names):
        mixed = (dated[i] & yearly) | (yearly[i] & dated)
        ours, theirs = np.where(mixed, in_years[:, [i]], x[:, [i]]), np.where(mixed, in_years, x)
        holds = (
            ((ours > theirs).sum(0) <= 2)
            & (ours < theirs).any(0)
            & ((ours > np.roll(theirs, 1, 0)).any(0) | dated[i] | mixed)
        )
        for j in np.flatnonzero(holds & (mixed | (dated == dated[i]))):
            if low in own or names[j] in own:
                yield [Order(table, low, names[j])]


def lookup(grid: Grid, table: str, source: str, target: str) -> Lookup:
    """The commonest `target` of each value of `source`."""
    frame = pd.DataFrame({"key": grid.get(source, table), "value": grid.get(target, table)}).fillna(np.inf)
    usual = frame.value_counts().reset_index().drop_duplicates("key")
    return Lookup(table, source, target, tuple(usual["key"].tolist()), tuple(usual["value"].tolist()))


def _lookups(grid: Grid, table: str, names: list[str], own: list[str]) -> Iterator[Sequence[Rule]]:
    """The evidence is pairs of different parents that agree in one column, and so in the other."""
    owner, rng = grid.owners(table), np.random.default_rng(0)
    targets = np.nan_to_num(_matrix(grid, table, own, np.arange(len(owner))), nan=np.inf)
    chance = (targets != targets[rng.permutation(len(owner))]).mean(0)
    for source in names:
        codes = pd.factorize(grid.get(source, table), use_na_sentinel=False)[0]
        firsts = np.unique(codes * (owner.max() + 1) + owner, return_index=True)[1]
        shared = codes[firsts[1:]] == codes[firsts[:-1]]
        if np.isin(codes, codes[firsts[1:]][shared]).mean() < 0.8:
            continue
        pairs = rng.permutation(np.column_stack([firsts[:-1], firsts[1:]])[shared])[: 3 * _SCREENED_ROWS]
        misses = (targets[pairs[:, 0]] != targets[pairs[:, 1]]).sum(0)
        for j in np.flatnonzero((misses <= 0.05 * chance * len(pairs)) & (chance * len(pairs) >= LEAST_EVIDENCE)):
            if own[j] != source and own[j] != grid.time:
                yield [lookup(grid, table, source, own[j])]


def _sequence_rules(grid: Grid) -> Iterator[Sequence[Rule]]:
    yield from ([Steady(name)] for name in grid.below if name in grid.above)
    measured = [name for name in grid.varying if grid.fields[name].kind != "label" and name != grid.time]
    yield from ([Rising(name)] for name in measured)
    if numbers := [name for name in measured if grid.fields[name].kind == "number"]:
        yield from formula_finding.running_totals(grid, numbers)
    if grid.time:
        labels = [name for name in grid.varying if grid.fields[name].kind == "label"]
        yield from ([Unique((name,))] for name in labels)
        yield [
            Unique((grid.time,)),
            *(Unique((grid.time, name)) for name in grid.varying if name != grid.time and grid.fields[name].step == 1),
        ]


def _candidates(grid: Grid) -> Iterator[Sequence[Rule]]:
    """Groups of rules, of which the first that holds is taken."""
    for table, own in (("parent", list(grid.above)), ("child", grid.varying)):
        names = list(dict.fromkeys([*grid.above, *own]))
        measured = [name for name in names if grid.fields[name].kind != "label"]
        if own and len(measured) > 1:
            yield from formula_finding.within_rows(grid, table, measured, [name for name in own if name != grid.time])
            yield from _orders(grid, table, measured, own)
        if own and len(names) > 1:
            yield from _lookups(grid, table, names, own)
    yield from _sequence_rules(grid)


def _shuffled(grid: Grid) -> Grid:
    rng = np.random.default_rng(0)
    above, below = ({name: rng.permutation(x) for name, x in part.items()} for part in (grid.above, grid.below))
    return replace(grid, above=above, below=below)


def _is_evident(rule: Rule, real: Grid, shuffled: Grid) -> bool:
    broken = rule.broken(real)
    if broken.mean() > STRAY_SHARE:
        return False
    if isinstance(rule, Unique) and len(rule.columns) > 1:  # Chance must be given the real times.
        shuffled = replace(shuffled, below=shuffled.below | {real.time: real.below[real.time]})
    by_chance = rule.broken(shuffled)
    # Of two dates, one may be before the other in nearly all pairs and still bind it, as a birth does a visit.
    dated = isinstance(rule, Order) and "date" in (real.fields[rule.low].kind, real.fields[rule.high].kind)
    least = max(20 * broken.sum(), 1 if dated else max(LEAST_EVIDENCE, LEAST_SHUFFLED_SHARE * len(broken)))
    return bool(by_chance.sum() >= least)


def _signature(rule: Rule) -> object:
    """Equal for readings of one relation."""
    if isinstance(rule, rules.Sum | rules.Product | rules.Running):
        return type(rule), frozenset([rule.target, *(name for name, _ in rule.terms)])
    return str(rule)


def find(real: Grid) -> list[Rule]:
    """The rules of a sample of the parents. Time grows with the square of the columns, but not with the rows."""
    rows = int(np.clip(MOST_CELLS // max(len(real.fields), 1), 2000, 40_000))
    grid, found = real.some(rows), {}
    whole = real.take(np.random.default_rng(0).permutation(real.parents)[: grid.parents]) if real.above else grid
    for sample, groups in ((grid, _candidates(grid)), (whole, formula_finding.parent_totals(whole))):
        shuffled = _shuffled(sample)
        for group in groups:
            if group and _signature(group[0]) not in found:
                for rule in itertools.islice((rule for rule in group if _is_evident(rule, sample, shuffled)), 1):
                    found[_signature(rule)] = rule
    # A number that all parents share on a date only stands in for that date.
    dated = {rule.target for rule in found.values() if isinstance(rule, Lookup) and rule.source == real.time}
    return [
        rule
        for rule in found.values()
        if not (isinstance(rule, Lookup) and rule.target in dated and rule.source != real.time)
    ]
