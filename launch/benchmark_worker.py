"""One cold process of benchmark.py: CONFIG_JSON OUT [everything | one-step]. Prints the seconds of each stage."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

seconds: dict[str, Any] = {}


def stage(name: str, function: Callable[[], Any], calls: int = 2) -> Any:
    """Time `calls` calls, and return the last result."""
    for _ in range(calls):
        started = time.perf_counter()
        result = function()
        seconds.setdefault(name, []).append(time.perf_counter() - started)
    return result


def main(changes: dict[str, Any], out: Path, option: str = "") -> None:
    """Read, fit, sample and write; with "everything", also fill in, score and report."""
    series = changes["kind"] == "series"
    side = stage("import", lambda: importlib.import_module(f"fmd_jax.jobs.{'series' if series else 'table'}_job"), 1)
    import numpy as np

    import fmd_jax
    from fmd_jax.jobs import modes

    config = fmd_jax.config.override(
        fmd_jax.config.find(changes["kind"]), changes | ({"sample.steps": 1} if option == "one-step" else {})
    )
    job = stage("read", lambda: side.Job(config), 1)
    model = stage("fit", job.fit, 1)
    drawn = stage("sample", model.sample)
    # Enough for the rate to leave out the fixed cost of a call.
    count = max(3_000_000 // (drawn[0][0].size if series else drawn[1].size // len(drawn[0])), 1)
    seconds["rate"] = len(stage("bulk", lambda: model.sample(count))[not series]) / seconds["bulk"][-1]
    written = stage("write", lambda: side.write_samples(model, config, out, 1000 if series else None))
    if option == "everything":
        if series:
            x = job.train.values[:32].copy()
            x[:, 2 * x.shape[1] // 5 : 3 * x.shape[1] // 5] = np.nan
            stage("impute", lambda: model.impute(x))
            stage("evaluate", lambda: fmd_jax.evaluate(tuple(job.train), tuple(written), job.test and tuple(job.test)))
        else:
            stage("impute", lambda: model.extend(job.tables.child[:50_000], 8))
            stage("evaluate", lambda: fmd_jax.evaluate(job.tables[:2], drawn, key="id", time="step"))
        stage("report", lambda: modes.assess(job, written, model, out), 1)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
