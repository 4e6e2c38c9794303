import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
from conftest import waves
from numpy.testing import assert_allclose, assert_array_equal

from fmd_jax import config
from fmd_jax.series import basis, diffusion, examples, fit, losses, recipes, states, units
from fmd_jax.training import parameters

KEY = jax.random.key(0)


@pytest.mark.parametrize("length", [1, 37, 600])
def test_dct_equals_scipys_and_inverts(length):
    x = np.random.default_rng(0).normal(size=(2, length, 3)).astype("f")
    assert_allclose(basis.dct(jnp.array(x)), scipy.fft.dct(x, norm="ortho", axis=1), atol=1e-4)
    assert_allclose(basis.idct(basis.dct(jnp.array(x))), x, atol=1e-4)


def test_conditioning_equals_the_gaussian_formula():
    power, cosines = 1 / (1 + np.arange(20.0)) ** 2, scipy.fft.dct(np.eye(20), norm="ortho")
    covariance, known = cosines * power @ cosines.T, (np.arange(20) < 7) | (np.arange(20) > 11)
    y = np.sin(np.arange(20) / 3)
    expected = covariance[:, known] @ np.linalg.solve(covariance[known][:, known], y[known])
    flat = basis.identity(20, 1)._replace(power=jnp.array(power)[:, None])
    found = basis.condition(jnp.zeros((1, 20, 1)), jnp.array(y)[None, :, None], jnp.array(known)[None, :, None], flat)
    assert_allclose(found[0, :, 0], expected, atol=5e-3)


def test_channels_are_unmixed_and_a_missing_one_follows_the_others():
    rng = np.random.default_rng(0)
    sources = np.stack([rng.normal(size=(300, 20)).cumsum(1) / 3, 0.1 * rng.normal(size=(300, 20))], -1)
    x = (sources @ [[1, 1], [1, -1]]).astype("f")
    flat = basis.fit(x, False)
    parts = basis.components(flat, x)
    assert_allclose(np.abs(np.corrcoef(parts.reshape(-1, 2).T, sources.reshape(-1, 2).T)[:2, 2:]), np.eye(2), atol=0.03)
    assert_allclose(basis.decode(flat, basis.encode(flat, x)), x, atol=1e-4)
    known = np.broadcast_to([True, False], x.shape)
    found = basis.condition(jnp.zeros(x.shape), x, known, flat)
    # Copying the other channel would err by 0.2.
    assert np.std(found[..., 1] - x[..., 1]) < 0.2
    assert_array_equal(basis.fit(rng.normal(size=(300, 20, 3)).astype("f"), False).unmix, np.eye(3))


def test_alignment_tells_fixed_from_random_phase():
    phases, codes = np.random.default_rng(0).uniform(0, 7, (60, 1, 1)), np.zeros(60, int)
    assert basis.is_aligned(np.sin(np.arange(64)[:, None] / 3 + phases / 10), codes)
    assert not basis.is_aligned(np.sin(np.arange(64)[:, None] / 3 + phases), codes)


def test_the_forward_chain_has_the_scheduled_mean_and_variance():
    schedule = diffusion.linear_schedule(1, 1)
    trajectory = jax.jit(diffusion.forward_trajectory)(
        schedule, jnp.full((20_000, 1, 1), 3.0), jax.random.normal(KEY, (50, 20_000, 1, 1))
    )
    assert_allclose(trajectory.mean((1, 2, 3)), 3 * jnp.cos(schedule.angles[1:]), atol=0.03)
    assert_allclose(trajectory.std((1, 2, 3)), jnp.sin(schedule.angles[1:]), atol=0.02)


def test_angles_between_levels_are_interpolated():
    schedule, level = diffusion.linear_schedule(1, 1), np.float32([0, 0.013, 0.5, 0.777, 1, 1.5])
    cos, sin, _ = jax.jit(diffusion.mixing)(schedule, level)
    assert_allclose(np.arctan2(sin, cos).ravel(), np.interp(level, np.linspace(0, 1, 51), schedule.angles), atol=1e-6)


def test_the_true_velocity_gives_back_the_clean_latent():
    schedule, level = diffusion.spectral_schedule(np.geomspace(1, 1e-4, 9)[:, None], 0.7), jnp.array([0.0, 0.4, 1.0])
    clean, noise = jax.random.normal(KEY, (2, 3, 9, 1))
    noisy, velocity = diffusion.forward(schedule, clean, noise, level)
    assert_allclose(diffusion.estimate_clean(schedule, noisy, velocity, level), clean, atol=1e-5)
    assert_allclose(noisy[2], noise[2], atol=1e-4)


def test_the_sampler_is_of_second_order():
    """For data N(0, s^2) the exact flow multiplies the noise by s."""
    schedule, s = diffusion.Schedule(jnp.linspace(0, np.pi / 2, 51), jnp.ones((1, 1))), 0.5

    def exact(u, level):
        cos, sin, _ = diffusion.mixing(schedule, level)
        return u * cos * sin * (1 - s**2) / (cos**2 * s**2 + sin**2)

    errors = [
        abs(float(diffusion.reverse(exact, schedule, jnp.ones((1, 1, 1)), steps)[0, 0, 0]) - s) for steps in (10, 40)
    ]
    assert errors[1] < min(errors[0] / 8, 5e-3)


@pytest.mark.parametrize("pca", [0, 2])
def test_kmeans_finds_separate_clusters(pca):
    centres = np.array([[0, 0, 0, 0], [9, 0, 0, 0], [0, 9, 0, 0]], "f")
    points = centres[np.arange(300) % 3] + 0.3 * jax.random.normal(KEY, (300, 4))
    found = np.array(jax.jit(states.kmeans, static_argnums=(2, 3))(KEY, points, 3, pca))
    assert_allclose(found[np.argsort(found @ [1, 2, 0, 0])], centres, atol=0.1)


def test_states_follow_classes_and_paths_follow_chains():
    x, y = waves(length=96)
    labels = (y == "slow").astype(int)
    fitted, paths = jax.jit(states.fit, static_argnums=range(3, 8))(
        KEY, x[..., None] - 100, labels, 2, states.Windowing(48, 24, 48), 2, 0, False
    )
    assert_array_equal(paths, np.broadcast_to(labels[:, None], paths.shape))
    assert_array_equal(fitted.masks[:, :, 0].argmax(1), [6, 2])
    chain = jnp.array([[0.9, 0.1], [0.4, 0.6]])
    drawn = states.sample_paths(
        fitted._replace(chain=fitted.chain._replace(moves=chain[None, None, None, None])),
        jnp.zeros(500, int),
        jax.random.uniform(KEY, (500, 100)),
    )
    assert_allclose(states.transition_matrix(jax.nn.one_hot(drawn, 2)), chain, atol=0.02)


@pytest.mark.parametrize("base", [config.series, config.paper_series])
@pytest.mark.usefixtures("unoptimised")
def test_each_loss_reaches_the_generator(base):
    x, y = waves(8, 130)
    x, codes, model = ((x[..., None] - 100) / 7).astype("f"), (y == "slow").astype(np.int32), base().model
    train = examples.Signals(x=x, known=np.ones(x.shape, bool), codes=codes, lengths=np.full(8, 130))
    process, windowing = examples.fit_process(0, config.override(base(), {"model.states": 3}).model, train, 2, True)
    design = recipes.design(model, x.shape, recipes.Sizes(2, 3, windowing, True, False), None)
    encoded = examples.encoded(design, process, train)
    data, task = jax.tree.map(jnp.asarray, losses.Data(process, encoded)), losses.SeriesTask(design)
    params = fit._starting_parameters(np.random.default_rng(0), design, encoded)
    critic = parameters.initial(np.random.default_rng(0), losses.critic_of(design), x, codes)

    def four_losses(params):
        contest = task.generate(data, params, task.draw(KEY, data, 8))
        return contest.losses | {"adversarial": task.score(data, critic, contest.fake, contest.condition).mean()}

    gradients = jax.jit(jax.jacrev(four_losses))(params)
    assert set(gradients) == {"reconstruction", "spectral", "transition", "adversarial"}
    for name, gradient in gradients.items():
        for part in params:
            assert 1e-6 < sum(np.abs(leaf).sum() for leaf in jax.tree.leaves(gradient[part])) < np.inf, (name, part)


def test_unknown_values_carry_no_loss():
    known = (jnp.arange(10) != 4)[None, :, None]
    assert losses.reconstruction_error(basis.dct(jnp.where(known, 2.0, 99.0)), known)[0] == pytest.approx(4, rel=1e-4)


def test_units_round_trip_and_keep_what_the_data_obeys():
    rng = np.random.default_rng(0)
    values = np.stack(
        [
            rng.normal(1e9, 1, (30, 20)),
            rng.poisson(0.5, (30, 20)),
            np.full((30, 20), 0.1),
            rng.lognormal(size=(30, 20)),
        ],
        -1,
    )
    fitted = units.fit(values)
    assert_allclose(units.decode(fitted, units.encode(fitted, values)), values, rtol=0, atol=1e-5)
    wild = units.decode(fitted, rng.normal(0, 5, values.shape))
    assert (wild[..., 1] % 1 == 0).all()
    assert (wild[..., 1].min(), wild[..., 3].min() > 0) == (0, True)
    assert (wild[..., 2] == 0.1).all()


def test_validation_is_stratified_and_spares_small_classes():
    codes = np.repeat([0, 1, 2], [50, 3, 2])
    assert np.bincount(codes, examples.hold_out(np.random.default_rng(0), codes, 0.2)[0]).tolist() == [10, 1, 0]


def test_overlapping_windows_are_held_out_in_blocks_that_share_no_step():
    held, kept = examples.hold_out(np.random.default_rng(0), np.zeros(1000, int), 0.2, overlap=23)
    assert (held.sum(), kept.sum()) == pytest.approx((200, 640), abs=5)
    assert np.abs(np.flatnonzero(held)[:, None] - np.flatnonzero(kept)).min() == 24
