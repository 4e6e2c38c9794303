"""Generate time series with FMD-GAN, or tables of sequences with Sequential RC-TGAN.

  python -m fmd_jax.main --config=gunpoint
  python -m fmd_jax.main --config=series --config.data.train=A.tsv [--config.data.test=B.tsv]
  python -m fmd_jax.main --config=tables --config.data.parent=P.csv --config.data.child=C.csv \\
      --config.data.key=id --config.data.time=step
  python -m fmd_jax.main --config=database --config.data.source=FOLDER|FILE.sqlite|URL [--config.data.keep=TABLE]
  python -m fmd_jax.main --mode=inspect --config=...
  python -m fmd_jax.main --mode=sample --workdir=DIR --count=5000
  python -m fmd_jax.main --mode=impute --workdir=DIR --input=FILE
  python -m fmd_jax.main --mode=evaluate --config=gunpoint --samples=PATH
  python -m fmd_jax.main --mode=envelope --input=FILE

Any field of the config can be set as --config.FIELD=VALUE, such as --config.seed=1.
"""

import functools
import gc
import os
import sys
from pathlib import Path
from typing import Any

from absl import app, flags, logging
from ml_collections import ConfigDict, config_flags

from fmd_jax import config as configs
from fmd_jax.errors import InputError, TrainingError, without_passwords


def _define_flags() -> flags.FlagValues:
    known, modes = flags.FlagValues(), ["all", "inspect", "train", "sample", "impute", "evaluate", "envelope"]
    flags.DEFINE_enum("mode", "all", modes, "What to do; 'all' trains, samples, scores and reports.", known)
    flags.DEFINE_string("config", None, "A config file, or the name of a bundled one.", known)
    flags.DEFINE_string("workdir", None, "The run's folder; by default under runs/, named by data and settings.", known)
    flags.DEFINE_integer(
        "count", None, "Series, parents or people to sample; with impute, steps or rows to add.", 0, 10**9 - 1, known
    )
    flags.DEFINE_string("samples", None, "With evaluate: the file or folder to score.", known)
    flags.DEFINE_string(
        "input", None, "The file to impute or analyse; with sample, parents to make children for.", known
    )
    flags.DEFINE_integer("draws", 1, "With impute: how many alternatives to write.", 1, 10_000, known)
    return known


def _overridden(base: ConfigDict, arguments: list[str]) -> ConfigDict:
    """`base` with the --config.FIELD flags, which are all the `arguments` that may be left."""
    for argument in arguments:  # Checked first, for a message that names the remedy.
        name, equals, value = argument.removeprefix("--config.").partition("=")
        if argument.startswith("--config."):
            configs.override(base, {name: value if equals else dict(configs.fields(base)).get(name)})
    known: Any = flags.FlagValues()
    config_flags.DEFINE_config_dict("config", configs.override(base, {}), flag_values=known, sys_argv=["", *arguments])
    if stray := known(["fmd_jax", *arguments])[1:]:
        raise flags.Error(f"unexpected argument {stray[0]!r}; --help shows the flags")
    return configs.override(base, known.config)


def prepare_process() -> None:
    """The settings for a process that runs only fmd_jax, such as the command line or a study."""
    # Some releases of XLA log a false alarm for each cached program. Its real errors are raised.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Importing and tracing make millions of objects that live on, and each collection would go through them.
    gc.set_threshold(100_000)
    from fmd_jax.training import devices

    devices.enable_compile_cache()


def _run(arguments: list[str]) -> None:
    given: Any = _define_flags()
    rest = given(arguments, known_only=True)[1:]
    prepare_process()
    from fmd_jax.jobs import modes

    workdir, samples, source = (
        Path(x).expanduser() if x else None for x in (given.workdir, given.samples, given.input)
    )
    if given.mode == "envelope":
        return print(modes.envelope(source))
    if given.mode in ("sample", "impute"):
        run = modes.open_run(workdir, lambda trained: _overridden(trained, rest))
        return print(
            modes.sample(run, given.count, source)
            if given.mode == "sample"
            else modes.impute(run, source, given.count, given.draws)
        )
    if not given.config:
        raise InputError("give --config, such as --config=gunpoint; --help shows more")
    config = _overridden(configs.find(given.config), rest)
    if given.mode == "inspect":
        return print(modes.inspect(config, workdir))
    if given.mode == "evaluate":
        return print(modes.evaluate(config, samples, workdir))
    return print(modes.run(config, workdir, given.count, train_only=given.mode == "train"))


def _parse_absl_flags(arguments: list[str]) -> list[str]:
    """Take absl's own flags, such as --verbosity and --pdb_post_mortem. Orbax's log is for those who ask."""
    logging.set_verbosity(logging.FATAL)
    flags.FLAGS.set_default("verbosity", logging.FATAL)
    return flags.FLAGS(arguments, known_only=True)


def main(arguments: list[str]) -> int:
    """Run one command and return its exit status."""
    if {"--help", "-h"} & set(arguments):
        print(__doc__, _define_flags().get_help(include_special_flags=False).partition(":\n")[2], sep="\n")
        return 0
    try:
        app.run(_run, ["fmd_jax", *arguments], flags_parser=_parse_absl_flags)
    except SystemExit as done:
        return int(done.code or 0)
    except (flags.Error, InputError, TrainingError) as error:
        print(f"error: {functools.reduce(without_passwords, arguments, str(error))}", file=sys.stderr)
        return 1 if isinstance(error, TrainingError) else 2
    except OSError as error:
        print(f"error: {error}; mend that and run the same command to go on", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted; run the same command to go on", file=sys.stderr)
    return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
