"""Columns turned into slots and back.

A slot is what the generator draws in one go: a code of at most 64, and a position. A constant column needs
no slot, and one of many categories is spelt as several digits.
"""

import contextlib
import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from fmd_jax.schema import amounts, clock, dates, description, identifiers, rarity, table_schema
from fmd_jax.schema.clock import Clock
from fmd_jax.tables import categorical, numeric
from fmd_jax.tables.categorical import Categorical
from fmd_jax.tables.numeric import Numeric

MOST_CODES = 64


class Slots(NamedTuple):
    """Encoded rows. A code of -1 is not given."""

    codes: Int[np.ndarray, "slot row"]
    positions: Float[np.ndarray, "slot row"]

    def take(self, rows: Int[np.ndarray, " chosen"]) -> "Slots":
        """Some of the rows."""
        return Slots(self.codes[:, rows], self.positions[:, rows])


class Options(NamedTuple):
    """The settings that encodings depend on. No category may be one of the `private` texts."""

    modes: int
    ranks: bool
    min_parents: int
    date_order: str
    rng: np.random.Generator
    private: Collection[str] = ()


class IdSource(NamedTuple):
    """Where one block of samples gets its new ids: blocks have distinct shares of each form's room."""

    rng: np.random.Generator
    share: tuple[float, float] = (0, 1)


def cast(values: pd.Series, dtype: str, categories: tuple[Any, ...] = ()) -> pd.Series:
    """To a pandas type by name; "ordered" and "category" are categorical types, whose order `categories` gives."""
    if dtype == "str":  # Before pandas 3 this spells gaps out.
        return values.astype(dtype).where(values.notna())
    if dtype not in ("category", "ordered"):
        return values.astype(dtype)
    extra = pd.Index(values.dropna().unique()).difference(list(categories), sort=False)
    return values.astype(pd.CategoricalDtype([*categories, *extra], ordered=dtype == "ordered"))


def _cast_ids(values: pd.Series, dtype: str, categories: tuple[Any, ...]) -> pd.Series:
    """A type of numbers that is too narrow for the new ids is widened."""
    if not dtype.lower().startswith(("int", "uint", "float")):
        return cast(values, dtype if dtype in ("object", "string", "category", "ordered") else "str", categories)
    with contextlib.suppress(OverflowError, ValueError):
        whole = values.astype("Int64" if values.hasnans or dtype[0].isupper() else "int64")
        narrow = whole.astype(dtype)
        return narrow if (narrow.dropna().astype("int64") == whole.dropna()).all() else whole
    return cast(values, "str")


@dataclasses.dataclass(frozen=True)
class Column:
    """One column's encoding. Dates are numbers on a `clock`, and amounts have a `spelling`.

    If the UTC offsets of a date column vary, a hidden column that is `zone_of` it holds them.
    """

    name: Any
    dtype: str
    codec: Numeric | Categorical
    clock: Clock | None = None
    categories: tuple[Any, ...] = ()
    spelling: amounts.Spelling | None = None
    zone_of: Any = None

    @property
    def radices(self) -> tuple[int, ...]:
        """The number of codes in each of this column's slots."""
        size = self.codec.size
        if size <= MOST_CODES:
            return (size,) if size > 1 or (isinstance(self.codec, Numeric) and self.codec.intervals) else ()
        digits = int(np.ceil(np.log(size) / np.log(MOST_CODES)))
        base = int(np.ceil(size ** (1 / digits)))
        return (-(-size // base ** (digits - 1)), *[base] * (digits - 1))

    def _as_numbers(self, column: pd.Series, place: str) -> Float[np.ndarray, " row"]:
        if self.clock is None:
            return amounts.read(column, place, self.spelling)
        values, present = np.full(len(column), np.nan), clock.is_filled(column)
        if present.any():
            values[present] = self.clock.ticks(column[present], place)
        return values

    def encode(self, column: pd.Series, place: str) -> Slots:
        """The slots of a column of values."""
        if isinstance(self.codec, Numeric):
            codes, positions = self.codec.encode(self._as_numbers(column, place))
        else:
            labels = column if self.zone_of is None else dates.suffixes_of(column)
            codes, positions = self.codec.encode(labels, place), np.zeros(len(column), np.float32)
        digits = np.unravel_index(codes.clip(0), self.radices) if len(self.radices) > 1 else [codes] * len(self.radices)
        shape = (len(self.radices), len(column))
        return Slots(
            np.where(codes < 0, -1, np.reshape(digits, shape)).astype(np.int8), np.broadcast_to(positions, shape)
        )

    def _codes(self, slots: Slots) -> Int[np.ndarray, " row"]:
        if len(self.radices) > 1:
            return np.ravel_multi_index(tuple(slots.codes), self.radices) % self.codec.size
        return slots.codes[0] if self.radices else np.zeros(slots.codes.shape[1], int)

    def decode(self, slots: Slots, ids: IdSource, suffixes: pd.Series | None = None) -> pd.Series:
        """The inverse of `encode`."""
        codes = self._codes(slots)
        if isinstance(self.codec, Numeric):
            values = self.codec.decode(codes, slots.positions[0] if self.radices else np.zeros(len(codes)))
            if self.clock:
                return self.clock.write(np.nan_to_num(values).astype(np.int64), suffixes).mask(np.isnan(values))
            return cast(self.spelling.write(values) if self.spelling else pd.Series(values, copy=False), self.dtype)
        known = pd.Series(self.codec.values, dtype=object)
        if not self.codec.form:
            drawn = cast(known, self.dtype, self.categories).array.take(codes)
            return pd.Series(drawn, dtype=object if self.dtype == "object" else None, copy=False)
        made = self.codec.form.make(ids.rng, len(codes), ids.share)
        if len(known):
            made = made.astype(object).where(codes == len(known), known.to_numpy().take(codes, mode="clip"))
        return _cast_ids(made, self.dtype, self.categories)


def _fit_labels(values: pd.Series, owner: Int[np.ndarray, " row"], least: int, private: Collection[str]) -> Column:
    codec = categorical.fit(values, owner, least, private)
    if not isinstance(values.dtype, pd.CategoricalDtype):
        return Column(values.name, str(values.dtype), codec)
    emitted = set(codec.values)
    order = tuple(value for value in categorical.plain_values(values.dtype.categories) if value in emitted)
    return Column(values.name, "ordered" if values.dtype.ordered else "category", codec, None, order)


def fit(values: pd.Series, owner: Int[np.ndarray, " row"], described: description.Column, options: Options) -> Column:
    """The encoding of a column whose rows belong to the parents `owner`."""
    least, dtype = 1 if described.public else options.min_parents, str(values.dtype)
    if described.type == "id":
        return Column(values.name, dtype, categorical.identifier(values))
    if described.type == "category":
        return _fit_labels(values, owner, least, () if described.public else options.private)
    numbers, fitted = table_schema.as_numbers(values, described, options.date_order)
    if fitted:  # Or its origin would be one parent's date.
        known = ~np.isnan(numbers)
        start = int(rarity.bounds(numbers[known], owner[known], least)[0])
        numbers, fitted = numbers - start, fitted.starting_at(start)
    precision = 2.0**-23 if dtype.lower() == "float32" else 2.0**-52
    codec = numeric.fit(numbers, owner, least, options.modes, options.ranks, options.rng, precision)
    spelling = amounts.Spelling(described.spelling, described.unit) if described.spelling and not fitted else None
    if not fitted and bool(spelling) == (values.dtype.kind in "iuf"):
        dtype = "str" if spelling else "float64"
    return Column(values.name, dtype, codec, fitted, spelling=spelling)


def zone_columns(values: pd.Series, owner: Int[np.ndarray, " row"], fitted: Clock | None, least: int) -> list[Column]:
    """The hidden column of a date column's offsets, if they vary."""
    if not (fitted and fitted.spelling and fitted.spelling.varied):
        return []
    codec = categorical.fit(dates.suffixes_of(values), owner, least)
    return [
        Column(
            f"zone of {values.name}", "object", Categorical(codec.values or (None,), None, True), zone_of=values.name
        )
    ]


def from_json(stored: dict[str, Any]) -> Column:
    """The inverse of `dataclasses.asdict`."""
    fields: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in stored["codec"].items()}
    if fields.get("form"):
        fields["form"] = identifiers.from_json(fields["form"])
    return Column(
        stored["name"],
        stored["dtype"],
        Numeric(**fields) if "knots" in fields else Categorical(**fields),
        stored["clock"] and clock.from_json(stored["clock"]),
        tuple(stored["categories"]),
        amounts.Spelling(**stored["spelling"]) if stored.get("spelling") else None,
        stored.get("zone_of"),
    )


def join(parts: list[Slots], rows: int) -> Slots:
    """Columns' slots, stacked. A table with nothing to draw gets one idle slot, so that no shape is empty."""
    if not any(len(part.codes) for part in parts):
        return Slots(np.zeros((1, rows), np.int8), np.zeros((1, rows), np.float32))
    return Slots(*map(np.concatenate, zip(*parts, strict=True)))


def append(first: Slots, second: Slots) -> Slots:
    """The rows of both."""
    return Slots(*map(np.hstack, zip(first, second, strict=True)))


def split(columns: tuple[Column, ...], slots: Slots) -> list[Slots]:
    """The inverse of `join`."""
    ends = np.cumsum([0, *(len(column.radices) for column in columns)])
    return [Slots(slots.codes[a:b], slots.positions[a:b]) for a, b in zip(ends, ends[1:], strict=False)]


def decode_all(columns: tuple[Column, ...], parts: list[Slots], ids: IdSource) -> dict[Any, pd.Series]:
    """Each column's values by its name."""
    pairs = list(zip(columns, parts, strict=True))
    suffixes = {column.zone_of: column.decode(part, ids) for column, part in pairs if column.zone_of is not None}
    return {column.name: column.decode(part, ids, suffixes.get(column.name)) for column, part in pairs}
