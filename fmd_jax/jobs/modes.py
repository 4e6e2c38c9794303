"""One function for each mode of the command line. Each returns the text to print."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from fmd_jax import config as configs
from fmd_jax import files, kinds, loading
from fmd_jax.data import outputs
from fmd_jax.errors import InputError
from fmd_jax.jobs import workdirs
from fmd_jax.training import devices


def side(config: ConfigDict) -> Any:
    """The module for the config's kind of data. All have the same names."""
    return kinds.part(config.kind, "job")


def assess(job: Any, samples: Any, model: Any, folder: Path) -> str:
    """Write the metrics, the verdicts and the report."""
    from fmd_jax.evaluation import page

    found, more = job.assess(samples, model)
    outputs.write_texts(folder, page.texts(job.name, found, more))
    rows = [("", *next(iter(found.metrics.values())))]
    rows += [
        (name, *map(page.number, row.values())) for name, row in found.metrics.items() if row["generated"] is not None
    ]
    width = max(22, *(len(row[0]) for row in rows))
    lines = [f"{name:<{width}}" + "".join(f"{cell:>11}" for cell in cells) for name, *cells in rows]
    lines += [f"{verdict.name:<10}{verdict.grade:<8} {verdict.evidence[0].reason}" for verdict in found.verdicts]
    return "\n".join([*lines, f"report:  {folder / 'report.html'}"])


def inspect(config: ConfigDict, workdir: Path | None = None) -> str:
    """Show the schema and write it, without training."""
    job = side(config).Job(config)
    folder = workdir or workdirs.default_path(job.name, workdirs.describe(config, job.inputs))
    with workdirs.locked(folder), outputs.writing(folder, "schema.yaml") as (path,):
        job.schema.save(path)
    return f"{job.schema}\nschema:  {folder / 'schema.yaml'}; edit it, and pass it as --config.data.schema"


def run(config: ConfigDict, workdir: Path | None = None, count: int | None = None, train_only: bool = False) -> str:
    """Train, sample, score and report. Called again, it goes on from where it stopped."""
    job = side(config).Job(config)
    job.schema.check_answered()
    record = workdirs.describe(config, job.inputs)
    folder, writer = workdir or workdirs.default_path(job.name, record), devices.is_writer()
    with workdirs.locked(folder) if writer else contextlib.nullcontext():
        if writer:
            workdirs.claim(folder, record)
            print(job.schema.text(most=12), flush=True)
        trained = (folder / "model").exists()
        model = loading.load(folder) if trained else job.fit(folder / "checkpoints", not train_only and count != 0)
        if not writer:
            return ""
        if not trained:
            model.save(folder / "model")
        workdirs.remove_checkpoints(folder)
        lines = [f"model:   {folder / 'model'}"]
        if not train_only:
            samples = side(config).write_samples(model, config, folder, count)
            lines += [f"samples: {side(config).samples_path(model, folder)}"]
            lines += [assess(job, samples, model, folder)] if samples is not None and count != 0 else []
    return "\n".join(lines)


class Run(NamedTuple):
    """A trained run."""

    folder: Path
    model: Any
    config: ConfigDict


def open_run(workdir: Path | None, change: Callable[[ConfigDict], ConfigDict]) -> Run:
    """A trained run, whose config `change` may edit where that still makes sense after training."""
    if workdir is None:
        raise InputError("give --workdir, the folder of a trained run")
    files.recover(workdir / "model")
    if (workdir / workdirs.RECORD).exists() and not (workdir / "model").exists():
        raise InputError(f"{workdir} holds an unfinished run; run its command again to finish it")
    model = loading.load(workdir)
    stored = model.notes["config"]
    trained = configs.override(kinds.part(stored["kind"], "config")(), stored)
    config = change(trained)
    before = dict(configs.fields(trained))
    if fixed := [
        name
        for name, value in configs.fields(config)
        if name.startswith(("model.", "loss.", "train.")) and value != before[name]
    ]:
        raise InputError(
            f"config.{fixed[0]} was fixed in training; only the seed and the sample and data fields can change now"
        )
    return Run(workdir, model, config)


def sample(run: Run, count: int | None, parents: Path | None = None) -> str:
    """Replace a run's samples."""
    folder, model, config = run
    with workdirs.locked(folder):
        side(config).write_samples(model, config, folder, count, parents)
    return f"samples: {side(config).samples_path(model, folder)}"


def impute(run: Run, source: Path | None, steps: int | None, draws: int) -> str:
    """Fill in and forecast series, or continue child sequences."""
    if source is None:
        raise InputError("give --input, the file to fill in or continue")
    folder, model, config = run
    with workdirs.locked(folder):
        return "\n".join(
            f"written: {path}" for path in side(config).write_completed(model, config, folder, source, steps, draws)
        )


def evaluate(config: ConfigDict, samples: Path | None, workdir: Path | None = None) -> str:
    """Score any generator's samples. Inside a training run's folder the results get a folder of their own."""
    if samples is None:
        raise InputError("give --samples, the file or folder to score")
    job = side(config).Job(config)
    generated, inputs = job.read_samples(samples)
    record = workdirs.describe(config, [*job.inputs, *inputs])
    folder = workdir or workdirs.default_path(f"{job.name}-evaluation", record)
    if (folder / "model").exists():
        folder /= workdirs.default_path("evaluation", record).name
    with workdirs.locked(folder):
        workdirs.claim(folder, record)
        return assess(job, generated, None, folder)


def envelope(source: Path | None) -> str:
    """The periodicities of a file of letters, or of labels between white space or commas."""
    from fmd_jax import spectral
    from fmd_jax.data import text_files

    if source is None:
        raise InputError("give --input, a text file of letters or labels")
    lines = text_files.read(text_files.existing(source))[0].splitlines()
    words = " ".join(line for line in lines if not line.startswith(">")).replace(",", " ").split()
    try:
        found = spectral.analyse("".join(words) if 2 * len(set(words)) > len(words) else words)
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    rows = [
        f"period {peak.period:.4g}, height {peak.height:.3g}, scaling "
        + " ".join(f"{label}={value:.2f}" for label, value in peak.scaling.items())
        for peak in found.peaks[:10]
    ]
    return "\n".join([f"{len(found.peaks)} peak(s) above the threshold of {found.threshold:.3g}", *rows])
