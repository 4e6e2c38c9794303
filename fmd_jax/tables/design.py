"""What compiled code depends on besides array shapes, and where a row stands in time."""

import dataclasses
from typing import Any, NamedTuple

from jaxtyping import Float, Int

from fmd_jax.arrays import Leaf
from fmd_jax.data.json_fields import frozen

# How far back a row can find its twin, or the row of a month ago.
RECENT = 32
LONG_AGO = -1e6


class Ledger(NamedTuple):
    """A running total by its slots: it changes by the weighted `terms`, negated at the `negative` codes of `by`."""

    total: int
    terms: tuple[tuple[int, float], ...]
    by: int
    negative: tuple[int, ...]
    from_zero: bool


@dataclasses.dataclass(frozen=True)
class Design:
    """Sizes and switches.

    `span` is the real period in steps and `periods` its calendar cycles. If `stamped`, every step has an
    embedding, which holds what all parents share on that date. `season` is the lag of the row that is fed
    back besides the last, or 0. `inner` is the width of each slot's second layer.
    If `shaped`, a number's law is skewed and thinned, and knows the order of its codes. With `twins`, some numbers
    follow the last row of their kind. The fields from `open_ended` to `weekdays` are the timeline's. An
    open-ended sequence ends only with at most `end_zone` steps left. With `habits`, a row
    knows which codes its parent has used. There were so many real `parents`; 0 is unknown.
    """

    width: int
    recurrent: bool
    parent_numeric: bool
    child_numeric: bool
    span: int
    periods: tuple[float, ...]
    stamped: bool
    season: int
    least_gap: int
    irregular: bool
    longest: int
    mean_length: float
    inner: int = 0
    shaped: bool = False
    twins: bool = False
    ledgers: tuple[Ledger, ...] = ()
    open_ended: bool = False
    first_day: int | None = None
    weekdays: tuple[float, ...] = ()
    end_zone: float = 0.0
    monthdays: tuple[float, ...] = ()
    parents: int = 0
    habits: bool = False

    @property
    def daily(self) -> bool:
        """Whether steps are the days of a calendar."""
        return self.first_day is not None

    @property
    def echoes(self) -> bool:
        """Whether the row fed back besides the last is that of a month ago."""
        return self.daily and not self.season

    @property
    def ring(self) -> int:
        """How many rows a sequence must keep at hand."""
        return max(self.season, RECENT if self.twins or self.echoes else 1)


def from_json(stored: dict[str, Any]) -> Design:
    """The inverse of `dataclasses.asdict`."""
    fields = frozen(stored)
    fields["ledgers"] = tuple(map(Ledger._make, fields.get("ledgers", ())))
    return Design(**fields)


class Moment(NamedTuple):
    """Where rows stand: their step and number, and the rows and steps that their parent has left.

    `earlier` are the last rows' days, latest first.
    """

    tick: Float[Leaf, " row"]
    number: Int[Leaf, " row"]
    rows_left: Int[Leaf, " row"]
    ticks_left: Float[Leaf, " row"]
    earlier: Float[Leaf, "recent row"] | None = None
