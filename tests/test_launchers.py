import importlib.util
import subprocess
import sys
import types

import nbclient
import nbformat
import pytest
from conftest import ROOT, python


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("FMD_JAX_NOTEBOOK_STEPS", "32")
    notebook = nbformat.read(ROOT / "launch/colab.ipynb", 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    assert (
        sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])) == 4
    )
    assert (tmp_path / "runs/GunPoint_TRAIN/samples.npz").exists()


@pytest.mark.parametrize(
    ("upload", "installed"), [("fmd jax (1).zip", "fmd jax.zip"), ("a-1-py3-none-any (2).whl", "a-1-py3-none-any.whl")]
)
def test_the_notebook_installs_an_upload_that_colab_renamed(tmp_path, monkeypatch, upload, installed):
    monkeypatch.chdir(tmp_path)
    (tmp_path / upload).touch()
    commands, colab = [], types.SimpleNamespace(files=types.SimpleNamespace(upload=lambda: {upload: b""}))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "google.colab", colab)
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        patch.setattr(subprocess, "run", lambda command, check: commands.append(command))
        exec(nbformat.read(ROOT / "launch/colab.ipynb", 4).cells[1].source, {})
    assert [command[3:] for command in commands] == [["install", "--quiet", str(tmp_path / installed)]]
    assert (tmp_path / installed).exists()


def test_the_series_study_writes_its_table_and_resumes(tmp_path):
    flags = ["--settings=default", "--sets=gunpoint", "--parts=tables,figures", "--seeds=2", "--steps=32"]
    first, second = (python(ROOT / "launch/reproduce_series.py", f"--out={tmp_path}", *flags) for _ in range(2))
    assert (first.count("running"), second.count("running")) == (4, 0)
    assert [line.split("|")[2].strip() for line in second.splitlines()[2:6]] == ["default", "real", "copy", "gaussian"]
    assert (tmp_path / "default-gunpoint.png").exists()


@pytest.mark.usefixtures("unoptimised")
def test_the_table_study_writes_its_t_test(tmp_path):
    flags = ["--settings=paper", "--chains=ssp3", "--variants=envelope,none", "--seeds=2", "--steps=4"]
    python(ROOT / "launch/reproduce_tables.py", f"--out={tmp_path}", *flags)
    assert 0 < float((tmp_path / "paper.md").read_text(encoding="utf-8").splitlines()[3].split("|")[-2]) <= 1
