"""How two linked tables become slots, and how slots become tables like them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int
from ml_collections import ConfigDict

from fmd_jax.data import clock, delimited
from fmd_jax.data.clock import Clock
from fmd_jax.data.relational import Linked, key_names
from fmd_jax.errors import InputError, listing
from fmd_jax.tables import calendar, categorical, columns
from fmd_jax.tables.calendar import CalendarColumn
from fmd_jax.tables.columns import Column, Options, Slots

PerParent = Int[np.ndarray, " parent"]


@dataclasses.dataclass(frozen=True)
class Schema:
    """The parent generator draws `parent`, `lifted`, `count` and `start`; the child's draws `child` and `gap`.

    `lifted` are child columns that are constant within a parent. `start` is the first tick or, if
    `from_end`, how far before the latest possible one that is. `gap` is the ticks until the next row.
    Of a key's columns, `keys` get new values; any others are attributes among `parent`.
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

    @property
    def parent_columns(self) -> tuple[Column, ...]:
        """All that the parent generator draws, in order."""
        return (*self.parent, *self.lifted, self.count, self.start)

    @property
    def child_columns(self) -> tuple[Column, ...]:
        """All that the sequence generator draws, in order."""
        return (*self.child, self.gap)

    def latest_start(self, lengths: PerParent) -> PerParent:
        """The last tick from which sequences still end within the real period."""
        return self.last - np.maximum(lengths - 1, 0) * self.least_gap


def from_json(description: dict[str, Any]) -> Schema:
    """The inverse of `dataclasses.asdict`."""
    fields: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in description.items()}
    fields |= {name: tuple(map(columns.from_json, fields[name])) for name in ("parent", "lifted", "child", "keys")}
    fields |= {name: columns.from_json(fields[name]) for name in ("count", "start", "gap")}
    derived = tuple(
        CalendarColumn(**{**c, "seen": tuple(c["seen"]), "values": tuple(c["values"])}) for c in fields["calendar"]
    )
    return Schema(**{**fields, "calendar": derived, "clock": clock.from_json(fields["clock"])})


def declared_types(text: str) -> dict[str, str]:
    """From "zip:category,born:date" to a type for each plain column name."""
    pairs = {
        delimited.plain(name): kind.strip() for name, _, kind in (item.rpartition(":") for item in key_names(text))
    }
    if "" in pairs or not set(pairs.values()) <= set(columns.TYPES):
        raise InputError(
            f"config.data.types must read column:type,column:type with types among {listing(columns.TYPES)}, not "
            f"{text!r}"
        )
    return pairs


def _gaps(tables: Linked) -> tuple[pd.Series, np.ndarray]:
    """Ticks from each row to the next, and which rows have a next."""
    followed = np.append(tables.owner[1:] == tables.owner[:-1], False)
    gaps = np.diff(tables.ticks, append=0)
    return pd.Series(np.where(followed, gaps, gaps[followed][0] if followed.any() else 1), name="gap"), followed


def _first_rows(tables: Linked) -> PerParent:
    """Each parent's first child row; a childless one borrows another's, for values that nobody sees."""
    parents = np.flatnonzero(tables.lengths)
    return np.where(tables.lengths > 0, tables.offsets, tables.offsets[np.resize(parents, len(tables.parent))])


def _is_constant_within_parents(column: pd.Series, tables: Linked) -> bool:
    codes = pd.factorize(column)[0]
    return tables.lengths.max() > 1 and bool((codes == codes[tables.offsets[tables.owner]]).all())


def fit(tables: Linked, config: ConfigDict, flat: bool, rng: np.random.Generator) -> Schema:
    """Infer every encoding. In a `flat` table the lifted columns are shown in the parent table too."""
    parent, child, everyone = tables.parent, tables.child, np.arange(len(tables.parent))
    options = Options(
        config.model.modes, config.model.ranks, config.data.min_parents, len(parent), config.data.date_order, rng
    )
    types = declared_types(config.data.types)
    for name in types:
        delimited.find_column(
            list({delimited.plain(c): c for c in [*parent, *child]}.values()), name, "the data", "config.data.types"
        )

    def fit_all(frame: pd.DataFrame, owner: np.ndarray) -> tuple[Column, ...]:
        return tuple(
            columns.fit(column, owner, types.get(delimited.plain(name)), f"column {name!r}", options)
            for name, column in frame.items()
        )

    def hidden(name: str, values: Any) -> Column:
        return columns.fit(pd.Series(values, name=name), everyone, "number", name, options._replace(ranks=True))

    variety = {name: parent[name].nunique() for name in tables.parent_key}
    renewed = [
        name
        for name in variety
        if categorical.sounds_identifying(name) or variety[name] * config.data.min_parents > len(parent)
    ]
    renewed = renewed or [max(variety, key=variety.__getitem__)]
    shared = [name for name in variety if name not in renewed]
    types = dict.fromkeys(map(delimited.plain, shared), "category") | types
    own = child.drop(columns=[*tables.child_key, tables.time])
    lifted = [name for name in own if _is_constant_within_parents(own[name], tables)]
    varying = own.drop(columns=lifted)
    least_holders = config.data.min_parents if len(parent) >= categorical.LEAST_PARENTS_FOR_RARITY else 1
    derived = (
        calendar.find(varying, tables.clock.stamps(tables.ticks), tables.owner, least_holders)
        if tables.clock.spelling
        else []
    )
    (gaps, followed), first = _gaps(tables), _first_rows(tables)
    least_gap, last = int(gaps.min()), int(tables.ticks.max())
    starts = tables.ticks[first]
    before_latest = last - (tables.lengths[tables.owner[first]] - 1) * least_gap - starts
    from_end = len(np.unique(before_latest)) < len(np.unique(starts))
    return Schema(
        parent=fit_all(parent.drop(columns=renewed), everyone),
        lifted=fit_all(own[lifted].take(first), everyone),
        count=hidden("rows", tables.lengths),
        start=hidden("start", before_latest if from_end else starts),
        child=fit_all(varying.drop(columns=[column.name for column in derived]), tables.owner),
        gap=hidden("gap", gaps[followed] if followed.any() else gaps),
        calendar=tuple(derived),
        keys=tuple(Column(name, str(parent[name].dtype), categorical.identifier(parent[name])) for name in renewed),
        clock=tables.clock,
        parent_names=(*parent.columns, *lifted * flat),
        child_names=tuple(child.columns),
        parent_key=tables.parent_key,
        child_key=tables.child_key,
        time=tables.time,
        last=last,
        least_gap=least_gap,
        from_end=from_end,
    )


def _encode(schema_columns: tuple[Column, ...], frame: pd.DataFrame) -> list[Slots]:
    """Columns that the frame lacks are not given."""
    names = {delimited.plain(name): name for name in frame} | {name: name for name in frame}

    def encode(column: Column) -> Slots:
        name = names.get(column.name, names.get(delimited.plain(column.name)))
        shape = (len(column.radices), len(frame))
        return (
            Slots(np.full(shape, -1, np.int8), np.zeros(shape, np.float32))
            if name is None
            else column.encode(frame[name], f"column {name!r}")
        )

    return list(map(encode, schema_columns))


def encode_parents(schema: Schema, frame: pd.DataFrame) -> Slots:
    """The slots of parents that a user gives, with -1 for all that is left to draw."""
    # A name that both tables have means the parent's column.
    lifted = frame.drop(columns=[column.name for column in schema.parent], errors="ignore")
    timing = _encode((schema.count, schema.start), frame.iloc[:, :0])
    return columns.join([*_encode(schema.parent, frame), *_encode(schema.lifted, lifted), *timing], len(frame))


def encode(schema: Schema, tables: Linked) -> tuple[Slots, Slots]:
    """The slots of the parents and of their children."""
    first, lengths = _first_rows(tables), tables.lengths
    starts = tables.ticks[first]
    timing = pd.DataFrame(
        {
            "rows": lengths,
            "start": schema.latest_start(lengths[tables.owner[first]]) - starts if schema.from_end else starts,
        }
    )
    parents = [
        *_encode(schema.parent, tables.parent),
        *_encode(schema.lifted, tables.child.take(first)),
        *_encode((schema.count, schema.start), timing),
    ]
    children = [*_encode(schema.child, tables.child), schema.gap.encode(_gaps(tables)[0], "gap")]
    return columns.join(parents, len(tables.parent)), columns.join(children, len(tables.child))


class Parents(NamedTuple):
    """Decoded parents: the table, the columns that their children repeat, and when and how long they run."""

    table: pd.DataFrame
    inherited: dict[Any, pd.Series]
    lengths: PerParent
    starts: PerParent


def decode_parents(schema: Schema, slots: Slots, first_row: int, given: pd.DataFrame | None = None) -> Parents:
    """Keys are numbered on from `first_row`. Values that were `given` come back as they were."""
    *drawn, count, start = columns.decode_all(schema.parent_columns, slots, first_row)
    nothing = Slots(slots.codes[:0], slots.positions[:0])
    own = {
        c.name: values
        for c, values in zip(
            (*schema.parent, *schema.keys),
            [*drawn[: len(schema.parent)], *(key.decode(nothing, first_row) for key in schema.keys)],
            strict=True,
        )
    }
    lifted = {c.name: values for c, values in zip(schema.lifted, drawn[len(schema.parent) :], strict=True)}
    for name, values in [] if given is None else given.items():
        home = own if name in own else lifted
        home[name] = (
            values.where(values.notna(), home[name])
            if values.isna().any() and not _may_be_empty(schema, name)
            else values
        )
    inherited = lifted | {theirs: own[ours] for ours, theirs in zip(schema.parent_key, schema.child_key, strict=True)}
    lengths = count.to_numpy(np.int64)
    latest = np.maximum(schema.latest_start(lengths), 0)
    starts = np.clip(latest - start.to_numpy(np.int64) if schema.from_end else start.to_numpy(np.int64), 0, latest)
    return Parents(
        pd.DataFrame({name: (lifted | own)[name] for name in schema.parent_names}), inherited, lengths, starts
    )


def _may_be_empty(schema: Schema, name: Any) -> bool:
    codecs = [column.codec for column in (*schema.parent, *schema.lifted) if column.name == name]
    return any(
        None in (codec.values if isinstance(codec, categorical.Categorical) else codec.masses) for codec in codecs
    )


def decode_children(
    schema: Schema, parents: Parents, slots: Slots, ticks: Int[np.ndarray, " row"], first_row: int
) -> pd.DataFrame:
    """The child table, with the input's columns in the input's order."""
    owner = np.repeat(np.arange(len(parents.lengths)), parents.lengths)
    values = {
        name: pd.Series(column.array.take(owner), dtype=column.dtype, copy=False)
        for name, column in parents.inherited.items()
    }
    values |= {
        column.name: drawn
        for column, drawn in zip(schema.child, columns.decode_all(schema.child, slots, first_row), strict=True)
    }
    values |= {column.name: column.write(schema.clock.stamps(ticks)) for column in schema.calendar}
    values[schema.time] = schema.clock.write(ticks)
    return pd.DataFrame({name: values[name] for name in schema.child_names}, copy=False)
