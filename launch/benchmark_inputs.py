"""The benchmark's inputs: GunPoint, made-up data of awkward shapes, and the real data that WORKSPACE.md describes."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.signal

from fmd_jax.data import table_files, ucr
from fmd_jax.data.simulated import simulate

# Cases, steps, channels and classes.
SERIES = {
    "length-24": (100, 24, 1, 2),
    "length-5000": (100, 5000, 1, 2),
    "channels-12": (100, 100, 12, 4),
    "classes-60": (600, 128, 1, 60),
    "base": (100, 128, 1, 2),
    "cases-x10": (1000, 128, 1, 2),
    "length-x10": (100, 1280, 1, 2),
}
# Parents, rows of each, and child columns.
TABLES = {"columns-40": (300, 100, 40), "rows-200k": (4500, 45, 4), "rows-2m": (45_000, 45, 4)}
TABLES |= {"rows-1k": (130, 10, 6), "one-parent": (1, 500_000, 2)}
# The key and the time.
REAL_TABLES = {
    "cdnow": ("users_id", "date"),
    "berka": ("account_id", "date"),
    "baseball": ("players_id", "year"),
    "mvad": ("id", "month"),
}
# The tables to keep.
REAL_DATABASES = {"berka-database": "district", "baseball-database": ""}
RECORDINGS = ("stocks", "ETTh1")


def _wandering(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return scipy.signal.lfilter([0.4], [1, -0.9], rng.normal(size=shape), axis=1)


def _tables(rng: np.random.Generator, parents: int, steps: int, columns: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    level = rng.normal(size=parents).round(3)
    child = {"id": np.repeat(np.arange(parents), steps), "step": np.tile(np.arange(steps), parents)}
    for i in range(columns):
        values = (_wandering(rng, (parents, steps)) + level[:, None]).ravel()
        child[f"c{i}"] = (
            np.exp(values).round(2) if i % 2 else np.array(list("abcde"))[np.digitize(values, [-1.5, -0.5, 0.5, 1.5])]
        )
    return pd.DataFrame({"id": np.arange(parents), "level": level}), pd.DataFrame(child)


def _real(shape: str) -> dict[str, str]:
    if "FMD_JAX_REFERENCE_DATA" not in os.environ:
        raise SystemExit(f"{shape} is real data; set FMD_JAX_REFERENCE_DATA as WORKSPACE.md says")
    root = Path(os.environ["FMD_JAX_REFERENCE_DATA"]).resolve()
    if shape in RECORDINGS:
        path = next((root / "recordings").glob(f"{shape}.csv*"))
        return {"kind": "series", "data.train": str(path), "data.cut": "24", "data.stride": "1"}
    if shape in REAL_DATABASES:
        source = root / "databases" / shape.removesuffix("-database")
        return {"kind": "database", "data.source": str(source), "data.keep": REAL_DATABASES[shape]}
    paths = {f"data.{name}": str(root / "relational" / shape / f"{name}.csv") for name in ("parent", "child")}
    return {"kind": "tables", **dict(zip(("data.key", "data.time"), REAL_TABLES[shape], strict=True)), **paths}


def write(shape: str, folder: Path) -> dict[str, str]:
    """Write an input's files; return the config fields that name them."""
    rng = np.random.default_rng(0)
    if shape == "gunpoint":
        return {
            "kind": "series",
            **dict(zip(("data.train", "data.test"), map(str, ucr.locate("GunPoint")), strict=True)),
        }
    if shape in (*REAL_TABLES, *REAL_DATABASES, *RECORDINGS):
        return _real(shape)
    if shape in SERIES:
        cases, steps, channels, classes = SERIES[shape]
        y = np.arange(cases) % classes
        x = _wandering(rng, (cases, steps, channels)) + 2 * np.tanh(3 * _wandering(rng, (classes, steps, channels)))[y]
        np.savez(folder / f"{shape}.npz", X=x, y=y)
        return {"kind": "series", "data.train": str(folder / f"{shape}.npz")}
    paths = {f"data.{name}": folder / f"{shape}-{name}.csv" for name in ("parent", "child")}
    for path, frame in zip(
        paths.values(), simulate("ncp") if shape == "ncp" else _tables(rng, *TABLES[shape]), strict=True
    ):
        with table_files.writer(path) as append:
            append(frame)
    return {
        "kind": "tables",
        "data.key": "id",
        **({"data.min_parents": "1"} if shape == "one-parent" else {}),
        "data.time": "step",
        **{name: str(path) for name, path in paths.items()},
    }
