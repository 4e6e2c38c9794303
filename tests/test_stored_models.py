"""Models saved in each released format must keep opening, and keep sampling what they learnt."""

import json

import numpy as np
import pytest
from conftest import ROOT, waves
from numpy.testing import assert_allclose

import fmd_jax
from fmd_jax.data.simulated import simulate
from fmd_jax.training import devices

STORED = ROOT / "tests/stored"
SERIES_FIGURES = {"mean": lambda x: x.mean(0)[::2], "spread": np.std, "roughness": lambda x: np.diff(x).std()}


def test_a_series_model_of_format_1():
    x, y = fmd_jax.load(ROOT / "tests/stored/series-1").sample(200)
    assert np.mean(np.abs(np.fft.rfft(x - 100)).argmax(1) == np.where(y == "slow", 2, 6)) > 0.9


def test_a_table_model_of_format_1():
    parent, child = fmd_jax.load(ROOT / "tests/stored/tables-1").sample(200)
    moves = np.diff(child["state"].str[1].astype(int).to_numpy().reshape(200, 32)) % 4
    assert moves.max() == 1
    assert np.corrcoef(moves.mean(1), parent["alpha"])[0, 1] > 0.7


def series_figures(x, y):
    """Each class's mean series, spread and roughness."""
    return {f"{name} of {label}": f(x[y == label]) for label in np.unique(y) for name, f in SERIES_FIGURES.items()}


def table_figures(parent, child):
    """Quartiles and shares of each column, and how often a category stays."""
    figures = {}
    for name, column in [*parent.items(), *child.items()]:
        if name in ("alpha", "salary", "spend"):
            figures[name] = column.quantile([0.25, 0.5, 0.75]).to_numpy()
        elif name in ("state", "kind", "month", "quarter", "step"):
            figures[name] = (
                np.append(column.value_counts(normalize=True).sort_index(), (column == column.shift()).mean()) + 1
            )
    return figures


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("*-1*")))
def test_a_stored_model_samples_what_it_did_and_is_saved_anew(name, tmp_path):
    """figures.json holds these figures for 2,000 series or 40,000 parents by the release that saved each model."""
    fmd_jax.load(STORED / name).save(tmp_path / "again")
    figures, count = (series_figures, 2000) if "series" in name else (table_figures, 20_000)
    found = figures(*fmd_jax.load(tmp_path / "again").sample(count))
    expected = json.loads((STORED / "figures.json").read_text())[name]
    assert list(found) == list(expected)
    for figure, values in found.items():
        assert_allclose(values, expected[figure], rtol=0.03, err_msg=figure)


def test_a_table_model_of_format_1_gets_the_protections_that_still_apply(tmp_path):
    model = fmd_jax.load(STORED / "tables-1-people")
    model.save(tmp_path / "again")
    (parent, _), (other, _) = model.sample(2000), model.sample(2000, seed=1)
    assert set(parent["illness"]) == {"none", "asthma"}
    assert parent["salary"].max() < 200_000
    assert "07.03.1950" not in set(parent["born"])
    assert parent["id"].min() > 10**8
    assert not parent["id"].equals(other["id"])
    stored = (tmp_path / "again/description.json").read_text()
    assert not any(secret in stored for secret in ("kuru", "2345678.0", "withheld"))


def test_both_models_work_with_64_bits_switched_on():
    with devices.enable_x64(True):
        series = fmd_jax.fit_series(*waves(), steps=32)
        assert series.impute([[100, np.nan, *[100] * 46]])[0, 1] == pytest.approx(100, abs=30)
        assert len(fmd_jax.fit_tables(*simulate("ncp", 40, 16, 4), key="id", time="step", steps=32).sample(5)[1]) == 80
