"""Generated tables keep the rules, the calendar and the recurring payments of the real ones."""

import numpy as np
import pandas as pd
import pytest
from conftest import assert_same_past
from pandas.testing import assert_frame_equal

import fmd_jax
from fmd_jax import InputError
from fmd_jax.schema import keeping, rule_text, rules
from fmd_jax.schema.grid import Field, Grid
from fmd_jax.tables import counting, schedule
from fmd_jax.tables.design import Design

LAND = dict(zip("abcdefghijkl", "XXXYYYZZZWWW", strict=True))


def accounts(count=200):
    """Rent on each account's own day of the month, and cash on working days until the end of the year."""
    rng, year = np.random.default_rng(0), pd.date_range("2023-01-01", "2023-12-31")
    opened = year[rng.integers(0, 200, count)]
    parent = pd.DataFrame({"id": range(count), "opened": opened, "town": rng.choice(list(LAND), count)})
    parts = []
    for i, first in enumerate(opened):
        days = year[year >= first]
        rent, cash = days[days.day == rng.integers(1, 29)], days[rng.random(len(days)) < 0.04]
        parts.append(pd.DataFrame({"id": i, "day": rent, "kind": "rent", "amount": rng.integers(300, 900)}))
        parts.append(
            pd.DataFrame({"id": i, "day": cash, "kind": "cash", "amount": rng.integers(1, 20, len(cash)) * 50})
        )
    child = pd.concat(parts).sort_values(["id", "day"], kind="stable", ignore_index=True)
    child["fee"] = rng.integers(0, 40, len(child))
    child["gross"] = child["amount"] + child["fee"]
    child["balance"] = child["amount"].where(child["kind"] == "cash", -child["amount"]).groupby(child["id"]).cumsum()
    child["booked"] = child["day"] + pd.to_timedelta(rng.integers(0, 4, len(child)), "D")
    return parent.assign(land=parent["town"].map(LAND), fees=child.groupby("id")["fee"].sum()), child


def assert_rows_are_possible(parent, child):
    both = child.merge(parent)
    assert (both["opened"] <= both["day"]).all()
    assert (both["day"] <= both["booked"]).all()
    assert (both["gross"] == both["amount"] + both["fee"]).all()
    change = both["amount"].where(both["kind"] == "cash", -both["amount"])
    assert (both["balance"] == change.groupby(both["id"]).cumsum()).all()


@pytest.fixture(scope="module")
def model():
    return fmd_jax.fit_tables(*accounts(), key="id", time="day", steps=400)


def test_samples_keep_every_rule_also_after_saving(model, tmp_path):
    parent, child = model.sample(300)
    assert_rows_are_possible(parent, child)
    assert (parent["town"].map(LAND) == parent["land"]).all()
    assert (parent.set_index("id")["fees"] - child.groupby("id")["fee"].sum()).abs().max() == 0
    model.save(tmp_path / "m")
    assert_frame_equal(fmd_jax.load(tmp_path / "m").sample(300)[1], child)


def test_rent_recurs_until_the_end_and_rows_do_not_pile_there(model):
    child = model.sample(300)[1]
    rent = child[child["kind"] == "rent"].assign(date=child["day"].dt.day).groupby("id")
    assert (rent["amount"].diff().dropna() == 0).mean() > 0.8
    assert (rent["date"].diff().dropna() == 0).mean() > 0.6
    assert (child.groupby("id")["day"].max() > "2023-11-20").mean() > 0.95
    assert (child["day"] == child["day"].max()).mean() < 0.015
    assert model.design.twins
    assert_same_past(model, 12)


def test_given_parents_keep_the_rules(model):
    given = pd.DataFrame({"land": ["X", "Z"] * 10, "fees": 333, "opened": pd.Timestamp("2023-03-05")})
    parent, child = model.sample(parents=given)
    assert_rows_are_possible(parent, child)
    assert (parent["town"].map(LAND) == given["land"]).all()
    assert (child.groupby("id")["fee"].sum() == 333).all()


def test_a_rule_that_given_parents_make_impossible_is_named(model):
    given = pd.DataFrame({"opened": pd.to_datetime(["2023-03-05"] * 3), "fees": [333, 333, -5000]})
    with pytest.warns(UserWarning, match="the rule 'amount <= gross' could not be kept for 1 parent"):
        assert model.sample(parents=given)[0]["fees"].tolist() == [333, 333, -5000]


def test_continuations_carry_the_balance_on(model):
    parent, child = accounts()
    early = child[child["day"] < "2023-09-01"]
    more = model.extend(early, 5, parent)
    assert (more.groupby("id").size() == 5).all()
    assert_rows_are_possible(parent, pd.concat([early, more]))


def test_users_add_and_drop_rules(tmp_path):
    def schema(**changes):
        return fmd_jax.infer_schema(*accounts(), key="id", time="day", config={"data": changes})

    found = schema()
    assert "  town fixes land" in str(found)
    assert set(found.rules) - set(schema(without_rules="town fixes land").rules) == {"town fixes land"}
    assert schema(without_rules="all", rules="gross >= fee").rules == ["fee <= gross"]
    found.rules = found.rules[:2]
    found.save(tmp_path / "schema.yaml")
    assert fmd_jax.infer_schema(*accounts(), schema=tmp_path / "schema.yaml").rules == found.rules
    with pytest.raises(
        InputError, match=r"'amount <= fee' is broken by [\d,]+ of [\d,]+ child rows, such as id=0, day="
    ):
        schema(rules="amount <= fee")
    for wrong in ("amount < fee", "kind <= fee", "tax = fee + 1", "fee = 1.2.3 * amount"):
        with pytest.raises(InputError, match="cannot be read"):
            schema(rules=wrong)
    with pytest.raises(InputError, match="no rule here"):
        schema(without_rules="land fixes town")


def noise(names, seed=0):
    rng = np.random.default_rng(seed)
    owner = np.repeat(np.arange(50), rng.integers(1, 9, 50))
    below = {name: rng.integers(1, 60, len(owner)) * 1.0 for name in names}
    fields = dict.fromkeys(["t", "all", *names], Field("number", 1.0))
    return Grid(
        fields, {"all": rng.integers(9, 40, 50) * 1.0}, {"t": np.arange(len(owner)) // 8 * 1.0, **below}, owner, 50, "t"
    )


@pytest.mark.parametrize("names", [("a", "b", "c"), ("net - tax", "sum", "2"), ("previous", "price (a+b)", "of")])
@pytest.mark.parametrize("seed", [0, 1])
def test_any_rule_is_read_back_from_its_line_and_kept_in_noise(names, seed):
    a, b, c = names
    for rule in (
        rules.Order("child", a, b),
        rules.Order("child", "all", a),
        rules.Rising(a),
        rules.Unique(("t", a)),
        rules.Sum("child", c, ((a, 2.0), (b, -1.0)), -7.0),
        rules.Sum("child", c, ((a, 1.0), (b, -1.0))),
        rules.Product("child", c, ((a, 1.0), (b, -1.0)), 1.5),
        rules.Running(c, ((a, 1.0), (b, -1.0))),
        *(rules.Total("all", how, b) for how in ("sum", "min", "max", "first", "last", "count")),
    ):
        grid = noise(names, seed)
        assert rule_text.parse(str(rule), grid) == rule
        assert rule.broken(grid).any()
        keeping.keep([rule], keeping.Draft(grid, {}, {c: (-40, 99)}, np.random.default_rng(seed)))
        assert not rule.broken(grid).any(), rule


@pytest.mark.parametrize("how", ["sum", "min", "max", "first", "last"])
def test_rows_follow_a_total_that_was_given(how):
    grid = noise("a")
    wanted = grid.above["all"].copy()
    keeping.keep(
        [rules.Total("all", how, "a")], keeping.Draft(grid, {"all": np.ones(50, bool)}, {}, np.random.default_rng(0))
    )
    assert (pd.Series(grid.below["a"]).groupby(grid.owner).agg(how) == wanted).all()


def test_opening_hours_and_a_parents_effect_are_kept():
    rng = np.random.default_rng(0)
    days = pd.bdate_range("2024-01-01", periods=60)[rng.integers(0, 60, 3000)]
    table = pd.DataFrame(
        {"id": np.repeat(range(200), 15), "at": days + pd.to_timedelta(rng.integers(540, 1020, 3000), "min")}
    )
    table["plus"] = table["id"] % 2 == 0
    table["spend"] = (rng.gamma(4, 5, 3000) * np.where(table["plus"], 3, 1)).round(2)
    _, new = fmd_jax.fit_tables(table, key="id", time="at", steps=150).sample(600)
    assert new["at"].dt.hour.between(9, 16).all()
    assert (new["at"].dt.day_of_week < 5).all()
    assert new.groupby("id")["at"].is_monotonic_increasing.all()
    assert (new.groupby("id").size() == 15).all()
    spend = new.groupby("plus")["spend"].mean()
    assert spend[True] / spend[False] == pytest.approx(3, abs=0.3)


def test_a_given_total_beyond_the_real_range_leaves_the_running_total_exact():
    grid, wanted = noise("ab"), [rules.Running("b", (("a", 1.0),), from_zero=True), rules.Total("all", "sum", "a")]
    grid.above["all"] *= 100
    keeping.keep(wanted, keeping.Draft(grid, {"all": np.ones(50, bool)}, {"b": (0, 99)}, np.random.default_rng(0)))
    assert (grid.summary(grid.below["b"], "last") == grid.above["all"]).all()


def test_a_rare_number_stays_in_a_table_of_ranges_and_gives_way_in_one_of_codes():
    keys = np.arange(0.0, 41, 2)
    for values, moved in ((keys // 30, {29}), (keys % 3, set(range(1, 60)) - set(keys))):
        grid = noise("ab")
        before = grid.below["a"].copy()
        rule = rules.Lookup("child", "a", "b", tuple(keys), tuple(values))
        keeping.keep([rule], keeping.Draft(grid, {}, {}, np.random.default_rng(0)))
        assert set(before[before != grid.below["a"]]) == moved & set(before)
        assert set(grid.below["b"]) == set(values)


def test_columns_that_are_empty_together_clash_but_chance_gaps_do_not():
    together = np.zeros((9, 9), int)
    together[0, 0], together[range(1, 9), range(1, 9)] = 77, 3
    banned = counting._never_seen(together)
    assert banned[0, 1:].all()
    assert banned[1:, 0].all()
    assert not banned[1:, 1:].any()


def test_a_block_of_days_follows_the_calendar_beyond_the_real_period():
    sizes = {"span": 100, "first_day": 3000, "weekdays": tuple(range(7)), "monthdays": (0,) * 31}
    design = Design(**dict.fromkeys(Design.__match_args__[:12], 0) | sizes)
    ticks, later = np.array([0, 90, 5000, 100 + 10_220, 100 + 10_227 + 40]), np.arange(schedule.BLOCK)[:, None]
    days, dates = schedule._days(design, ticks, later), pd.to_datetime((3000 + ticks + later).ravel(), unit="D")
    assert np.ravel(days.day).tolist() == np.where(dates.is_month_end, 30, dates.day - 1).tolist()
    assert np.ravel(days.weekday_rate).tolist() == ((dates.day_of_week - 3) % 7).tolist()
