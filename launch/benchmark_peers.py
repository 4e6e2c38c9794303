"""One peer of benchmark.py, run by that peer's own Python: NAME CONFIG_JSON OUT. It never imports fmd_jax."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

Sampler = Callable[[int], tuple[Any, Any]]


def dgan(x: np.ndarray, y: np.ndarray, out: Path) -> Sampler:
    """Gretel's DoppelGANger with its default networks, for 2,000 epochs."""
    from gretel_synthetics.timeseries_dgan.config import DGANConfig, OutputType
    from gretel_synthetics.timeseries_dgan.dgan import DGAN

    classes, codes = np.unique(y, return_inverse=True)
    model = DGAN(DGANConfig(max_sequence_len=x.shape[1], sample_len=10, batch_size=len(x), epochs=2000, cuda=False))
    model.train_numpy(x[..., None], [OutputType.CONTINUOUS], codes[:, None], [OutputType.DISCRETE])
    model.config.batch_size = 1000  # Its fastest way to sample.

    def sample(count: int) -> tuple[np.ndarray, np.ndarray]:
        labels, series = model.generate_numpy(count)
        return np.stack(series)[..., 0], classes[labels[:, 0].astype(int)]

    return sample


def par(parent: pd.DataFrame, child: pd.DataFrame, out: Path, key: str, order: str) -> Sampler:
    """SDV 2's PAR with its defaults, for the NCP database."""
    from sdv.metadata import Metadata
    from sdv.sequential import PARSynthesizer

    types = {"id": "id", "alpha": "numerical", "state": "categorical"}
    table = {"columns": {name: {"sdtype": kind} for name, kind in types.items()}, "sequence_key": "id"}
    model = PARSynthesizer(Metadata.load_from_dict({"tables": {"rows": table}}), context_columns=["alpha"])
    model.fit({"rows": child.merge(parent)[list(types)]})

    def sample(count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        rows = model.sample_sequences(count)["rows"]
        return rows[["id", "alpha"]].drop_duplicates("id"), _numbered(rows)

    return sample


def mostly(parent: pd.DataFrame, child: pd.DataFrame, out: Path, key: str, order: str) -> Sampler:
    """MOSTLY AI's TabularARGN with its defaults. It is given the real parents, and so spared a model of them.

    It is also spared ids, and a time that only counts the rows.
    """
    from mostlyai import engine

    workspace, child = out / "workspace", child.sort_values([key, order], kind="stable")
    counts = (child[order] == child.groupby(key).cumcount()).all()
    ids = [name for name in child if name.endswith("_id") and name != key]
    dates = {name: "TABULAR_DATETIME" for name in child if name == order and child[name].dtype.kind == "O"}
    engine.split(
        child.drop(columns=ids + [order] * int(counts)),
        ctx_data=parent,
        tgt_context_key=key,
        ctx_primary_key=key,
        tgt_encoding_types=dates,
        workspace_dir=workspace,
    )
    for step in (engine.analyze, engine.encode, engine.train):
        step(workspace_dir=workspace)

    def sample(count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        engine.generate(ctx_data=parent[:count], workspace_dir=workspace)
        rows = pd.read_parquet(workspace / "SyntheticData")
        made = dict.fromkeys(ids, rows.index) | ({order: rows.groupby(key).cumcount()} if counts else {})
        return parent[:count], rows.assign(**made).dropna(subset=order)[list(child)]

    return sample


def _numbered(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(step=rows.groupby("id").cumcount())[["id", "step", "state"]]


def main(name: str, data: dict[str, str], out: Path) -> None:
    """Fit, sample twice, write the samples, and print the times."""
    series = name == "dgan"
    inputs = (
        [np.load(data["data.train"])[part] for part in "Xy"]
        if series
        else [pd.read_csv(data[f"data.{part}"], keep_default_na=False, na_values=[""]) for part in ("parent", "child")]
    )
    started = time.perf_counter()
    peers: dict[str, Callable[..., Sampler]] = {"dgan": dgan, "par": par, "mostly": mostly}
    sample = peers[name](*inputs, out, *(() if series else (data["data.key"], data["data.time"])))
    fit = time.perf_counter() - started
    sample(10)
    started = time.perf_counter()
    first, second = sample(20_000 if series else len(inputs[0]))
    rate = len(second) / (time.perf_counter() - started)
    if series:
        np.savez(out / "samples.npz", X=first[:1000], y=second[:1000])
    else:
        (out / "samples").mkdir()
        first.to_csv(out / "samples/parent.csv", index=False)
        second.to_csv(out / "samples/child.csv", index=False)
    print(json.dumps({"fit": [fit], "rate": rate}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3]))
