"""Tables as people really hold them give what the clean ones give."""

import sqlite3

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from numpy.testing import assert_array_equal

import fmd_jax
from fmd_jax import config, infer_schema, read_series, read_table
from fmd_jax.data import declarations
from fmd_jax.evaluation import detector, figures
from fmd_jax.evaluation.columns import Side
from fmd_jax.jobs import database_job, workdirs
from fmd_jax.schema import dates, series_files
from fmd_jax.schema.grid import Field
from fmd_jax.schema.series_options import Options


def rows(**columns):
    return pd.DataFrame({"id": np.repeat(range(40), 10), "t": np.tile(range(10), 40), **columns})


def numbers(count=1):
    return np.random.default_rng(0).integers(300, 2000, (count, 400))


def test_amounts_take_their_files_decimal_mark_or_are_asked_about(tmp_path):
    frame = rows(rent=[f"{x:,} €".replace(",", ".") for x in numbers()[0]], area=numbers(2)[1] / 10)
    frame.to_csv(tmp_path / "rents.csv", sep=";", decimal=",", index=False)
    assert "#.##0" in infer_schema(tmp_path / "rents.csv", key="id", time="t")["rent"].spelling
    frame[["id"]].drop_duplicates().to_csv(tmp_path / "flats.csv", index=False)
    assert "#.##0" in infer_schema(tmp_path, config="database")["rents.rent"].spelling
    frame.drop(columns="area").to_csv(tmp_path / "rents.csv", sep=";", index=False)
    assert "config.data.decimal" in infer_schema(tmp_path / "rents.csv", key="id", time="t")["rent"].question


def test_a_panel_may_have_its_id_and_time_in_the_index():
    frame = rows(**dict(zip("abc", numbers(3) / 7, strict=True))).rename(columns={"t": "time"})
    plain, *indexed = (
        series_files.from_user(x, None, Options()).series.values
        for x in (frame, frame.set_index(["id", "time"]), frame.set_index("id"))
    )
    assert plain.shape == (40, 10, 3)
    for values in indexed:
        assert_array_equal(values, plain)


def test_times_and_labels_in_a_nameless_index_are_kept_and_row_names_are_not(tmp_path):
    hours, path = pd.date_range("2024-01-01", periods=420, freq="h").delete(range(60, 80)), tmp_path / "a.csv"
    pd.DataFrame({"load": numbers()[0] / 7}, hours).to_csv(path)
    assert np.isnan(read_series(path, cut=50)[0]).sum() == 20
    steps = pd.DataFrame(numbers(6).T / 7).add_prefix("t")
    steps.set_axis(["walk", "run"] * 200).to_csv(path)
    assert read_series(path)[1].tolist() == ["walk", "run"] * 200
    for names in ([f"row {i}" for i in range(400)], [*range(200)] * 2):
        steps.set_axis(names).to_csv(path)
        assert list(read_table(path)) == list(steps)


def test_an_index_that_is_also_a_column_is_read_once(tmp_path):
    rows().set_index("id", drop=False).to_parquet(tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet").equals(rows())


def test_a_table_of_licenses_is_a_table_and_flats_are_no_dates(tmp_path):
    flats = [f"{1001 + i // 4}-0{1 + i % 4}" for i in range(40)]
    pd.DataFrame({"flat_id": flats}).to_csv(tmp_path / "flat.csv", index=False)
    pd.DataFrame({"flat_id": flats * 10, "fee": numbers()[0]}).to_csv(tmp_path / "license.csv", index=False)
    (tmp_path / "LICENSE.txt").write_text("Use it as you like.")
    schema = infer_schema(tmp_path, config="database")
    assert set(schema.tables) == {"flat", "license"} and schema["license.flat_id"].role == "link"


def test_no_name_of_a_column_makes_a_found_rule_stop_the_fit():
    a, b = numbers(2)
    meters = infer_schema(rows(previous=a, used=b, current=a + b), key="id", time="t")
    assert any(all(name in rule for name in ("previous", "used", "current")) for rule in meters.rules)
    for columns in ({"2": a, "3": b, "4": a * b}, {" low": a, "high ": a + b % 50}):
        assert not infer_schema(rows(**columns), key="id", time="t").has_questions


def test_a_year_keeps_its_zero_where_days_and_hours_have_none():
    texts = pd.Series(["1/25/05 9:30", "11/2/09 14:05"])
    stamps, spelling = dates.read(texts, "")
    assert spelling.write(stamps).tolist() == texts.tolist()


def test_a_declared_link_makes_another_run(tmp_path):
    records = []
    for name, link in (("a", ""), ("b", "REFERENCES person(id)")):
        with sqlite3.connect(tmp_path / f"{name}.sqlite") as store:
            store.executescript(f"CREATE TABLE person(id INT PRIMARY KEY); CREATE TABLE sale(buyer INT {link}, x INT)")
            store.executemany("INSERT INTO person VALUES (?)", [(i,) for i in range(40)])
            store.executemany("INSERT INTO sale VALUES (?, ?)", [(i % 9, i % 50 + 100) for i in range(200)])
        settings = config.override(config.database(), {"data.source": str(tmp_path / f"{name}.sqlite")})
        records.append(workdirs.describe(settings, database_job.Job(settings).inputs))
    assert records[0] != records[1]


def test_a_check_that_cannot_be_written_is_a_warning():
    declared = declarations.Declaration({}, checks=("x > 0",), dialect="sqlite")
    with pytest.warns(UserWarning, match="without the check x > 0"):
        assert not list(declarations._checks("a", declared, pd.DataFrame({"x": [-1]}), "sqlite"))


def test_a_config_may_be_a_path():
    assert fmd_jax.config.changes_of(ROOT / "configs/gunpoint.py").data.name == "GunPoint"


def test_one_outlier_does_not_move_a_histogram():
    values = np.append(np.linspace(0, 100, 2000), 9_999_999)
    edges = figures.edges_for(Field("number", 0.0), Side(values, np.arange(2001)), 3)
    assert 0 <= edges[0] < 1 and 99 < edges[-1] < 150


def test_a_detector_that_cannot_run_gives_no_good_grade():
    unit = np.arange(60)
    real = detector.Features(["x"], np.random.default_rng(0).normal(size=(60, 1)), unit, unit % 2)
    collapsed = detector.Features(["x"], np.full((60, 1), 50.0), unit, 0 * unit)
    assert detector.judge("series", real, None, collapsed)[0].grade == "unknown"
