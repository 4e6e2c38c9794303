"""The WGAN-GP step (Gulrajani et al. 2017)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from fmd_jax.training import updates
from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Losses, Optimiser, Rates, State, device_mean

Score = Callable[[Params, PyTree, PyTree], Float[Array, " batch"]]


class CriticBatch(NamedTuple):
    """What the critic compares, what it may look at besides, and the generator's other losses."""

    real: PyTree
    fake: PyTree
    condition: PyTree
    losses: Losses


def critic_optimiser() -> Optimiser:
    """Adam as Gulrajani et al. set it."""
    return updates.adam(0.5, 0.9, 0)


def init(generator: Params, critic: Params, optimiser: Optimiser | None = None) -> State:
    """The state before the first `wgan_gp_step`."""
    return updates.start(generator, critic, {"adversarial": optimiser or updates.adam(), "critic": critic_optimiser()})


def gradient_penalty(
    score: Callable[[PyTree], Float[Array, " batch"]], real: PyTree, fake: PyTree, mix: Float[Array, " batch"]
) -> Float[Array, ""]:
    """mean (|grad score(x)| - 1)^2 at x = mix real + (1 - mix) fake."""
    between = jax.tree.map(lambda a, b: b + jnp.expand_dims(mix, range(1, a.ndim)) * (a - b), real, fake)
    slopes = jax.tree.leaves(jax.grad(lambda x: score(x).sum())(between))
    squared = sum((slope**2).reshape(len(mix), -1).sum(1) for slope in slopes)
    return ((jnp.sqrt(squared + 1e-12) - 1) ** 2).mean()


def _critic_step(
    state: State, compared: CriticBatch, mix: Array, rates: Rates, score: Score, axis_name: str | None
) -> tuple[State, Losses]:
    def objective(critic: Params) -> tuple[Array, Losses]:
        both = jax.tree.map(
            lambda a, b: jnp.concatenate([a, b]),
            (compared.real, compared.condition),
            (compared.fake, compared.condition),
        )
        real, fake = score(critic, *both).reshape(2, -1).mean(1)
        penalty = gradient_penalty(
            lambda x: score(critic, x, compared.condition),
            compared.real,
            compared.fake,
            mix[: len(jax.tree.leaves(compared.real)[0])],
        )
        parts = device_mean({"critic_gap": real - fake, "penalty": penalty}, axis_name)
        return rates.penalty * parts["penalty"] - parts["critic_gap"], parts

    gradient, parts = jax.grad(objective, has_aux=True)(state.critic)
    change, moments = critic_optimiser().update(
        device_mean(gradient, axis_name),
        state.moments["critic"],
        rate=rates.critic_rate,  # type: ignore[call-arg]
    )
    critic = jax.tree.map(jnp.add, state.critic, change)
    return state._replace(critic=critic, moments=state.moments | {"critic": moments}), parts


def wgan_gp_step(
    state: State,
    batches: PyTree,
    mix: Float[Array, "n_critic batch"],
    rates: Rates,
    *,
    generate: Callable[[Params, PyTree], CriticBatch],
    score: Score,
    axis_name: str | None = None,
    name: str = "adversarial",
    optimiser: Optimiser | None = None,
) -> tuple[State, Losses]:
    """n_critic critic updates, then one generator update on the last of their batches.

    The critic minimises D(fake) - D(real) + penalty; the generator, weights["adversarial"] * -D(fake) plus
    its other weighted losses. `batches` has the leading axes of `mix`, which is uniform on [0, 1]. All
    randomness is in these two, so under `pmap` or `shard_map` (give `axis_name`, and split the batch axis)
    the step equals that of one device. The generator's `optimiser` has its state under `name`.
    """

    def train_critic(state: State, inputs: tuple[PyTree, Array]) -> tuple[State, Losses]:
        return _critic_step(state, generate(state.generator, inputs[0]), inputs[1], rates, score, axis_name)

    if len(mix) > 1:
        state, _ = jax.lax.scan(train_critic, state, jax.tree.map(lambda x: x[:-1], (batches, mix)))

    def forward(generator: Params) -> tuple[tuple[PyTree, Losses], CriticBatch]:
        compared = generate(generator, jax.tree.map(lambda x: x[-1], batches))
        return (compared.fake, compared.losses), compared

    # One forward pass serves the last critic update and the generator's.
    outputs, pull_back, compared = jax.vjp(forward, state.generator, has_aux=True)
    state, critic_parts = _critic_step(state, compared, mix[-1], rates, score, axis_name)

    def objective(outputs: tuple[PyTree, Losses]) -> tuple[Array, Losses]:
        adversarial = -score(state.critic, outputs[0], compared.condition).mean()
        return updates.weighted({"adversarial": adversarial, **outputs[1]}, rates, axis_name)

    cotangent, parts = jax.grad(objective, has_aux=True)(outputs)
    gradient = device_mean(pull_back(cotangent)[0], axis_name)
    return updates.descend(state, gradient, rates, name, optimiser or updates.adam()), {**parts, **critic_parts}
