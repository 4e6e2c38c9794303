"""Reading the .ts and .arff formats of the UCR and UEA archives."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from fmd_jax.data import delimited, numbers, series_set
from fmd_jax.errors import InputError

Parsed = tuple[np.ndarray, np.ndarray | None, dict[str, Any]]


def _in_time_order(line: str) -> str:
    """A line of (stamp,value) pairs as plain values, with ? where a channel lacks a stamp that another has."""
    pairs, _, label = line.rpartition(")")
    channels = [dict(re.findall(r"\(([^()]*),([^(),]*)\)", f"{channel})")) for channel in re.split(r"\)\s*:", pairs)]
    stamps = sorted(set().union(*channels), key=lambda stamp: (len(stamp), stamp))
    return ":".join(",".join(channel.get(stamp, "?") for stamp in stamps) for channel in channels) + label


def read_ts(path: Path) -> Parsed:
    """Channels are separated by colons, and the label comes last. Time stamps only order the values."""
    lines = [
        (n, line.strip())
        for n, line in enumerate(delimited.read_text(path).split("\n"), 1)
        if line.strip()[:1] not in ("", "#", "%")
    ]
    start = next((i for i, (_, line) in enumerate(lines) if line.lower() == "@data"), None)
    if start is None or start + 1 == len(lines):
        raise InputError(f"{path} has no series after a line '@data'; is it a complete .ts file?")
    header = {words[0].lower(): words[1:] for words in (line.split() for _, line in lines[:start])}
    labelled, stamped, regression = (
        [word.lower() for word in header.get(tag, [])[:1]] == ["true"]
        for tag in ("@classlabel", "@timestamps", "@targetlabel")
    )
    if regression:
        raise InputError(f"{path} has regression targets, but labels must be classes; bin the targets or remove them")
    body, labels = lines[start + 1 :], []
    cases: list[list[list[str]]] = []
    for number, line in body:
        channels = (_in_time_order(line) if stamped else line).split(":")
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
    return (
        values.reshape(*sizes.shape, -1).transpose(0, 2, 1),
        numbers.labels_from(labels) if labelled else None,
        {"format": "ts"},
    )


def read_arff(path: Path) -> Parsed:
    """One numeric attribute for each step, or one relational attribute with a row for each channel."""
    from scipy.io import arff

    text = "".join(line for line in delimited.read_text(path).splitlines(keepends=True) if line.strip())
    # SciPy stores nominal values as ASCII, so other letters cross it as escapes.
    escaped = re.sub(r"[^\x00-\x7f]", lambda match: f"&#{ord(match[0])};", text)
    try:
        rows, meta = arff.loadarff(io.StringIO(escaped))
    except (arff.ArffError, ValueError, IndexError, NotImplementedError, StopIteration) as error:
        raise InputError(
            f"{path} is not an ARFF file of numeric series ({str(error)[:100] or 'no @data line'}); correct it"
        ) from None
    names = {
        kind: [name for name in meta.names() if meta[name][0] == kind] for kind in ("numeric", "relational", "nominal")
    }
    if not names["nominal"] and meta.names()[-1].lower() in ("target", "class", "label"):
        raise InputError(f"{path}: the label {meta.names()[-1]!r} is numeric; list its classes, as in {{1,2}}")
    if not len(rows) or len(names["nominal"]) > 1 or bool(names["numeric"]) == bool(names["relational"]):
        raise InputError(
            f"{path} must hold rows of numeric attributes or of one relational one, and at most one nominal label"
        )
    if names["relational"]:
        values = series_set.pad([np.array(case.tolist(), float).T for case in rows[names["relational"][0]]])
    else:
        values = np.stack([rows[name] for name in names["numeric"]], 1)[..., None]
    labels = None
    if names["nominal"]:
        spelt = [
            re.sub(r"&#(\d+);", lambda match: chr(int(match[1])), label.decode()) for label in rows[names["nominal"][0]]
        ]
        labels = numbers.labels_from(["" if label == "?" else label for label in spelt])
    return values, labels, {"format": "arff", "relational": bool(names["relational"])}
