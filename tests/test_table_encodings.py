import dataclasses
import datetime
import json
import uuid

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal

from fmd_jax import InputError, config, infer_schema, read_table
from fmd_jax.data import table_files
from fmd_jax.schema import clock, description, relational, table_schema
from fmd_jax.tables import (
    calibration,
    columns,
    counting,
    drawing,
    encoding_fit,
    numeric,
    price_lists,
    rhythms,
    roundness,
    rows,
)
from fmd_jax.tables import encoding as encodings
from fmd_jax.tables.categorical import Categorical
from fmd_jax.tables.rows import Row

RNG = np.random.default_rng(0)
UUID = r"[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[89ab][\da-f]{3}-[\da-f]{12}"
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


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".xlsx", ".csv.gz", ".csv.zip", ".tsv.xz", ".csv.bz2"])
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
        (b"a,b\n1,\0\0\n", "not a text file"),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_accents_survive_every_encoding(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("id;note\n1;thé\n2;5 €\n", encoding)
    assert read_table(tmp_path / "a.csv")["note"].tolist() == ["thé", "5 €"]


def test_partitioned_parquet_and_named_sheets(tmp_path):
    EXPECTED.to_parquet(tmp_path / "parts", partition_cols=["id"])
    assert_frame_equal(read_table(tmp_path / "parts")[list(EXPECTED)], EXPECTED, check_dtype=False)
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        EXPECTED[["id", "price"]].to_excel(book, sheet_name="shops", index=False)
        EXPECTED.to_excel(book, sheet_name="sales", startrow=2, index=False)
    assert_frame_equal(read_table(tmp_path / "a.xlsx#sales"), EXPECTED)
    with pytest.raises(InputError, match=r"sheets shops, sales; name one, as in a\.xlsx#SHEET"):
        read_table(tmp_path / "a.xlsx")


def test_formulas_stay_text_and_amounts_stay_as_they_are(tmp_path):
    risky, safe = ["=1+1", "-2+3", "+SUM(A1)", "@cmd", "-cmd|' /C calc'!A0"], ["-$5.00", "-3.5%", "-", "a=b"]
    frame = pd.DataFrame({"=2+2": risky + safe, "n": -1})
    for name in ("a.csv", "a.xlsx"):
        with table_files.writer(tmp_path / name) as append:
            append(frame)
        assert_frame_equal(read_table(tmp_path / name), frame)
    assert pd.read_csv(tmp_path / "a.csv")["'=2+2"].tolist() == [f"'{text}" for text in risky] + safe
    assert {cell.data_type for cell in openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"]} == {"s"}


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
        *(spelt(form, "MS") for form in ("%Y-%m", "%m.%Y", "%b %Y")),
        spelt("%m.%Y", "MS").astype(float),
        *(spelt(form, "W-MON") for form in ("%G-W%V", "%GW%V")),
        *(pd.Series(pd.period_range("2020", periods=40, freq="Q").strftime(f)) for f in ("%YQ%q", "Q%q %Y", "%Y-Q%q")),
        *(spelt(form, "h") for form in ("%Y-%m-%d %H:%M:%S+00", "%d.%m.%Y %H:%M Europe/Berlin", "%m/%d/%Y %I:%M %p")),
        spelt("%a, %d %b %Y %H:%M:%S GMT", "h"),
        *(
            pd.Series(pd.date_range(start, periods=40, freq=frequency, tz=zone).strftime(form))
            for start, zone in (("2024-03-30", "Europe/Paris"), ("2024-11-02", "America/Chicago"))
            for frequency, form in (
                ("h", "%Y-%m-%dT%H:%M:%S%z"),
                ("D", "%Y-%m-%d %H:%M %Z"),
                ("h", "%Y-%m-%d %H:%M %Z"),
            )
        ),
        pd.Series([(pd.Timestamp(2020, 1, 30) + pd.DateOffset(months=i)).strftime("%Y-%m-%d") for i in range(40)]),
        pd.Series([f"{3 * i}:43:00" for i in range(40)]),
        pd.Series((np.arange(40) / 30).round(3)),
        pd.Series(1_700_000_000_000_001 + 7 * np.arange(40)),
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


def described(column, **changes):
    table = pd.DataFrame({"key": np.arange(len(column)), "when": 0, column.name or "c": column})
    return infer_schema(table, key="key", time="when", config=changes)[column.name or "c"]


def slots_of(fitted, column):
    return fitted.slots(fitted.read(column, "c"), np.arange(len(column)))


def encoding(column, least=3):
    options = columns.Options(8, True, least, "", np.random.default_rng(0))
    fitted = columns.fit(column, np.arange(len(column)), described(column, **{"data.min_parents": least}), options)
    return columns.from_json(json.loads(json.dumps(dataclasses.asdict(fitted))))


def amounts(form, low=-2000, high=5000):
    return [form(value) for value in RNG.uniform(low, high, 300)]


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
        amounts(lambda x: f"{'-' if x < 0 else ''}${abs(x):,.2f}"),
        amounts(lambda x: f"(£{-x:,.0f})" if x < -1 else f"£{abs(x):,.0f}"),
        amounts(lambda x: f"{x:,.2f} €".translate(str.maketrans(",.", ".,"))),
        amounts(lambda x: f"{x:.2f} EUR"),
        amounts(lambda x: f"{round(x, 1):g}%", 1, 99),
        amounts(lambda x: f"{x:.3f}"),
        amounts(lambda x: f"{x // 60:.0f}:{int(x % 60):02}:00", 0),
        spelt("%Y%m%d")
        .astype(int)
        .sample(300, replace=True, random_state=0)
        .astype("Int64")
        .mask(RNG.random(300) < 0.2)
        .array,
    ],
    ids=lambda values: str(pd.Series(values).dtype),
)
def test_every_encoding_has_an_inverse(values):
    column = pd.Series(values, dtype=getattr(values, "dtype", None) if isinstance(values, pd.Series) else None)
    fitted = encoding(column, least=1)
    assert_series_equal(fitted.write(fitted.drawn(slots_of(fitted, column)), columns.IdSource(RNG)), column, rtol=1e-5)


def test_modes_separate_a_mixture():
    values = pd.Series(np.concatenate([RNG.normal(0, 1, 700), RNG.normal(20, 1, 300)]))
    codes = slots_of(encoding(values), values).codes[0]
    assert not set(codes[:700]) & set(codes[700:])
    drawn = encoding(values).codec.decode(np.zeros(10_000, int), RNG.logistic(0, 3**0.5 / np.pi, 10_000))
    assert np.mean((drawn > 5) & (drawn < 15)) < 0.003


@pytest.mark.parametrize(
    ("name", "values", "pattern"),
    [
        ("who", [f"Person {i}" for i in range(6)], r"Person \d+"),
        ("who", [f"who_{i}" for i in range(40)], r"who_\d+"),
        ("surname", ["Abbott", "Berger", "Ito", "Ito"], r"surname_\d+"),
        ("customer_id", RNG.choice(10**6, 40, replace=False), r"\d+"),
        ("id", np.arange(1, 501, dtype=np.int32), r"\d{9}"),
        ("mobile", RNG.choice(10**7, 40, replace=False) + 4_150_000_000, r"415\d{7}"),
        ("paid_with", [4111111111111111, 4012888888881881, 5555555555554444, 5105105105105100], r"\d{16}"),
        ("login", [f"u{i % 18}@corp.org" for i in range(19)], r"user\d+@example\.com"),
        ("ref", [f"C-{i:04}" for i in range(1, 500)], r"C-\d{4}"),
        ("ref", [f"P{i:03}" for i in range(1, 999)], r"P\d+"),
        ("ref", [str(uuid.UUID(bytes=RNG.bytes(16), version=4)) for _ in range(50)], UUID),
    ],
)
def test_new_ids_keep_their_form_match_no_real_one_and_differ_between_seeds(name, values, pattern):
    column = pd.Series(values, name=name)
    fitted = encoding(column)
    first, second = (
        fitted.write(fitted.drawn(slots_of(fitted, column)), columns.IdSource(np.random.default_rng(i))) for i in (0, 1)
    )
    assert first.dtype == column.dtype
    assert first.astype(str).str.fullmatch(pattern).all()
    assert not first.equals(second)
    assert not any(repr(str(value)) in repr(fitted) for value in column)
    blocks = pd.concat(
        fitted.codec.form.make(RNG, count, (i / 3, (i + 1) / 3)) for i, count in enumerate((9000, 5, 300))
    )
    assert blocks.is_unique
    assert not set(blocks) & set(column.astype(str))


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("account_balance", 0, 90_000),
        ("spend_on_card", 1e6, 9e6),
        ("market_cap", 2e11, 9e11),
        ("created", 1.6e15, 1.7e15),
        ("salary", 190_000, 210_000),
        ("rank", 1, 40),
    ],
)
def test_measurements_are_not_taken_for_identifiers_or_dates(name, low, high):
    assert described(pd.Series(np.linspace(low, high, 40).astype(int), name=name)).type == "number"


@pytest.mark.parametrize(
    ("values", "question"),
    [
        (["north", "south", "east", "west"], "config.data.public"),
        ([1.5, 20.5, 300.5], "most of its range"),
        ([*map(str, range(30)), "oops"], "row 31: 'oops' is not a number"),
        ([f"{i}.5 {'kg' if i % 2 else 'lb'}" for i in range(30)], "mixes the units"),
        (["01/02/2024", "01/03/2024"] * 3, "date_order"),
    ],
)
def test_a_doubt_is_asked_and_not_guessed(values, question):
    assert question in described(pd.Series(values)).question


def test_rare_text_is_neither_stored_nor_confirmed():
    fitted = encoding(pd.Series(["common"] * 6 + ["secret"] * 2))
    assert fitted == encoding(pd.Series(["common"] * 6 + ["other"] * 2))
    assert fitted.codec.encode(pd.Series(["secret", "a guess", "common"]), "c").tolist() == [-1, -1, 0]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("ranks", [True, False])
def test_no_stored_number_is_one_parents_own(seed, ranks):
    rng = np.random.default_rng(seed)
    values = rng.lognormal(size=[8, 12, 40, 3000][seed % 4])
    owner = np.arange(len(values)) // (1 + 9 * (len(values) > 100))

    def fitted(values):
        return numeric.fit(values, owner, 3, 8, ranks, np.random.default_rng(0))

    codec = fitted(values)
    assert not np.isin([*codec.knots, *codec.masses, codec.low, codec.high], values).any()
    assert values.min() < codec.low < np.median(values) < codec.high < values.max()
    assert len({fitted(np.where(values == values.max(), far, values)).high for far in (1e6, 1e9)}) == 1


def test_the_season_is_found_only_where_there_is_one():
    first, noise = np.repeat(np.arange(20) * 100, 100), RNG.normal(size=(1, 2000))

    def season(levels):
        return rhythms.season(Row(np.digitize(levels, [-1, 0, 1]), levels), first)

    assert season(noise) == season(noise + RNG.normal(size=20).repeat(100)) == season(noise.cumsum(1) / 9) == 0
    assert season(noise + 3 * (np.arange(2000) % 11 == 0)) == 11


@pytest.mark.parametrize("seed", range(3))
def test_a_date_counts_only_if_it_foretells_other_parents(seed):
    rng, (owner, ticks) = np.random.default_rng(seed), np.divmod(np.arange(40 * 100), 100)
    levels = rng.normal(size=(20, 4000))
    assert not rhythms.move_by_date(Row(np.digitize(levels, [0]), levels), ticks, owner)
    levels[-1] += 0.5 * rng.normal(size=100)[ticks]
    assert rhythms.move_by_date(Row(np.digitize(levels, [0]), levels), ticks, owner)


def test_a_closing_code_leans_to_the_end_and_noise_leans_nowhere():
    owner, number = np.divmod(np.arange(30 * 100), 100)
    codes = RNG.integers(3, size=(2, 3000))
    codes[0, (number == 99) & (owner < 15)] = 3
    column = columns.Column("c", "str", Categorical(tuple("abcd")))
    vocabulary = counting.vocabulary((column,) * 2, columns.Slots(codes, 0.0 * codes), owner * 100, owner >= 0)
    phases = rows.phases(number, 99 - number, owner < 15)
    found = rhythms.by_phase(vocabulary, codes, codes >= 0, owner, phases).reshape(2, 4, 2, -1)
    assert found[0, 3, 1, 0] > 3 > -2 > found[0, 3, 1, -2]
    # The last rows of the others are where the period ends.
    assert found[0, 3, 1, -1] < 0
    assert not found[1].any()
    # Where sequences have no set end, only the start can tell.
    opening = rhythms.by_phase(
        vocabulary, codes, codes >= 0, owner, rows.phases(99 - number, number, number)[:1]
    ).reshape(2, 4, 2, -1)
    assert opening[0, 3, 0, 0] > 3 and not opening[:, :, 1].any()


def test_transitions_are_of_trained_rows_and_only_as_sharp_as_they_bear_out():
    rng, column = np.random.default_rng(0), columns.Column("c", "str", Categorical(tuple("abcdefgh")))
    trained = np.arange(800) < 600
    noise, cycle = rng.integers(8, size=800), np.where(trained, np.arange(800), -np.arange(800)) % 8
    slots = columns.Slots(np.stack([noise, cycle]), np.zeros((2, 800)))
    shares = np.exp(counting.vocabulary((column,) * 2, slots, np.zeros(800, int), trained).prior[:, :8, :8])
    assert_allclose(shares[0], 1 / 8, atol=0.04)
    assert shares[1, 1, 0] > 0.99
    # Held-out rows add nothing to the counts, but what they do is not forbidden.
    assert 1e-5 < shares[1, 7, 0] < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_a_parents_attribute_gets_the_effect_that_was_missed_and_its_own_level_gets_none(seed):
    rng, owner = np.random.default_rng(seed), np.repeat(np.arange(200), 30)
    attributes = rng.integers(3, size=(8, 200))
    rates = np.stack([np.where(attributes[5] == 1, 0.9, 0.5), rng.beta(1, 1, 200)])
    chosen = rng.random((2, 6000)) < rates[:, owner]
    made = np.stack([~chosen, chosen], 1).astype(np.float32)
    found = calibration.by_parent(made, 0 * made + 0.5, owner, calibration.Parents(attributes, 3, np.arange(200), 3))
    assert_allclose(found[0, 1, 5] - found[0, 0, 5], [0, np.log(9), 0], atol=0.25)
    assert np.argwhere(found.any((1, 3))).tolist() == [[0, 5]]


def test_a_code_of_one_parent_keeps_nothing_of_that_parents_rows():
    rng, owner = np.random.default_rng(0), np.repeat(np.arange(200), 30)
    attribute = np.append(2, rng.integers(2, size=199))
    chosen = rng.random(6000) < np.array([0.2, 0.8, 1])[attribute[owner]]
    made = np.stack([~chosen, chosen])[None].astype(np.float32)
    found = calibration.by_parent(
        made, 0 * made + 0.5, owner, calibration.Parents(attribute[None], 3, np.arange(200), 3)
    )
    assert found[..., :2].all() and not found[..., 2].any()


def test_weights_in_fives_are_round():
    values = np.where(RNG.random(2000) < 0.6, 5 * RNG.integers(30, 50, 2000), RNG.integers(150, 250, 2000)) * 1.0
    assert roundness.steps_of(values, 1.0) == (1, 5)


@pytest.mark.parametrize("seed", range(3))
def test_a_holiday_is_fixed_by_its_date_and_a_rare_or_seasonal_flag_is_not(seed):
    draws, (owner, ticks) = np.random.default_rng(seed).random(40 * 200), np.divmod(np.arange(40 * 200), 200)
    codes = np.array([ticks % 50 == 7, draws < 0.0075, draws < 0.05 * (ticks < 100)], np.int8)
    fixed = rhythms.fixed_by_date(codes, ticks, owner, 199, 3)[:, :200]
    assert (fixed[0] == codes[0, :200]).all() and (fixed[1:] == -1).all()


PARENT, CHILD = pd.DataFrame({"id": [1, 2]}), pd.DataFrame({"id": [2, 1, 2], "t": [5, 0, 1]})


def test_linking_sorts_rows_and_matches_names_and_keys_loosely():
    tables = relational.link(PARENT.astype(float).rename(columns={"id": " ID"}), CHILD.astype({"id": str}), "Id", "T")
    assert_allclose([tables.owner, tables.child["t"]], [[0, 1, 1], [0, 1, 5]])


@pytest.mark.parametrize(
    ("parent", "child", "message"),
    [
        (PARENT, CHILD[["t"]], r"no column 'id' \(the key\); its 1 columns are t"),
        (PARENT, CHILD[["id"]], r"no column 't' \(the time\)"),
        (pd.DataFrame({"id": [1, 2, 2]}), CHILD, "1 repeated or empty keys, such as id=2 in row 3"),
        (PARENT[:1], CHILD, "2 child rows have one of 1 keys that no parent has, such as id=2 in row 1"),
        (PARENT, CHILD.assign(id=None), "no rows with a key"),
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
    frames = (frame.convert_dtypes(dtype_backend="pyarrow") for frame in (parent, child))
    settings = config.override(config.tables(), {"data.public": "kind"})
    tables, schema, *_ = table_schema.from_user(*frames, settings.data, key="patient_id,visit", time="t")
    fitted = encoding_fit.fit(tables, schema, 1, settings, RNG)
    decoded, _ = encodings.write_parents(
        fitted, encodings.grid_of(fitted, tables), columns.IdSource(RNG), pd.DataFrame()
    )
    assert not decoded["patient_id"].isin(parent["patient_id"]).any()
    assert decoded[["visit", "kind"]].equals(tables.parent[["visit", "kind"]])
    given = drawing.given_parents(fitted, parent[["kind"]][:1])
    assert encodings.parent_slots(fitted, given).codes[:, 0].tolist() == [-1, 0, -1]


@pytest.mark.parametrize("key", ["id", "shop_id", "id=shop_id"])
def test_a_key_may_have_two_names(key):
    tables = relational.link(PARENT, CHILD.rename(columns={"id": "shop_id"}).assign(n=1), key, "t")
    assert (tables.parent_key, tables.child_key, tables.owner.tolist()) == (("id",), ("shop_id",), [0, 1, 1])


@pytest.mark.parametrize("name", ["s.yaml", "s.json"])
def test_a_schema_is_saved_edited_and_passed_back(tmp_path, name):
    table = pd.DataFrame({"id": np.arange(60) // 3, "on": "01/02/2024", "zip": 1000 + np.arange(60) % 4, "no": "a"})
    schema = infer_schema(table, key="id", time="on", config={"data.date_order": "dmy"})
    schema["zip"].type, schema["no"].role = "category", "ignore"
    schema.save(tmp_path / name)
    tables, again, *_ = table_schema.from_user(table, None, config.tables().data, tmp_path / name)
    assert (again["zip"].type, again["on"].spelling, list(tables.child)) == (
        "category",
        "%d/%m/%Y",
        ["id", "on", "zip"],
    )
    (tmp_path / name).write_text((tmp_path / name).read_text().replace("category", "colour"))
    with pytest.raises(InputError, match="type of 'zip' must be one of category, number, date, id, not 'colour'"):
        description.given(tmp_path / name, "tables")


def by_rank(codec, count, context=None):
    positions = np.random.default_rng(1).logistic(0, 1 / numeric.LOGISTIC_SPREAD, count)
    return codec.decode(np.zeros(count, int), positions, context)


def test_list_prices_keep_their_shares_and_positions_are_logistic():
    rng = np.random.default_rng(0)
    prices = np.arange(5, 35) + 0.99
    values = np.where(rng.random(6000) < 0.8, rng.choice(prices, 6000), rng.uniform(1, 900, 6000).round(2))
    codec = numeric.fit(values, np.arange(6000), 3, 8, True, rng)
    assert np.isin(by_rank(codec, 50_000), prices).mean() == pytest.approx(np.isin(values, prices).mean(), abs=0.01)
    assert codec.encode(values, np.arange(6000))[1].std() == pytest.approx(1, abs=0.03)


def test_price_lists_follow_the_column_that_sets_them():
    rng, owner = np.random.default_rng(0), np.arange(8000)
    season, noise = rng.integers(2, size=(2, 8000))
    values = rng.integers(5, 80, 8000) + np.where(season, 0.49, 0.99)
    codec = numeric.fit(values, owner, 3, 8, True, rng)
    assert price_lists.choose(codec, values, owner, 3, {"noise": noise, "season": season}) == ("season",)
    codec = price_lists.fitted(codec, values, owner, 3, season, rng)
    assert np.isclose(by_rank(codec, 5000, np.ones(5000, int)) % 1, 0.49).mean() > 0.98
    assert_allclose(codec.decode(*codec.encode(values, owner, season), season), values)


def test_roundness_is_found_only_where_it_is_chosen_and_can_be_set():
    rng = np.random.default_rng(0)
    plain = rng.integers(1, 90_000, 4000) / 10
    assert roundness.steps_of(plain, 0.1) == roundness.steps_of(rng.geometric(0.2, 50_000) * 1.0, 1) == ()
    mixed = np.append(plain, rng.integers(1, 90, 4000) * 100)
    steps, wanted = (0.1, 100.0), rng.integers(2, size=8000)
    assert 100 in roundness.steps_of(mixed, 0.1)
    made = roundness.given(mixed, wanted, steps, rng.random(8000))
    assert (roundness.of(made, steps) == wanted).all()
    assert np.abs(made - mixed).max() <= 50
