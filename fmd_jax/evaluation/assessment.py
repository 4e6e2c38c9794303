"""What scoring comes to: metrics, verdicts and the figures of the report."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from fmd_jax.evaluation.verdicts import Verdict

if TYPE_CHECKING:
    from fmd_jax.evaluation.figures import Section

Metrics = dict[str, dict[str, float | None]]
Scores = dict[str, float]


class Assessment(NamedTuple):
    """`sections` draws the figures, which only a report needs. `remarks` say what was compared, and what was not."""

    metrics: Metrics
    verdicts: list[Verdict]
    sections: Callable[[], list["Section"]]
    remarks: list[str]


def side_by_side(generated: Scores, references: dict[str, Scores]) -> Metrics:
    """{metric: {"generated": .., "real": .., ..}}, with None for what cannot be measured."""
    rows = {"generated": generated, **references}
    return {
        metric: {
            name: float(row[metric]) if math.isfinite(row.get(metric, math.nan)) else None for name, row in rows.items()
        }
        for metric in generated
    }
