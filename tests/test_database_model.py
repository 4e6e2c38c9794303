import contextlib
import glob
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from conftest import shop_tables

import fmd_jax
from fmd_jax import InputError
from fmd_jax.data import sql
from fmd_jax.main import main
from fmd_jax.tables import database

# One column's name would end a statement that did not quote it.
ODD = 'tier"; DROP TABLE orders; -- %s :x'
TABLES = """
CREATE TABLE regions (id SMALLINT PRIMARY KEY, title VARCHAR(12) NOT NULL UNIQUE);
CREATE TABLE products (product_id SMALLINT PRIMARY KEY, weight NUMERIC(6, 2));
CREATE TABLE customers (id INTEGER PRIMARY KEY, region_id SMALLINT REFERENCES regions, "{}" TEXT, joined DATE);
CREATE TABLE orders (order_id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customers (id), day DATE NOT NULL);
CREATE TABLE lines (
    order_id INTEGER NOT NULL, product_id SMALLINT NOT NULL REFERENCES products (product_id), count INT, price INT,
    total BIGINT, note TEXT, PRIMARY KEY (order_id, product_id), CHECK (count > 0 AND price < 99),
    FOREIGN KEY (order_id) REFERENCES orders (order_id) ON DELETE CASCADE
);
CREATE INDEX by_day ON orders (day);
""".format(ODD.replace('"', '""'))
PASSWORD = "s3cret-w0rd"


@pytest.fixture(scope="module")
def real():
    tables = shop_tables()
    tables["customers"] = tables["customers"].rename(columns={"tier": ODD})
    tables["orders"]["customer_id"] = (
        tables["orders"].customer_id.astype("Int64").mask(tables["orders"].index % 10 == 5)
    )
    return tables


@pytest.fixture(scope="module")
def run(real, tmp_path_factory):
    folder = tmp_path_factory.mktemp("database")
    with contextlib.closing(sqlite3.connect(folder / "shop.sqlite")) as connection:
        connection.executescript(TABLES)
        for name, frame in real.items():
            frame.to_sql(name, connection, index=False, if_exists="append")
    before = (folder / "shop.sqlite").read_bytes()
    flags = [f"--config.data.source={folder / 'shop.sqlite'}", "--config.data.keep=regions", "--config.train.steps=150"]
    assert main(["--config=database", *flags, f"--workdir={folder / 'run'}"]) == 0
    assert (folder / "shop.sqlite").read_bytes() == before
    return folder


@pytest.fixture(scope="module")
def model(run):
    return fmd_jax.load(run / "run")


def shares(counts):
    return np.bincount(counts, minlength=12) / len(counts)


def children(tables, child, column, parent, key):
    return tables[child][column].value_counts().reindex(tables[parent][key], fill_value=0).to_numpy(int)


def test_samples_keep_keys_counts_rules_and_the_kept_list(real, model):
    new = model.sample(1500, seed=1)
    assert len(new["customers"]) == 1500 and len(new["products"]) == 1500 * 60 // 150
    pd.testing.assert_frame_equal(new["regions"], real["regions"], check_dtype=False)
    assert all(list(new[name]) == list(frame) for name, frame in real.items())
    assert new["customers"].region_id.isin(real["regions"].id).all()
    for link in (("orders", "customer_id", "customers", "id"), ("lines", "order_id", "orders", "order_id")):
        assert children(new, *link).sum() == new[link[0]][link[1]].count()
        assert np.abs(shares(children(new, *link)) - shares(children(real, *link))).sum() / 2 < 0.05
    assert 0.08 < new["orders"].customer_id.isna().mean() < 0.12
    lines = new["lines"].merge(new["products"])
    assert len(lines) == len(new["lines"]) and not lines.duplicated(["order_id", "product_id"]).any()
    assert (lines.total == lines["count"] * lines.price).all()
    orders = new["orders"].merge(new["customers"], left_on="customer_id", right_on="id")
    assert (orders.day >= orders.joined).all() and not set(new["orders"].order_id) & set(real["orders"].order_id)


def test_a_grandchild_follows_its_grandparent_and_a_second_key_its_target(real, model):
    def effects(tables):
        lines = tables["lines"].merge(tables["products"]).merge(tables["orders"])
        lines = lines.merge(tables["customers"], left_on="customer_id", right_on="id")
        uses = children(tables, "lines", "product_id", "products", "product_id")
        by_tier = lines.groupby(ODD)["count"].mean()
        return by_tier["gold"] / by_tier["plain"], lines.price.corr(lines.weight), uses.std() / uses.mean()

    np.testing.assert_allclose(effects(model.sample(1500, seed=2)), effects(real), rtol=0.25)


def test_one_persons_value_in_many_rows_reaches_nothing(real, run, model):
    assert real["lines"].query("note == 'one persons secret'").order_id.nunique() >= 3
    assert "one persons secret" not in set(model.sample(1500)["lines"].note)
    assert not [path for path in (run / "run").rglob("*") if path.is_file() and b"persons secret" in path.read_bytes()]


def test_sqlite_comes_back_with_its_types_and_constraints(run):
    (source, expected), (tables, declared) = (sql.read(run / name) for name in ("shop.sqlite", "run/samples.sqlite"))
    for name, own in expected.items():
        assert declared[name]._replace(references=set(declared[name].references)) == own._replace(
            references=set(own.references)
        )
    assert len(tables["customers"]) == len(source["customers"]) and expected["lines"].checks
    with contextlib.closing(sqlite3.connect(run / "run/samples.sqlite")) as connection:
        assert connection.execute("PRAGMA foreign_key_check").fetchall() == []


def test_the_report_covers_each_table_and_link_and_sees_dangling_keys(real, run):
    metrics, page = (json.loads((run / "run/metrics.json").read_text()), (run / "run/report.html").read_text())
    assert {"orders: detection_of_rows", "lines: copies", "lines -> products: children"} <= set(metrics)
    assert all(f"{name}: columns" in page for name in ("orders", "lines", "products"))
    spoilt = real | {"lines": real["lines"].assign(product_id=real["lines"].product_id + 3)}
    found = fmd_jax.report(real, spoilt, config={"data.keep": "regions"})
    assert (
        found["valid"]["grade"] == found["private"]["grade"] == "bad" and "lines.product_id" in found["valid"]["reason"]
    )


def test_blocks_have_distinct_keys_and_a_seed_repeats(model, monkeypatch, tmp_path):
    monkeypatch.setattr(database, "CELLS_PER_BLOCK", 1)
    assert ["regions" in block for block in model.stream(460)] == [True, False, False]
    new = model.sample(460)
    assert new["orders"].order_id.is_unique and new["products"].product_id.is_unique
    model.write(tmp_path, 460)
    assert fmd_jax.read_table(tmp_path / "lines.csv").total.tolist() == new["lines"].total.tolist()
    assert [len(frame) for frame in model.sample(0).values()].count(0) == 4 and len(model.sample(1)["customers"]) == 1


def test_only_an_empty_database_is_written_and_all_or_nothing(model, run, tmp_path):
    with pytest.raises(InputError, match="already has the tables"):
        model.write(run / "shop.sqlite")
    block = next(model.frames())
    with (
        pytest.raises(InputError, match="UNIQUE"),
        sql.writer(tmp_path / "a.db", database.declared_tables(model)) as append,
    ):
        append(block)
        append(block)
    assert (tmp_path / "a.db").stat().st_size == 0


@pytest.mark.usefixtures("unoptimised")
def test_two_tables_give_what_fit_tables_gives():
    rng = np.random.default_rng(0)
    tills = pd.MultiIndex.from_product([range(1, 21), range(1, 7)]).to_frame(False, ["shop", "till"])
    tills["town"] = rng.choice(["north", "south"], 20).repeat(6)
    sales = (
        tills[["shop", "till"]].merge(pd.DataFrame({"step": range(4)}), "cross").assign(x=rng.choice(["a", "b"], 480))
    )
    pair = fmd_jax.fit_tables(tills, sales, key=["shop", "till"], time="step", steps=30).sample(600, seed=1)
    whole = fmd_jax.fit_database({"tills": tills, "sales": sales}, steps=30).sample(600, seed=1)
    for ours, theirs in zip(whole.values(), pair, strict=True):
        pd.testing.assert_frame_equal(ours, theirs)
    shops = pair[0].groupby("shop").agg(tills=("till", "nunique"), towns=("town", "nunique"))
    assert len(shops) == 100 and (shops.tills == 6).all() and (shops.towns == 1).all()


@pytest.fixture(scope="module")
def server():
    """The address of a PostgreSQL server of our own, on loopback."""
    path = os.pathsep.join([os.environ["PATH"], *sorted(glob.glob("/usr/lib/postgresql/*/bin"))])
    if not (control := shutil.which("pg_ctl", path=path)):
        if os.environ.get("FMD_JAX_NEEDS_POSTGRES"):
            pytest.fail("PostgreSQL is not installed")
        pytest.skip("PostgreSQL is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        Path(folder, "password").write_text(PASSWORD)

        def command(*arguments):  # It refuses to run as root.
            user = "nobody" if os.geteuid() == 0 else None
            subprocess.run(
                [control, "-D", f"{folder}/data", "-l", f"{folder}/log", *arguments], check=True, user=user, cwd=folder
            )

        command("initdb", "-o", f"-U owner -A scram-sha-256 --pwfile={folder}/password -E UTF8 --locale=C --no-sync")
        command("start", "-o", f"-p {port} -h 127.0.0.1 -k {folder} -F")
        try:
            url = f"postgresql+psycopg://owner:{PASSWORD}@127.0.0.1:{port}"
            with sa.create_engine(
                f"{url}/postgres", isolation_level="AUTOCOMMIT", poolclass=sa.NullPool
            ).connect() as c:
                for name in ("shop", "samples"):
                    c.exec_driver_sql(f"CREATE DATABASE {name}")
            yield url
        finally:
            command("stop", "-m", "immediate")


def test_postgresql_is_read_and_written_and_its_password_kept(server, run, cli, tmp_path):
    tables, declared = sql.read(run / "shop.sqlite")
    with sql.writer(f"{server}/shop", declared) as append:
        append(tables)
    flags = ["--config=database", "--config.data.keep=regions", "--config.train.steps=150", "--mode=train"]
    status, printed = cli(*flags, f"--config.data.source={server}/shop")
    assert status == 0, printed
    (workdir,) = (tmp_path / "runs").iterdir()
    sample = ["--mode=sample", f"--workdir={workdir}", "--count=300", f"--config.data.output={server}/samples"]
    assert cli(*sample)[0] == 0
    (new, written), (_, source) = sql.read(f"{server}/samples"), sql.read(f"{server}/shop")
    assert len(new["customers"]) == 300 and len(new["lines"]) == len(sql.read(workdir / "samples.sqlite")[0]["lines"])
    for name, own in source.items():
        assert (written[name].key, written[name].checks) == (own.key, own.checks)
        assert set(written[name].references) == set(own.references)
    assert written["orders"].types == source["orders"].types and written["lines"].checks
    assert written["products"].types["product_id"].kind == "BigInteger"
    for flag in (sample[-1], sample[-1] + "_missing", sample[-1].replace(PASSWORD, f"x{PASSWORD}"), f"--{server}"):
        status, message = cli(*sample[:-1], flag)
        assert status == 2 and PASSWORD not in message + printed
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]
    with pytest.raises(InputError, match="read-only"), sql._transaction(f"{server}/shop", writing=False) as connection:
        connection.exec_driver_sql("DELETE FROM lines")
