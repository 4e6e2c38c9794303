"""Circulant Markov chains, whose spectral envelopes are known in closed form."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from fmd_jax.spectral.envelopes import Scalings

Kind = Literal["ncp", "ssp"]


def ncp(alpha: Float[ArrayLike, "*batch"], states: int) -> Float[Array, "*batch state"]:
    """First row of the noisy cyclic process: advance one state with probability alpha, else stay."""
    advance, moves = jnp.asarray(alpha)[..., None], jnp.arange(states)
    return (moves == 0) * (1 - advance) + (moves == 1) * advance


def ssp(alpha: Float[ArrayLike, "*batch"], states: int) -> Float[Array, "*batch state"]:
    """First row of the symmetric sticky process: stay with probability alpha, else jump uniformly."""
    stay = jnp.asarray(alpha)[..., None]
    return jnp.where(jnp.arange(states) == 0, stay, (1 - stay) / (states - 1))


def first_row(kind: Kind, alpha: Float[ArrayLike, "*batch"], states: int) -> Float[Array, "*batch state"]:
    """`ncp` or `ssp`, by name."""
    return {"ncp": ncp, "ssp": ssp}[kind](alpha, states)


def transition_matrix(row: Float[Array, "*batch state"]) -> Float[Array, "*batch state state"]:
    """P[i, j] = row[(j - i) mod K]."""
    states = np.arange(row.shape[-1])
    return row[..., (states - states[:, None]) % len(states)]


@functools.partial(jax.jit, static_argnames="steps")
def sample(key: PRNGKeyArray, row: Float[Array, "*batch state"], steps: int) -> Int[Array, "*batch time"]:
    """Stationary paths. The moves of a circulant chain are independent, so a path is their running sum."""
    start_key, move_key = jax.random.split(key)
    *batch, states = row.shape
    uniform = jax.random.uniform(move_key, (*batch, steps, 1), row.dtype)
    edges = jnp.cumsum(row, -1)[..., None, :]
    moves = (uniform * edges[..., -1:] >= edges[..., :-1]).sum(-1)
    return (jax.random.randint(start_key, (*batch, 1), 0, states) + jnp.cumsum(moves, -1)) % states


def analytic_envelope(
    row: Float[Array, "*batch state"], frequencies: Float[ArrayLike, " frequency"], scalings: Scalings = "real"
) -> Float[Array, "*batch frequency"]:
    """max over k > 0 of P_k(w) = (1 - |g_k|^2) / |1 - g_k exp(-2 pi i w)|^2, g_k the chain's eigenvalues.

    That is the envelope over complex scalings. Over real ones P_k(w) is first averaged with P_k(-w).
    """
    eigenvalues = jnp.fft.fft(row)[..., 1:, None].conj()
    turn = jnp.exp(-2j * jnp.pi * jnp.asarray(frequencies))

    def squared(z: Array) -> Array:
        return z.real**2 + z.imag**2

    def poisson_kernel(phase: Array) -> Array:
        return (1 - squared(eigenvalues)) / jnp.maximum(squared(1 - eigenvalues * phase), 1e-12)

    if scalings == "complex":
        return poisson_kernel(turn).max(-2)
    return (poisson_kernel(turn) + poisson_kernel(turn.conj())).max(-2) / 2


@functools.partial(jax.jit, static_argnames=("kind", "parents", "steps", "states"))
def benchmark_database(
    key: PRNGKeyArray, kind: Kind, parents: int, steps: int, states: int
) -> tuple[Float[Array, " parent"], Int[Array, "parent time"]]:
    """The paper's hierarchical benchmark: a uniform alpha for each parent, and a path of its chain."""
    alpha_key, path_key = jax.random.split(key)
    alpha = jax.random.uniform(alpha_key, (parents,), minval=0.5 if kind == "ncp" else 1 / states)
    return alpha, sample(path_key, first_row(kind, alpha, states), steps)
