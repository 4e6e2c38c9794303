"""Reading the .ts and .arff formats of the UCR and UEA archives."""

import io
import re

import numpy as np
import pandas as pd

from fmd_jax.data import names, numbers, series_set
from fmd_jax.errors import InputError, listing
from fmd_jax.schema import clock, series_layout
from fmd_jax.schema.series_options import NONE, Options
from fmd_jax.schema.series_sheets import Parsed

_PAIR = r"\(([^()]*),([^(),]*)\)"


def _in_time_order(lines: list[str], place: str, date_order: str) -> list[str]:
    """Lines of (stamp,value) pairs as plain values, with ? where a channel lacks a stamp that another has."""
    stamps = list({stamp.strip(): 0 for line in lines for stamp, _ in re.findall(_PAIR, line)})
    if not stamps:
        raise InputError(f"{place} has no (time,value) pairs, though its header says so; correct @timeStamps")
    ticks = dict(zip(stamps, clock.fit(pd.Series(stamps), f"{place}, a time stamp", date_order)[1], strict=True))

    def plain(line: str) -> str:
        pairs, _, label = line.rpartition(")")
        channels = [
            {ticks[stamp.strip()]: value for stamp, value in re.findall(_PAIR, f"{channel})")}
            for channel in re.split(r"\)\s*:", pairs)
        ]
        times = sorted(set().union(*channels))
        return ":".join(",".join(channel.get(time, "?") for time in times) for channel in channels) + label

    return list(map(plain, lines))


def read_ts(text: str, path: str, options: Options) -> Parsed:
    """Channels are separated by colons, and the label comes last. Time stamps only order the values."""
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()[:1] not in ("", "#", "%")]
    start = next((i for i, (_, line) in enumerate(lines) if line.lower() == "@data"), None)
    if start is None or start + 1 == len(lines):
        raise InputError(f"{path} has no series after a line '@data'; is it a complete .ts file?")
    header = {words[0].lower(): words[1:] for words in (line.split() for _, line in lines[:start])}
    labelled, stamped, regression = (
        [word.lower() for word in header.get(tag, [])[:1]] == ["true"]
        for tag in ("@classlabel", "@timestamps", "@targetlabel")
    )
    labelled |= regression
    body, labels = lines[start + 1 :], []
    cases: list[list[list[str]]] = []
    rows = [line for _, line in body]
    for (number, _), line in zip(
        body, _in_time_order(rows, path, options.date_order) if stamped else rows, strict=True
    ):
        channels = line.split(":")
        if labelled:
            labels.append(channels.pop())
        if not channels or (cases and len(channels) != len(cases[0])):
            raise InputError(
                f"{path}, line {number}: {len(channels)} channels, unlike the other series; "
                "is the line or its label cut off?"
            )
        cases.append([channel.split(",") for channel in channels])
    sizes = np.array([[len(channel) for channel in case] for case in cases])
    ends = sizes.sum(1).cumsum()
    texts = numbers.as_texts([cell for case in cases for channel in case for cell in channel])
    flat = numbers.parse(texts, ".", lambda cell: f"{path}, line {body[np.searchsorted(ends, cell, 'right')][0]}")
    values = series_set.pad([piece[:, None] for piece in np.split(flat, sizes.ravel().cumsum()[:-1])])
    return Parsed(
        values.reshape(*sizes.shape, -1).transpose(0, 2, 1),
        numbers.labels_from(labels) if labelled else None,
        {"format": "ts", "targets": regression},
        {},
    )


def _dense(text: str) -> str:
    """Sparse rows written out. What a row omits is 0, or the first of a nominal attribute's values."""
    kinds = re.findall(r"(?im)^\s*@attribute\s+(?:'[^']*'|\"[^\"]*\"|\S+)\s*(?:\{\s*('[^']*'|[^,}]*))?", text)
    omitted = [first.strip() or "0" for first in kinds]

    def row(match: re.Match[str]) -> str:
        given = {int(place): value.strip() for place, value in re.findall(r"(\d+)\s+('[^']*'|[^,]+)", match[1])}
        return ",".join(given.get(i, zero) for i, zero in enumerate(omitted))

    return re.sub(r"(?m)^\s*\{(.*)\}\s*$", row, text)


def _numeric_label(
    rows: np.ndarray, numeric: list[str], nominal: bool, path: str, options: Options
) -> np.ndarray | None:
    """Take an attribute that is not named like the steps out of `numeric`; it must hold classes."""
    steps = series_layout.numbered(numeric) or [name for name in numeric if name.lower() not in series_layout.TARGETS]
    odd = [name for name in numeric if name not in steps and name not in names.split(options.ignore)]
    numeric[:] = steps
    if not odd or options.label == NONE:
        return None
    values = rows[odd[-1]]
    if (
        len(odd) > 1
        or nominal
        or (values % 1 != 0).any()
        or (odd[0] != options.label and 2 * len(set(values)) > len(values))
    ):
        raise InputError(
            f"{path}: {listing(map(repr, odd))} is no step, and not plainly a class; list its classes, as in {{1,2}}, "
            "or name it in config.data.ignore"
        )
    return values.astype(np.int64)


def read_arff(text: str, path: str, options: Options) -> Parsed:
    """One numeric attribute for each step, or one relational attribute with a row for each channel."""
    from scipy.io import arff

    text = "".join(line for line in text.splitlines(keepends=True) if line.strip())
    sparse = bool(re.search(r"(?m)^\s*\{", text))
    # SciPy stores nominal values as ASCII, so other letters cross it as escapes.
    escaped = re.sub(r"[^\x00-\x7f]", lambda match: f"&#{ord(match[0])};", _dense(text) if sparse else text)
    try:
        rows, meta = arff.loadarff(io.StringIO(escaped))
    except (arff.ArffError, ValueError, IndexError, NotImplementedError, StopIteration) as error:
        raise InputError(
            f"{path} is not an ARFF file of numeric series ({str(error)[:100] or 'no @data line'}); correct it"
        ) from None
    kinds = {
        kind: [name for name in meta.names() if meta[name][0] == kind] for kind in ("numeric", "relational", "nominal")
    }
    labels = _numeric_label(rows, kinds["numeric"], bool(kinds["nominal"]), path, options)
    if not len(rows) or len(kinds["nominal"]) > 1 or bool(kinds["numeric"]) == bool(kinds["relational"]):
        raise InputError(
            f"{path} must hold rows of numeric attributes or of one relational one, and at most one nominal label"
        )
    if kinds["relational"]:
        values = series_set.pad([np.array(case.tolist(), float).T for case in rows[kinds["relational"][0]]])
    else:
        values = np.stack([rows[name] for name in kinds["numeric"]], 1)[..., None]
    if kinds["nominal"]:
        spelt = [
            re.sub(r"&#(\d+);", lambda match: chr(int(match[1])), label.decode()) for label in rows[kinds["nominal"][0]]
        ]
        labels = numbers.labels_from(["" if label == "?" else label for label in spelt])
    return Parsed(values, labels, {"format": "arff", "relational": bool(kinds["relational"]), "sparse": sparse}, {})
