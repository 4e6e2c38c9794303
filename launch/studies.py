"""What the launchers share: results that are kept as they come, and tables of them."""

import argparse
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from fmd_jax import files

Result = dict[str, Any]


def names(text: str) -> list[str]:
    """A flag's comma-separated values."""
    return [name for name in text.split(",") if name]


def parser(description: str | None, out: str) -> argparse.ArgumentParser:
    """The flags that every study has."""
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--out", type=Path, default=Path(out), help="results are kept here, and a rerun skips them")
    flags.add_argument("--seeds", type=int, default=5)
    flags.add_argument("--settings", type=names, default="paper,default")
    flags.add_argument("--steps", type=int, help="shorten training, to try the launcher out")
    return flags


def cell(out: Path, name: str, config: ConfigDict, compute: Callable[[Path], Result]) -> tuple[Result, Path]:
    """`compute(folder)`, unless an earlier call with this name and config finished; and that folder."""
    folder = out / "cells" / f"{name}-{hashlib.sha256(config.to_json(sort_keys=True).encode()).hexdigest()[:10]}"
    if not folder.exists():
        print(f"running {folder.name} (seed {config.seed})", flush=True)
        with files.atomic(folder) as scratch:
            scratch.mkdir()
            (scratch / "result.json").write_text(json.dumps(compute(scratch)))
    return json.loads((folder / "result.json").read_text()), folder


def summary(values: Sequence[float | None]) -> str:
    """Mean and standard deviation; a dash for what was not measured."""
    known = np.array(values, float)
    if not np.isfinite(known).all():
        return "–"
    return f"{known.mean():.3g}" + (f" ± {known.std(ddof=1):.2g}" if len(known) > 1 else "")


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table."""
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [header, ["---"] * len(header), *rows])


def publish(path: Path, text: str) -> None:
    """Write a table and show it."""
    files.write_text(path, text)
    print(text, flush=True)


def panels(rows: int, columns: int) -> tuple[Figure, np.ndarray]:
    """A figure and its grid of axes."""
    figure = Figure(figsize=(3.6 * columns, 2.3 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def save(figure: Figure, path: Path) -> None:
    """Write a figure."""
    with files.atomic(path) as scratch:
        figure.savefig(scratch, dpi=90)
