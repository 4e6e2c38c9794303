import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from conftest import waves
from numpy.testing import assert_allclose, assert_array_equal

import fmd_jax
from fmd_jax import InputError
from fmd_jax.series import basis, chains, distillation, examples, losses, progress, recipes, regimes, states
from fmd_jax.spectral import lapped
from fmd_jax.training import loop, muon, parameters


def switching(cases, length=512, seed=0):
    """Low, high and middle tones in turn, 64 or 96 steps each: upwards in class 1 and downwards in class 2."""
    rng, labels = np.random.default_rng(seed), 1 + np.arange(cases) % 2
    ends = rng.choice([64, 96], (cases, length // 64 + 2)).cumsum(1) - rng.integers(64, size=(cases, 1))
    path = (
        rng.integers(3, size=(cases, 1)) + labels[:, None] * (np.arange(length)[:, None] >= ends[:, None]).sum(2)
    ) % 3
    poles = ([1, -1.8 * np.cos(2 * np.pi * frequency), 0.81] for frequency in (0.08, 0.25, 0.42))
    return np.choose(path, [scipy.signal.lfilter([1], each, rng.normal(size=path.shape)) for each in poles]), labels


def wrong_turns(x, labels):
    power = np.abs(scipy.signal.stft(x, nperseg=48, boundary=None, padded=False)[2]) ** 2
    turns = np.diff(np.add.reduceat(power, [0, 8, 16], 1).argmax(1)) % 3
    return ((turns > 0) & (turns != labels[:, None])).sum() / (turns > 0).sum()


@pytest.fixture(scope="module")
def model():
    return fmd_jax.fit_series(*switching(120), steps=256)


@pytest.mark.parametrize(
    ("length", "window", "hop"), [(1, 1, 1), (24, 8, 4), (97, 32, 16), (150, 64, 16), (40, 64, 32)]
)
def test_the_lapped_transform_is_orthogonal_on_the_host_and_in_programs(length, window, hop):
    identity = np.eye(length, dtype="f")[..., None]
    matrix = lapped.forward(identity, window, hop)
    assert_allclose(matrix[..., 0] @ matrix[..., 0].T, identity[..., 0], atol=1e-5)
    assert_allclose(jax.jit(lapped.inverse, static_argnums=(1, 2))(matrix, window, hop), identity, atol=1e-5)


def test_a_tone_stays_in_its_band_of_the_lapped_transform():
    tone = np.sin(2 * np.pi * 5.5 / 32 * np.arange(320) + 1)[:, None]
    tiles, power = lapped.tiling(320, 32, 16), lapped.forward(tone, 32, 16)[:, 0] ** 2
    inner = (tiles.block > 0) & (tiles.block < tiles.block.max())
    assert power[inner & (np.abs(tiles.band - 5) > 3)].sum() < 1e-3 * power.sum()


def test_best_and_drawn_paths_equal_enumeration():
    rng = np.random.default_rng(0)
    evidence, moves = rng.normal(size=(1, 4, 3)), rng.dirichlet(np.ones(3), 3)
    paths = np.array(list(itertools.product(range(3), repeat=4)))
    chance = np.exp(evidence[0, np.arange(4), paths].sum(1)) * moves[paths[:, :-1], paths[:, 1:]].prod(1)
    assert_array_equal(chains.best_paths(evidence, moves)[0], paths[chance.argmax()])
    drawn = chains.best_paths(np.tile(evidence, (40_000, 1, 1)), moves, rng)
    assert_allclose(np.bincount(drawn @ [27, 9, 3, 1], minlength=81) / 40_000, chance / chance.sum(), atol=0.01)


def test_the_chain_keeps_durations_and_where_it_came_from():
    cycle = np.array([0, 0, 0, 1, 2, 2, 2, 2, 2, 1])
    paths = cycle[(np.arange(40) + np.arange(30)[:, None]) % 10]
    chain = chains.fit(paths, paths >= 0, np.zeros(30, int), (1, 3), aligned=False)
    drawn = states.sample_paths(
        states.States(None, None, chain), jnp.zeros(200, int), np.random.default_rng(0).random((200, 40))
    )
    assert np.mean(drawn[:, 20:30] == drawn[:, 30:]) > 0.97
    assert (chains.log_likelihoods(chain, paths) > chains.log_likelihoods(chain, paths[:, ::2].repeat(2, 1))).all()


def test_held_out_series_refuse_states_that_are_not_there():
    rng = np.random.default_rng(0)
    x = scipy.signal.lfilter([1], [1, -0.9], rng.normal(size=(100, 300)))[:, 100:, None].astype("f")
    assert_array_equal(regimes.fit(rng, x, x == x, False, None, 0)[0].masks, 1)
    x = np.concatenate([x, 0 * x], 2)
    assert_array_equal(regimes.fit(rng, x, x == x, False, None, 0)[0].masks, 1)
    x = waves()[0][..., None].astype("f")
    found, windowing = regimes.fit(rng, x - basis.fit(x, True).mean, x == x, True, None, 0)
    assert windowing.count(48) >= 3
    assert_array_equal(found.masks, 1)


@pytest.mark.parametrize("length", [None, 2048])
def test_samples_switch_in_their_classes_order(model, length):
    assert wrong_turns(*model.sample(16 if length else 100, length=length)) < 0.2


@pytest.mark.parametrize("part", ["model.markov", "model.masks"])
def test_masks_and_chain_carry_that_without_a_network(part, model):
    changes = {
        "train.learning_rate": 0,
        "model.window": model.design.windowing.window,
        "model.states": model.design.states,
    }
    whole, ablated = (
        fmd_jax.fit_series(*switching(120), steps=1, config=changes | each) for each in ({}, {part: False})
    )
    assert wrong_turns(*whole.sample(100)) < 0.2 < 0.35 < wrong_turns(*ablated.sample(100))


def test_given_paths_are_followed_with_a_class_that_fits(model, tmp_path):
    x, y = switching(30, seed=1)
    model.save(tmp_path / "m")
    paths = model.state_paths(x)
    new, labels = fmd_jax.load(tmp_path / "m").sample(len(paths), states=paths)
    assert np.mean(model.state_paths(new) == paths) > 0.85
    assert np.mean(labels == y) > 0.9
    assert abs(np.corrcoef(new.ravel(), x.ravel())[0, 1]) < 0.1
    assert model.sample(3, states=paths[0, :5], labels=[2])[1].tolist() == [2, 2, 2]
    for bad, message in [
        ({"states": paths + 99}, "from 0 to"),
        ({"count": 7, "states": paths}, "states: 30, count: 7"),
    ]:
        with pytest.raises(InputError, match=message):
            model.sample(**bad)


def test_variations_leave_their_sources_with_the_strength(model):
    x, y = switching(20, seed=2)
    distances = [np.std(model.vary(x, y, strength)[0] - x) / x.std() for strength in (0, 0.2, 0.5, 1)]
    assert distances == sorted(distances)
    assert (distances[0], distances[-1]) == pytest.approx((0, 2**0.5), abs=0.1)
    assert np.mean(model.vary(x)[1] == y) > 0.85
    with pytest.raises(InputError, match="from 0 to 1"):
        model.vary(x, y, 2)


def test_the_critic_moves_a_sampler_from_its_teacher_towards_the_data():
    rng = np.random.default_rng(0)
    x, codes = rng.normal(size=(400, 16, 1)).astype("f"), np.zeros(400, np.int32)
    model = fmd_jax.fit_series(x, steps=1, config={"model.states": 1})
    wider = examples.Signals(1.5 * x, x == x, codes, codes + 16)
    data = distillation.teacher_pairs(rng, model.design, model.process, model.params, wider, 1000)
    task = distillation.SamplerTask(losses.SeriesTask(model.design), 2)
    phases = recipes.sampler_phases(fmd_jax.config.series(), task, x.shape)
    critic = parameters.initial(rng, losses.critic_of(model.design), x, codes)

    def spread(weight):
        rates = loop.Rates(1e-3, 2e-3, {"adversarial": weight}, steps=200, final=0.0)
        params, _ = loop.train(phases, model.params, critic, data, rates, seed=0)
        return model.replace(params=params).sample(500, steps=2)[0].std()

    assert (spread(0), spread(1)) == pytest.approx((1, 1.45), abs=0.12)


def test_training_settles_when_it_stalls_or_overfits():
    def history(loss, held=lambda step: 0.5, novelty=1.0):
        return [
            {"step": s, "reconstruction": loss(s), "held_out": held(s), "novelty": novelty} for s in range(0, 2001, 200)
        ]

    assert not progress.settled(history(lambda step: 0.6 - step / 2e4))
    assert not progress.settled(history(lambda step: 0.6)[:3])
    assert progress.settled(history(lambda step: 0.6))
    assert progress.settled(history(lambda step: 0.6 - step / 2e4, held=lambda step: 0.5 + step / 1e4))
    assert progress.settled(history(lambda step: 0.6 - step / 2e4, novelty=0.8))


def test_muon_makes_singular_values_alike():
    matrices = np.random.default_rng(0).normal(size=(2, 40, 12)) * np.geomspace(1, 0.05, 12)
    found = np.asarray(muon.orthogonalised(jnp.array(matrices)))
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    assert_allclose(left.mT @ found @ right.mT, np.tile(0.92 * np.eye(12), (2, 1, 1)), atol=0.3)
