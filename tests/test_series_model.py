import json

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import compiled_names, waves
from numpy.testing import assert_allclose, assert_array_equal

import fmd_jax
from fmd_jax import InputError
from fmd_jax.data.series_set import interpolated
from fmd_jax.evaluation import novelty, selection
from fmd_jax.schema import series_files
from fmd_jax.schema.series_options import Options
from fmd_jax.series import fit
from fmd_jax.training.choices import Choices

QUICK = {"train.n_critic": 0}


@pytest.fixture(scope="module")
def model():
    return fmd_jax.fit_series(*waves(), steps=800, config={"sample.steps": 1})


@pytest.mark.parametrize("steps", [10, 1])
def test_samples_have_the_users_units_labels_and_class_shapes(model, steps):
    x, y = model.sample(400, steps=steps)
    assert x.shape == (400, 48)
    assert (y == "slow").sum() == 100
    assert (x.mean(), x.std()) == pytest.approx((100, waves()[0].std()), abs=0.7)
    assert np.mean(np.abs(np.fft.rfft(x - 100)).argmax(1) == np.where(y == "slow", 2, 6)) > 0.97


def test_counts_and_seeds(model):
    assert len(model.sample()[0]) == 40
    assert model.sample(0)[0].shape == (0, 48)
    assert pd.Series(model.sample({"slow": 7, "fast": 2})[1]).value_counts().to_dict() == {"slow": 7, "fast": 2}
    assert_array_equal(model.sample(9, seed=3)[0], model.sample(9, seed=3)[0])
    assert not np.allclose(model.sample(9, seed=3)[0], model.sample(9, seed=4)[0])
    with pytest.raises(InputError, match="'d' is not in the training data; choose from fast, slow"):
        model.sample({"d": 1})
    with pytest.raises(InputError, match="aligned by position"):
        model.sample(1, length=100)
    for bad in (-1, 2.5, "3"):
        with pytest.raises(InputError, match="count must be a whole number"):
            model.sample(bad)


def test_another_count_compiles_nothing(model):
    model.sample(3)
    with compiled_names() as names:
        model.sample(1234)
        assert not names
        jax.jit(lambda x: x + 1)(1)
        assert len(names) == 1


def test_a_saved_model_samples_alike_and_damage_is_named(model, tmp_path):
    for _ in range(2):
        model.save(tmp_path / "m")
    assert_array_equal(fmd_jax.load(tmp_path / "m").sample(5)[0], model.sample(5)[0])
    assert not any(40 in np.shape(leaf) for leaf in jax.tree.leaves(model))
    with pytest.raises(InputError, match="something other than a saved model"):
        model.save(tmp_path)
    description = tmp_path / "m/description.json"
    intact = description.read_text()
    for text, message in [
        (json.dumps(json.loads(intact) | {"format_version": 99}), "newer"),
        (intact[:99], "damaged"),
        (intact.replace("slow", "slaw"), "damaged"),
    ]:
        description.write_text(text)
        with pytest.raises(InputError, match=message):
            fmd_jax.load(tmp_path / "m")
    description.write_text(intact)
    max(filter(lambda p: p.is_file(), (tmp_path / "m/arrays").rglob("*")), key=lambda p: p.stat().st_size).write_bytes(
        b"x"
    )
    with pytest.raises(InputError, match="damaged"):
        fmd_jax.load(tmp_path / "m")


def test_imputing_keeps_known_values_and_beats_straight_lines(model):
    truth, _ = waves(12, seed=1)
    given = truth.copy()
    given[:, 10:20] = given[:, 42:] = np.nan
    gaps, draws = np.isnan(given), model.impute(given, draws=8)
    assert (draws[:, ~gaps] == truth[~gaps]).all()
    error, straight = (
        np.sqrt(((x - truth)[gaps] ** 2).mean()) for x in (draws.mean(0), interpolated(given[..., None])[..., 0])
    )
    assert error < straight / 3
    assert error / 3 < draws.std(0)[gaps].mean() < 2 * error


def test_long_training_on_few_series_does_not_copy():
    x, y = waves(8)
    fitted = fmd_jax.fit_series(x, y, steps=6000, config=QUICK)
    usual = np.median(novelty.nearest(waves(200, seed=1)[0][..., None], x[..., None])[0])
    distances, _ = novelty.nearest(fitted.sample(500)[0][..., None], x[..., None])
    assert fitted.notes["history"][-1]["step"] < 3000
    assert np.median(distances) > usual / 2
    assert np.mean(distances < usual / 4) <= 0.05


def test_channels_lengths_and_gaps():
    rng, cases = np.random.default_rng(0), []
    for i in range(60):
        walk = rng.normal(size=[12, 14, 20, 24][i % 4])
        case = np.stack([1000 + 50 * walk, np.rint(np.maximum(3 - 2 * walk + 0.3 * rng.normal(size=len(walk)), 0))], 1)
        case[:-1][rng.random(case[:-1].shape) < 0.15] = np.nan
        cases.append(case)
    x, y = fmd_jax.fit_series(cases, np.arange(60) % 4 // 2, steps=800).sample(200)
    assert {(label, len(case)) for case, label in zip(x, y, strict=True)} == {(0, 12), (0, 14), (1, 20), (1, 24)}
    level, counts = np.concatenate(x).T
    assert (level.mean(), level.std()) == pytest.approx((1000, 50), abs=10)
    assert np.corrcoef(level, counts)[0, 1] < -0.75
    assert counts.min() == 0
    assert (counts % 1 == 0).all()
    # Gaps bridged by straight lines would show as correlation between neighbours.
    assert abs(np.corrcoef(level[1:], level[:-1])[0, 1]) < 0.12


def test_one_recording_gives_longer_series_with_its_period():
    rng = np.random.default_rng(0)
    recording = pd.Series(np.sin(np.cumsum(rng.normal(2 * np.pi / 10, 0.1, 4000))) + rng.normal(0, 0.1, 4000))
    x, y = fmd_jax.fit_series(recording, steps=300, config=QUICK | {"data.cut": 64}).sample(20, length=400)
    assert (x.shape, y) == ((20, 400), None)
    assert np.abs(np.fft.rfft(x)).mean(0).argmax() == pytest.approx(40, abs=3)
    assert x[:, 300:].std() == pytest.approx(recording.std(), rel=0.25)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (np.full((5, 3), 7.5), [1] * 5),
        (np.arange(6.0)[:, None] * np.full(3, 0.37), list("aaaabb")),
        (np.array([[1, 5, 2]]), None),
        (np.float32([[1.5], [2.5], [4]]), [True, False, True]),
    ],
    ids=["constant", "level series and a class of two", "one series", "one step"],
)
@pytest.mark.usefixtures("unoptimised")
def test_degenerate_sets_just_work(x, y):
    new, _ = fmd_jax.fit_series(x, y, steps=32, config={"train.allow_copies": True}).sample(50)
    assert (new.shape, new.dtype) == ((50, x.shape[1]), x.dtype)
    assert np.abs(new - x.mean()).max() <= 6 * x.std()
    assert_allclose(np.ptp(new, axis=1) * (np.ptp(x, axis=1).max() == 0), 0, atol=0.01)


def test_the_checkpoint_with_the_least_validation_fid_is_kept():
    x, y = waves(80)
    source, seen = series_files.from_user(x, y, Options()), []

    def select(*arguments):
        review = selection.reviewer(*arguments)

        def spoil_all_but_one(params):
            seen.append(params)
            return review(params if len(seen) == 4 else jax.tree.map(lambda leaf: leaf * 3 + 1, params))

        return spoil_all_but_one

    settings = fmd_jax.config.resolve(fmd_jax.config.series(), QUICK | {"train.validation": 0.3}, steps=256)
    fitted = fit.fit(source, settings, select, Choices())
    best = np.argmin([entry.get("validation_fid", np.inf) for entry in fitted.notes["history"]])
    assert 0 < best < len(seen) - 1
    jax.tree.map(assert_array_equal, fitted.params, seen[best])


@pytest.mark.parametrize(
    "changes",
    [{}, {"train.n_critic": 0}, {"model.diffusion": False, "model.masks": False, "model.markov": False}],
    ids=["published", "no critic", "ablated"],
)
def test_the_paper_recipe_learns_with_any_of_its_parts(changes):
    settings = fmd_jax.config.override(
        fmd_jax.config.paper_series(), changes | {"train.learning_rate": 1e-3, "train.validation": 0}
    )
    first, *_, last = fmd_jax.fit_series(*waves(), steps=384, config=settings).notes["history"][1:]
    assert {"spectral", "transition"} < set(last)
    assert ("adversarial" in last) == ("train.n_critic" not in changes)
    assert last["reconstruction"] < 0.8 * first["reconstruction"]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1, np.inf]], None, "series 1 is infinite at step 2"),
        ([[1, 2], [np.nan, np.nan]], None, "series 2 has no values"),
        (np.ones((3, 4)), [1, 2], "3 series but y has shape"),
        (np.ones((2, 4)), ["a", None], "series 2"),
        (np.ones((3, 1, 9)), None, "transpose"),
        (np.ones(9), None, "config.data.cut"),
        ([[1, "x"], [2, 3]], None, "numbers only"),
        (np.ones((1, 100_001)), None, "limit of 100,000"),
        (np.ones((2000, 2)), np.arange(2000), "limit of 1,000"),
    ],
)
def test_bad_series_get_one_message(x, y, message):
    with pytest.raises(InputError, match=message):
        fmd_jax.fit_series(x, y)
