"""Distances between spectra. Compare estimates of equal length and smoothing: they share their bias."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from fmd_jax.spectral.density import bin_widths, integrate


def sdd(
    real: Float[Array, "*batch real_parent frequency"],
    generated: Float[Array, "*batch new_parent frequency"],
    kind: Literal["kl", "wasserstein"] = "kl",
) -> Float[Array, "*batch"]:
    """Spectral density divergence between the means of normalised densities, as laws of |frequency|."""
    count = real.shape[-1]
    p, q = ((side.mean(-2) + 1e-12) * bin_widths(count) for side in (real, generated))
    p, q = p / p.sum(-1, keepdims=True), q / q.sum(-1, keepdims=True)
    if kind == "kl":
        return (p * (jnp.log(p) - jnp.log(q))).sum(-1)
    if kind == "wasserstein":
        return jnp.abs(jnp.cumsum(p - q, -1)).sum(-1) / (2 * max(count - 1, 1))
    raise ValueError(f"kind must be 'kl' or 'wasserstein', not {kind!r}")


def envelope_distance(
    a: Float[Array, "*batch frequency"], b: Float[Array, "*batch frequency"], categories: int | Array
) -> Float[Array, "*batch"]:
    """The L2 distance over [-1/2, 1/2], divided by K - 1."""
    return jnp.sqrt(integrate((a - b) ** 2) + 1e-24) / jnp.maximum(categories - 1, 1)


def sed(
    real: Float[Array, "*batch real_parent frequency"],
    generated: Float[Array, "*batch new_parent frequency"],
    categories: int | Array,
) -> Float[Array, "*batch"]:
    """Spectral envelope divergence: the distance between mean envelopes. Blind to shuffled parents."""
    return envelope_distance(real.mean(-2), generated.mean(-2), categories)


def per_parent_error(
    real: Float[Array, "*batch parent frequency"],
    generated: Float[Array, "*batch parent frequency"],
    categories: int | Array,
) -> Float[Array, "*batch"]:
    """The mean distance between envelopes paired by parent, which does see shuffled parents."""
    return envelope_distance(real, generated, categories).mean(-1)
