"""How two linked tables become slots, and how slots become tables like them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int
from ml_collections import ConfigDict

from fmd_jax.data import names
from fmd_jax.errors import InputError, listing
from fmd_jax.schema import clock, description, rarity, relational, table_schema
from fmd_jax.schema.clock import Clock
from fmd_jax.schema.relational import Linked
from fmd_jax.tables import calendar, categorical, columns
from fmd_jax.tables.calendar import CalendarColumn
from fmd_jax.tables.categorical import Categorical
from fmd_jax.tables.columns import Column, IdSource, Options, Slots
from fmd_jax.tables.numeric import Numeric

PerParent = Int[np.ndarray, " parent"]
# The first slot of a parent, where there are keyless rows: whether it only stands in for one.
_STAND_IN = Column("keyless", "bool", Categorical((False, True)))


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The parent generator draws `parent`, `lifted`, `count` and `start`; the child's draws `child` and `gap`.

    `lifted` are child columns that are constant within a parent. `start` is the first tick or, if
    `from_end`, how far before the latest possible one that is. `gap` is the ticks until the next row.
    Of a key's columns, `keys` get new values; any others are attributes among `parent`.
    There are `keyless` rows without a key for each row with one; `blanks` are their empty columns, with types.
    """

    parent: tuple[Column, ...]
    lifted: tuple[Column, ...]
    count: Column
    start: Column
    child: tuple[Column, ...]
    gap: Column
    calendar: tuple[CalendarColumn, ...]
    keys: tuple[Column, ...]
    clock: Clock
    parent_names: tuple[Any, ...]
    child_names: tuple[Any, ...]
    parent_key: tuple[Any, ...]
    child_key: tuple[Any, ...]
    time: Any
    last: int
    least_gap: int
    from_end: bool
    keyless: float = 0.0
    blanks: tuple[tuple[Any, str], ...] = ()

    @property
    def parent_columns(self) -> tuple[Column, ...]:
        """All that the parent generator draws, in order."""
        return (*[_STAND_IN] * bool(self.keyless), *self.parent, *self.lifted, self.count, self.start)

    @property
    def child_columns(self) -> tuple[Column, ...]:
        """All that the sequence generator draws, in order."""
        return (*self.child, self.gap)

    @property
    def key(self) -> list[Any]:
        """As `relational.link` takes it."""
        return relational.joined_key(self.parent_key, self.child_key)

    def latest_start(self, lengths: PerParent) -> PerParent:
        """The last tick from which sequences still end within the real period."""
        return self.last - np.maximum(lengths - 1, 0) * self.least_gap


def from_json(stored: dict[str, Any]) -> Encoding:
    """The inverse of `dataclasses.asdict`."""
    fields: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
    fields |= {name: tuple(map(columns.from_json, fields[name])) for name in ("parent", "lifted", "child", "keys")}
    fields |= {name: columns.from_json(fields[name]) for name in ("count", "start", "gap")}
    fields["blanks"] = tuple(map(tuple, stored.get("blanks", ())))
    derived = tuple(
        CalendarColumn(**{**c, "seen": tuple(c["seen"]), "values": tuple(c["values"])}) for c in fields["calendar"]
    )
    return Encoding(**{**fields, "calendar": derived, "clock": clock.from_json(fields["clock"])})


def _gaps(tables: Linked) -> tuple[pd.Series, np.ndarray]:
    """Ticks from each row to the next, and which rows have a next."""
    followed = np.append(tables.owner[1:] == tables.owner[:-1], False)
    gaps = np.diff(tables.ticks, append=0)
    return pd.Series(np.where(followed, gaps, gaps[followed][0] if followed.any() else 1), name="gap"), followed


def _first_rows(tables: Linked) -> PerParent:
    """Each parent's first child row; a childless one borrows another's, for values that nobody sees."""
    parents = np.flatnonzero(tables.lengths)
    return np.where(tables.lengths > 0, tables.offsets, tables.offsets[np.resize(parents, len(tables.parent))])


def in_shared_period(tables: Linked, least: int) -> tuple[Linked, int]:
    """Ticks counted from a start, and the last tick, that are no one parent's. A few rows may fall outside."""
    low, high = rarity.bounds(tables.ticks.astype(float), tables.owner, least)
    start = min(max(int(np.ceil(low)), 0), int(tables.ticks.max()))
    moved = tables._replace(
        clock=tables.clock.starting_at(start), ticks=tables.ticks - start, keyless_ticks=tables.keyless_ticks - start
    )
    return moved, int(np.clip(int(high) - start, 0, moved.ticks.max()))


def _fit_timing(tables: Linked, last: int, options: Options) -> dict[str, Any]:
    """The hidden columns that say when and for how long sequences run."""

    def hidden(name: str, values: Any, owner: np.ndarray) -> Column:
        number = description.Column(name, type="number")
        return columns.fit(pd.Series(values, name=name), owner, number, options._replace(ranks=True))

    (gaps, followed), first = _gaps(tables), _first_rows(tables)
    measured = followed if followed.any() else ~followed
    gap = hidden("gap", gaps[measured], tables.owner[measured])
    least_gap, starts = int(span_of(gap)[0]), tables.ticks[first]
    before_latest = last - (tables.lengths[tables.owner[first]] - 1) * least_gap - starts
    from_end = len(np.unique(before_latest)) < len(np.unique(starts))
    return {
        "count": hidden("rows", tables.lengths, np.arange(len(first))),
        "start": hidden("start", before_latest if from_end else starts, tables.owner[first]),
        "gap": gap,
        "last": last,
        "least_gap": least_gap,
        "from_end": from_end,
    }


def span_of(column: Column) -> tuple[float, float]:
    """The least and the greatest value that a number column can take."""
    codec = column.codec
    assert isinstance(codec, Numeric)
    values = [mass for mass in codec.masses if mass is not None] + [codec.low, codec.high] * bool(codec.intervals)
    return min(values), max(values)


def fit(
    tables: Linked, schema: description.Schema, last: int, config: ConfigDict, rng: np.random.Generator
) -> Encoding:
    """Every encoding. In a flat table the lifted columns are shown in the parent table too."""
    least, private = config.data.min_parents, table_schema.private_texts(tables, schema)
    options = Options(config.model.modes, config.model.ranks, least, config.data.date_order, rng, private)
    below = {column.name: column for column in schema.tables["child"]}
    above = {column.name: column for column in schema.tables.get("parent", below.values())}

    def fit_all(frame: pd.DataFrame, owner: np.ndarray, described: dict[Any, description.Column]) -> list[Column]:
        fitted = [columns.fit(values, owner, described[name], options) for name, values in frame.items()]
        return fitted + [z for c in fitted for z in columns.zone_columns(frame[c.name], owner, c.clock, least)]

    renewed = [name for name in tables.parent_key if above[name].type == "id"]
    own, first = tables.child.drop(columns=[*tables.child_key, tables.time]), _first_rows(tables)
    lifted = [name for name in own if tables.is_constant_within_parents(own[name])]
    varying = own.drop(columns=lifted)
    dated = varying[[name for name in varying if below[name].type != "id" and tables.clock.spelling]]
    derived = calendar.find(dated, tables.clock.stamps(tables.ticks), tables.owner, least)
    rows, holder = tables.all_rows()
    child = fit_all(rows[varying.columns.drop([column.name for column in derived])], holder, below)
    inherited = fit_all(own[lifted].take(first), tables.owner[first], below)
    for zone in columns.zone_columns(rows[tables.time], holder, tables.clock, least):
        codes = pd.Series(zone.encode(tables.child[tables.time], "").codes.sum(0))
        (inherited if tables.is_constant_within_parents(codes) else child).append(zone)
    empty = [*tables.child_key, *(name for name in lifted if tables.keyless[name].isna().all())]
    return Encoding(
        parent=tuple(fit_all(tables.parent.drop(columns=renewed), np.arange(len(tables.parent)), above)),
        lifted=tuple(inherited),
        child=tuple(child),
        calendar=tuple(derived),
        keys=tuple(Column(n, str(tables.parent[n].dtype), categorical.identifier(tables.parent[n])) for n in renewed),
        clock=tables.clock,
        parent_names=(*tables.parent.columns, *lifted * tables.flat),
        child_names=tuple(tables.child.columns),
        parent_key=tables.parent_key,
        child_key=tables.child_key,
        time=tables.time,
        keyless=len(tables.keyless) / len(tables.child),
        blanks=tuple((name, str(rows[name].dtype)) for name in empty if len(tables.keyless)),
        **_fit_timing(tables, last, options),
    )


def reused(earlier: Encoding, fresh: Encoding) -> Encoding:
    """`earlier`, for training further on the tables of `fresh`: in their period, and with ids that avoid theirs."""
    if (earlier.parent_names, earlier.child_names, str(earlier.clock)) != (
        fresh.parent_names,
        fresh.child_names,
        str(fresh.clock),
    ):
        raise InputError(
            f"start was fitted to rows {earlier.clock} with the columns "
            f"{listing([*earlier.parent_names, *earlier.child_names])}; give tables like those"
        )
    forms = {c.name: getattr(c.codec, "form", None) for c in (*fresh.parent, *fresh.lifted, *fresh.child)}

    def renewed(column: Column) -> Column:
        if not (isinstance(column.codec, Categorical) and column.codec.form and forms.get(column.name)):
            return column
        return dataclasses.replace(column, codec=dataclasses.replace(column.codec, form=forms[column.name]))

    parts: Any = {part: tuple(map(renewed, getattr(earlier, part))) for part in ("parent", "lifted", "child")}
    return dataclasses.replace(earlier, keys=fresh.keys, clock=fresh.clock, last=fresh.last, **parts)


def _encode(wanted: tuple[Column, ...], frame: pd.DataFrame) -> list[Slots]:
    """Columns that the frame lacks are not given."""

    def encode(column: Column) -> Slots:
        shape = (len(column.radices), len(frame))
        for name in names.matching(frame, column.name if column.zone_of is None else column.zone_of):
            return column.encode(frame[name], f"column {name!r}")
        return Slots(np.full(shape, -1, np.int8), np.zeros(shape, np.float32))

    return list(map(encode, wanted))


def _parent_slots(encoding: Encoding, own: pd.DataFrame, lifted: pd.DataFrame, timing: pd.DataFrame) -> Slots:
    genuine = [_STAND_IN.encode(pd.Series(np.zeros(len(own), bool)), "")] * bool(encoding.keyless)
    parts = [
        *_encode(encoding.parent, own),
        *_encode(encoding.lifted, lifted),
        *_encode((encoding.count, encoding.start), timing),
    ]
    return columns.join([*genuine, *parts], len(own))


def encode_parents(encoding: Encoding, frame: pd.DataFrame) -> Slots:
    """The slots of parents that a user gives, with -1 for all that is left to draw."""
    # A name that both tables have means the parent's column.
    lifted = frame.drop(columns=[column.name for column in encoding.parent], errors="ignore")
    return _parent_slots(encoding, frame, lifted, frame.iloc[:, :0])


def encode_children(encoding: Encoding, rows: pd.DataFrame, gaps: pd.Series) -> Slots:
    """The slots of child rows."""
    return columns.join([*_encode(encoding.child, rows), encoding.gap.encode(gaps, "gap")], len(rows))


def encode(encoding: Encoding, tables: Linked) -> tuple[Slots, Slots]:
    """The slots of the parents and of their children."""
    first, lengths = _first_rows(tables), tables.lengths
    starts = tables.ticks[first]
    if encoding.from_end:
        starts = encoding.latest_start(lengths[tables.owner[first]]) - starts
    timing = pd.DataFrame({"rows": lengths, "start": starts})
    parents = _parent_slots(encoding, tables.parent, tables.child.take(first), timing)
    return parents, encode_children(encoding, tables.child, _gaps(tables)[0])


def stand_ins(parents: Slots, models: PerParent) -> Slots:
    """A parent for each keyless row: one of `parents`, marked as a stand-in."""
    chosen = parents.take(models)
    chosen.codes[0] = 1
    return chosen


class Parents(NamedTuple):
    """Decoded parents: the table, the columns that their children repeat, and when and how long they run."""

    table: pd.DataFrame
    inherited: dict[Any, pd.Series]
    lengths: PerParent
    starts: PerParent


def decode_parents(encoding: Encoding, slots: Slots, ids: IdSource, given: pd.DataFrame | None = None) -> Parents:
    """Values that were `given` come back as they were."""
    *parts, count, start = columns.split(encoding.parent_columns, slots)[bool(encoding.keyless) :]
    nothing, own_count = Slots(slots.codes[:0], slots.positions[:0]), len(encoding.parent)
    own = columns.decode_all(
        (*encoding.parent, *encoding.keys), parts[:own_count] + [nothing] * len(encoding.keys), ids
    )
    lifted = columns.decode_all(encoding.lifted, parts[own_count:], ids)
    for name, values in [] if given is None else given.items():
        home = own if name in own else lifted
        gaps_are_drawn = values.hasnans and not _may_be_empty(encoding, name)
        home[name] = values.where(values.notna(), home[name]) if gaps_are_drawn else values
    keys = {theirs: own[ours] for ours, theirs in zip(encoding.parent_key, encoding.child_key, strict=True)}
    lengths, starts = (
        c.decode(part, ids).to_numpy(np.int64) for c, part in ((encoding.count, count), (encoding.start, start))
    )
    latest = np.maximum(encoding.latest_start(lengths), 0)
    starts = np.clip(latest - starts if encoding.from_end else starts, 0, latest)
    table = pd.DataFrame({name: (lifted | own)[name] for name in encoding.parent_names})
    return Parents(table, lifted | keys, lengths, starts)


def _may_be_empty(encoding: Encoding, name: Any) -> bool:
    codecs = [column.codec for column in (*encoding.parent, *encoding.lifted) if column.name == name]
    return any(None in (codec.values if isinstance(codec, Categorical) else codec.masses) for codec in codecs)


def decode_children(
    encoding: Encoding,
    inherited: dict[Any, pd.Series],
    owner: Int[np.ndarray, " row"],
    slots: Slots,
    ticks: Int[np.ndarray, " row"],
    ids: IdSource,
) -> pd.DataFrame:
    """The child table, with the input's columns in the input's order."""
    values = {name: pd.Series(x.array.take(owner), dtype=x.dtype, copy=False) for name, x in inherited.items()}
    values |= columns.decode_all(encoding.child, columns.split(encoding.child, slots), ids)
    values |= {column.name: column.write(encoding.clock.stamps(ticks)) for column in encoding.calendar}
    values[encoding.time] = encoding.clock.write(ticks, values.get(f"zone of {encoding.time}"))
    return pd.DataFrame({name: values[name] for name in encoding.child_names}, copy=False)
