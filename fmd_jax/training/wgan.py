"""The WGAN-GP step (Gulrajani et al. 2017), and the plain generator step that goes between two of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

Params = dict[str, Any]
Losses = dict[str, Float[Array, ""]]
Score = Callable[[Params, PyTree, PyTree], Float[Array, " batch"]]

_GENERATOR_ADAM = optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(0.9, 0.99)))
_CRITIC_ADAM = optax.flatten(optax.scale_by_adam(0.5, 0.9))


class State(NamedTuple):
    """All that changes in training. `step` counts generator updates; `average` is a moving mean of the generator."""

    step: Int[ArrayLike, ""]
    generator: Params
    average: Params
    critic: Params
    generator_moments: optax.OptState
    critic_moments: optax.OptState


class Rates(NamedTuple):
    """Numbers that are traced, so that a sweep over them compiles once.

    The learning rate warms up over `warmup` updates, then falls along a cosine to `final` times itself
    at `steps`. `weights` holds a factor for each named loss; the critic's is "adversarial".
    """

    learning_rate: float
    critic_rate: float
    weights: dict[str, float]
    steps: int = 1
    warmup: int = 0
    final: float = 1.0
    averaging: float = 0.0
    penalty: float = 10.0


class Contest(NamedTuple):
    """What the critic compares, what it may look at besides, and the generator's other losses."""

    real: PyTree
    fake: PyTree
    condition: PyTree
    losses: Losses


def init(generator: Params, critic: Params) -> State:
    """The state before the first update."""

    def moments(optimiser: optax.GradientTransformation, params: Params) -> optax.OptState:
        shapes = jax.eval_shape(optimiser.init, params) if params else ()
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    return State(
        np.int32(0), generator, generator, critic, moments(_GENERATOR_ADAM, generator), moments(_CRITIC_ADAM, critic)
    )


def gradient_penalty(
    score: Callable[[PyTree], Float[Array, " batch"]], real: PyTree, fake: PyTree, mix: Float[Array, " batch"]
) -> Float[Array, ""]:
    """mean (|grad score(x)| - 1)^2 at x = mix real + (1 - mix) fake."""
    between = jax.tree.map(lambda a, b: b + jnp.expand_dims(mix, range(1, a.ndim)) * (a - b), real, fake)
    slopes = jax.tree.leaves(jax.grad(lambda x: score(x).sum())(between))
    squared = sum((slope**2).reshape(len(mix), -1).sum(1) for slope in slopes)
    return ((jnp.sqrt(squared + 1e-12) - 1) ** 2).mean()


def _device_mean(tree: PyTree, axis_name: str | None) -> PyTree:
    return tree if axis_name is None else jax.lax.pmean(tree, axis_name)


def _critic_step(
    state: State, contest: Contest, mix: Array, rates: Rates, score: Score, axis_name: str | None
) -> tuple[State, Losses]:
    def objective(critic: Params) -> tuple[Array, Losses]:
        both = jax.tree.map(
            lambda a, b: jnp.concatenate([a, b]), (contest.real, contest.condition), (contest.fake, contest.condition)
        )
        real, fake = score(critic, *both).reshape(2, -1).mean(1)
        penalty = gradient_penalty(lambda x: score(critic, x, contest.condition), contest.real, contest.fake, mix)
        parts = _device_mean({"critic_gap": real - fake, "penalty": penalty}, axis_name)
        return rates.penalty * parts["penalty"] - parts["critic_gap"], parts

    gradient, parts = jax.grad(objective, has_aux=True)(state.critic)
    direction, moments = _CRITIC_ADAM.update(_device_mean(gradient, axis_name), state.critic_moments)
    critic = jax.tree.map(lambda p, d: p - rates.critic_rate * d, state.critic, direction)
    return state._replace(critic=critic, critic_moments=moments), parts


def _weighted(losses: Losses, rates: Rates, axis_name: str | None) -> tuple[Float[Array, ""], Losses]:
    losses = _device_mean(losses, axis_name)
    return sum((rates.weights[name] * value for name, value in losses.items()), jnp.zeros(())), losses


def _descend(state: State, gradient: Params, rates: Rates, axis_name: str | None) -> State:
    step = jnp.asarray(state.step) + 1
    cosine = (1 + jnp.cos(jnp.pi * jnp.minimum(step / rates.steps, 1))) / 2
    rate = rates.learning_rate * jnp.minimum(step / (rates.warmup + 1), 1) * (rates.final + (1 - rates.final) * cosine)
    direction, moments = _GENERATOR_ADAM.update(_device_mean(gradient, axis_name), state.generator_moments)
    generator = jax.tree.map(lambda p, d: p - rate * d, state.generator, direction)
    # A short memory at first, so that early averages are not mostly the starting point.
    keep = jnp.minimum(rates.averaging, step / (step + 9))
    average = optax.incremental_update(generator, state.average, 1 - keep)
    return state._replace(step=step, generator=generator, average=average, generator_moments=moments)


def generator_step(
    state: State,
    batch: PyTree,
    rates: Rates,
    *,
    losses: Callable[[Params, PyTree], Losses],
    axis_name: str | None = None,
) -> tuple[State, Losses]:
    """One update of the generator on the weighted sum of `losses`, without the critic."""
    gradient, parts = jax.grad(lambda p: _weighted(losses(p, batch), rates, axis_name), has_aux=True)(state.generator)
    return _descend(state, gradient, rates, axis_name), parts


def wgan_gp_step(
    state: State,
    batches: PyTree,
    mix: Float[Array, "n_critic batch"],
    rates: Rates,
    *,
    generate: Callable[[Params, PyTree], Contest],
    score: Score,
    axis_name: str | None = None,
) -> tuple[State, Losses]:
    """n_critic critic updates, then one generator update on the last of their batches.

    The critic minimises D(fake) - D(real) + penalty; the generator, weights["adversarial"] * -D(fake) plus
    its other weighted losses. `batches` has the leading axes of `mix`, which is uniform on [0, 1]. All
    randomness is in these two, so under `pmap` or `shard_map` (give `axis_name`, and split the batch axis)
    the step equals that of one device.
    """

    def train_critic(state: State, inputs: tuple[PyTree, Array]) -> tuple[State, Losses]:
        return _critic_step(state, generate(state.generator, inputs[0]), inputs[1], rates, score, axis_name)

    if len(mix) > 1:
        state, _ = jax.lax.scan(train_critic, state, jax.tree.map(lambda x: x[:-1], (batches, mix)))

    def forward(generator: Params) -> tuple[tuple[PyTree, Losses], Contest]:
        contest = generate(generator, jax.tree.map(lambda x: x[-1], batches))
        return (contest.fake, contest.losses), contest

    # One forward pass serves the last critic update and the generator's.
    outputs, pull_back, contest = jax.vjp(forward, state.generator, has_aux=True)
    state, critic_parts = _critic_step(state, contest, mix[-1], rates, score, axis_name)

    def objective(outputs: tuple[PyTree, Losses]) -> tuple[Array, Losses]:
        adversarial = -score(state.critic, outputs[0], contest.condition).mean()
        return _weighted({"adversarial": adversarial, **outputs[1]}, rates, axis_name)

    cotangent, parts = jax.grad(objective, has_aux=True)(outputs)
    return _descend(state, pull_back(cotangent)[0], rates, axis_name), {**parts, **critic_parts}
