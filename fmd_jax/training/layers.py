"""Small building blocks of the networks. Convolutions are matrix products, which XLA runs best on a CPU."""

from collections.abc import Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from fmd_jax.training import parameters


def _flat_product(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    return (x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1]) @ kernel).reshape(*x.shape[:-1], kernel.shape[1])


def dense(features: int, name: str | None = None, bias: bool = True, silent: bool = False) -> nn.Dense:
    """Flax's layer as one two-dimensional product, whose gradient needs no copies. A `silent` one starts at zero."""
    start = parameters.zeros if silent else parameters.normal()
    return nn.Dense(features, bias, kernel_init=start, bias_init=parameters.zeros, dot_general=_flat_product, name=name)


def computed_once[Tree](tree: Tree) -> Tree:
    """Its argument. XLA would repeat the arithmetic behind it in each loop that reads it, and compile every copy."""
    return jax.lax.optimization_barrier(tree)


def neighbours(
    x: Inexact[Array, "*batch time width"], offsets: Iterable[int]
) -> Inexact[Array, "*batch time taps*width"]:
    """x[t + offset] for each offset, side by side, with zeros beyond the ends."""
    zero, untouched = jnp.zeros((), x.dtype), (0, 0, 0)
    reach = [max(-x.shape[-2], min(offset, x.shape[-2])) for offset in offsets]
    return jnp.concatenate(
        [jax.lax.pad(x, zero, [*[untouched] * (x.ndim - 2), (-i, i, 0), untouched]) for i in reach], -1
    )


def strided(x: Float[Array, "batch time width"], stride: int) -> Float[Array, "batch patch 2*stride*width"]:
    """The inputs of a convolution whose kernel is twice its stride."""
    batch, length, width = x.shape
    blocks = jnp.pad(x, ((0, 0), (0, -length % stride), (0, 0))).reshape(batch, -1, stride * width)
    return neighbours(blocks, (0, 1))


def rms_normalise(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """Scale the last axis to a mean square of about 1."""
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3)


def fourier_features(x: Float[Array, "*batch"], count: int) -> Float[Array, "*batch 2*count"]:
    """Sines and cosines of k pi x / 2 for k = 1 .. count, for x in [0, 1]."""
    angles = x[..., None] * (np.pi / 2 * np.arange(1, count + 1, dtype=np.float32))
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
