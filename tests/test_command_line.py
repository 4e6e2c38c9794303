import base64
import json
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, python, waves, write_ucr
from numpy.testing import assert_array_equal

import fmd_jax
from fmd_jax import config, files
from fmd_jax.data.simulated import simulate
from fmd_jax.jobs import workdirs

SERIES = ("--config=series", "--config.data.train=a.tsv", "--config.train.steps=64")


@pytest.fixture
def data(tmp_path):
    x, y = waves()
    return write_ucr(tmp_path / "a.tsv", x, np.where(y == "slow", "<b>", "$x$"))


def test_a_series_run_from_start_to_finish(cli, data):
    assert cli(*SERIES)[0] == 0
    (run,) = Path("runs").iterdir()
    x, y = fmd_jax.read_series(run / "samples.tsv")
    assert (x.shape, set(y)) == ((40, 48), {"<b>", "$x$"})
    assert set(json.loads((run / "metrics.json").read_text())["fid"]) == {"generated", "real", "copy", "gaussian"}
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "class &lt;b&gt;" in page
    assert "class $x$" in page
    assert not re.search(r'(src|href)="(?!data:)', page)

    assert cli("--mode=evaluate", *SERIES, f"--samples={data}", f"--workdir={run}")[0] == 0
    assert json.loads(next(run.glob("evaluation-*/verdicts.json")).read_text())["private"]["grade"] == "bad"
    assert (run / "report.html").read_text(encoding="utf-8") == page

    given = x[:3].copy()
    given[:, 5:9] = np.nan
    write_ucr(Path("gaps.tsv"), given, y[:3])
    data.unlink()
    assert cli("--mode=impute", f"--workdir={run}", "--input=gaps.tsv", "--draws=2")[0] == 0
    filled = fmd_jax.read_series(run / "imputed-2.tsv")[0]
    assert_array_equal(np.where(np.isnan(given), np.nan, filled), given)
    assert np.isfinite(filled).all()

    assert cli("--mode=sample", f"--workdir={run}", "--count=7", "--config.seed=2")[0] == 0
    assert np.abs(fmd_jax.read_series(run / "samples.tsv")[0] - fmd_jax.load(run).sample(7, seed=2)[0]).max() < 1e-5
    assert "no one-step sampler" in cli("--mode=sample", f"--workdir={run}", "--config.sample.steps=1")[1]
    assert "fixed in training" in cli("--mode=sample", f"--workdir={run}", "--config.train.steps=1")[1]


@pytest.mark.usefixtures("unoptimised")
def test_a_table_run_from_start_to_finish(cli):
    parent, child = simulate("ssp", 40, 16, 3)
    parent.to_csv("p.csv", sep=";", decimal=",", index=False)
    child.replace({"s0": "$x$", "s1": "<b>"}).to_parquet("c.parquet")
    flags = [
        "--config=configs/tables.py",
        "--config.data.parent=p.csv",
        "--config.data.child",
        "c.parquet",
        "--config.data.key=ID",
        "--config.data.time=step",
    ]
    assert cli(*flags, "--config.train.steps=32", "--workdir=run", "--count=9")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("run/samples/child.csv"), pd.read_parquet("run/samples/child.parquet"))
    assert pd.read_csv("run/samples/parent.csv")["alpha"].between(1 / 3, 1).sum() == 9
    figures = "".join(
        base64.b64decode(svg).decode()
        for svg in re.findall(r'base64,([^"]+)', Path("run/report.html").read_text(encoding="utf-8"))
    )
    assert ">$x$</text>" in figures
    assert ">&lt;b&gt;</text>" in figures
    assert cli("--mode=evaluate", *flags, "--samples=run/samples", "--workdir=scores")[0] == 0
    assert Path("scores/metrics.json").read_text() == Path("run/metrics.json").read_text()
    assert cli("--mode=impute", "--workdir=run", "--input=c.parquet", "--count=2")[0] == 0
    assert pd.read_parquet("run/continued.parquet")["step"].tolist() == [16, 17] * 40
    assert cli("--mode=sample", "--workdir=run", "--input=p.csv")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("run/samples/parent.csv"), parent)


def test_envelope_mode(cli):
    Path("a.txt").write_text("up down flat " * 50)
    assert "period 3, " in cli("--mode=envelope", "--input=a.txt")[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give --config"),
        (["--config=nothing"], "gunpoint"),
        (["--config=series"], "--config.data.train"),
        (["--config=series", "--config.data.train=b.tsv"], "b.tsv does not exist"),
        (["--config=gunpoint", "--config.train.stpes=1"], "did you mean config.train.steps?"),
        (["--config=gunpoint", "--config.train.steps=many"], "must be a whole number"),
        (["--config=gunpoint", "--config.model.width=0"], "at least 1"),
        (["--config=gunpoint", "--config.data.test=a.tsv"], "not in the training data; choose from 1, 2"),
        (["--config=beef", "--config.data.root=."], "put Beef_TRAIN.tsv"),
        (["--config=gunpoint", "--cuont=1"], "cuont"),
        (["--mode=sample", "--workdir=nowhere"], "not a saved model"),
        (["--config=tables", "--config.data.child=a.tsv"], "--config.data.key"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, data, flags, message):
    status, printed = cli(*flags)
    assert (status, printed.count("\n")) == (2, 1)
    assert message in printed
    assert [path.name for path in Path().iterdir()] == ["a.tsv"]


def test_other_runs_and_files_are_never_overwritten(cli, data):
    train = ("--mode=train", *SERIES)
    assert cli(*train, "--workdir=run")[0] == 0
    assert "differs in config.seed" in cli(*train, "--workdir=run", "--config.seed=1")[1]
    with workdirs.locked(Path("run")):
        assert "another process" in cli(*train, "--workdir=run")[1]
    Path("samples.tsv").write_text("mine")
    assert "would overwrite" in cli(*train, "--workdir=.")[1]
    write_ucr(data, *waves(seed=1))
    assert "differs in the data" in cli(*train, "--workdir=run")[1]


def test_a_killed_run_resumes_to_the_same_model(cli, data):
    flags = ["--mode=train", *SERIES, "--config.train.steps=640"]
    code = (
        "import sys, fmd_jax.main, fmd_jax.training.loop as l; l.SECONDS_BETWEEN_CHECKPOINTS = 0; "
        "fmd_jax.main.main(sys.argv[1:])"
    )
    process = subprocess.Popen([sys.executable, "-c", code, *flags, "--workdir=broken"])
    while process.poll() is None and not Path("broken/checkpoints/training").exists():
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert "unfinished" in cli("--mode=sample", "--workdir=broken")[1]
    assert [cli(*flags, f"--workdir={name}")[0] for name in ("broken", "whole")] == [0, 0]
    assert_array_equal(fmd_jax.load("broken").sample(5)[0], fmd_jax.load("whole").sample(5)[0])
    assert sorted(path.name for path in Path("broken").glob("[!.]*")) == ["model", "run.json"]


def test_a_failed_write_keeps_the_old_file_or_folder(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a").write_text("old")
    for target in (tmp_path / "folder/a", tmp_path / "folder"):
        with pytest.raises(OSError, match="No space"), files.atomic(target) as scratch:
            scratch.write_text("half")
            raise OSError(28, "No space left on device")
    assert [(path.name, path.is_dir() or path.read_text()) for path in tmp_path.rglob("*")] == [
        ("folder", True),
        ("a", "old"),
    ]


def test_bundled_configs_name_data_and_tune_nothing():
    for path in (ROOT / "configs").rglob("*.py"):
        found = config.find(str(path))
        base = getattr(config, f"{'paper_' * (path.parent.name == 'paper')}{found.kind}")()
        assert {name.split(".")[0] for name, _ in set(config.fields(found)) - set(config.fields(base))} <= {"data"}


def test_importing_and_help_load_nothing_heavy():
    code = (
        "import sys, fmd_jax.main; fmd_jax.main.main(['--help']); "
        "print({'jax', 'pandas', 'sklearn'} & set(sys.modules))"
    )
    printed = python("-c", code)
    assert "--workdir" in printed
    assert printed.endswith("set()\n")


def test_the_wheel_runs_outside_the_checkout(tmp_path, monkeypatch):
    shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    )
    monkeypatch.chdir(tmp_path / "source")
    python("-c", f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})")
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    monkeypatch.chdir(tmp_path)
    code = (
        "import fmd_jax.main, fmd_jax.config as c; c.find('paper/ncp'); print(c.__file__); "
        "fmd_jax.main.main(['--config=gunpoint', '--config.train.steps=32', '--workdir=run'])"
    )
    assert python("-c", code, PYTHONPATH=str(tmp_path / "site")).startswith(str(tmp_path / "site"))
    assert fmd_jax.read_series(tmp_path / "run/samples.tsv")[0].shape == (50, 150)
    assert (tmp_path / "run/report.html").exists()
