import numpy as np
import pytest
from conftest import waves
from dtaidistance import dtw_ndim
from numpy.testing import assert_allclose

import fmd_jax
from fmd_jax.data.simulated import simulate
from fmd_jax.evaluation import novelty, probes, verdicts
from fmd_jax.evaluation.dtw import dtw


def test_dtw_equals_dtaidistance():
    rng = np.random.default_rng(0)
    a, b, a_lengths, b_lengths = (
        rng.normal(size=(6, 17, 2)),
        rng.normal(size=(6, 23, 2)),
        rng.integers(1, 18, 6),
        rng.integers(1, 24, 6),
    )
    assert_allclose(dtw(a, b), [dtw_ndim.distance(x, y) for x, y in zip(a, b, strict=True)], rtol=1e-5)
    expected = [dtw_ndim.distance(x[:n], y[:m]) for x, y, n, m in zip(a, b, a_lengths, b_lengths, strict=True)]
    assert_allclose(dtw(a, b, a_lengths, b_lengths), expected, rtol=1e-5)


def test_frechet_distance_of_a_scaled_and_shifted_set():
    a = np.random.default_rng(0).normal(size=(50, 3))
    a -= a.mean(0)
    assert probes.frechet_distance(a, 3 * a + 2) == pytest.approx(12 + 4 * np.cov(a.T).trace())


def test_a_shifted_copy_is_a_copy():
    x = np.random.default_rng(0).normal(size=(20, 100, 2))
    distances, sources = novelty.nearest(np.roll(x[::-1], 4, 1), x)
    assert distances.max() < 0.02
    assert sources.tolist() == list(range(19, -1, -1))


@pytest.mark.parametrize(
    ("samples", "failing"),
    [
        (waves(200, seed=2), set()),
        (waves(), {"Copied?"}),
        ((waves(200, seed=2)[0], np.roll(waves(200)[1], 1)), {"Right class?"}),
        (tuple(part[np.arange(200) % 4 // 3] for part in waves(seed=2)), {"Varied?"}),
        ((np.random.default_rng(0).normal(100, 7, (200, 48)), waves(200)[1]), {"Realistic?", "Right class?"}),
    ],
    ids=["fresh", "copy", "mislabelled", "collapsed", "noise"],
)
def test_the_verdict_names_what_is_wrong(samples, failing):
    metrics = fmd_jax.evaluate(waves(), samples, waves(100, seed=1))
    found = {verdict.question for verdict in verdicts.for_series(metrics) if verdict.grade == verdicts.BAD}
    assert failing <= found <= failing | ({"Realistic?"} if "Varied?" in failing else set())
    assert (metrics["cca"]["real"], metrics["novelty"]["real"], metrics["copies"]["copy"]) == (1, 1, 1)


def test_table_metrics_see_shuffled_parents_which_sed_cannot():
    real, (parent, child) = simulate("ssp", 300, 64, 4), simulate("ssp", 300, 64, 4, seed=1)
    fresh = fmd_jax.evaluate(real, (parent, child), key="id", time="step")
    mixed = fmd_jax.evaluate(
        real, (parent.assign(alpha=parent["alpha"].to_numpy()[::-1]), child), key="id", time="step"
    )
    assert mixed["sed"]["generated"] == pytest.approx(fresh["sed"]["generated"])
    assert fresh["sed"]["generated"] < fresh["sed"]["shuffled"] / 5
    assert mixed["per_parent_error"]["generated"] > 1.3 * fresh["per_parent_error"]["generated"]
    assert {verdict.grade for verdict in verdicts.for_tables(fresh)} == {verdicts.GOOD}
    assert fresh["copies"]["copy"] == 1
