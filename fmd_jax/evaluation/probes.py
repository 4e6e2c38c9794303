"""The two networks that metrics look through: a 1D CNN classifier for CCA and an LSTM encoder for FID.

Both are fitted with a fixed seed to real training data alone, so they are the same for every method compared.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fmd_jax.training import devices, loop, parameters, updates
from fmd_jax.training.layers import dense, neighbours, rms_normalise, strided
from fmd_jax.training.parameters import Params

Signals = Float[np.ndarray, "case time channel"]
Examples = tuple[Float[Array, "batch time channel"], Int[Array, " batch"]]

STEPS = 1000
POOL_VALUES = 2_000_000
WIDTH = 32


class Classifier(nn.Module):
    """Four convolutions over a series and its differences, pooled by mean and maximum."""

    classes: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time channel"], label: Int[Array, " batch"]
    ) -> tuple[Int[Array, " batch"], Float[Array, ""]]:
        """The predicted classes, and the loss."""
        change = x - jnp.concatenate([x[:, :1], x[:, :-1]], 1)
        change *= jax.lax.rsqrt((change**2).mean((1, 2), keepdims=True) + 1e-6)
        hidden = dense(WIDTH)(strided(jnp.concatenate([x, change], -1), -(-x.shape[1] // 64)))
        hidden = nn.relu(hidden + self.param("position", parameters.zeros, hidden.shape[1:]))
        for _ in range(2):
            hidden = nn.relu(rms_normalise(dense(2 * WIDTH)(strided(hidden, 2))))
        hidden = nn.relu(dense(2 * WIDTH)(neighbours(hidden, (-2, 0, 2))))
        logits = dense(self.classes, name="out", silent=True)(jnp.concatenate([hidden.mean(1), hidden.max(1)], -1))
        return logits.argmax(-1), optax.softmax_cross_entropy(logits, jax.nn.one_hot(label, self.classes)).mean()


class Encoder(nn.Module):
    """An LSTM over at most 16 patches, trained to predict the next one; the embedding is its mean state."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time channel"], label: Int[Array, " batch"]
    ) -> tuple[Float[Array, "batch width"], Float[Array, ""]]:
        """The embeddings, and the loss."""
        both = strided(x, -(-x.shape[1] // 16))
        patch, following = jnp.split(both, 2, -1)
        start = {
            "kernel_init": parameters.normal(),
            "recurrent_kernel_init": parameters.normal(),
            "bias_init": parameters.zeros,
        }
        cell, blank = nn.OptimizedLSTMCell(WIDTH, **start), jnp.zeros((len(x), WIDTH))  # type: ignore[arg-type]
        if self.is_initializing():
            cell((blank, blank), patch[:, 0])  # Outside the loop, its parameters are drawn on the host.
        states = jnp.asarray(nn.RNN(cell)(patch, initial_carry=(blank, blank)))
        return states.mean(1), ((dense(following.shape[-1])(states) - following) ** 2).mean()


def _draw(key: PRNGKeyArray, data: Examples, size: int) -> Examples:
    chosen = (jax.random.uniform(key, (size,)) * (len(data[1]) - 1e-2)).astype(int)
    return data[0][chosen], data[1][chosen]


@functools.cache
def _phase(network: nn.Module, batch: int) -> loop.Phase:
    def losses(data: Examples, params: Params, batch: Examples) -> updates.Losses:
        return {"probe": network.apply({"params": params}, *batch)[1]}  # type: ignore[dict-item]

    return loop.Phase("probe", _draw, losses, updates.adam(), 1, batch)


@devices.program("network")
def _read(network: nn.Module, params: Params, x: Array) -> Any:
    return network.apply({"params": params}, x, jnp.zeros(len(x), int))[0]


def fit(network: nn.Module, x: Signals, codes: Int[np.ndarray, " case"]) -> Callable[[Signals], np.ndarray]:
    """Fit a `Classifier` or an `Encoder` to normalised series, and return its reading of others.

    Any set is repeated or cut to one size, so that all share a program.
    """
    rng = np.random.default_rng(0)
    pool = np.resize(rng.permutation(len(x)), int(np.clip(POOL_VALUES // x[0].size, 64, 4096)))
    data, phase = (x[pool], codes[pool].astype(np.int32)), _phase(network, int(np.clip(50_000 // x[0].size, 4, 32)))
    start, rates = parameters.initial(rng, network, x[:1], codes[:1]), updates.Rates(4e-3, 0.0, {}, STEPS, 30, 0.02)
    params, _ = loop.train((phase,), start, {}, data, rates, seed=0, over=jax.local_devices()[:1], label="")
    size = int(np.clip(100_000 // x[0].size, 1, 256))
    return lambda others: devices.map_chunks(
        lambda _, chunk: _read(network, params, chunk), np.random.default_rng(0), (others,), size
    )


def frechet_distance(a: Float[np.ndarray, "a width"], b: Float[np.ndarray, "b width"]) -> float:
    """|mean_a - mean_b|^2 + tr(A + B - 2 (A B)^(1/2)), for the covariances A and B; NaN for a single point."""
    if min(len(a), len(b)) < 2:
        return float("nan")
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    shared = np.sqrt(np.linalg.eigvals(cov_a @ cov_b).real.clip(0)).sum()
    return max(float(((a.mean(0) - b.mean(0)) ** 2).sum() + cov_a.trace() + cov_b.trace() - 2 * shared), 0.0)
