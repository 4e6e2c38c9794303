import numpy as np
import pandas as pd
import pytest

from fmd_jax import config
from fmd_jax.schema import grid, rule_finding, table_schema


def rules_of(parent, child):
    described = table_schema.from_user(parent, child, config.tables().data, key="id", time="day")
    return {str(rule) for rule in rule_finding.find(grid.of_tables(described.tables, described.schema))}


def orders(seed=0, count=300):
    rng = np.random.default_rng(seed)
    opened = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 600, count), "D")
    parent = pd.DataFrame({"id": range(count), "opened": opened, "town": rng.choice(list("abcdefghijkl"), count)})
    parent["land"] = parent["town"].map(dict(zip("abcdefghijkl", "XXXYYYZZZWWW", strict=True)))
    owner = np.repeat(range(count), rng.integers(2, 14, count))
    rows = len(owner)
    child = pd.DataFrame({"id": owner, "day": opened[owner] + pd.to_timedelta(rng.integers(0, 300, rows), "D")})
    child = child.sort_values(["id", "day"], ignore_index=True)
    child["kind"], child["price"], child["count"] = (
        rng.choice(["in", "out"], rows),
        rng.gamma(3, 9, rows).round(2),
        rng.integers(1, 9, rows),
    )
    child["cost"] = (child["price"] * child["count"]).round(2)
    child["post"], child["tip"] = rng.integers(0, 30, (2, rows))
    child["paid"] = child["cost"] + child["post"] + child["tip"]
    child["balance"] = (child["paid"] * np.where(child["kind"] == "in", 1, -1)).groupby(owner).cumsum().round(2)
    child["hours"] = rng.integers(1, 900, rows)
    child["done"] = child["day"] + pd.to_timedelta(child["hours"], "h")
    parent["spent"] = child.groupby("id")["paid"].sum().round(2)
    return parent, child


EXPECTED = {
    "town fixes land",
    "opened <= day",
    "cost = price * count",
    "paid = cost + post + tip",
    "balance = previous + paid, signed by kind",
    "done = day + 0.04166666667 * hours",
    "spent = sum of paid",
}


@pytest.mark.parametrize("seed", range(3))
def test_each_kind_of_rule_is_found_despite_a_stray_row(seed):
    parent, child = orders(seed)
    child.loc[77, "cost"] += 50
    assert rules_of(parent, child) >= EXPECTED


@pytest.mark.parametrize("seed", range(4))
def test_chance_makes_no_rule(seed):
    rng, rows = np.random.default_rng(seed), [200, 4000][seed % 2]
    child = pd.DataFrame(
        {"id": np.arange(rows) // 10, "day": rng.integers(0, 10**6, rows), "flag": rng.random(rows) < 0.004}
    )
    for i in range(12):
        child[f"x{i}"], child[f"k{i}"] = (
            rng.gamma(2, 10 ** (i % 3), rows).round(i % 3),
            rng.choice(list("abcdef"), rows),
        )
    assert rules_of(None, child) == set()
