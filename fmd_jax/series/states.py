"""The paper's states: k-means on log spectra of windows, masks that colour the noise, and chains over them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fmd_jax.arrays import Leaf
from fmd_jax.spectral import masks, windows
from fmd_jax.training import devices

KMEANS_ITERATIONS = 100
MASK_FLOOR = 0.001
MOST_CLUSTERED_VALUES = 500_000
MOST_POSITIONED_CHAINS = 50_000
Membership = Float[Array, "batch windows state"]


class Windowing(NamedTuple):
    """Window length, hop and FFT size."""

    window: int
    hop: int
    fft: int

    def count(self, length: int) -> int:
        """Windows in a series of `length` steps."""
        return len(windows.starts(length, self.window, self.hop))


class Chain(NamedTuple):
    """The next state depends on the class and the present state, and on either the position or the past.

    The past is the state `before` the present one and the present one's `age`, which gives states their durations.
    An axis that is not used has size 1. `pooled` is the paper's P-hat, over all classes and contexts.
    """

    first: Float[Leaf, "classes state"]
    moves: Float[Leaf, "classes position before age state state"]
    pooled: Float[Leaf, "state state"]


class States(NamedTuple):
    """Each state's mean log spectrum and its mask. `regimes.Regimes` has the same methods."""

    centres: Float[Leaf, "state feature"]
    masks: Float[Leaf, "state bin channel"]
    chain: Chain

    def membership(self, x: Float[Array, "batch time channel"], windowing: Windowing) -> Membership:
        """Of each window in each state, with a gradient."""
        return soft_assign(x, self.centres, windowing)

    def paths(self, x: Float[np.ndarray, "case time channel"], windowing: Windowing, *_: Any) -> np.ndarray:
        """The nearest centre to each window."""
        return np.asarray(_soft_assign(x, self.centres, windowing)).argmax(-1).astype(np.int32)

    def coloured(self, white: Array, path: Int[Array, "batch windows"], windowing: Windowing) -> Array:
        """Noise whose local spectrum follows the masks of the states on `path`."""
        return masks.colour(white, jnp.asarray(self.masks)[path], windowing.window, windowing.hop)

    def scaled(self, coefficients: Leaf, path: Int[Leaf, "batch windows"], windowing: Windowing, _: float) -> Leaf:
        """These masks leave the signal alone."""
        return coefficients

    def power(self, windowing: Windowing) -> Float[np.ndarray, "state bin channel"]:
        """Each state's spectrum, from frequency 0 to 1/2."""
        return np.exp(2 * np.asarray(self.centres)).reshape(self.masks.shape)

    def stretched(self, length: int) -> "States":
        """They serve any length."""
        return self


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


def transition_matrix(membership: Float[Leaf, "batch windows state"]) -> Float[Leaf, "state state"]:
    """P[i, j] = Pr(next is j | now is i) from hard or soft memberships; an unvisited state's row is uniform."""
    now, following = (side.reshape(-1, membership.shape[2]) for side in (membership[:, :-1], membership[:, 1:]))
    counts = now.T @ following + 1e-2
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
    counted = shares(jnp.zeros((classes, positions, count, count)).at[places].add(1), occupancy[:, None, None])
    states = States(
        centres=centres,
        masks=masks.state_masks(magnitudes.reshape(-1, *magnitudes.shape[2:]), paths.ravel(), count, MASK_FLOOR),
        chain=Chain(
            shares(jnp.zeros((classes, count)).at[labels, paths[:, 0]].add(1), occupancy),
            counted[:, :, None, None],
            transition_matrix(jax.nn.one_hot(paths, count)),
        ),
    )
    return states, paths


def sample_paths(
    states: Any, labels: Int[Array, " batch"], uniform: Float[Array, "batch windows"]
) -> Int[Array, "batch windows"]:
    """A path from each label's chain in `states`, by inverting its cumulative probabilities at `uniform`."""
    chain: Chain = states.chain
    moves, (_, positions, befores, ages, *_) = jnp.asarray(chain.moves), chain.moves.shape

    def pick(shares: Array, draw: Array) -> Array:
        return (draw[:, None] >= shares @ np.triu(np.ones(shares.shape[1:] * 2, np.float32))[:, :-1]).sum(1)

    def move(past: tuple[Array, Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple[Array, Array, Array], Array]:
        (before, age, now), (position, draw) = past, inputs
        following = pick(moves[labels, position % positions, before % befores, jnp.minimum(age, ages - 1), now], draw)
        stays = following == now
        return (jnp.where(stays, before, now), (age + 1) * stays, following), following

    start = pick(jnp.asarray(chain.first)[labels], uniform[:, 0])
    _, rest = jax.lax.scan(move, (start, 0 * start, start), (jnp.arange(uniform.shape[1] - 1), uniform.T[1:]))
    return jnp.concatenate([start[None], rest]).T
