import dataclasses
import datetime
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal

from fmd_jax import InputError, config, read_table
from fmd_jax.data import clock, relational, table_files
from fmd_jax.tables import columns, counting, schema

RNG = np.random.default_rng(0)
CLEAN = 'id,zip,price,note,count\n1,007,1.50,NA,3\n2,120,1234.25,None,\n3,007,2.00,"a, b",5\n'
EXPECTED = pd.DataFrame(
    {
        "id": [1, 2, 3],
        "zip": ["007", "120", "007"],
        "price": [1.5, 1234.25, 2],
        "note": ["NA", "None", "a, b"],
        "count": pd.array([3, None, 5]),
    }
)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Sales, by shop\n\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
        "Sales,,,,\n" + CLEAN,
        CLEAN.replace(",", ", ").replace("a,  b", "a, b"),
        "sep=;\nid;zip;price;note;count;\n1;007;1,50;NA;3;\n2;120;1.234,25;None;NA;\n3;007;2,00;a, b;5;\n",
        "id\tzip\tprice\tnote\tcount\n1\t007\t1.5\tNA\t3\n2\t120\t1,234.25\tNone\t\n3\t007\t2\ta, b\t5",
    ],
)
def test_files_as_people_save_them_read_like_the_clean_one(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert_frame_equal(read_table(tmp_path / "a.csv"), EXPECTED)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet"])
def test_written_tables_read_back(tmp_path, suffix):
    with table_files.writer(tmp_path / f"a{suffix}") as append:
        append(EXPECTED[:2])
        append(EXPECTED[2:])
    assert_frame_equal(read_table(tmp_path / f"a{suffix}"), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n1,2\n3,4\n5,6,7\n", "line 4: 3 cells"),
        (b'a,b\n1,"big\n2,x\n3,y\n', "quotation mark"),
        (b"a,a\n1,2\n", "two columns named 'a'"),
        (b"a;b\n1;1.234\n2;5.678\n", "config.data.decimal"),
        (b"a,b\n1,\xe9\n", "not UTF-8"),
        (("a,b\n" + "".join(f"1,{i}\n" for i in range(30)) + "1,oops\n").encode(), "column 'b', row 31: 'oops'"),
    ],
)
def test_doubtful_files_name_the_cause(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,t,,\n1,2,3,4\n5,6,7,8\n", [[1, 2, 3, 4], [5, 6, 7, 8]]),
        ("id\n1.1\n1.10\n", [["1.1"], ["1.10"]]),
        ("city\nNew York\nSan Diego\n", [["New York"], ["San Diego"]]),
    ],
)
def test_odd_headers_and_keys_lose_nothing(tmp_path, text, expected):
    (tmp_path / "a.csv").write_text(text)
    assert read_table(tmp_path / "a.csv", key=["id"] * ("." in text)).to_numpy().tolist() == expected


def spelt(form, frequency="D"):
    return pd.Series(pd.date_range("2023-12-25", periods=40, freq=frequency).strftime(form))


@pytest.mark.parametrize(
    "column",
    [
        *(spelt(form) for form in ("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%B %d, %Y", "%Y%m%d")),
        spelt("%m/%d/%Y").str.replace(r"\b0", "", regex=True),
        *(spelt(form, "h") for form in ("%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S+02:00")),
        spelt("%Y-%m-%d %H:%M:%S.%f", "250ms").str[:-3],
        *(spelt("%Y-%m-%d", frequency) for frequency in ("B", "W", "ME", "QS", "YE")),
        spelt("%Y-%m", "MS"),
        spelt("%Y%m", "MS").astype(int),
        spelt("%Y%m%d").astype(int),
        spelt("%Y-%m-%d %H:%M EST", "h"),
        *(pd.Series(pd.date_range("2024-03-30", periods=40, freq=frequency, tz="Europe/Berlin")) for frequency in "Dh"),
        pd.Series(pd.period_range("2020-01", periods=40, freq="M")),
        pd.Series(pd.to_timedelta(np.arange(40), "min")),
        pd.Series([datetime.date(2024, 1, 1) + datetime.timedelta(days=i) for i in range(40)]),
        pd.Series((np.arange(40) / 10 + 3).round(1)),
        pd.Series(np.arange(40, dtype=np.int16) * 5),
    ],
    ids=lambda column: str(column[1]),
)
def test_regular_times_are_consecutive_ticks_and_come_back_as_spelt(column):
    fitted, ticks = clock.fit(column, "time")
    assert ticks.tolist() == list(range(40))
    assert_series_equal(clock.from_json(json.loads(json.dumps(dataclasses.asdict(fitted)))).write(ticks), column)


def test_day_and_month_are_not_guessed():
    column = pd.Series(["01/02/2024", "01/03/2024"])
    with pytest.raises(InputError, match="date_order"):
        clock.fit(column, "time")
    assert (clock.fit(column, "time", "dmy")[0].unit, clock.fit(column, "time", "mdy")[0].step) == ("month", clock.DAY)


def encoding(column, parents=None):
    options = columns.Options(8, True, 3, parents or len(column), "", np.random.default_rng(0))
    fitted = columns.fit(column, np.arange(len(column)) % options.parents, None, "c", options)
    return columns.from_json(json.loads(json.dumps(dataclasses.asdict(fitted))))


@pytest.mark.parametrize(
    "values",
    [
        RNG.choice(["a", "NA", "007", None], 300),
        pd.Series(RNG.choice(["a", "b"], 300), dtype=object),
        pd.Categorical(RNG.choice(["low", "high"], 300), ["low", "high"], ordered=True),
        RNG.random(300) < 0.5,
        pd.array(RNG.choice([True, False, None], 300), "boolean"),
        pd.array(RNG.choice([*range(-50, 50), None], 300), "Int32"),
        RNG.lognormal(3, 1, 300).round(2),
        RNG.normal(size=300).round(2).astype(np.float32),
        np.where(RNG.random(300) < 0.7, 0, RNG.integers(1, 500, 300) * 10),
        np.full(300, np.nan),
        ["same"] * 300,
        spelt("%d.%m.%Y").sample(300, replace=True, random_state=0).mask(RNG.random(300) < 0.2).array,
        np.tile([f"c{i}" for i in range(5000)], 3),
    ],
    ids=lambda values: str(pd.Series(values).dtype),
)
def test_every_encoding_has_an_inverse(values):
    column = pd.Series(values, dtype=getattr(values, "dtype", None) if isinstance(values, pd.Series) else None)
    fitted = encoding(column)
    assert_series_equal(fitted.decode(fitted.encode(column, "c")), column, rtol=1e-5)


def test_modes_separate_a_mixture():
    values = pd.Series(np.concatenate([RNG.normal(0, 1, 700), RNG.normal(20, 1, 300)]))
    codes = encoding(values).encode(values, "c").codes[0]
    assert not set(codes[:700]) & set(codes[700:])
    drawn = encoding(values).codec.decode(np.zeros(10_000, int), RNG.logistic(0, 3**0.5 / np.pi, 10_000))
    assert np.mean((drawn > 5) & (drawn < 15)) < 0.003


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([f"Person {i}" for i in range(6)], name="who"),
        pd.Series([f"who_{i}" for i in range(40)], name="who"),
        pd.Series(RNG.choice(10**6, 40, replace=False), name="customer_id"),
        pd.Series(np.repeat(RNG.choice(10**14, 20, replace=False) + 4 * 10**14, 2), name="paid_with"),
        pd.Series([f"u{i % 18}@example.com" for i in range(19)], name="login"),
    ],
)
def test_identifiers_are_replaced(column):
    fitted = encoding(column)
    made = fitted.decode(fitted.encode(column, "c"))
    assert made.is_unique
    assert made.dtype == column.dtype
    assert not set(made) & set(column)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("account_balance", 0, 90_000), ("revenue", 2e8, 9e8), ("created", 1.6e12, 1.7e12), ("rank", 1, 40)],
)
def test_measurements_are_not_taken_for_identifiers(name, low, high):
    assert columns.infer_type(pd.Series(np.linspace(low, high, 40).astype(int), name=name), "c") == "number"


def test_rare_text_is_not_even_stored():
    fitted = encoding(pd.Series(["common"] * 38 + ["secret"] * 2))
    assert "secret" not in repr(fitted)
    assert fitted.codec.encode(pd.Series(["secret", "common"]), "c").tolist() == [-1, 0]


def test_the_season_is_found_only_where_there_is_one():
    first, noise = np.repeat(np.arange(20) * 100, 100), RNG.normal(size=(1, 2000))
    assert counting.season(noise, first) == 0
    assert counting.season(noise + 3 * (np.arange(2000) % 11 == 0), first) == 11


PARENT, CHILD = pd.DataFrame({"id": [1, 2]}), pd.DataFrame({"id": [2, 1, 2], "t": [5, 0, 1]})


def test_linking_sorts_rows_and_matches_names_and_keys_loosely():
    tables = relational.link(PARENT.astype(float).rename(columns={"id": " ID"}), CHILD.astype({"id": str}), "Id", "T")
    assert_allclose([tables.owner, tables.child["t"]], [[0, 1, 1], [0, 1, 5]])


@pytest.mark.parametrize(
    ("parent", "child", "message"),
    [
        (PARENT, CHILD[["t"]], r"no column 'id' \(the key\); its 1 columns are t"),
        (PARENT, CHILD[["id"]], r"no column 't' \(the time\)"),
        (pd.DataFrame({"id": [1, 2, 2]}), CHILD, "1 repeated keys, such as id=2 in row 3"),
        (PARENT[:1], CHILD, "2 child rows have one of 1 keys that no parent has, such as id=2 in row 1"),
        (PARENT, CHILD.assign(id=[1, None, None]), "2 rows with an empty 'id', the first being row 2"),
        (PARENT, CHILD.assign(t=[1, None, 2]), "empty in 1 rows"),
        (PARENT, CHILD.assign(t=["x", "y", "z"]), "numbers or dates"),
        (PARENT, CHILD[:0], "no rows"),
        (PARENT, CHILD.reindex(columns=["id", "t", *range(200)]), "limit of 200"),
    ],
)
def test_broken_links_get_counts_and_an_example(parent, child, message):
    with pytest.raises(InputError, match=message):
        relational.link(parent, child, "id", "t")


def test_arrow_frames_composite_keys_and_namesakes_are_encoded():
    child = pd.DataFrame(
        {
            "patient_id": np.repeat([f"MRN{i}" for i in range(4)], 24),
            "visit": np.arange(96) // 2 % 12,
            "t": np.arange(96) % 2,
        }
    )
    parent = child[::2].drop(columns="t").assign(kind=["a", "b"] * 24)
    child["kind"] = np.repeat(["u", "v"], 48)
    tables = relational.link(
        *(frame.convert_dtypes(dtype_backend="pyarrow") for frame in (parent, child)), "patient_id,visit", "t"
    )
    fitted = schema.fit(tables, config.tables(), False, RNG)
    decoded = schema.decode_parents(fitted, schema.encode(fitted, tables)[0], 0)
    assert "MRN" not in repr(fitted)
    assert decoded.table[["visit", "kind"]].equals(tables.parent[["visit", "kind"]])
    assert schema.encode_parents(fitted, parent[["kind"]][:1]).codes[:, 0].tolist() == [-1, 0, -1]
