import gc

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from conftest import ROOT, compiled_names, python, waves, write_ucr
from numpy.testing import assert_allclose, assert_array_equal

import fmd_jax
from fmd_jax.data.simulated import simulate
from fmd_jax.tables import fading, reviews
from fmd_jax.training import devices, loop, parameters, updates, wgan

RATES = wgan.Rates(0.05, 0.05, {"adversarial": 1.0}, steps=400, final=0.01)
START = (
    {"shift": np.zeros(3, "f")},
    {"in": np.random.default_rng(0).normal(size=(3, 8)).astype("f"), "out": np.zeros(8, "f") + 0.1},
)


def draw(key, data, size):
    return jax.random.normal(key, (size, 2, 3))


def generate(data, params, batch):
    """Learn the mean of a Gaussian."""
    return wgan.CriticBatch(data + batch[:, 0], params["shift"] + batch[:, 1], None, {})


def score(data, critic, sample, condition):
    return jnp.tanh(sample @ critic["in"] / 4) @ critic["out"]


PHASES = (loop.Phase("adversarial", draw, generate, updates.adam(), 2, 64, score),)


def test_each_phase_has_its_own_optimiser_and_state():
    def pull(data, params, batch):
        return {"pull": params["shift"].sum()}

    phases = [
        loop.Phase("a", draw, pull, optax.sgd(1.0, 0.5), 2, 4),
        loop.Phase("b", draw, pull, optax.sgd(10.0, 0.5), 1, 4),
    ]
    params, _ = loop.train(phases, START[0], {}, np.zeros(3), RATES._replace(steps=6), seed=0)
    assert_allclose(params["shift"], -(1 + 1.5 + 1.75 + 1.875) - 10 * (1 + 1.5))
    with pytest.raises(fmd_jax.InputError, match="every phase"):
        loop.train([phases[0]._replace(repeats=0)], START[0], {}, np.zeros(3), RATES, seed=0)


def test_reviews_steer_a_weight_within_bounds():
    def pull(data, params, batch):
        return {"pull": params["shift"].sum()}

    def review(params):
        return loop.keep_latest(params)._replace(steered={"pull": 2.0})

    phases, rates = [loop.Phase("a", draw, pull, optax.sgd(1.0), 32, 4)], RATES._replace(steps=160, weights={"pull": 1})
    params, _ = loop.train(phases, START[0], {}, np.zeros(3), rates, review, seed=0)
    assert_allclose(params["shift"], -32 * (2 + 4 + 8 + 8 + 8))


def test_only_weights_that_held_out_rows_want_smaller_fade_faster():
    params = {"parent": {"output": 1.0}, "child": {"output": 1.0, "stamps": 1.0, "parent_in": {"kernel": 1.0}}}
    best = {"parent": {"output": 0.5}, "child": {"output": 1.2, "stamps": 0.0, "parent_in": {"kernel": 1.0}}}

    def likelihoods(tried):
        errors = jax.tree.map(lambda x, y: (x - y) ** 2, tried, best)
        return {part: -sum(jax.tree.leaves(error)) for part, error in errors.items()}

    factors = fading.steering(params, likelihoods(params), likelihoods)
    assert {name for name, factor in factors.items() if factor > 1} == {"fading of parents", "fading of dates"}


@pytest.mark.parametrize(("slots", "settled"), [(5, False), (20, True)])
def test_a_gain_that_is_made_at_once_does_not_hide_the_later_ones(slots, settled):
    losses = {0: 12.0, 240: 2.1, 480: 2.0}
    history = [{"step": step, "held_out_parent": 1.0, "held_out_child": x} for step, x in losses.items()]
    assert reviews.has_settled((1, slots), history) == settled


@pytest.mark.parametrize(("slots", "settled"), [(4, False), (40, True)])
def test_a_wide_row_does_not_add_up_negligible_gains(slots, settled):
    losses = {0: 19.5, 240: 19.03, 480: 19.0}
    history = [{"step": step, "held_out_parent": 1.0, "held_out_child": x} for step, x in losses.items()]
    assert reviews.has_settled((1, slots), history) == settled


def test_the_rate_warms_up_and_falls_along_a_cosine():
    rates = wgan.Rates(2.0, 0, {}, steps=100, warmup=9, final=0.1)
    assert_allclose([rates.at(step) for step in (0, 50, 100, 200)], [0, 1.1, 0.2, 0.2], rtol=1e-6)


def test_flaxs_own_initialisers_apply():
    layer = nn.Dense(3, kernel_init=nn.initializers.ones, bias_init=nn.initializers.constant(7))
    params = parameters.initial(np.random.default_rng(0), layer, np.zeros((1, 2)))
    assert (params["kernel"].tolist(), params["bias"].tolist()) == ([[1] * 3] * 2, [7] * 3)


def test_a_linear_critic_has_a_known_penalty():
    real, fake = jnp.ones((5, 2)), jnp.zeros((5, 2))
    assert wgan.gradient_penalty(
        lambda x: x @ jnp.array([3.0, 4.0]), real, fake, jnp.linspace(0, 1, 5)
    ) == pytest.approx(16)


def test_the_critic_alone_teaches_the_generator():
    params, _ = loop.train(PHASES, *START, np.float32([2, -1, 1]), RATES, seed=0)
    assert_allclose(params["shift"], [2, -1, 1], atol=0.35)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    reviews = []

    def review(params):
        reviews.append(1)
        if len(reviews) == 5:
            raise KeyboardInterrupt
        return loop.keep_latest(params)

    arguments = (PHASES, *START, np.float32([2, -1, 1]), RATES)
    with pytest.raises(KeyboardInterrupt):
        loop.train(*arguments, review, seed=0, checkpoint=tmp_path / "c")
    resumed, unbroken = (
        loop.train(*arguments, review, seed=0, checkpoint=tmp_path / "c"),
        loop.train(*arguments, seed=0),
    )
    assert len(reviews) == len(unbroken[1]) + 1
    assert_array_equal(resumed[0]["shift"], unbroken[0]["shift"])
    assert resumed[1] == unbroken[1]


def test_the_best_checkpoint_is_kept_and_patience_ends_training():
    seen = []

    def review(params):
        seen.append(params["shift"])
        return loop.Review({"shift": abs(len(seen) - 3)}, {})

    params, history = loop.train(PHASES, *START, np.float32([2, -1, 1]), RATES, review, seed=0, patience=60)
    assert_array_equal(params["shift"], seen[2])
    assert history[-1]["step"] == history[2]["step"] + 64


def test_a_loss_that_is_not_finite_stops_training():
    with pytest.raises(fmd_jax.TrainingError, match="finite before step 32"):
        loop.train(PHASES, *START, np.float32([np.nan, 0, 0]), RATES, seed=0)


def check_four_devices():
    assert jax.device_count() == 4
    data, state = jnp.ones(3), wgan.init(*START)
    batches, mix = jax.random.normal(jax.random.key(0), (2, 16, 2, 3)), jax.random.uniform(jax.random.key(1), (2, 16))

    def step(batches, mix, axis_name="batch"):
        parts = {"generate": lambda *a: generate(data, *a), "score": lambda *a: score(data, *a)}
        return wgan.wgan_gp_step(state, batches, mix, RATES, **parts, axis_name=axis_name)

    # The optimisers' moments, which are compared too, hold the gradients themselves.
    one = step(batches, mix, None)
    mapped = jax.pmap(step, "batch", in_axes=1, out_axes=None)(batches.reshape(2, 4, 4, 2, 3), mix.reshape(2, 4, 4))
    mesh = jax.sharding.Mesh(jax.devices(), "batch")
    sharded = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=jax.P(None, "batch"), out_specs=jax.P()))(batches, mix)
    for other in (mapped, sharded):
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=1e-6), one, other)
    alone, together = (
        loop.train(PHASES, *START, data, RATES._replace(steps=8), seed=0, over=jax.devices()[:n])[0] for n in (1, 4)
    )
    assert_allclose(alone["shift"], together["shift"], atol=1e-4)

    model = fmd_jax.fit_tables(*simulate("ncp", 40, 16, 4), key="id", time="step", steps=32)
    with compiled_names() as names:
        _, child = model.sample(3000)
    assert sorted(names) == ["jit(_advance)", "jit(_begin)", "jit(_draw_parents)", "jit(_refilled)"]
    assert set(child.groupby("id")["state"].transform(lambda s: s.str[1].astype(int).diff() % 4).dropna()) == {0, 1}
    assert abs(fmd_jax.fit_series(*waves(), steps=32).sample(300)[0].mean() - 100) < 2


@pytest.mark.usefixtures("unoptimised")
def test_four_devices_give_the_results_of_one():
    code = (
        f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r}); import test_training; "
        "test_training.check_four_devices()"
    )
    python("-c", code, XLA_FLAGS="--xla_force_host_platform_device_count=4", JAX_PLATFORMS="cpu")


def test_two_processes_train_a_model_that_one_loads(tmp_path):
    flags = [
        f"--config.data.train={write_ucr(tmp_path / 'a.tsv', *waves())}",
        "--config.train.steps=64",
        f"--workdir={tmp_path / 'run'}",
    ]
    printed = python(ROOT / "launch/distributed.py", "--processes=2", "--config=series", *flags, JAX_PLATFORMS="cpu")
    assert printed.count("model:") == 1
    together, alone = fmd_jax.load(tmp_path / "run"), fmd_jax.fit_series(*waves(), steps=64)
    assert_allclose(together.sample(5)[0], alone.sample(5)[0], atol=0.2)


@pytest.mark.usefixtures("unoptimised")
def test_an_accelerators_chunks_are_no_larger_than_the_job(monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    sizes, shared_out = [], devices.shared_out
    monkeypatch.setattr(devices, "shared_out", lambda x: sizes.append(len(jax.tree.leaves(x)[0])) or shared_out(x))
    fmd_jax.fit_series(*waves(), steps=32)
    assert set(sizes) == {256}
    model = fmd_jax.fit_tables(*simulate("ncp", 5, 40), key="id", time="step", steps=30)
    with compiled_names() as names:
        assert len(model.sample()[1]) == 200 and sizes[-1] == 64
    assert names.count("jit(_advance)") == 1


def test_only_the_latest_programs_stay_in_memory():
    def live():
        return len(jax.extend.backend.get_backend().live_executables())

    traced = []
    scaled = devices.program("factor", kept=2)(lambda x, factor: traced.append(factor) or x * factor)
    gc.collect()
    before = live()
    assert [float(scaled(np.float32(1), factor)) for factor in (1, 2, 1, 3, 1, 4, 5)] == [1, 2, 1, 3, 1, 4, 5]
    assert (traced, live() - before) == ([1, 2, 3, 4, 5], 2)


def test_an_accelerator_is_asked_for_products_in_full_precision(monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    traced = []
    devices.program()(lambda x: traced.append(jax.make_jaxpr(jnp.matmul)(x, x)))(np.eye(2, dtype="f"))
    assert "HIGHEST" in str(traced[0])


def test_the_compilers_memory_is_returned_after_each_compile_and_only_then(monkeypatch):
    returned = []
    monkeypatch.setattr(devices, "_return_free_memory", lambda: returned.append(size))
    doubled = devices.program()(lambda x: 2 * x)
    for size in (1, 1, 2, 1, 2):
        doubled(np.ones(size, "f"))
    assert returned == [1, 2]


def test_jaxs_switch_for_quick_compiling_is_not_overridden(monkeypatch, unoptimised):
    jit, options = jax.jit, []
    monkeypatch.setattr(jax, "jit", lambda f, **given: options.append(given["compiler_options"]) or jit(f, **given))
    assert devices.program()(lambda x: x + 1)(np.float32(1)) == 2
    assert [given["xla_backend_optimization_level"] for given in options] == [0]
