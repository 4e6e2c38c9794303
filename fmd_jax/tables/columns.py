"""Columns: inferring their type, and turning them into slots and back.

A slot is what the generator draws in one go: a code of at most 64, and a position. A constant column needs
no slot, and one of many categories is spelt as several digits.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from fmd_jax.data import clock, dates, numbers
from fmd_jax.data.clock import Clock
from fmd_jax.errors import InputError
from fmd_jax.tables import categorical, numeric
from fmd_jax.tables.categorical import Categorical
from fmd_jax.tables.numeric import Numeric

MOST_CODES = 64
TYPES = ("category", "number", "date", "id")


class Slots(NamedTuple):
    """Encoded rows. A code of -1 is not given."""

    codes: Int[np.ndarray, "slot row"]
    positions: Float[np.ndarray, "slot row"]


class Options(NamedTuple):
    """The settings that encodings depend on."""

    modes: int
    ranks: bool
    min_parents: int
    parents: int
    date_order: str
    rng: np.random.Generator


def cast(values: pd.Series, dtype: str, categories: tuple[Any, ...] = ()) -> pd.Series:
    """To a pandas type by name; "ordered" and "category" are categorical types, whose order `categories` gives."""
    if dtype not in ("category", "ordered"):
        return values.astype(dtype)
    extra = pd.Index(values.dropna().unique()).difference(list(categories), sort=False)
    return values.astype(pd.CategoricalDtype([*categories, *extra], ordered=dtype == "ordered"))


def made_up(name: Any, numbers: Int[np.ndarray, " row"], dtype: str) -> pd.Series:
    """Ids: the numbers themselves in a number column, and "name_number" in any other."""
    series = pd.Series(numbers, copy=False)
    if dtype.lower().startswith(("int", "uint", "float")):
        fits = dtype.lower().endswith("64") or (
            not dtype.lower().startswith("float") and numbers.max(initial=0) <= np.iinfo(dtype.lower()).max
        )
        return series.astype(dtype) if fits else series
    return cast(f"{name}_" + series.astype("str"), dtype if dtype in ("object", "string", "category") else "str")


@dataclasses.dataclass(frozen=True)
class Column:
    """One column's encoding. Dates are numbers on a `clock`."""

    name: Any
    dtype: str
    codec: Numeric | Categorical
    clock: Clock | None = None
    categories: tuple[Any, ...] = ()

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
            return as_floats(column, place)
        values, present = np.full(len(column), np.nan), _has_date(column)
        if present.any():
            values[present] = self.clock.ticks(column[present], place)
        return values

    def encode(self, column: pd.Series, place: str) -> Slots:
        """The slots of a column of values."""
        if isinstance(self.codec, Numeric):
            codes, positions = self.codec.encode(self._as_numbers(column, place))
        else:
            codes, positions = self.codec.encode(column, place), np.zeros(len(column), np.float32)
        digits = np.unravel_index(codes.clip(0), self.radices) if len(self.radices) > 1 else [codes] * len(self.radices)
        shape = (len(self.radices), len(column))
        return Slots(
            np.where(codes < 0, -1, np.reshape(digits, shape)).astype(np.int8), np.broadcast_to(positions, shape)
        )

    def decode(self, slots: Slots, first_row: int = 0) -> pd.Series:
        """The inverse of `encode`. Made-up values are numbered by row, counting from `first_row`."""
        count = slots.codes.shape[1]
        if len(self.radices) == 1:
            codes = slots.codes[0]
        else:
            codes = (
                np.ravel_multi_index(tuple(slots.codes), self.radices) % self.codec.size
                if self.radices
                else np.zeros(count, int)
            )
        if isinstance(self.codec, Numeric):
            values = self.codec.decode(codes, slots.positions[0] if self.radices else np.zeros(count))
            if self.clock:
                return self.clock.write(np.nan_to_num(values).astype(np.int64)).mask(np.isnan(values))
            return cast(pd.Series(values, copy=False), self.dtype, self.categories)
        known = pd.Series([*self.codec.values, *[None] * self.codec.invents], dtype=object)
        if not self.codec.invents:
            return pd.Series(
                cast(known, self.dtype, self.categories).array.take(codes),
                dtype=object if self.dtype == "object" else None,
                copy=False,
            )
        invented = made_up(self.name, self.codec.first_number + first_row + np.arange(count), self.dtype)
        if not self.codec.values:
            return invented
        return cast(
            invented.astype(object).where(codes == len(self.codec.values), known.to_numpy()[codes]),
            self.dtype,
            self.categories,
        )


def as_floats(column: pd.Series, place: str) -> Float[np.ndarray, " row"]:
    """A column that must hold finite numbers or gaps."""
    if column.dtype.kind not in "biuf":
        return numbers.parse(numbers.as_texts(column.astype("string")), ".", lambda row: f"{place}, row {row + 1}")
    values = column.to_numpy(float, na_value=np.nan)
    if np.isinf(values).any():
        raise InputError(
            f"{place}, row {np.isinf(values).argmax() + 1} is infinite; replace it by a number, or leave it empty"
        )
    return values


def _has_date(column: pd.Series) -> np.ndarray:
    return (
        np.asarray(numbers.as_texts(column.astype("string")).is_valid())
        if column.dtype.kind == "O"
        else column.notna().to_numpy()
    )


def infer_type(column: pd.Series, place: str, date_order: str = "") -> str:
    """One of `TYPES`. Identifiers are found later, among the categories."""
    present = column.dropna()
    if categorical.are_identifying_numbers(column):
        return "category"
    if column.dtype.kind in "iuf" or (
        column.dtype == object
        and pd.api.types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float", "decimal")
    ):
        return "number"
    return "date" if len(present) and dates.read(column, place, date_order) else "category"


def fit(
    column: pd.Series, owner: Int[np.ndarray, " row"], declared: str | None, place: str, options: Options
) -> Column:
    """The encoding of a column whose rows belong to the parents `owner`."""
    kind, dtype, categories = declared or infer_type(column, place, options.date_order), str(column.dtype), ()
    if kind == "id":
        return Column(column.name, dtype, categorical.identifier(column))
    if kind == "category":
        codec = categorical.fit(column, owner, options.parents, options.min_parents, bool(declared))
        if isinstance(column.dtype, pd.CategoricalDtype):
            dtype, emitted = "ordered" if column.dtype.ordered else dtype, set(codec.values)
            categories = tuple(value for value in categorical.plain_values(column.dtype.categories) if value in emitted)
        return Column(column.name, dtype, codec, None, categories)
    fitted = None
    if kind == "date":
        values, present = np.full(len(column), np.nan), _has_date(column)
        fitted, values[present] = clock.fit(column[present], place, options.date_order)
    else:
        values, dtype = as_floats(column, place), dtype if column.dtype.kind in "iuf" else "float64"
    precision = 2.0**-23 if dtype.lower() == "float32" else 2.0**-52
    return Column(column.name, dtype, numeric.fit(values, options.modes, options.ranks, options.rng, precision), fitted)


def from_json(description: dict[str, Any]) -> Column:
    """The inverse of `dataclasses.asdict`."""
    fields: Any = {
        name: tuple(value) if isinstance(value, list) else value for name, value in description["codec"].items()
    }
    codec = Numeric(**fields) if "knots" in fields else Categorical(**fields)
    fitted = description["clock"] and clock.from_json(description["clock"])
    return Column(description["name"], description["dtype"], codec, fitted, tuple(description["categories"]))


def join(parts: list[Slots], rows: int) -> Slots:
    """Columns' slots, stacked. A table with nothing to draw gets one idle slot, so that no shape is empty."""
    if not any(len(part.codes) for part in parts):
        return Slots(np.zeros((1, rows), np.int8), np.zeros((1, rows), np.float32))
    return Slots(*map(np.concatenate, zip(*parts, strict=True)))


def decode_all(columns: tuple[Column, ...], slots: Slots, first_row: int = 0) -> list[pd.Series]:
    """The inverse of `join` over each column's `encode`."""
    ends = np.cumsum([0, *(len(column.radices) for column in columns)])
    return [
        column.decode(Slots(slots.codes[a:b], slots.positions[a:b]), first_row)
        for column, a, b in zip(columns, ends, ends[1:], strict=False)
    ]
