"""Writing series as lines of text: UCR files, .ts and .arff."""

import codecs
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmd_jax.data import text_files
from fmd_jax.data.series_set import SeriesSet


def _lines(block: SeriesSet, separator: str, between_channels: str, missing: str, padded: bool) -> list[str]:
    values = block.values.transpose(0, 2, 1)
    cases, channels, steps = values.shape
    lengths = np.repeat(np.full(cases, steps) if padded else block.lengths, channels)
    kept = values.reshape(-1, steps)[np.arange(steps) < lengths[:, None]]
    # Built from buffers: pa.array would import pandas, which takes longer than all the rest.
    flat = pa.Array.from_buffers(pa.float64(), len(kept), [None, pa.py_buffer(kept)])
    offsets = pa.Array.from_buffers(pa.int64(), len(lengths) + 1, [None, pa.py_buffer(np.append(0, lengths.cumsum()))])
    cells = pa.LargeListArray.from_arrays(offsets, flat.cast(pa.string()))
    mark = pa.StringArray.from_buffers(
        1, pa.py_buffer(np.array([0, len(separator)], np.int32)), pa.py_buffer(separator.encode())
    )[0]
    rows = [row.replace("nan", missing) for row in pc.binary_join(cells, mark).to_pylist()]
    return [between_channels.join(rows[i : i + channels]) for i in range(0, len(rows), channels)]


def _quoted(label: Any, separator: str) -> str:
    text = text_files.inert(str(label))
    return '"' + text.replace('"', '""') + '"' if re.search(f'["\n{separator}]', text) else text


def _arff_name(label: Any) -> str:
    return f"'{label}'" if re.search(r"[\s,{}%]", str(label)) else str(label)


def _ts_header(steps: int, channels: int, classes: tuple[Any, ...] | None, ragged: bool, targets: bool) -> list[str]:
    return [
        "@problemName samples",
        "@timeStamps false",
        "@missing false",
        f"@univariate {str(channels == 1).lower()}",
        *[f"@dimensions {channels}"] * (channels > 1),
        f"@equalLength {str(not ragged).lower()}",
        *[f"@seriesLength {steps}"] * (not ragged),
        f"@classLabel true {' '.join(map(str, classes))}"
        if classes
        else "@targetLabel true"
        if targets
        else "@classLabel false",
        "@data",
    ]


def _arff_header(steps: int, relational: bool, classes: tuple[Any, ...] | None, targets: bool) -> list[str]:
    attributes = [f"@attribute att{i + 1} numeric" for i in range(steps)]
    if relational:
        attributes = ["@attribute channels relational", *attributes, "@end channels"]
    target = (
        [f"@attribute target {{{','.join(map(_arff_name, classes))}}}"]
        if classes
        else ["@attribute target numeric"] * targets
    )
    return ["@relation samples", *attributes, *target, "@data"]


def _labelled(line: str, label: Any, layout: dict[str, Any]) -> str:
    if layout["format"] == "ucr":
        return f"{_quoted(label, layout['separator'])}{layout['separator']}{line}"
    return f"{line}:{label}" if layout["format"] == "ts" else f"{line},{_arff_name(label)}"


def _sparse(line: str) -> str:
    cells = re.findall(r"'[^']*'|[^,]+", line)
    return "{" + ",".join(f"{i} {cell}" for i, cell in enumerate(cells) if cell != "0" or i == len(cells) - 1) + "}"


def write(
    path: Path,
    blocks: Iterable[SeriesSet],
    layout: dict[str, Any],
    form: text_files.Format,
    classes: tuple[Any, ...] | None,
    ragged: bool,
) -> None:
    """Write blocks of series to a new file in the "ucr", "ts" or "arff" format."""
    encoder = codecs.getincrementalencoder(form.encoding)()
    with text_files.opened(path, "wb") as stream:
        for i, block in enumerate(blocks):
            _, steps, channels = block.values.shape
            if layout["format"] == "ts":
                header, lines = (
                    _ts_header(steps, channels, classes, ragged, block.labels is not None),
                    _lines(block, ",", ":", "?", padded=False),
                )
            elif layout["format"] == "arff":
                header, lines = (
                    _arff_header(steps, layout["relational"], classes, block.labels is not None),
                    _lines(block, ",", "\\n", "?", padded=True),
                )
                lines = [f"'{line}'" for line in lines] if layout["relational"] else lines
            else:
                header, lines = [], _lines(block, layout["separator"], "", "NaN", padded=True)
                lines = [line.replace(".", form.decimal) for line in lines]
            if block.labels is not None:
                lines = [
                    _labelled(line, label, layout) for line, label in zip(lines, block.labels.tolist(), strict=True)
                ]
            lines = list(map(_sparse, lines)) if layout.get("sparse") else lines
            stream.write(encoder.encode("".join(f"{line}\n" for line in [*header * (i == 0), *lines])))
