"""Nothing lost, nothing leaked, and the user's process left alone."""

import base64
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
from conftest import ROOT, python, waves, write_ucr

import fmd_jax
from fmd_jax import InputError, TrainingError
from fmd_jax.data import checkpoints
from fmd_jax.evaluation import novelty
from fmd_jax.series import units

QUICK = {"loss.adversarial": 0, "loss.spectral": 0, "train.steps": 32}
SURNAMES = ["Okafor", "Lindqvist", "Tanaka", "Moreau", "Silva", "Kovacs", "Haddad", "Novak", "Byrne", "Weiss"]


def staff():
    rng = np.random.default_rng(0)
    parent = pd.DataFrame(
        {
            "id": range(7001, 7011),
            "name": [f"Kim {surname}" for surname in SURNAMES],
            "boss": ["Kim Okafor"] * 6 + ["Kim Silva"] * 4,
            "address": [f"{i // 2} Mill Lane" for i in range(10)],
            "illness": ["none"] * 5 + ["asthma"] * 4 + ["kuru"],
            "salary": [*rng.integers(400_000, 900_000, 9), 27_504_139],
            "born": [
                "1931-03-07",
                *(pd.Timestamp(1960, 1, 1) + pd.to_timedelta(rng.integers(9000, size=9), "D")).astype(str),
            ],
        }
    )
    child = pd.DataFrame(
        {"id": np.repeat(parent["id"], 20), "day": np.tile(pd.date_range("2024-01-01", periods=20), 10)}
    )
    child["=A1"], child["spent"] = rng.choice(["=2+2", "thé"], 200), [f"${x:.2f}" for x in rng.gamma(2, 50, 200)]
    return parent, child.assign(day=child["day"].mask(np.arange(200) == 0, pd.Timestamp("2023-06-11")))


def staff_flags(encoding="utf-8"):
    for name, frame in zip(("p.csv", "c.csv"), staff(), strict=True):
        frame.to_csv(name, index=False, encoding=encoding)
    fields = {"data.parent": "p.csv", "data.child": "c.csv", "data.key": "id", "data.time": "day", **QUICK}
    return ["--config=tables", "--workdir=run", *(f"--config.{name}={value}" for name, value in fields.items())]


@pytest.mark.usefixtures("unoptimised")
def test_no_ones_own_value_reaches_the_samples_model_or_report(cli):
    status, printed = cli(*staff_flags("cp1252"), "--count=300")
    assert status == 0
    assert re.search(r"boss +attribute +id", printed)
    page = Path("run/report.html").read_text(encoding="utf-8")
    figures = "".join(base64.b64decode(svg).decode() for svg in re.findall(r'svg\+xml;base64,([^"]+)', page))
    stored = Path("run/model/description.json").read_text()
    texts = [Path(f"run/samples/{name}.csv").read_text(encoding="utf-8") for name in ("parent", "child")]
    everything = "".join([re.sub(r'base64,[^"]+', "", page), figures, stored, printed, *texts])
    first_days = [str(pd.Timestamp(day).value) for day in ("1931-03-07", "2023-06-11")]
    for secret in (*SURNAMES, "Mill Lane", "kuru", "27504139", "1931-03-07", "2023-06-11", *first_days):
        assert secret not in everything
    assert not any(f"{salary}.0" in stored for salary in staff()[0]["salary"])
    parent, child = (pd.read_csv(f"run/samples/{name}.csv") for name in ("parent", "child"))
    assert parent["salary"].between(400_000, 1_000_000).all()
    assert set(parent["illness"]) == {"none", "asthma"}
    assert set(child["'=A1"]) == {"'=2+2", "thé"}
    assert child["spent"].str.fullmatch(r"\$\d+\.\d\d").all()
    assert pd.read_csv("run/samples/child.cp1252.csv", encoding="cp1252").equals(child)


@pytest.mark.usefixtures("unoptimised")
def test_what_would_leave_nothing_is_asked_in_one_message():
    parent = pd.DataFrame({"id": range(4), "region": list("NSEW"), "kind": list("aabb")})
    child = pd.DataFrame({"id": np.repeat(range(4), 5), "t": np.tile(range(5), 4)})
    with pytest.raises(InputError, match=r"^column 'region', 'kind': no value is shared by 3 parents; .*data\.public"):
        fmd_jax.fit_tables(parent, child, key="id", time="t")
    model = fmd_jax.fit_tables(
        parent, child, key="id", time="t", config=QUICK | {"data.public": "region", "data.ignore": "kind"}
    )
    assert model.sample(parents=parent)[0].equals(parent[["id", "region"]])
    assert set(model.sample(99)[0]["region"]) == set("NSEW")
    with pytest.raises(InputError, match="min_parents=1"):
        fmd_jax.fit_tables(child[:10], key="id", time="t")


@pytest.mark.usefixtures("unoptimised")
def test_only_files_that_were_recorded_are_replaced(cli):
    assert cli(*staff_flags(), "--mode=train")[0] == 0
    sample = ("--mode=sample", "--workdir=run")
    assert cli(*sample)[0] == 0
    Path("run/samples/notes.txt").write_text("mine")
    shutil.copy("p.csv", "run/samples/wanted.csv")
    assert cli(*sample, "--input=run/samples/wanted.csv")[0] == 0
    assert {path.name for path in Path("run/samples").iterdir()} == {
        "notes.txt",
        "wanted.csv",
        "parent.csv",
        "child.csv",
    }
    Path("run/samples/child.csv").write_text("edited")
    before = Path("run/samples/parent.csv").read_text()
    assert "has been edited since" in cli(*sample)[1]
    assert (Path("run/samples/child.csv").read_text(), Path("run/samples/parent.csv").read_text()) == ("edited", before)


def test_a_model_folder_and_a_run_of_format_1_lose_nothing(cli):
    for folder in ("bare", "old"):
        shutil.copytree(ROOT / "tests/stored/series-1", f"{folder}/model")
        Path(folder, "samples.npz").write_text("mine")
    Path("old/run.json").write_text("{}")
    assert "not written by fmd_jax" in cli("--mode=sample", "--workdir=bare")[1]
    assert cli("--mode=sample", "--workdir=old")[0] == 0
    assert Path("bare/samples.npz").read_text() == Path("old/earlier/samples.npz").read_text() == "mine"
    assert len(np.load("old/samples.npz")["X"]) == 40


@pytest.mark.usefixtures("unoptimised")
def test_inspect_writes_a_schema_that_a_run_takes(cli):
    flags = staff_flags()
    assert "¤0.00" in cli(*flags, "--mode=inspect")[1]
    assert [path.name for path in Path("run").glob("[!.]*")] == ["schema.yaml"]
    text = Path("run/schema.yaml").read_text(encoding="utf-8")
    Path("run/schema.yaml").write_text(
        text.replace("salary, role: attribute", "salary, role: ignore"), encoding="utf-8"
    )
    assert cli(*flags, "--mode=train", "--config.data.schema=run/schema.yaml")[0] == 0
    assert "salary" not in fmd_jax.load("run").sample(1)[0]


def test_saving_follows_links_and_the_home_folder(tmp_path, monkeypatch):
    model = fmd_jax.load(ROOT / "tests/stored/series-1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    model.save("~/real")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    model.save("link")
    assert (tmp_path / "link").is_symlink()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]
    assert fmd_jax.load("~/link").labels == model.labels


def test_a_broken_orbax_is_not_called_a_damaged_model(monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ImportError):
        fmd_jax.load(ROOT / "tests/stored/series-1")


def test_other_tools_open_the_arrays_by_name(tmp_path):
    import orbax.checkpoint as ocp

    model = fmd_jax.load(ROOT / "tests/stored/series-1")
    model.save(tmp_path / "m")
    tree = ocp.PyTreeCheckpointer().restore(tmp_path / "m" / checkpoints.ARRAYS)
    assert (tree["params"]["denoiser"]["level"]["kernel"] == model.params["denoiser"]["level"]["kernel"]).all()


UNTOUCHED = """
import json, logging, os, sys, jax, numpy as np
def state():
    return [dict(os.environ), list(map(str, logging.root.handlers)), {k: str(v) for k, v in jax.config.values.items()}]
jax.numpy.zeros(1)
before = state()
import fmd_jax
from fmd_jax.data.simulated import simulate
fmd_jax.fit_series(np.random.default_rng(0).normal(size=(30, 12)), steps=8).save(sys.argv[1])
x = fmd_jax.load(sys.argv[1]).sample(3)[0]
fmd_jax.load(sys.argv[2]).sample(3)
print(json.dumps([before, state(), bool(np.isfinite(x).all())]))
"""


def test_the_users_process_is_left_alone_whatever_its_random_generator(tmp_path):
    printed = python("-c", UNTOUCHED, tmp_path / "m", ROOT / "tests/stored/tables-1", JAX_DEFAULT_PRNG_IMPL="rbg")
    before, after, finite = json.loads(printed)
    assert before[1] == after[1] == []
    assert before[2].items() <= after[2].items()
    assert before[0].get("XLA_FLAGS") == after[0].get("XLA_FLAGS")
    assert finite


@pytest.mark.parametrize("library", [polars.from_pandas, pa.Table.from_pandas])
@pytest.mark.usefixtures("unoptimised")
def test_polars_and_arrow_tables_come_back_in_kind(library):
    parent, child = (frame.reset_index(drop=True) for frame in staff())
    given = library(parent), library(child.assign(day=child["day"].dt.date, n=pd.array([1, 2, None, 4] * 50, "Int16")))
    for ours, real in zip(fmd_jax.fit_tables(*given, key="id", time="day", config=QUICK).sample(9), given, strict=True):
        assert type(ours) is type(real)
        assert ours.schema == real.schema


def test_empty_foreign_keys_offsets_and_fine_stamps_come_back():
    rng = np.random.default_rng(0)
    owner = np.repeat(np.arange(100), 10)
    moments = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 60 * 86_400_000, 1000), "ms")
    at = moments.strftime("%Y-%m-%dT%H:%M:%S.%f").str[:-3] + np.array(["-08:00", "+01:00", "+05:30"])[owner % 3]
    guest = rng.random(1000) < 0.2
    child = pd.DataFrame(
        {
            "user_id": np.where(guest, np.nan, owner),
            "at": at,
            "paid": np.where(guest, 5, 50) + rng.integers(3, size=1000),
        }
    )
    settings = QUICK | {"train.steps": 450, "data.public": "paid"}
    parent, new = fmd_jax.fit_tables(
        pd.DataFrame({"id": range(100)}), child, key="id", time="at", config=settings
    ).sample(400)
    assert len(parent) == 400
    assert new["user_id"].dropna().isin(parent["id"]).all()
    assert new["user_id"].isna().mean() == pytest.approx(guest.mean(), abs=0.03)
    assert ((new["paid"] < 20) == new["user_id"].isna()).mean() > 0.95
    assert set(new["at"].str[-6:]) == {"-08:00", "+01:00", "+05:30"}
    assert new["at"].str[-6:].groupby(new["user_id"]).nunique().max() == 1
    assert pd.to_datetime(new["at"], utc=True).between(*pd.to_datetime(at, utc=True).sort_values()[[0, -1]]).all()


@pytest.mark.parametrize("standardised", [False, True])
@pytest.mark.parametrize("stride", [1, 3])
def test_overlapping_windows_are_spaced_like_distinct_ones(stride, standardised):
    rng = np.random.default_rng(0)
    smooth = np.convolve(rng.normal(size=300 * stride), np.ones(3), "valid")
    x, fresh = np.lib.stride_tricks.sliding_window_view(smooth, 40)[::stride], rng.normal(size=(300, 42))
    x, fresh = x[..., None], (fresh[:, :-2] + fresh[:, 1:-1] + fresh[:, 2:])[..., None]
    if standardised:
        x, fresh = ((side - side.mean(1, keepdims=True)) / side.std(1, keepdims=True) for side in (x, fresh))
    assert np.median(novelty.spacing(x, x, among=True)) == pytest.approx(
        np.median(novelty.nearest(fresh, x)[0]), rel=0.1
    )


def test_near_duplicates_count_once_but_a_tight_class_does_not():
    rng = np.random.default_rng(0)
    five = rng.normal(size=(5, 48, 1)).cumsum(1)
    many = np.repeat(five, 8, 0) + rng.normal(0, 0.02, (40, 48, 1))
    assert novelty.spacing(many, many, True)[::8] == pytest.approx(novelty.spacing(five, five, True), rel=0.02)
    tight = np.repeat(five[:2], 20, 0) + rng.normal(0, 0.3, (40, 48, 1))
    assert novelty.spacing(tight, tight, True).max() < 0.3 * 48**0.5 * 2


@pytest.mark.usefixtures("unoptimised")
def test_where_only_copies_are_possible_fitting_stops(cli):
    x, y = waves()
    with pytest.raises(InputError, match=r"config\.data\.cut"):
        fmd_jax.fit_series(np.tile(x[:1], (5, 1)))
    with pytest.raises(TrainingError, match="every checkpoint copied"):
        fmd_jax.fit_series(np.arange(12.0)[:, None] * np.full(3, 0.37), steps=32)
    assert cli("--config=series", f"--config.data.train={write_ucr(Path('a.tsv'), x[:1], y[:1])}")[0] == 2


@pytest.mark.filterwarnings("error:overflow")
@pytest.mark.parametrize("scale", [1e-21, 1, 1e160])
def test_a_stray_value_or_an_odd_scale_spoils_nothing(scale):
    x, y = waves()
    spoilt = x - 100
    spoilt[3, 7] = -9999
    new, _ = fmd_jax.fit_series(spoilt * scale, y, steps=200, config={"train.n_critic": 0}).sample(200)
    assert (new / scale).std() == pytest.approx(x.std(), rel=0.1)
    assert np.abs(new / scale).max() < 40


def test_rare_spikes_are_kept_without_drowning_the_rest():
    x = waves(200)[0][..., None]
    x[:8, 20, 0] = 5000 + 100 * np.arange(8)
    scale = units.fit(x)
    assert scale.spread == pytest.approx(waves(200)[0].std(), rel=0.01)
    assert np.abs(units.encode(scale, x)).max() < 15
    assert units.decode(scale, units.encode(scale, x)) == pytest.approx(x, rel=1e-4)


def test_steps_sorted_as_text_and_a_slip_in_a_label_read_as_the_clean_file(tmp_path):
    clean = pd.DataFrame(np.arange(144.0).reshape(12, 12) ** 1.5, columns=[f"t{i}" for i in range(12)])
    clean["label"] = ["Walk", "Run"] * 6
    clean[sorted(clean)].assign(label=["WALK", *clean["label"][1:]]).to_csv(tmp_path / "odd.csv", index=False)
    values, labels = fmd_jax.read_series(tmp_path / "odd.csv")
    assert np.allclose(values, clean.iloc[:, :12])
    assert list(labels) == list(clean["label"])
