import base64
import json
import re

import numpy as np
import pandas as pd
import pytest
from conftest import waves
from dtaidistance import dtw_ndim
from numpy.testing import assert_allclose
from test_rules import orders

import fmd_jax
from fmd_jax.data.simulated import simulate
from fmd_jax.evaluation import novelty, probes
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


def bars(count, seed):
    """Smooth prices between a low and a high, in two classes that rise or fall."""
    rng, y = np.random.default_rng(seed), np.arange(count) % 2
    angles = np.arange(32)[:, None] * rng.uniform(0.05, 0.3, (count, 1, 3)) + rng.uniform(0, 7, (count, 1, 3))
    low, price, high = np.moveaxis(np.sin(angles), -1, 0)
    price = 3 * price + rng.normal(50, 2, (count, 1)) + np.arange(32) * (y[:, None] - 0.5)
    return np.stack([price - 1.1 - low, price, price + 1.1 + high], -1), y


def check(found, verdict, named, spared=()):
    if verdict:
        assert found[verdict]["grade"] == "bad", found[verdict]
        assert named in found[verdict]["reason"]
    assert {
        name: found[name] for name in spared or found if not verdict or spared if found[name]["grade"] != "good"
    } == {}


X, Y = bars(200, 2)
PROBES = {}


@pytest.fixture
def shared_probes(monkeypatch):
    """A probe depends on its data alone, so reports on the same data can share it."""

    def fit(network, x, codes, anew=probes.fit):
        key = network, x.tobytes(), codes.tobytes()
        if key not in PROBES:
            PROBES[key] = anew(network, x, codes)
        return PROBES[key]

    monkeypatch.setattr(probes, "fit", fit)


@pytest.mark.parametrize(
    ("samples", "verdict", "named", "spared"),
    [
        ((X, Y), "", "", ()),
        (bars(200, 0), "private", "nearly copy", ("realistic", "valid", "useful")),
        ((X, 1 - Y), "useful", "classifier", ("valid", "private")),
        ((X[np.arange(200) % 2], Y), "varied", "spread", ("valid",)),
        ((X + np.array([0, 1.5, 0]), Y), "valid", "channel 2 <= channel 3", ("private",)),
        (
            (X + np.random.default_rng(0).normal(0, [0, 0.05, 0], X.shape), Y),
            "realistic",
            "channel 2",
            ("private", "useful"),
        ),
    ],
    ids=["unseen", "copy", "mislabelled", "collapsed", "channel offset", "slight noise"],
)
@pytest.mark.usefixtures("shared_probes")
def test_spoilt_series_are_caught_by_the_right_verdict(samples, verdict, named, spared):
    check(fmd_jax.report(bars(200, 0), samples, bars(200, 1)), verdict, named, spared)


def bank(seed):
    parent, child = orders(seed, 600)
    parent["plan"] = np.where(child.groupby("id")["price"].mean() > 27, "dear", "cheap")
    return parent, child.assign(row_id=np.arange(len(child)))


def spoilt(how):
    (parent, child), rng = bank(2), np.random.default_rng(0)
    if how == "noise on a balance":
        child["balance"] += rng.normal(0, 1, len(child)).round(2)
    elif how == "pile on the last day":
        last = child.groupby("id").tail(1).index[::4]
        child.loc[last, "day"] = bank(0)[1]["day"].max()
    elif how == "parents shuffled":
        parent["plan"] = rng.permutation(parent["plan"])
    elif how == "one real extreme":
        child.loc[5, "price"] = bank(0)[1]["price"].max()
        parent.loc[5, "spent"] = bank(0)[0]["spent"].max()
    elif how == "renumbered copy":
        parent, child = (table.assign(id=table["id"] + 5000) for table in bank(0))
        child["row_id"] += 10**6
    return parent, child


@pytest.mark.parametrize(
    ("how", "verdict", "named", "spared"),
    [
        ("unseen", "", "", ()),
        ("noise on a balance", "valid", "balance = previous", ("private",)),
        ("pile on the last day", "realistic", "the last value of day", ("private",)),
        ("parents shuffled", "realistic", "plan and price", ("valid", "private")),
        ("one real extreme", "private", "highest real value of spent", ("realistic",)),
        ("renumbered copy", "private", "nearly copy", ("realistic", "valid", "useful")),
    ],
)
def test_spoilt_tables_are_caught_by_the_right_verdict(how, verdict, named, spared):
    check(fmd_jax.report(bank(0), spoilt(how), bank(1), key="id", time="day", target="kind"), verdict, named, spared)


def test_what_cannot_be_measured_is_unknown_and_a_copy_is_caught_all_the_same(tmp_path):
    found = fmd_jax.report(bank(0), spoilt("unseen"), key="id", time="day", folder=tmp_path)
    assert json.loads((tmp_path / "verdicts.json").read_text()) == found
    assert [
        (found[name]["grade"], field in found[name]["reason"])
        for name, field in (("private", "data.test"), ("useful", "data.target"))
    ] == [("unknown", True)] * 2
    assert fmd_jax.report(bank(0), spoilt("renumbered copy"), key="id", time="day")["private"]["grade"] == "bad"


def test_rare_real_values_are_counted_and_never_named():
    def people(seed):
        rng = np.random.default_rng(seed)
        names = [f"{seed}-{i} Quay Road" for i in range(60)]
        return pd.DataFrame({"id": range(60), "address": names}), pd.DataFrame(
            {"id": np.arange(300) // 5, "t": np.arange(300) % 5, "v": rng.normal(size=300)}
        )

    parent, child = people(2)
    parent.loc[:24, "address"] = people(0)[0]["address"]
    found = fmd_jax.report(people(0), (parent, child), key="id", time="t")["private"]
    assert (found["grade"], found["reason"][:22]) == ("bad", "25 value(s) of address")


def test_the_report_names_no_rare_label(tmp_path):
    parent, child = bank(0)
    real = parent.assign(club=np.where(parent["id"] % 2, "none", "secret " + parent["id"].astype(str))), child
    fmd_jax.report(real, real, key="id", time="day", folder=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    figures = "".join(base64.b64decode(svg).decode() for svg in re.findall(r'base64,([^"]+)', page))
    assert ">none</text>" in figures
    assert "secret" not in figures + re.sub(r'base64,[^"]+', "", page)


def test_the_series_references_are_what_they_must_be():
    metrics = fmd_jax.evaluate(waves(), waves(200, seed=2), waves(100, seed=1))
    assert (metrics["cca"]["real"], metrics["novelty"]["real"], metrics["copies"]["copy"]) == (1, 1, 1)
    # Noise of deviation 1 in series of deviation 7.2 cannot be forecast.
    assert 0.8 / 7.2 < metrics["predictive"]["generated"] < 1.5 / 7.2


def test_table_metrics_see_shuffled_parents_which_sed_cannot():
    real, (parent, child) = simulate("ssp", 300, 64, 4), simulate("ssp", 300, 64, 4, seed=1)
    fresh = fmd_jax.evaluate(real, (parent, child), key="id", time="step")
    mixed = fmd_jax.evaluate(
        real, (parent.assign(alpha=parent["alpha"].to_numpy()[::-1]), child), key="id", time="step"
    )
    assert mixed["sed"]["generated"] == pytest.approx(fresh["sed"]["generated"])
    assert fresh["sed"]["generated"] < fresh["sed"]["shuffled"] / 5
    assert mixed["per_parent_error"]["generated"] > 1.3 * fresh["per_parent_error"]["generated"]
    assert fresh["copies"]["copy"] > 0.9 > 0.02 > fresh["copies"]["generated"]
