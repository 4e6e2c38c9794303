"""Time every feature through Python and through the command line, cold and warm, with peak memory.

  python launch/benchmark.py [--parts=features,extras,commands,earlier,peers] [--shapes=gunpoint,ncp]
      [--commit=04bbd14] [--peer=dgan=ENV/bin/python --peer=par=... --peer=mostly=...]

"Cold" is a new process with an empty compile cache, and "warm" a second call in that process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import benchmark_inputs
import studies

HERE = Path(__file__).resolve().parent
MAIN = [sys.executable, "-m", "fmd_jax.main"]
Row = list[object]


def timed(command: list[Any], cache: Path, source: Path = HERE.parent) -> tuple[float, float, str]:
    """Seconds, peak gigabytes and output of a process that imports fmd_jax from `source`."""
    environment = os.environ | {"FMD_JAX_CACHE": str(cache), "PYTHONPATH": str(source), "PYTHONSAFEPATH": "1"}
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20, output


def _new_folder(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch))


def worker(shape: str, out: Path, option: str = "", source: Path = HERE.parent) -> tuple[dict[str, Any], float]:
    """The figures of benchmark_worker.py, started cold, and its peak memory."""
    command = [
        sys.executable,
        HERE / "benchmark_worker.py",
        json.dumps(benchmark_inputs.write(shape, out)),
        out,
        option,
    ]
    _, memory, output = timed(command, _new_folder(out), source)
    return json.loads(output.splitlines()[-1]), memory


def _seconds(times: list[float]) -> str:
    return " / ".join(f"{t:.2g}" if t < 10 else f"{t:.0f}" for t in times)


def _flags(changes: dict[str, str]) -> list[str]:
    return [f"--config={changes['kind']}", *(f"--config.{name}={value}" for name, value in changes.items())]


def features(flags: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """Seconds for each stage in Python, as cold / warm."""
    stages = ("schema", "fit", "sample", "complete", "vary", "report")
    yield ["input", *stages, "series or rows a second", "peak GB"]
    for shape in flags.shapes:
        found, memory = worker(shape, _new_folder(scratch), "everything")
        yield [shape, *(_seconds(found.get(stage, [])) for stage in stages), f"{found['rate']:,.0f}", f"{memory:.1f}"]


def extras(flags: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """For inputs of series: seconds with covariates, for long samples and for the Augmenter, as cold / warm."""
    yield ["input", "use", "seconds"]
    for shape in flags.shapes:
        found, _ = worker(shape, _new_folder(scratch), "extras")
        yield from ([shape, use, _seconds(times)] for use, times in found.items())


def commands(flags: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """Seconds for each whole process."""
    yield ["input", "inspect", "whole run", "sample 1,000", "peak GB"]
    for shape in flags.shapes:
        config, cache, run = _flags(benchmark_inputs.write(shape, scratch)), _new_folder(scratch), _new_folder(scratch)
        whole = [["--mode=inspect", *config], config, ["--mode=sample", "--count=1000"]]
        found = [timed([*MAIN, *command, f"--workdir={run}"], cache) for command in whole]
        yield [shape, *(_seconds([seconds]) for seconds, _, _ in found), f"{max(memory for _, memory, _ in found):.1f}"]


def earlier(flags: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """An earlier commit, and then this one, on each input."""
    yield ["input", "version", "whole command", "fit", "sample", "series or rows a second"]
    then = _new_folder(scratch)
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", HERE.parent, then], check=True)
    subprocess.run(["git", "-C", then, "checkout", "--quiet", flags.commit], check=True)
    for shape in flags.shapes:
        for version, source in ((flags.commit, then), ("now", HERE.parent)):
            out = _new_folder(scratch)
            config = ["--config=gunpoint"] if shape == "gunpoint" else _flags(benchmark_inputs.write(shape, out))
            whole = timed([*MAIN, *config, f"--workdir={out / 'run'}"], _new_folder(out), source)[0]
            found, _ = worker(shape, out, source=source)
            yield [shape, version, *map(_seconds, ([whole], found["fit"], found["sample"])), f"{found['rate']:,.0f}"]


def peers(flags: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """Each peer in its own environment, then fmd_jax, on the same data and cores."""
    import fmd_jax

    yield ["data", "method", "fit, s", "series or rows a second", "quality (real data's)"]
    given = dict(peer.split("=", 1) for peer in flags.peer)
    for shape in flags.shapes:
        data = benchmark_inputs.write(shape, scratch)
        series = data["kind"] == "series"
        rivals = ["dgan"] if series else ["mostly", *["par"] * (shape == "ncp")]
        for method in [*(name for name in rivals if name in given), "default", *["one-step"] * series]:
            out = scratch / f"{shape}-{method}"
            out.mkdir()
            if method in given:
                output = timed([given[method], HERE / "benchmark_peers.py", method, json.dumps(data), out], out)[2]
                found = json.loads(output.splitlines()[-1])
            else:
                found, _ = worker(shape, out, method)
            if series:
                metrics = fmd_jax.evaluate(data["data.train"], out / "samples.npz", data.get("data.test"))
            else:
                real = data["data.parent"], data["data.child"]
                metrics = fmd_jax.evaluate(real, out / "samples", key=data["data.key"], time=data["data.time"])
            shown = ("fid", "cca", "tstr", "copies") if series else ("detection_of_rows", "detection_of_parents")
            quality = ", ".join(
                f"{name} {metrics[name]['generated']:.3g} ({metrics[name]['real']:.3g})" for name in shown
            )
            yield [
                shape,
                method if method in given else f"fmd_jax, {method}",
                _seconds(found["fit"]),
                f"{found['rate']:,.0f}",
                quality,
            ]


def main() -> None:
    """Print a table for each part, a row at a time."""
    parts = {part.__name__: part for part in (features, extras, commands, earlier, peers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", type=studies.names, default="features,commands")
    parser.add_argument(
        "--shapes",
        type=studies.names,
        default="gunpoint,length-24,length-5000,channels-12,classes-60,ncp,columns-40,rows-2m",
    )
    parser.add_argument("--commit", default="04bbd14", help="the earlier commit")
    parser.add_argument("--peer", action="append", default=[], help="dgan, par or mostly, = the Python that has it")
    parser.add_argument(
        "--keep", type=Path, help="a new folder for the inputs and samples, which are otherwise deleted"
    )
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (flags.keep or Path(temporary)).resolve()
        scratch.mkdir(exist_ok=not flags.keep)
        for part in flags.parts:
            rows = parts[part](flags, scratch)
            print("\n" + studies.markdown(list(map(str, next(rows))), []), end="")
            for row in rows:
                print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
