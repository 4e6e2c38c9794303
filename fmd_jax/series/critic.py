"""The class-aware critic, with a branch in time and one in frequency."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fmd_jax.series.basis import Signal
from fmd_jax.spectral import masks
from fmd_jax.training.layers import dense, strided

SPECTRAL_WINDOW = 256


class Critic(nn.Module):
    """Strided convolutions, and log(1 + mean |FFT|) over windows of 256; each class has its own head."""

    classes: int
    width: int = 32

    @nn.compact
    def __call__(self, x: Signal, label: Int[Array, " batch"]) -> Float[Array, " batch"]:
        batch, length, channels = x.shape
        local = nn.leaky_relu(dense(self.width)(strided(x, 8)), 0.2)
        local = nn.leaky_relu(dense(self.width)(strided(local, 2)), 0.2)
        pieces = jnp.pad(x, ((0, 0), (0, -length % SPECTRAL_WINDOW), (0, 0))).reshape(
            batch, -1, SPECTRAL_WINDOW, channels
        )
        spectrum = jnp.log1p(masks.magnitude(pieces).mean(1)).reshape(batch, -1)
        spectral = nn.LayerNorm(epsilon=1e-2)(nn.leaky_relu(dense(self.width)(spectrum), 0.2))
        # Divided by the root, the sum has a slope near 1 at any length, as the penalty wants.
        features = jnp.concatenate([local.sum(1) / local.shape[1] ** 0.5, spectral], -1)
        return (features * dense(2 * self.width)(jax.nn.one_hot(label, self.classes))).mean(-1) * 4
