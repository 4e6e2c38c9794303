import nbclient
import nbformat
from conftest import ROOT, python


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("FMD_JAX_NOTEBOOK_STEPS", "32")
    notebook = nbformat.read(ROOT / "launch/colab.ipynb", 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    assert (
        sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])) == 3
    )
    assert (tmp_path / "runs/GunPoint_TRAIN/samples.npz").exists()


def test_the_series_study_writes_its_table_and_resumes(tmp_path):
    flags = ["--settings=default", "--sets=gunpoint", "--parts=tables,figures", "--seeds=2", "--steps=32"]
    first, second = (python(ROOT / "launch/reproduce_series.py", f"--out={tmp_path}", *flags) for _ in range(2))
    assert (first.count("running"), second.count("running")) == (4, 0)
    assert [line.split("|")[2].strip() for line in second.splitlines()[2:6]] == ["default", "real", "copy", "gaussian"]
    assert (tmp_path / "default-gunpoint.png").exists()


def test_the_table_study_writes_its_t_test(tmp_path):
    flags = ["--settings=paper", "--chains=ssp3", "--variants=envelope,none", "--seeds=2", "--steps=4"]
    python(ROOT / "launch/reproduce_tables.py", f"--out={tmp_path}", *flags)
    assert 0 < float((tmp_path / "paper.md").read_text(encoding="utf-8").splitlines()[3].split("|")[-2]) <= 1
