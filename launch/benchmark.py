"""Time every feature through Python and through the command line, cold and warm, with peak memory.

  python launch/benchmark.py [--parts=features,commands,scaling,matmul,peers] [--shapes=gunpoint,ncp]
      [--peer=dgan=ENV/bin/python --peer=par=... --peer=mostly=...]

"Cold" is a new process with an empty compile cache. "Warm" is a second call in that process or, for a
command, a second process with the cache filled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import benchmark_inputs
import studies

HERE = Path(__file__).resolve().parent
Row = list[object]


def timed(command: list[Any], cache: Path) -> tuple[float, float, str]:
    """Seconds, peak gigabytes and output of a process."""
    environment = os.environ | {"FMD_JAX_CACHE": str(cache)}
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20, output


def worker(shape: str, scratch: Path, *options: str) -> tuple[dict[str, Any], float]:
    """The figures of benchmark_worker.py, started cold, and its peak memory."""
    changes = benchmark_inputs.write(shape, scratch)
    command = [sys.executable, HERE / "benchmark_worker.py", json.dumps(changes), scratch, *options]
    _, memory, output = timed(command, Path(tempfile.mkdtemp(dir=scratch)))
    return json.loads(output.splitlines()[-1]), memory


def features(flags: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """Seconds for each stage in Python, as cold / warm."""
    stages = ("import", "read", "fit", "sample", "write", "impute", "evaluate", "report")
    yield ["input", *stages, "series or rows a second", "peak GB"]
    for shape in flags.shapes:
        found, memory = worker(shape, scratch, "everything")
        yield [
            shape,
            *(" / ".join(f"{t:.2g}" if t < 10 else f"{t:.0f}" for t in found[stage]) for stage in stages),
            f"{found['rate']:,.0f}",
            f"{memory:.1f}",
        ]


def commands(flags: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """Seconds for each whole process."""
    yield ["command", "cold", "warm", "peak GB"]
    main = [sys.executable, "-m", "fmd_jax.main"]

    def row(name: str, *runs: list[Any]) -> Row:
        cache = Path(tempfile.mkdtemp(dir=scratch))
        (cold, memory, _), (warm, _, _) = (timed(command, cache) for command in (runs * 2)[:2])
        return [name, f"{cold:.2f}", f"{warm:.2f}", f"{memory:.1f}"]

    yield row("import jax, flax", [sys.executable, "-c", "import jax, flax"])
    yield row("import fmd_jax", [sys.executable, "-c", "import fmd_jax"])
    yield row("--help", [*main, "--help"])
    (scratch / "letters.txt").write_text("ACGTTGCA" * 12_500)
    yield row("envelope, 100,000 letters", [*main, "--mode=envelope", f"--input={scratch / 'letters.txt'}"])
    for shape in flags.shapes:
        changes, run = benchmark_inputs.write(shape, scratch), scratch / f"run-{shape}"
        config = [f"--config={changes['kind']}", *(f"--config.{name}={value}" for name, value in changes.items())]
        samples = "samples" if changes["kind"] == "tables" else "samples.npz"
        yield row(f"{shape}: whole run", *([*main, *config, f"--workdir={run}{again}"] for again in ("", "-again")))
        yield row(f"{shape}: sample 1,000", [*main, "--mode=sample", f"--workdir={run}", "--count=1000"])
        yield row(
            f"{shape}: evaluate", [*main, "--mode=evaluate", *config, f"--samples={run / samples}", f"--workdir={run}"]
        )
        source = changes.get("data.child") or changes["data.train"]
        more = ["--count=8"] * (changes["kind"] == "tables")
        yield row(f"{shape}: impute", [*main, "--mode=impute", f"--workdir={run}", f"--input={source}", *more])


def scaling(flags: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """Each input, then ten times as much of it."""
    yield ["input", "read", "fit", "sample as many", "peak GB"]
    for shape in ("base", "cases-x10", "length-x10", "rows-200k", "rows-2m"):
        found, memory = worker(shape, scratch)
        yield [shape, *(f"{found[stage][-1]:.2g}" for stage in ("read", "fit", "sample")), f"{memory:.1f}"]


def matmul(flags: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """The share of the machine's rate for large matrix products that a warm fit of series reaches."""
    import jax

    import fmd_jax
    from fmd_jax.series.recipes import MOST_PATCHES_IN_A_BATCH

    square, product = jax.numpy.ones((2048, 2048)), jax.jit(lambda a: a @ a)
    peak = 2 * 2048**3 / min(timeit.repeat(lambda: product(square).block_until_ready(), number=1, repeat=10))
    yield ["input", "ms a step", "GFLOP/s in the patch layers", f"share of {peak / 1e9:.0f} GFLOP/s"]
    for shape in ("gunpoint", "channels-12"):
        x, y = fmd_jax.read_series(benchmark_inputs.write(shape, scratch)["data.train"])
        for steps in (32, 1024):
            started = time.perf_counter()
            model = fmd_jax.fit_series(x, y, steps=steps)
        seconds = (time.perf_counter() - started) / model.notes["history"][-1]["step"]
        layers = [
            layer
            for name, layer in model.params["denoiser"].items()
            if name.startswith(("patches", "mix_", "merge_", "out"))
        ]
        patches = -(-x.shape[1] // model.design.denoiser.patch)
        batch = min(32, MOST_PATCHES_IN_A_BATCH // patches)
        rate = 6 * batch * patches * sum(layer["kernel"].size for layer in layers) / seconds
        yield [shape, f"{1000 * seconds:.1f}", f"{rate / 1e9:.0f}", f"{rate / peak:.0%}"]


def peers(flags: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """Each peer in its own environment, then fmd_jax, on the same data and cores."""
    import fmd_jax

    yield ["data", "method", "fit, s", "series or rows a second", "quality (real data's)"]
    given = dict(peer.split("=", 1) for peer in flags.peer)
    for shape, rivals, ours in (
        ("gunpoint", ["dgan"], ["default", "one-step"]),
        ("ncp", ["mostly", "par"], ["default"]),
    ):
        if shape not in flags.shapes:
            continue
        data = benchmark_inputs.write(shape, scratch)
        for method in [name for name in rivals if name in given] + ours:
            out = scratch / f"{shape}-{method}"
            out.mkdir()
            if method in given:
                found = json.loads(
                    timed([given[method], HERE / "benchmark_peers.py", method, json.dumps(data), out], out)[
                        2
                    ].splitlines()[-1]
                )
            else:
                found, _ = worker(shape, out, method)
            if shape == "gunpoint":
                metrics = fmd_jax.evaluate(data["data.train"], out / "samples.npz", data["data.test"])
            else:
                metrics = fmd_jax.evaluate(
                    (data["data.parent"], data["data.child"]), out / "samples", key="id", time="step"
                )
            shown = [name for name in ("fid", "cca", "tstr", "sed", "per_parent_error", "copies") if name in metrics]
            quality = ", ".join(
                f"{name} {metrics[name]['generated']:.3g} ({metrics[name]['real']:.3g})" for name in shown
            )
            yield [
                shape,
                method if method in given else f"fmd_jax, {method}",
                f"{found['fit'][0]:.1f}",
                f"{found['rate']:,.0f}",
                quality,
            ]


def main() -> None:
    """Print a table for each part, a row at a time."""
    parts = {part.__name__: part for part in (features, commands, scaling, matmul, peers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", type=studies.names, default=",".join(parts))
    parser.add_argument(
        "--shapes",
        type=studies.names,
        default="gunpoint,length-24,length-5000,channels-12,classes-60,ncp,columns-40,rows-2m",
    )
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
