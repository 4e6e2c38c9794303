"""`fmd_jax.evaluate`: score the output of any generator."""

import math
import os
from pathlib import Path
from typing import Any

from fmd_jax.data import series_set
from fmd_jax.errors import InputError, listing
from fmd_jax.schema import series_files

Metrics = dict[str, dict[str, float | None]]
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".csv.gz", ".tsv.gz")


def side_by_side(generated: dict[str, float], references: dict[str, dict[str, float]]) -> Metrics:
    """{metric: {"generated": .., "real": .., ..}}, with None for what cannot be measured."""
    rows = {"generated": generated, **references}
    return {
        metric: {name: row[metric] if math.isfinite(row[metric]) else None for name, row in rows.items()}
        for metric in generated
    }


def table_paths(folder: str | os.PathLike[str]) -> tuple[Path | None, Path]:
    """The parent file, if there is one, and the child file of a folder. A file is taken as one flat table."""
    if not Path(folder).is_dir() or Path(folder).suffix == ".parquet":
        return None, Path(folder)
    parent, child = (
        next((path for suffix in TABLE_SUFFIXES if (path := Path(folder, name + suffix)).exists()), None)
        for name in ("parent", "child")
    )
    if child is None:
        raise InputError(f"{folder} has no file named child with one of the endings {listing(TABLE_SUFFIXES)}")
    return parent, child


def _series(given: Any) -> series_set.SeriesSet:
    if isinstance(given, str | os.PathLike):
        return series_files.read(given)[0]
    pair = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    return series_set.checked(series_set.as_series(*pair)[0])


def evaluate(
    real: Any, samples: Any, test: Any = None, *, key: Any = "", time: str = "", date_order: str = ""
) -> Metrics:
    """Each metric for `samples`, beside those of three references; docs/metrics.md explains them.

    For series, `real` (the training set), `samples` and `test` are each a file, an array, or a pair (x, y).
    For tables give `key` and `time`; `real` and `samples` are each a pair (parent, child) of frames or
    files, or a folder that holds parent.csv and child.csv. `date_order` is as in `config.data`.
    """
    if not (key or time):
        from fmd_jax.evaluation import series_metrics

        scorer = series_metrics.Scorer(_series(real), None if test is None else _series(test))
        return side_by_side(scorer.score(scorer.prepare(_series(samples))), scorer.references)

    from fmd_jax.evaluation import table_metrics
    from fmd_jax.schema import relational, typed_tables

    def linked(given: Any) -> relational.Linked:
        pair = (
            table_paths(given)
            if isinstance(given, str | os.PathLike)
            else given
            if isinstance(given, tuple | list)
            else (None, given)
        )
        parent, child = (
            typed_tables.read_table(part, key=[pair[i] for pair in relational.key_pairs(key)])
            if isinstance(part, str | os.PathLike)
            else part
            for i, part in enumerate(pair)
        )
        return relational.link(parent, child, key, time, date_order)

    judge = table_metrics.Scorer(linked(real))
    return side_by_side(judge.score(judge.prepare(linked(samples))), judge.references)
