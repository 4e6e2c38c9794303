import json
import sqlite3

import numpy as np
import pandas as pd
import pytest
from conftest import shop_tables

import fmd_jax
from fmd_jax import InputError
from fmd_jax.schema import database_schema, families, links, ranks, steps
from fmd_jax.tables import matching

LINKS = {
    "customers.region_id -> regions.id",
    "orders.customer_id -> customers.id",
    "lines.order_id -> orders.order_id",
    "lines.product_id -> products.product_id",
}


def describe(tables, **data):
    config = fmd_jax.config.override(fmd_jax.config.database(), {"data": data})
    return database_schema.from_user(tables, config.data)


def test_keys_times_and_people_are_found_in_any_order_of_tables_and_rows():
    tables = {name: frame.sample(frac=1, random_state=0) for name, frame in reversed(shop_tables().items())}
    found = describe(tables, keep="regions")
    assert set(found.schema.links) == LINKS and found.schema.people == "customers"
    assert {table: (step.place.parent, step.time) for table, step in found.real.steps.items()} == {
        "customers": ("", None),
        "products": ("", None),
        "orders": ("customers", "day"),
        "lines": ("orders", None),
    }
    assert "lines: total = count * price" in found.schema.rules
    assert found.real.steps["lines"].choices[0].traits == (("weight", ()),)
    assert [steps.from_json(json.loads(json.dumps(x))) for x in found.real.steps.values()] == [
        *found.real.steps.values()
    ]


def test_a_schema_file_is_taken_as_it_stands(tmp_path):
    schema = fmd_jax.infer_schema(shop_tables(), config={"data.keep": "regions"})
    schema.links.remove("lines.product_id -> products.product_id")
    schema.rules = []
    schema.save(tmp_path / "schema.yaml")
    again = fmd_jax.infer_schema(shop_tables(), schema=tmp_path / "schema.yaml")
    assert (again.links, again.rules, again.keep) == (schema.links, [], ["regions"])
    assert again["lines.product_id"].role == "attribute" and again["orders.day"].role == "time"


def test_small_numbers_and_plain_ids_are_no_links():
    rng = np.random.default_rng(0)
    tables = {
        name: pd.DataFrame({"id": range(n), "rating": rng.integers(1, 6, n)}) for name, n in (("a", 50), ("b", 30))
    }
    assert describe(tables).schema.links == []


def seasons(rng):
    batting = pd.DataFrame({"player_id": np.repeat(np.arange(60), 4)})
    batting["year"], batting["team"] = (
        1950 + batting.player_id % 20 + batting.index % 4,
        rng.choice(list("abcdef"), 240),
    )
    fielding = batting.sample(400, replace=True, random_state=0).assign(errors=rng.poisson(2, 400))
    return {"players": pd.DataFrame({"player_id": range(60)}), "batting": batting, "fielding": fielding}


def test_siblings_that_share_their_seasons_are_linked_but_two_full_panels_are_not():
    tables = seasons(np.random.default_rng(0))
    tables["fielding"].iloc[0, 1] = 1900
    found = describe(tables)
    assert "fielding.(player_id, year, team) -> batting.(player_id, year, team)" in found.schema.links
    assert found.real.steps["fielding"].place.parent == "batting" and len(found.real.frames["fielding"]) == 399
    panel = pd.MultiIndex.from_product([range(20), pd.date_range("2020", periods=9)]).to_frame(
        False, ["shop_id", "day"]
    )
    found = describe({"shops": pd.DataFrame({"shop_id": range(20)}), "sales": panel, "staff": panel})
    assert [step.place.parent for step in found.real.steps.values()] == ["", "shops", "shops"]


def test_a_table_with_one_row_for_each_link_row_is_drawn_with_it():
    accounts = np.append(np.arange(90), np.arange(40))
    tables = {
        "client": pd.DataFrame({"client_id": range(130)}),
        "right": pd.DataFrame(
            {"client_id": range(130), "account_id": accounts, "kind": ["owner"] * 90 + ["user"] * 40}
        ),
        "account": pd.DataFrame({"account_id": range(90)}),
    }
    tables["right"] = tables["right"][::-1]
    found = describe(tables, people="account")
    assert [step.place.parent for step in found.real.steps.values()] == ["", "account", "right"]
    assert "right: (place) fixes kind" in found.schema.rules
    assert found.real.steps["right"].sorting == (("kind", ("owner", "user")),)


def test_a_cycle_is_refused_with_a_link_whose_loss_mends_it():
    tables = shop_tables()
    tables["customers"]["last_order_id"] = tables["orders"].groupby("customer_id").order_id.max()
    with pytest.raises(InputError, match=r"cycle.*without_links='customers.last_order_id -> orders.order_id'"):
        describe(tables, keep="regions")
    assert (
        set(describe(tables, keep="regions", without_links="customers.last_order_id->orders.order_id").schema.links)
        == LINKS
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"keep": "orders"}, "orders is kept, but"),
        ({"keep": "region"}, "no table 'region'"),
        ({"links": "orders.customer_id"}, "cannot be read"),
        ({"links": "orders.order_id -> products.product_id"}, "have a key that products lacks"),
        ({"links": "orders.customer_id -> lines.count"}, "repeated keys"),
        ({"times": "orders:hour"}, "no column 'hour'"),
        ({"keep": "regions", "rules": "a <= b"}, "must begin with one of"),
    ],
)
def test_bad_settings_get_one_message(data, message):
    with pytest.raises(InputError, match=message):
        describe(shop_tables(), **data)


def test_a_table_of_contact_details_is_the_people_though_it_points_to_a_list():
    tables = shop_tables()
    assert describe(tables).schema.people == "regions"
    tables["customers"] = tables["customers"].assign(name="a", email="b", phone="c")
    assert describe(tables).schema.people == "customers"


@pytest.mark.parametrize(("name", "time"), [("line_id", "line_id"), ("product_id", None)])
def test_the_rest_of_a_key_is_the_time_only_if_it_has_an_order(name, time):
    tables = shop_tables()
    lines = tables["lines"].assign(line_id=tables["lines"].groupby("order_id").cumcount())[["order_id", name]]
    tables = {"orders": tables["orders"][["order_id"]], "lines": lines, "returns": lines[::3]}
    assert describe(tables).real.steps["lines"].time == time


def test_a_kept_table_that_cannot_be_stored_is_refused_before_training():
    tables = shop_tables()
    tables["regions"]["title"] = ["north", 2, "south", 4.5]
    with pytest.raises(InputError, match=r"regions cannot be kept.*title"):
        fmd_jax.fit_database(tables, keep="regions")


def test_a_small_list_that_is_not_kept_is_asked_about():
    with pytest.raises(InputError, match=r"'regions.title'.*name it in config.data.keep"):
        describe(shop_tables(), people="customers").schema.check_answered()


@pytest.mark.parametrize("line", ["a.b.(x, y.z) -> c.(x, w)", "A.B.x, a.b.y.z->c.x,c.w"])
def test_links_are_read_whatever_their_names_hold(line):
    tables = {"a.b": pd.DataFrame(columns=["x", "y.z"]), "c": pd.DataFrame(columns=["x", "w"])}
    assert links.parse(line, tables) == ("a.b", ("x", "y.z"), "c", ("x", "w"))


def test_privacy_counts_people_through_every_table():
    found = describe(shop_tables(), keep="regions")
    lines, _ = families.family(found.real, "lines")
    assert lines.people.tolist() == shop_tables()["orders"].customer_id.tolist()
    assert found.schema["lines.note"].note == "1 rare withheld"


def test_a_fact_is_chosen_only_if_it_adds_something():
    rng = np.random.default_rng(0)
    a, b, noise, other = rng.normal(size=(4, 2000))
    assert ranks.telling([[a], [other], [a + 0.01 * other], [b]], [a + b + noise], 1, 5) == [0, 3]


@pytest.mark.parametrize("seed", range(5))
def test_offers_follow_the_weights_and_pairs_are_alike(seed):
    rng = np.random.default_rng(seed)
    weights, groups = rng.integers(0, 6, 200) * 1.0, rng.integers(0, 3, 200)
    wanted = np.sort(np.repeat(groups, weights.astype(int)))
    picks = matching.offers(rng, weights, groups, wanted)
    assert (groups[picks] == wanted).all() and np.abs(np.bincount(picks, minlength=200) - weights).sum() <= 2
    ours, theirs, shuffled = rng.random((2, len(wanted))), rng.random((2, len(wanted))), rng.permutation(wanted)
    left, right = matching.aligned(rng, ours, shuffled), matching.aligned(rng, theirs, wanted)
    assert (shuffled[left] == wanted[right]).all() and np.abs(ours[:, left] - theirs[:, right]).mean() < 0.09


def test_a_folder_of_mixed_files_and_an_sqlite_file_give_the_schema_of_the_frames(tmp_path):
    tables, folder = shop_tables(), tmp_path / "shop"
    folder.mkdir()
    (folder / "README.txt").write_text("About these tables")
    tables["regions"].to_excel(folder / "regions.xlsx", index=False)
    tables["products"].to_parquet(folder / "products.parquet")
    tables["customers"].to_csv(folder / "customers.CSV", sep=";", index=False)
    tables["orders"].to_csv(folder / "orders.csv.gz", index=False)
    tables["lines"].to_csv(folder / "lines.tsv", sep="\t", index=False, encoding="utf-16")
    with sqlite3.connect(tmp_path / "shop.db") as connection:
        for name, frame in tables.items():
            frame.to_sql(name, connection, index=False)
    expected = describe(tables, keep="regions").schema
    for source in (folder, tmp_path / "shop.db", f"sqlite:///{tmp_path / 'shop.db'}"):
        found = describe(source, keep="regions").schema
        assert set(found.links) == LINKS and set(found.rules) == set(expected.rules)
        assert all(found.tables[table] == columns for table, columns in expected.tables.items())


def test_a_missing_or_foreign_file_is_named_and_not_created(tmp_path):
    (tmp_path / "notes.db").write_text("no database" * 20)
    for source, message in (
        (f"sqlite:///{tmp_path}/none.db", "does not exist"),
        (tmp_path / "notes.db", "not a database"),
    ):
        with pytest.raises(InputError, match=message):
            describe(source)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.db"]


def test_a_correlation_is_of_the_rows_that_both_columns_have():
    x = np.arange(100.0)
    found, shares = ranks.correlations([x, np.where(x > 89, -x, np.nan)])
    assert (found[0, 1], shares[0, 1]) == pytest.approx((-1, 0.1))
