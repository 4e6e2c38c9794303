"""Generate time series with FMD-GAN, or tables of sequences with Sequential RC-TGAN.

  python -m fmd_jax.main --config=gunpoint
  python -m fmd_jax.main --config=series --config.data.train=A.tsv [--config.data.test=B.tsv]
  python -m fmd_jax.main --config=tables --config.data.parent=P.csv --config.data.child=C.csv \\
      --config.data.key=id --config.data.time=step
  python -m fmd_jax.main --mode=inspect --config=...
  python -m fmd_jax.main --mode=sample --workdir=DIR --count=5000
  python -m fmd_jax.main --mode=impute --workdir=DIR --input=FILE
  python -m fmd_jax.main --mode=evaluate --config=gunpoint --samples=PATH
  python -m fmd_jax.main --mode=envelope --input=FILE

Any field of the config can be set as --config.FIELD=VALUE, such as --config.seed=1.
"""

import sys
from pathlib import Path

from absl import flags

from fmd_jax.errors import InputError, TrainingError


def _define_flags() -> flags.FlagValues:
    known = flags.FlagValues()
    modes = ["all", "inspect", "train", "sample", "impute", "evaluate", "envelope"]
    flags.DEFINE_enum("mode", "all", modes, "What to do; 'all' trains, samples, scores and reports.", known)
    flags.DEFINE_string("config", None, "A config file, or the name of a bundled one.", known)
    flags.DEFINE_string("workdir", None, "The run's folder; by default under runs/, named by data and settings.", known)
    flags.DEFINE_integer(
        "count", None, "Series or parents to sample; with impute, steps or rows to add.", 0, 10**9 - 1, known
    )
    flags.DEFINE_string("samples", None, "With evaluate: the file or folder to score.", known)
    flags.DEFINE_string(
        "input", None, "The file to impute or analyse; with sample, parents to make children for.", known
    )
    flags.DEFINE_integer("draws", 1, "With impute: how many alternatives to write.", 1, 10_000, known)
    return known


def _split_changes(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """The ordinary flags, and the values of --config.FIELD."""
    rest, changes, remaining = [], {}, iter(arguments)
    for argument in remaining:
        if argument.startswith("--config."):
            name, equals, value = argument.removeprefix("--config.").partition("=")
            changes[name] = value if equals else next(remaining, "")
        else:
            rest.append(argument)
    return rest, changes


def _dispatch(given: flags.FlagValues, changes: dict[str, str]) -> str:
    from fmd_jax import config as configs
    from fmd_jax.jobs import modes
    from fmd_jax.training import devices

    devices.enable_compile_cache()
    workdir, samples, source = (
        Path(path).expanduser() if path else None for path in (given.workdir, given.samples, given.input)
    )
    if given.mode == "sample":
        return modes.sample(workdir, changes, given.count, source)
    if given.mode == "impute":
        return modes.impute(workdir, changes, source, given.count, given.draws)
    if given.mode == "envelope":
        return modes.envelope(source)
    if not given.config:
        raise InputError("give --config, such as --config=gunpoint; --help shows more")
    config = configs.override(configs.find(given.config), changes)
    if given.mode == "inspect":
        return modes.inspect(config, workdir)
    if given.mode == "evaluate":
        return modes.evaluate(config, samples, workdir)
    return modes.run(config, workdir, given.count, train_only=given.mode == "train")


def main(arguments: list[str]) -> int:
    """Run one command and return its exit status."""
    given, (rest, changes) = _define_flags(), _split_changes(arguments)
    if {"--help", "-h"} & set(rest):
        print(__doc__, given.get_help(include_special_flags=False).partition(":\n")[2], sep="\n")
        return 0
    try:
        if stray := given(["fmd_jax", *rest])[1:]:
            raise flags.Error(f"unexpected argument {stray[0]!r}; --help shows the flags")
        print(_dispatch(given, changes))
    except (flags.Error, InputError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, TrainingError) else 2
    except OSError as error:
        print(f"error: {error}; mend that and run the same command to go on", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted; run the same command to go on", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
