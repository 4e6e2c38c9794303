"""The one error that means "the input is wrong", the stated size limits, and the wording of messages."""

import re
from collections.abc import Iterable
from urllib.parse import unquote


class InputError(ValueError):
    """Bad data, settings or paths. The message names the place and the remedy."""


class TrainingError(RuntimeError):
    """Training met a loss that is not finite."""


LIMITS = {
    "steps in a series": 100_000,
    "channels": 1_000,
    "values in a series (steps x channels)": 500_000,
    "values in the set (series x longest x channels)": 200_000_000,
    "classes": 1_000,
    "tables in a database": 200,
    "columns in a table": 200,
    "categories in a column": 250_000,
    "rows in a table": 50_000_000,
    "cells in a table": 400_000_000,
    "rows of one parent": 1_000_000,
    "bytes in a file": 4_000_000_000,
}


def check_limit(what: str, size: int, remedy: str) -> None:
    """Refuse a size above `LIMITS[what]`."""
    if size > LIMITS[what]:
        raise InputError(f"{size:,} {what} is above the limit of {LIMITS[what]:,}; {remedy}")


def check_count(name: str, value: object, least: int = 0) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return value.__index__()


def listing(values: Iterable[object], most: int = 20) -> str:
    """Values for a message: the first few, and a count of the others."""
    names = [str(value) for value in values]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def without_passwords(text: str, url: str) -> str:
    """`text` without any password that `url` holds, nor a piece of one that a parser took for something else."""
    spelt = re.findall(r"(?s)://[^:/@]*:(.*)@", url) + re.findall(r"(?i)(?:password|pwd)(?:=|%3D)([^&;]+)", url)
    secrets = {piece for secret in spelt for piece in (secret, unquote(secret), *re.split("[@/?]", secret)) if piece}
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text.replace(f"%3D{secret}", "%3D***"))
    return text
