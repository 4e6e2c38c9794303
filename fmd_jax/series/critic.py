"""The class-aware critic, with a branch in time and one in frequency."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fmd_jax.series.basis import Signal
from fmd_jax.spectral import masks
from fmd_jax.training import parameters
from fmd_jax.training.layers import dense, strided

SPECTRAL_WINDOW = 256


class Critic(nn.Module):
    """Strided convolutions, pooled at each of three scales, and log(1 + mean |FFT|) over windows of 256.

    Each class has its own head. If the series are `aligned`, it also sees where things happen.
    """

    classes: int
    aligned: bool
    width: int = 32

    @nn.compact
    def __call__(self, x: Signal, label: Int[Array, " batch"]) -> Float[Array, " batch"]:
        (batch, length, channels), hidden, features = x.shape, x, []
        for stride in (4, 2, 4):
            hidden = nn.leaky_relu(dense(self.width)(strided(hidden, stride)), 0.2)
            # Divided by the root, the sum has a slope near 1 at any length, as the penalty wants.
            features += [hidden.sum(1) / hidden.shape[1] ** 0.5, hidden.max(1)]
        window = min(SPECTRAL_WINDOW, length)
        pieces = jnp.pad(x, ((0, 0), (0, -length % window), (0, 0))).reshape(batch, -1, window, channels)
        features += [jnp.log1p(masks.magnitude(pieces).mean(1)).reshape(batch, -1)]
        features += [hidden.reshape(batch, -1)] * self.aligned
        joined = nn.leaky_relu(dense(2 * self.width)(jnp.concatenate(features, -1)), 0.2)
        head = self.param("head", parameters.normal(0.125), (2 * self.width,))
        return (joined * (1 + dense(2 * self.width, silent=True)(jax.nn.one_hot(label, self.classes)))) @ head
