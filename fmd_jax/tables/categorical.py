"""Categories as codes, without the values that could identify someone."""

import dataclasses
import hashlib
import re
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from fmd_jax.errors import InputError, check_limit, listing

Codes = Int[np.ndarray, " row"]

LEAST_PARENTS_FOR_RARITY = 20
# Up to this many values are a closed list, to which no made-up one is added.
CLOSED_LIST = 50
_IDENTIFYING = [
    "id",
    "uuid",
    "guid",
    "name",
    "surname",
    "mail",
    "email",
    "phone",
    "ssn",
    "iban",
    "address",
    "account",
    "card",
    "serial",
    "passport",
]


@dataclasses.dataclass(frozen=True)
class Categorical:
    """Codes count the `values` (None for empty), commonest first; if `invents`, one more means "make one up".

    `withheld` holds short digests of rare real values, which are accepted as input but never emitted.
    """

    values: tuple[Any, ...]
    invents: bool = False
    withheld: tuple[str, ...] = ()
    first_number: int = 1

    @property
    def size(self) -> int:
        """The number of codes."""
        return len(self.values) + self.invents

    def encode(self, column: pd.Series, place: str) -> Codes:
        """Codes; -1 for a withheld value, or an empty one where the real data had none."""
        found, distinct = pd.factorize(column)
        places = {value: code for code, value in enumerate(self.values)}
        places |= {str(value): code for value, code in places.items() if value is not None and str(value) not in places}
        codes = []
        for value in plain_values(distinct):
            code = places.get(value, places.get(str(value), len(self.values) if self.invents else -1))
            if code < 0 and _digest(value) not in self.withheld:
                known = listing(sorted(str(value) for value in self.values if value is not None), 50)
                raise InputError(f"{place}: {value!r} is not a category of the training data; choose from {known}")
            codes.append(code)
        return np.array([*codes, places.get(None, -1)])[found]


def plain_values(distinct: Any) -> list[Any]:
    """Values that JSON can hold."""
    values = [value.item() if isinstance(value, np.generic) else value for value in distinct.tolist()]
    return [value if isinstance(value, str | int | float) else str(value) for value in values]


def _digest(value: Any) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:6]


def sounds_identifying(name: Any) -> bool:
    """Whether a column's name ends, apart from "number", in a word for ids, names or contact details."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))]
    words = words[:-1] if words[1:] and words[-1] in ("number", "no", "nr") else words
    return bool(words) and words[-1] in _IDENTIFYING


def are_identifying_numbers(column: pd.Series) -> bool:
    """Whole numbers under the name of an id, or all as long as a card number and unlike a Unix time."""
    if (
        column.dtype.kind not in "iuf"
        or not len(values := column.dropna().to_numpy(float))
        or (values != values.round()).any()
    ):
        return False
    unix_time = any(1e9 <= values.min() / unit <= values.max() / unit < 2.2e9 for unit in (1e3, 1e6, 1e9))
    return sounds_identifying(column.name) or (1e11 <= values.min() > values.max() / 10 and not unix_time)


def holders(codes: Codes, owner: Codes, size: int) -> Int[np.ndarray, " value"]:
    """The number of parents under which each code occurs."""
    pairs = pd.unique(owner[codes >= 0].astype(np.int64) * size + codes[codes >= 0])
    return np.bincount(pairs % max(size, 1), minlength=size)


def first_free_number(column: pd.Series) -> int:
    """A number from which made-up ids, whether numbers or "name_number", match no real one."""
    if column.dtype.kind in "iuf":
        return int(column.max()) + 1 if column.notna().any() and column.max() < 2**62 else 1
    endings = pd.Series(column.dropna().unique()).astype(str)
    endings = endings[endings.str.startswith(f"{column.name}_")].str.extract(r"_(\d{1,15})$")[0].dropna()
    return int(endings.astype(np.int64).max()) + 1 if len(endings) else 1


def identifier(column: pd.Series) -> Categorical:
    """Every value is made up."""
    return Categorical((None,) * bool(column.isna().any()), True, (), first_free_number(column))


def fit(column: pd.Series, owner: Codes, parents: int, min_parents: int, declared: bool) -> Categorical:
    """`owner` is each row's parent. A `declared` category is never taken for an identifier."""
    codes, distinct = pd.factorize(column)
    values, present = plain_values(distinct), codes >= 0
    counts = np.bincount(codes[present], minlength=len(values))
    spread = holders(codes, owner, len(values))
    text = np.array([isinstance(value, str) for value in values], bool) | (
        not declared and are_identifying_numbers(column)
    )
    rare = text & (spread < min_parents) & (parents >= LEAST_PARENTS_FOR_RARITY)
    if not declared and text.any() and min_parents > 1:
        named = sounds_identifying(column.name) or any(
            re.search(r"[ @]|\d{3}", value) for value in values[:5] if isinstance(value, str)
        )
        own = (spread == 1) & text
        if (
            own.mean() > (0.7 if named and parents < LEAST_PARENTS_FOR_RARITY else 0.999)
            and len(values) >= (2 if named else 5)
            and (parents > 2 or len(values) > 0.5 * present.sum())
        ):
            return identifier(column)
        # Among few parents, only what reads as free text is held back.
        rare |= own & (counts == 1) & ((counts == 1).sum() >= max(20, present.sum() / 4))
    if rare.all() and len(values):
        return identifier(column)
    check_limit(
        "categories in a column", int((~rare).sum()), f"drop {column.name!r}, or set config.data.types={column.name}:id"
    )
    kept = [values[i] for i in np.argsort(-counts, kind="stable") if not rare[i]]
    invents = bool(rare.any() and len(values) > CLOSED_LIST)
    withheld = () if invents else tuple(sorted(_digest(values[i]) for i in np.flatnonzero(rare)))
    return Categorical(
        (*kept, *[None] * bool(not present.all())), invents, withheld, first_free_number(column) if invents else 1
    )
