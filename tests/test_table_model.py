import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import assert_same_past, compiled_names, python
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import fmd_jax
from fmd_jax import InputError
from fmd_jax.data.simulated import simulate
from fmd_jax.schema import description
from fmd_jax.tables import columns, counting, lanes, losses, rows, sampling


def shops():
    rng = np.random.default_rng(0)
    parent = pd.DataFrame(
        {"shop": np.arange(80), "owner": [f"Person {i}" for i in range(80)], "size": rng.choice(["small", "large"], 80)}
    )
    parent["area"] = np.where(parent["size"] == "large", 900, 100) + rng.integers(0, 99, 80)
    child = parent[:64][["shop", "size"]].merge(
        pd.DataFrame({"day": pd.date_range("2024-01-01", periods=56)}), how="cross"
    )
    count = len(child)
    is_open = (child["day"].dt.day_of_week < 6) & (rng.random(count) < 0.9)
    child = child.assign(
        weekday=child["day"].dt.day_name(),
        day=child["day"].dt.strftime("%d.%m.%Y"),
        sales=(is_open * np.where(child["size"] == "large", 500, 100) * rng.lognormal(0, 0.2, count)).round(2),
        open=is_open,
        positive=rng.lognormal(size=count),
        whole=pd.array(np.where(rng.random(count) < 0.2, None, rng.poisson(200, count)), "Int64"),
        zeros=np.where(rng.random(count) < 0.9, 0, rng.pareto(1.2, count) + 1),
        sparse=np.where(rng.random(count) < 0.9, np.nan, rng.normal(size=count)),
        empty=np.nan,
        steady=np.where(rng.random(count) < 0.995, 5, 6),
        note=np.where(child["shop"] == 3, "secret", rng.choice(["NA", "007"], count)),
    )
    return parent.set_axis([7] * 80), child.drop(columns="size").sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def model():
    return fmd_jax.fit_tables(*shops(), key="shop", time="day")


@pytest.fixture(scope="module")
def new(model):
    return model.sample(400, seed=1)


def test_a_freed_lane_goes_to_the_next_sequence_with_nothing_left_of_the_last(model, monkeypatch):
    cursors, advance = [], lanes._advance
    monkeypatch.setattr(lanes, "_advance", lambda *given: cursors.append(given[-2]) or advance(*given))
    rng, (width, steps) = np.random.default_rng(0), lanes.shape(model.design)
    lengths = rng.choice([0, 3, steps + 1, 3 * steps], 5 * width)
    slots = len(model.statistics.parent.interval)
    parents = columns.Slots(np.zeros((slots, len(lengths)), np.int8), np.zeros((slots, len(lengths)), np.float32))
    plan = sampling.Plan(lengths, 0 * lengths, 0 * lengths + 55)
    _, owner, _ = sampling.draw_children(rng, *model.generators, parents, plan)
    assert np.bincount(owner, minlength=len(lengths)).tolist() == lengths.tolist()
    starting = [np.asarray(cursor.moment.number) == 0 for cursor in cursors]
    assert np.sum(starting) == np.count_nonzero(lengths) and any(0 < new.sum() < width for new in starting)
    for cursor, new in zip(cursors, starting, strict=True):
        assert not np.asarray(cursor.memory)[:, new].any() and not np.asarray(cursor.past.seen)[:, new].any()
        assert (np.asarray(cursor.recent.code)[..., new] == model.statistics.child.interval.shape[1]).all()


def test_columns_types_keys_and_identifiers(new):
    for ours, real in zip(new, shops(), strict=True):
        assert ours.dtypes.to_dict() == real.dtypes.to_dict()
        assert list(ours) == list(real)
    assert new[0]["shop"].is_unique
    assert new[1]["shop"].isin(new[0]["shop"]).all()
    assert not any(set(new[0][name]) & set(shops()[0][name]) for name in ("shop", "owner"))
    assert set(new[1]["note"]) == {"NA", "007"}


def test_awkward_columns_keep_their_shape(new):
    child, real = new[1], shops()[1]
    assert real["positive"].min() <= child["positive"].min() < child["positive"].max() <= real["positive"].max()
    assert (child["sales"] == child["sales"].round(2)).all()
    assert child["empty"].isna().all()
    shares = [
        child["whole"].isna().mean(),
        (child["zeros"] == 0).mean(),
        child["sparse"].isna().mean(),
    ]
    assert_allclose(shares, [0.2, 0.9, 0.9], atol=0.025)
    assert 0.5 < (child["steady"] == 6).mean() / (real["steady"] == 6).mean() < 2
    assert child["zeros"].quantile(0.95) == pytest.approx(real["zeros"].quantile(0.95), rel=0.25)


def test_columns_depend_on_each_other_the_date_and_the_parent(new):
    both, days = new[1].merge(new[0]), pd.to_datetime(new[1]["day"], format="%d.%m.%Y")
    assert ((both["sales"] == 0) == ~both["open"]).all()
    assert (days.dt.day_name() == new[1]["weekday"]).all()
    assert both["open"][both["weekday"] == "Sunday"].mean() < 0.02
    assert both[both["open"]].groupby("size")["sales"].median().to_dict() == pytest.approx(
        {"small": 100, "large": 500}, rel=0.15
    )
    assert ((new[0]["area"] > 500) == (new[0]["size"] == "large")).mean() > 0.9
    assert set(days.groupby(new[1]["shop"]).diff().dropna()) == {pd.Timedelta(days=1)}
    assert 1 - new[0]["shop"].isin(new[1]["shop"]).mean() == pytest.approx(0.2, abs=0.08)


def test_given_parents_are_kept_and_the_rest_is_drawn_to_fit(model):
    parent, child = model.sample(parents=pd.DataFrame({"Shop": range(500, 560), "area": 950}, index=[0] * 60))
    assert parent["shop"].tolist() == list(range(500, 560))
    assert (parent["area"] == 950).all()
    assert (parent["size"] == "large").mean() > 0.9
    assert child["sales"][child["open"]].median() > 400
    assert_frame_equal(model.sample(parents=shops()[0])[0], shops()[0].reset_index(drop=True))
    with pytest.raises(InputError, match="'huge' is not a category of the training data; choose from large, small"):
        model.sample(parents=pd.DataFrame({"size": ["huge"]}))
    with pytest.raises(InputError, match="no column 'colour'"):
        model.sample(parents=pd.DataFrame({"colour": [1]}))


def test_sequences_are_continued(model):
    parent, child = shops()
    first, second = model.extend(child[child["day"].str[3:5] == "01"], 10, parent, draws=2)
    assert (first.groupby("shop")["day"].agg(["first", "last"]) == ["01.02.2024", "10.02.2024"]).all(axis=None)
    assert set(first["shop"]) == set(child["shop"])
    assert first[first["open"]].merge(parent).groupby("size")["sales"].median().to_dict() == pytest.approx(
        {"small": 100, "large": 500}, rel=0.2
    )
    assert not first["sales"].equals(second["sales"])
    assert model.extend(child, 7)["weekday"][:2].tolist() == ["Monday", "Tuesday"]


def test_seeds_saving_and_counts(model, new, tmp_path):
    model.save(tmp_path / "m")
    with compiled_names() as names:
        for ours, again in zip(new, fmd_jax.load(tmp_path / "m").sample(400, seed=1), strict=True):
            assert_frame_equal(ours, again)
        assert [len(model.sample(count)[0]) for count in (0, 1, 700, None)] == [0, 1, 700, 80]
    assert not names
    assert not any(word in (tmp_path / "m/description.json").read_text() for word in ("secret", "Person 7"))


@pytest.mark.usefixtures("unoptimised")
def test_generating_and_training_see_the_same_past(model):
    assert model.design.season in (7, 14, 21, 28)
    assert_same_past(model)


def test_a_numbers_density_sums_to_one_and_draws_follow_it():
    values = pd.Series(np.concatenate([np.zeros(100), np.random.default_rng(0).gamma(2, size=300)]))
    options = columns.Options(4, True, 3, "", np.random.default_rng(0))
    column = columns.fit(values, np.arange(400), description.Column("c", type="number"), options)
    vocabulary = jax.tree.map(
        jnp.asarray,
        counting.vocabulary(
            (column,), column.slots(values.to_numpy(), np.arange(400)), np.arange(400), np.ones(400, bool)
        ),
    )
    size, edges, count = column.codec.size, np.array(column.codec.edges), 20_000
    weights = rows.Weights(
        jnp.zeros((1, 1, size + 1)),
        jnp.zeros((1, 1, 1)),
        jnp.zeros((1, size + 10, 1)),
        0.7 * jax.random.normal(jax.random.key(0), (1, size + 10, 1)),
        None,
        None,
        jnp.full(1, 0.3),
    )
    grid, past, context = (
        np.linspace(edges[0], edges[-1], count),
        rows.no_past(vocabulary, count),
        rows.Setting(jnp.zeros((1, count)), jnp.zeros((0, 1))),
    )
    row = rows.Row(jnp.array(np.searchsorted(edges[1:-1], grid))[None], jnp.array(grid)[None])
    law = jax.jit(rows.laws, static_argnums=5)(vocabulary, weights, context, row, past, True)
    assert abs(law.skew[0, 0]) > 0.2
    masses = np.exp(jax.jit(rows.log_likelihood, static_argnums=4)(vocabulary, law, row, past, True)[0])
    masses *= grid[1] - grid[0]
    assert masses.sum() + np.exp(law.log_choice[0, size - 1, 0]) == pytest.approx(1, abs=5e-3)
    drawn, *_ = jax.jit(rows.draw, static_argnums=5)(
        vocabulary, weights, context, past, jax.random.uniform(jax.random.key(1), (1, 2, count)), True
    )
    levels = np.sort(drawn.level[drawn.code < size - 1])
    assert_allclose(np.searchsorted(levels, grid) / count, masses.cumsum(), atol=0.015)


def test_chains_follow_their_parents():
    parent, child = fmd_jax.fit_tables(*simulate("ncp", 300, 64, 5), key="id", time="step").sample(1000)
    moves = np.diff(child["state"].str[1].astype(int).to_numpy().reshape(1000, 64)) % 5
    chance = np.sqrt(2 / np.pi * parent["alpha"] * (1 - parent["alpha"]) / 63).mean()
    assert moves.max() == 1
    assert np.abs(moves.mean(1) - parent["alpha"]).mean() / chance == pytest.approx(1, abs=0.15)
    assert_allclose(np.sort(parent["alpha"]), np.linspace(0.5, 1, 1000), atol=0.05)


def test_subscribers_run_to_the_end_of_the_period_and_leave_in_their_last_row():
    rng = np.random.default_rng(0)
    start, wanted = rng.integers(60, size=800), rng.geometric(0.06, 800)
    count = np.minimum(wanted, 60 - start)
    child = pd.DataFrame({"id": np.arange(800).repeat(count)})
    number = child.groupby("id").cumcount()
    child = child.assign(month=start.repeat(count) + number, plan=rng.choice(["a", "b"], len(child)))
    child.loc[number == wanted.repeat(count) - 1, "plan"] = "left"
    parent = pd.DataFrame({"id": range(800), "born": start - rng.integers(2, size=800)})
    model = fmd_jax.fit_tables(parent, child, key="id", time="month")
    new = model.sample(4000)[1]
    assert model.encoding.timeline.pace and new["month"].max() == 59
    assert (new["month"] == 59).mean() == pytest.approx((child["month"] == 59).mean(), rel=0.12)
    last = ~new["id"].duplicated(keep="last")
    assert (new["plan"][~last] == "left").mean() < 0.002
    assert (new["plan"][last & (new["month"] < 59)] == "left").mean() > 0.95


@pytest.mark.parametrize("kind", ["envelope", "power"])
def test_each_spectral_loss_alone_brings_the_spectrum_closer(kind):
    tables = simulate("ssp", 100, 32, 3)
    changes = {"loss.adversarial": 0, "loss.spectral_kind": kind, "train.learning_rate": 0.01}
    fitted = fmd_jax.fit_tables(
        *tables,
        key="id",
        time="step",
        steps=200,
        config=fmd_jax.config.override(fmd_jax.config.paper_tables(), changes),
    )
    history = fitted.notes["history"]
    assert history[-1][losses.SPECTRAL] < 0.6 * history[1][losses.SPECTRAL]


def test_without_likelihood_the_critic_trains_both_generators():
    parent, child = simulate("ssp", 100, 8, 2)
    parent["kind"], child["state"] = np.where(parent["alpha"] > 0.55, "a", "b"), np.where(np.arange(800) % 9, "x", "y")
    settings = fmd_jax.config.override(
        fmd_jax.config.paper_tables(), {"loss.spectral_kind": "none", "model.recurrent": False}
    )
    parent, child = fmd_jax.fit_tables(parent, child, key="id", time="step", steps=300, config=settings).sample(500)
    assert min((parent["kind"] == "a").mean(), (child["state"] == "x").mean()) > 0.7


def test_a_flat_table_with_two_keys_irregular_hours_and_single_rows():
    rng, parts = np.random.default_rng(0), []
    for i in range(150):
        hours = rng.integers(200) + np.cumsum(rng.choice([1, 1, 2, 9], [1, 5, 20][i % 3]))
        stamps = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
        parts.append(
            pd.DataFrame(
                {
                    "store": f"s{i // 3}",
                    "dept": i % 3,
                    "at": stamps,
                    "region": "NS"[i % 2],
                    "v": rng.normal(size=len(hours)),
                }
            )
        )
    real = pd.concat(parts)
    parent, child = fmd_jax.fit_tables(real, key=["store", "dept"], time="at").sample(600)
    assert (list(parent), list(child)) == (["store", "dept", "region"], list(real))
    assert not set(parent["store"]) & set(real["store"])
    assert set(zip(*child.groupby(["store", "dept"]).size().reset_index()[["dept", 0]].T.to_numpy(), strict=True)) == {
        (0, 1),
        (1, 5),
        (2, 20),
    }
    assert (parent.groupby("store")["dept"].nunique() == 3).all()
    assert (child.groupby(["store", "dept"])["region"].nunique() == 1).all()
    gaps = child.groupby(["store", "dept"])["at"].diff().dropna() / pd.Timedelta(hours=1)
    assert gaps.min() == 1
    real_gaps = real.groupby(["store", "dept"])["at"].diff().dropna() / pd.Timedelta(hours=1)
    assert_allclose(*(side.value_counts(normalize=True)[[1, 2, 9]] for side in (gaps, real_gaps)), atol=0.05)
    assert child["at"].between(real["at"].min(), real["at"].max()).all()


@pytest.mark.parametrize(("parents", "length"), [(30, 1), (2, 3000)])
@pytest.mark.usefixtures("unoptimised")
def test_shortest_and_longest_sequences(parents, length):
    real = pd.DataFrame(
        {
            "id": np.repeat(range(parents), length),
            "t": np.tile(range(length), parents),
            "v": np.random.default_rng(0).normal(5, 2, parents * length),
        }
    )
    _, child = fmd_jax.fit_tables(real, key="id", time="t", steps=60, config={"data.min_parents": 2}).sample(60)
    assert child["t"].tolist() == list(range(length)) * 60
    assert (child["v"].mean(), child["v"].std()) == pytest.approx((real["v"].mean(), real["v"].std()), abs=0.6)


LARGE = """
import pathlib, numpy as np, pandas as pd, fmd_jax
rng = np.random.default_rng(0)
ids = np.repeat(np.arange(50_000), 45)
items = pd.array([f"i{i}" for i in range(20_000)]).take(rng.integers(20_000, size=len(ids)))
real = pd.DataFrame({"id": ids, "t": np.tile(np.arange(45), 50_000), "item": items, "v": rng.normal(size=len(ids))})
model = fmd_jax.fit_tables(real, key="id", time="t", steps=32)
_, child = model.sample(10_000)
assert len(child) == 450_000 and child["item"].isin(items).all() and child["item"].nunique() > 19_000
# getrusage would give the peak of the process that started this one.
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_sequences_and_categories_fit_in_four_gigabytes():
    assert int(python("-c", LARGE, JAX_PLATFORMS="cpu")) < 4 * 2**20
