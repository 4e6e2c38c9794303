"""Numbers whose spelling has a currency, a percent sign or a unit, such as $1,234.50 or 12,5 kg."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float

from fmd_jax.data import numbers
from fmd_jax.data.text_files import Format
from fmd_jax.errors import InputError, listing
from fmd_jax.schema.description import Column

_AMOUNT = (
    r"^(?P<outer>[-+−(]?)(?P<before>(?:[A-Z]{0,3}\p{Sc}|[A-Z]{3})\pZ?)?(?P<inner>[-+−]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'’\pZ]*\d)?(?:[eE][-+]?\d+)?)(?P<after>\pZ?[\pL\p{Sc}%‰°][\pL\p{Sc}°/²³]{0,7})?\)?$"
)
_PATTERN = re.compile(r"(?P<head>[^#0]*)(?:#(?P<group>\D)##)?0(?:(?P<mark>[.,])(?P<places>0*#*|E))?(?P<tail>[^#0]*)")


@dataclasses.dataclass(frozen=True)
class Spelling:
    """A `pattern` such as -¤#,##0.00: ¤ is the `unit`, and - or brackets show how a negative number is written.

    After the decimal mark, each 0 is a digit that is always written and each # one that may be; E means all digits.
    """

    pattern: str
    unit: str = ""

    @property
    def parts(self) -> re.Match[str]:
        """The pattern's head, group, mark, places and tail."""
        if not (match := _PATTERN.fullmatch(self.pattern)):
            raise InputError(f"{self.pattern!r} is no spelling of numbers such as -¤#,##0.00 or -0,0 ¤")
        return match

    @property
    def mark(self) -> str:
        """The decimal mark."""
        return self.parts["mark"] or ("," if self.parts["group"] == "." else ".")

    def write(self, values: Float[np.ndarray, " row"]) -> pd.Series:
        """Text, with gaps for NaN."""
        parts, (codes, distinct) = self.parts, pd.factorize(values)
        places, marks = parts["places"] or "", str.maketrans({".": self.mark, ",": parts["group"] or ""})
        form = "" if places == "E" else f",.{len(places)}f"
        spare = re.compile(rf"\.?0{{1,{places.count('#')}}}$" if "#" in places else "$")
        around = f"{parts['head']}{{}}{parts['tail']}"
        frames = [side.replace("¤", self.unit) for side in (re.sub(r"[-()]", "", around), around)]
        if not re.search(r"[-(]", around):
            frames[1] = f"-{frames[0]}"
        spelt = [
            frames[x < 0].replace("{}", spare.sub("", format(abs(x), form), 1).translate(marks))
            for x in distinct.tolist()
        ]
        return pd.Series([*spelt, None]).take(codes).reset_index(drop=True)


def described(column: Column) -> Spelling | None:
    """The spelling that the schema gives a column of numbers, if any."""
    return Spelling(column.spelling, column.unit) if column.spelling else None


def _parts(column: pd.Series) -> tuple[np.ndarray, numbers.Texts, pa.StructArray]:
    codes, distinct = pd.factorize(column)
    texts = numbers.as_texts(pd.Series(distinct).astype("string"))
    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    return codes, texts, pc.extract_regex(texts, _AMOUNT)


def share(column: pd.Series) -> float:
    """The share of the distinct values that look like amounts. Three letters before a whole number make a code."""
    _, texts, parts = _parts(column)
    digits = pc.struct_field(parts, "digits")
    numeric = np.asarray(parts.is_valid()) & (numbers.spelt_with(digits, ".") | numbers.spelt_with(digits, ","))
    coded = numbers.matches(texts, r"0\d|\+\d{7}") | (
        numbers.matches(texts, r"[A-Z]{3}") & ~numbers.matches(texts, r".*[.,\p{Sc}]")
    )
    return float((numeric & ~coded).sum() / max(len(texts) - texts.null_count, 1))


def _distinct(parts: pa.StructArray, field: str) -> list[str]:
    return [value for value in pc.unique(pc.struct_field(parts, field)).to_pylist() if value]


def units(column: pd.Series) -> list[str]:
    """The units that a column's amounts are in."""
    _, _, parts = _parts(column)
    return list(dict.fromkeys(unit.strip() for side in ("before", "after") for unit in _distinct(parts, side)))


def spelling_of(column: pd.Series, place: str, decimal: str = "", form: Format | None = None) -> Spelling:
    """The spelling of a column of text that holds amounts. The `form` of its file settles a doubtful mark."""
    _, _, parts = _parts(column)
    digits, before, after = pc.struct_field(parts, "digits"), _distinct(parts, "before"), _distinct(parts, "after")
    if len(found := units(column)) > 1:
        raise InputError(f"{place} mixes the units {listing(found, 5)}; convert it to one, or give the unit a column")
    separator, usual = (form.separator, form.decimal.strip(".")) if form else ("", "")
    # Where these currencies come first, a comma groups thousands.
    mark = decimal or (
        "." if before in (["$"], ["£"], ["¥"]) else numbers.decimal_mark([digits], separator, place, usual)
    )
    pieces = pc.extract_regex(digits.drop_null(), rf"^\d*(?P<group>[^\d{mark}eE]?)[^{mark}]*[{mark}]?(?P<places>\d*)")
    counts = pc.min_max(pc.utf8_length(pc.struct_field(pieces, "places"))).as_py()
    places = (
        "E" if numbers.matches(digits, ".*[eE]").any() else ("0" * (counts["min"] or 0)).ljust(counts["max"] or 0, "#")
    )
    body = "".join(f"#{group}##" for group in _distinct(pieces, "group")[:1]) + (f"0{mark}{places}" if places else "0")
    head, tail = ("".join(side[:1]).replace(found[0], "¤") if found else "" for side in (before, after))
    if "(" in _distinct(parts, "outer"):
        return Spelling(f"({head}{body}{tail})", "".join(found))
    return Spelling(f"{head}-{body}{tail}" if _distinct(parts, "inner") else f"-{head}{body}{tail}", "".join(found))


def read(column: pd.Series, place: str, spelling: Spelling | None = None) -> Float[np.ndarray, " row"]:
    """A column of numbers, or of text that spells them, as finite floats; NaN for gaps."""
    if column.dtype.kind in "biuf":
        values = column.to_numpy(float, na_value=np.nan)
        if np.isinf(values).any():
            raise InputError(
                f"{place}, row {np.isinf(values).argmax() + 1} is infinite; replace it by a number, or leave it empty"
            )
        return values
    codes, texts, parts = _parts(column)
    outer, before, inner, digits, after = parts.flatten()
    unit = pc.utf8_trim_whitespace(pc.binary_join_element_wise(before, after, pa.scalar("", before.type)))
    fits = pc.is_in(unit, pa.array(["", spelling.unit if spelling else ""], unit.type))
    values = numbers.parse(
        pc.if_else(fits, digits, texts),
        spelling.mark if spelling else ".",
        lambda i: f"{place}, row {(codes == i).argmax() + 1}",
    )
    negative = numbers.matches(outer, "[-−(]") | numbers.matches(inner, "[-−]")
    return np.append(np.where(negative, -values, values), np.nan)[codes]
