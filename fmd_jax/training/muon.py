"""Muon (Jordan et al. 2024): momentum with its singular values made equal.

Optax's own compiles an iteration for each layer. Here layers of one shape share it.
"""

import functools
from typing import Any

import flax.traverse_util
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Optimiser, adam

ITERATIONS = 4
MOMENTUM = 0.95
# The root mean square of an update at rate 1, which is about Adam's.
SIZE = 0.2
Flat = dict[tuple[str, ...], Array]


def orthogonalised(matrices: Float[Array, "stack rows columns"]) -> Float[Array, "stack rows columns"]:
    """With singular values near 1, by a quintic Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT

    def iterate(x: Array, _: None) -> tuple[Array, None]:
        gram = x @ x.mT
        return 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x, None

    start = matrices * jax.lax.rsqrt((matrices**2).sum((1, 2), keepdims=True) + 1e-20)
    return jax.lax.scan(iterate, start, length=ITERATIONS)[0]


def _steps(directions: Flat, rate: ArrayLike) -> Flat:
    found: Flat = {}
    for shape in sorted({x.shape for x in directions.values()}):
        paths = [path for path, x in directions.items() if x.shape == shape]
        stack = orthogonalised(jnp.stack([directions[path] for path in paths]))
        found |= zip(paths, stack * -SIZE * max(shape) ** 0.5 * rate, strict=True)
    return found


@functools.cache
def muon(layers: tuple[str, ...]) -> Optimiser:
    """For the kernels of layers whose names begin like these, with `adam` for all else."""

    def split(tree: Params) -> tuple[Flat, Flat]:
        flat = flax.traverse_util.flatten_dict(tree)
        chosen = {path: x for path, x in flat.items() if path[-1] == "kernel" and path[-2].startswith(layers)}
        return chosen, {path: x for path, x in flat.items() if path not in chosen}

    def init(params: Any) -> Any:
        chosen, rest = split(params)
        return jax.tree.map(jnp.zeros_like, chosen), adam().init(rest)

    def update(gradient: Any, state: Any, params: Any = None, *, rate: ArrayLike, **_: Any) -> tuple[Any, Any]:
        chosen, rest = split(gradient)
        momentum = {path: x + MOMENTUM * state[0][path] for path, x in chosen.items()}
        steps = _steps({path: x + MOMENTUM * momentum[path] for path, x in chosen.items()}, rate)
        others, moments = optax.with_extra_args_support(adam()).update(rest, state[1], rate=rate)
        return flax.traverse_util.unflatten_dict({**steps, **others}), (momentum, moments)  # type: ignore[dict-item]

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
