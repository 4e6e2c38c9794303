"""One cold process of benchmark.py: CONFIG_JSON OUT [everything | one-step | extras]. Prints the seconds of each stage.

Without an option it calls only what every release has, so that it can time an earlier one.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

seconds: dict[str, Any] = {}
# Enough values for a rate to leave out the fixed cost of a call.
BULK = 2_000_000


def stage(name: str, function: Callable[[], Any], calls: int = 2) -> Any:
    """Time `calls` calls, and return the last result."""
    for _ in range(calls):
        started = time.perf_counter()
        result = function()
        seconds.setdefault(name, []).append(time.perf_counter() - started)
    return result


def series(package: Any, changes: dict[str, Any], out: Path, option: str) -> None:
    """The stages of FMD-GAN."""
    import numpy as np

    changes |= {"sample.steps": 1} if option == "one-step" else {}
    real = [changes["data.train"]] if "data.cut" in changes else package.read_series(changes["data.train"])
    model = stage("fit", lambda: package.fit_series(*real, config=changes), 1)
    x, y = stage("sample", lambda: model.sample(1000))
    seconds["rate"] = len(stage("bulk", lambda: model.sample(BULK // x[0].size), 1)[0]) / seconds["bulk"][0]
    np.savez(out / "samples.npz", X=x, **({} if y is None else {"y": y}))
    if option == "everything":
        gappy = x[:32].astype(float)
        gappy[:, 2 * x.shape[1] // 5 : 3 * x.shape[1] // 5] = np.nan
        stage("schema", lambda: package.infer_schema(changes["data.train"], config=changes), 1)
        stage("complete", lambda: model.impute(gappy))
        stage("vary", lambda: model.vary(x[:32]))
        stage("report", lambda: package.report(changes["data.train"], (x, y), folder=out / "report", config=changes), 1)


def extras(package: Any, changes: dict[str, Any], out: Path, option: str) -> None:
    """The uses of FMD-GAN that need a fit of their own, and long samples."""
    x, y = package.read_series(
        changes["data.train"], **{k: int(changes.get(f"data.{k}", 0)) for k in ("cut", "stride")}
    )
    first_values = x.reshape(len(x), -1)[:, :1]
    model = stage("fit with covariates", lambda: package.fit_series(x, y, covariates=first_values), 1)
    stage("sample with covariates", lambda: model.sample(covariates=first_values))
    if not model.design.aligned:
        stage(
            "100 samples of ten times the length",
            lambda: model.sample(100, length=10 * x.shape[1], covariates=first_values[:1]),
        )
    if y is not None:
        stage("Augmenter", lambda: package.Augmenter(multiply=2).fit_resample(x, y), 1)


def tables(package: Any, changes: dict[str, Any], out: Path, option: str) -> None:
    """The stages of Sequential RC-TGAN."""
    real = [package.read_table(changes[f"data.{name}"]) for name in ("parent", "child")]
    linking = {"key": changes["data.key"], "time": changes["data.time"]}
    model = stage("fit", lambda: package.fit_tables(*real, **linking, config=changes), 1)
    drawn = stage("sample", model.sample)
    seconds["rate"] = len(drawn[1]) / seconds["sample"][-1]
    (out / "samples").mkdir()
    for name, frame in zip(("parent", "child"), drawn, strict=True):
        frame[:200_000].to_csv(out / "samples" / f"{name}.csv", index=False)
    if option == "everything":
        stage("schema", lambda: package.infer_schema(*real, **linking, config=changes), 1)
        stage("complete", lambda: model.extend(real[1][:50_000], 8))
        stage("report", lambda: package.report(real, drawn, folder=out / "report", **linking, config=changes), 1)


def database(package: Any, changes: dict[str, Any], out: Path, option: str) -> None:
    """The stages of a whole database."""
    source = changes["data.source"]
    model = stage("fit", lambda: package.fit_database(source, config=changes), 1)
    drawn = stage("sample", model.sample)
    seconds["rate"] = sum(map(len, drawn.values())) / seconds["sample"][-1]
    if option == "everything":
        stage("schema", lambda: package.infer_schema(source, config=changes), 1)
        stage("report", lambda: package.report(source, drawn, folder=out / "report", config=changes), 1)


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    stages = {"series": series, "tables": tables, "database": database}[given["kind"]]
    option = "".join(sys.argv[3:])
    (extras if option == "extras" else stages)(importlib.import_module("fmd_jax"), given, Path(sys.argv[2]), option)
    print(json.dumps(seconds))
