"""The figures of a report on tables."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from fmd_jax.evaluation import columns, figures, table_features, table_metrics
from fmd_jax.evaluation.columns import Side
from fmd_jax.evaluation.figures import Section
from fmd_jax.evaluation.verdicts import Verdict
from fmd_jax.schema import ranks
from fmd_jax.schema.grid import Field, Grid, Values

_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_WHOLE = Field("number", 1.0)


def _both(grids: tuple[Grid, Grid], table: str, values: Callable[[Grid], Values]) -> list[Side]:
    return [Side(values(grid), grid.holders(table)) for grid in grids]


def _column(grids: tuple[Grid, Grid], name: str, table: str = "child") -> list[Side]:
    return _both(grids, table, lambda grid: grid.get(name, table))


def _time(grids: tuple[Grid, Grid], least: int) -> Section:
    section, time = Section("Time", ["Shares of rows, or of parents."], []), grids[0].time
    field, times = grids[0].fields[time], _column(grids, time)
    figures.distribution(section, f"rows over {time}", field, times, least, 100)
    for part, real in table_features.calendar(times[0].values).items() if field.kind == "date" else ():
        if np.ptp(real) > 0:
            sides = [Side(table_features.calendar(side.values)[part], side.owner) for side in times]
            figures.distribution(
                section, f"rows by {part}", Field("label", 1, _WEEKDAYS) if part == "weekday" else _WHOLE, sides, least
            )
    gaps = [
        Side(np.diff(grid.get(time), prepend=0)[~grid.starts], grid.holders("child")[~grid.starts]) for grid in grids
    ]
    unit = Field("number", 1.0 if (gaps[0].values % 1 == 0).all() else 0.0)
    figures.distribution(section, f"gaps between rows{', in days' * (field.kind == 'date')}", unit, gaps, least)
    figures.distribution(
        section, "rows of each parent", _WHOLE, _both(grids, "parent", lambda grid: grid.lengths * 1.0), least
    )
    return section


def _distance(field: Field, sides: list[Side]) -> float:
    real, ours = (
        np.bincount(columns.bins(sides[0].values, field, s.values), minlength=table_metrics.BINS) / len(s.values)
        for s in sides
    )
    return float(np.abs(real - ours).sum())


def _pairs(grids: tuple[Grid, Grid], least: int) -> Section:
    section, real = (
        Section("Pairs of columns", ["The first is along the bottom. The pairs that are most off come first."], []),
        grids[0],
    )
    names = [
        name
        for name, field in real.fields.items()
        if field.kind != "label" and len(np.unique(real.get(name)[:2000])) > 2
    ]
    if len(names) > 1:
        usual, found = (ranks.correlations([grid.get(name) for name in names])[0] for grid in grids)
        pairs = sorted(
            itertools.combinations(range(len(names)), 2), key=lambda p: -abs(usual[p] - found[p]) - 0.05 * abs(usual[p])
        )
        captions = {f"{names[i]} and {names[j]}": (names[i], names[j]) for i, j in pairs}
        section.text.extend([f"{len(pairs) - 6:,} more are not shown."] * (len(pairs) > 6))
        for caption, (a, b) in list(captions.items())[:6]:
            figures.density(
                section, caption, (real.fields[a], real.fields[b]), _column(grids, a), _column(grids, b), least
            )
    return section


def _totals(grids: tuple[Grid, Grid], order: list[str], least: int) -> Section:
    section, real = Section("Totals for each parent", [], []), grids[0]
    numbers = [name for name in order if name in real.varying and real.fields[name].kind == "number"]
    for name in section.first([name for name in numbers if name != real.time], 3):
        sums = [Side(grid.summary(grid.get(name), "sum"), grid.holders("parent")) for grid in grids]
        figures.distribution(section, f"sum of {name}", real.fields[name], sums, least)
    return section


def _rhythms(scorer: table_metrics.Scorer, samples: table_metrics.Prepared, analytic: Any) -> list[Section]:
    text = "Means over parents; numbers are taken by decile. Estimates lie above an analytic envelope."
    envelopes, lags = Section("Spectral envelopes", [text], []), Section("Autocorrelation", ["Means over parents."], [])
    if scorer.steps < table_metrics.LEAST_STEPS:
        return [
            Section(
                "Rhythms", [f"Not shown: a typical sequence has {scorer.steps} row(s), too few for a spectrum."], []
            )
        ]
    sides, errors = (scorer.real, samples), scorer.by_column(samples, scorer.real)["autocorrelation"]
    frequencies, order = np.fft.rfftfreq(scorer.steps)[1:], [scorer.columns[i] for i in np.argsort(-errors)]
    for name in envelopes.first(lags.first(order, 3) and order, 3):
        i = scorer.columns.index(name)
        with envelopes.figure(name, "frequency (cycles per row)") as axes:
            figures.compare(axes, frequencies, *(side.envelope[:, i, 1:].mean(0) for side in sides))
            if analytic is not None and (truth := analytic(scorer.steps)) is not None:
                axes.plot(frequencies, truth[1:], color=figures.OTHER, linewidth=1, label="analytic")
        with lags.figure(name, "lag (rows)") as axes:
            figures.compare(
                axes,
                np.arange(samples.autocorrelation.shape[2]),
                *(side.autocorrelation[:, i].mean(0) for side in sides),
            )
    return [envelopes, lags]


def sections(
    real: Grid,
    ours: Grid,
    verdicts: list[Verdict],
    least: int,
    scorer: table_metrics.Scorer,
    samples: table_metrics.Prepared,
    analytic: Any,
    shown: Collection[str],
) -> list[Section]:
    """Those `shown` of time, child, parent, pairs, totals and rhythms; that with the most blamed column first."""
    grids = real.some(200_000), ours.some(200_000)
    tables = {name: "parent" if name in real.above else "child" for name in real.fields}
    distances = {name: _distance(real.fields[name], _column(grids, name, table)) for name, table in tables.items()}
    order = figures.worst_first(list(tables), verdicts, distances)

    def own_columns(table: str, title: str) -> Section:
        section = Section(title, [], [])
        for name in section.first([name for name in order if tables[name] == table and name != real.time], 12):
            figures.distribution(section, name, real.fields[name], _column(grids, name, table), least)
        return section

    drawers: dict[str, Callable[[], list[Section]]] = {
        "time": lambda: [_time(grids, least)],
        "child": lambda: [own_columns("child", "Columns of the rows")],
        "parent": lambda: [own_columns("parent", "Columns of the parents")],
        "pairs": lambda: [_pairs((real.some(20_000), ours.some(20_000)), least)],
        "totals": lambda: [_totals(grids, order, least)],
        "rhythms": lambda: _rhythms(scorer, samples, analytic),
    }
    places = ["time" if name == real.time else tables[name] for name in order] + ["pairs", "totals", "rhythms"]
    return [section for place in dict.fromkeys(places) if place in shown for section in drawers[place]()]
