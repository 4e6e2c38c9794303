"""Latent states of windows: k-means on log spectra, their masks, and Markov chains over them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fmd_jax.arrays import Leaf
from fmd_jax.spectral import masks, windows
from fmd_jax.training import devices

KMEANS_ITERATIONS = 100
MASK_FLOOR = 0.05
MOST_CLUSTERED_VALUES = 500_000
MOST_POSITIONED_CHAINS = 50_000


class Windowing(NamedTuple):
    """Window length, hop and FFT size."""

    window: int
    hop: int
    fft: int

    def count(self, length: int) -> int:
        """Windows in a series of `length` steps."""
        return len(windows.starts(length, self.window, self.hop))


class States(NamedTuple):
    """`chain` has one position if the data is not aligned; `pooled` is the paper's P-hat."""

    centres: Float[Leaf, "state feature"]
    masks: Float[Leaf, "state bin channel"]
    first: Float[Leaf, "classes state"]
    chain: Float[Leaf, "classes position state state"]
    pooled: Float[Leaf, "state state"]


def _distances(
    features: Float[Array, "*batch feature"], centres: Float[Array, "state feature"]
) -> Float[Array, "*batch state"]:
    return (features**2).sum(-1, keepdims=True) - 2 * features @ centres.T + (centres**2).sum(-1)


def kmeans(
    key: PRNGKeyArray, features: Float[Array, "point feature"], count: int, pca: int = 0
) -> Float[Array, "state feature"]:
    """Lloyd's iterations from a k-means++ start, optionally within the top `pca` principal components."""
    if 0 < pca < min(features.shape):
        mean = features.mean(0)
        axes = jax.lax.stop_gradient(jnp.linalg.svd(features - mean, full_matrices=False)[2][:pca])
        return kmeans(key, (features - mean) @ axes.T, count) @ axes + mean

    def seed(nearest: Array, gumbel: Array) -> tuple[Array, Array]:
        centre = features[jnp.argmax(jnp.log(nearest + 1e-12) + gumbel)]
        return jnp.minimum(nearest, ((features - centre) ** 2).sum(1)), centre

    def improve(_: int, centres: Array) -> Array:
        members = jax.nn.one_hot(_distances(features, centres).argmin(1), count)
        sizes = members.sum(0)[:, None]
        return jnp.where(sizes > 0, members.T @ features / jnp.maximum(sizes, 1), centres)

    _, start = jax.lax.scan(seed, jnp.full(len(features), 1e30), jax.random.gumbel(key, (count, len(features))))
    return jax.lax.fori_loop(0, KMEANS_ITERATIONS, improve, start)


def soft_assign(
    x: Float[Array, "batch time channel"], centres: Float[Array, "state feature"], windowing: Windowing
) -> Float[Array, "batch windows state"]:
    """Differentiable membership of each window in each state; its argmax is the k-means state."""
    features = masks.log_features(masks.window_magnitudes(x, *windowing))
    return jax.nn.softmax(-10 * _distances(features, centres) / centres.shape[1])


_soft_assign = devices.program("windowing")(soft_assign)


def paths_of(
    x: Float[np.ndarray, "case time channel"], states: States, windowing: Windowing
) -> Int[np.ndarray, "case windows"]:
    """The state of each window of normalised series."""
    return np.asarray(_soft_assign(x, states.centres, windowing)).argmax(-1).astype(np.int32)


def transition_matrix(membership: Float[Array, "batch windows state"]) -> Float[Array, "state state"]:
    """P[i, j] = Pr(next is j | now is i) from hard or soft memberships; an unvisited state's row is uniform."""
    counts = jnp.einsum("bni,bnj->ij", membership[:, :-1], membership[:, 1:]) + 1e-2
    return counts / counts.sum(1, keepdims=True)


def fit(
    key: PRNGKeyArray,
    x: Float[Array, "case time channel"],
    labels: Int[Array, " case"],
    classes: int,
    windowing: Windowing,
    count: int,
    pca: int,
    aligned: bool,
) -> tuple[States, Int[Array, "case windows"]]:
    """The states of `x`, numbered in order of their majority class, and each series' path through them."""
    magnitudes = masks.window_magnitudes(x, *windowing)
    features = masks.log_features(magnitudes)
    # An odd stride does not keep landing on the same position.
    some = features.reshape(-1, features.shape[-1])[
        :: features.size // max(MOST_CLUSTERED_VALUES, 500 * features.shape[-1]) | 1
    ]
    centres = kmeans(key, some, count, pca)
    paths = _distances(features, centres).argmin(-1)
    visits = jnp.zeros((classes, count)).at[labels[:, None], paths].add(1)
    order = jnp.argsort(visits.argmax(0))
    centres, visits, paths = centres[order], visits[:, order], jnp.argsort(order)[paths]

    def shares(counts: Array, prior: Array) -> Array:
        counts = counts + 1e-3 * prior
        return counts / counts.sum(-1, keepdims=True)

    moves = paths.shape[1] - 1
    positions = max(moves, 1) if aligned and classes * moves <= MOST_POSITIONED_CHAINS else 1
    places = (labels[:, None], jnp.arange(moves) % positions, paths[:, :-1], paths[:, 1:])
    occupancy = visits / jnp.maximum(visits.sum(1, keepdims=True), 1) + 1e-9
    states = States(
        centres=centres,
        masks=masks.state_masks(magnitudes.reshape(-1, *magnitudes.shape[2:]), paths.ravel(), count, MASK_FLOOR),
        first=shares(jnp.zeros((classes, count)).at[labels, paths[:, 0]].add(1), occupancy),
        chain=shares(jnp.zeros((classes, positions, count, count)).at[places].add(1), occupancy[:, None, None]),
        pooled=transition_matrix(jax.nn.one_hot(paths, count)),
    )
    return states, paths


def sample_paths(
    states: States, labels: Int[Array, " batch"], uniform: Float[Array, "batch windows"]
) -> Int[Array, "batch windows"]:
    """A path from each label's chain, by inverting its cumulative probabilities at `uniform`."""
    first, chain = jnp.cumsum(states.first, -1), jnp.cumsum(states.chain, -1)

    def pick(cumulative: Array, draw: Array) -> Array:
        return (draw[:, None] >= cumulative[:, :-1]).sum(1)

    def move(now: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        following = pick(chain[labels, inputs[0] % chain.shape[1], now], inputs[1])
        return following, following

    start = pick(first[labels], uniform[:, 0])
    _, rest = jax.lax.scan(move, start, (jnp.arange(uniform.shape[1] - 1), uniform.T[1:]))
    return jnp.concatenate([start[None], rest]).T
