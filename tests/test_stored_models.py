"""Models saved in each released format must keep opening, and keep sampling what they learnt."""

import numpy as np
import pytest
from conftest import ROOT, waves

import fmd_jax
from fmd_jax.data.simulated import simulate
from fmd_jax.training import devices


def test_a_series_model_of_format_1():
    x, y = fmd_jax.load(ROOT / "tests/stored/series-1").sample(200)
    assert np.mean(np.abs(np.fft.rfft(x - 100)).argmax(1) == np.where(y == "slow", 2, 6)) > 0.9


def test_a_table_model_of_format_1():
    parent, child = fmd_jax.load(ROOT / "tests/stored/tables-1").sample(200)
    moves = np.diff(child["state"].str[1].astype(int).to_numpy().reshape(200, 32)) % 4
    assert moves.max() == 1
    assert np.corrcoef(moves.mean(1), parent["alpha"])[0, 1] > 0.7


def test_both_models_work_with_64_bits_switched_on():
    with devices.enable_x64(True):
        series = fmd_jax.fit_series(*waves(), steps=32)
        assert series.impute([[100, np.nan, *[100] * 46]])[0, 1] == pytest.approx(100, abs=30)
        assert len(fmd_jax.fit_tables(*simulate("ncp", 40, 16, 4), key="id", time="step", steps=32).sample(5)[1]) == 80
