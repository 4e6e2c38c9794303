"""The latent space: cosine coefficients of the signal, centred and scaled to unit variance.

In it a network that outputs zero already samples a Gaussian process with the data's spectrum, so the
network learns only what is not Gaussian, and fine texture is as well conditioned as coarse shape.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.fft
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from fmd_jax.arrays import Leaf

Signal = Float[Array, "batch time channel"]
Latent = Float[Array, "batch frequency channel"]

# Up to this length a matrix product is faster than an FFT.
LONGEST_MATRIX = 512
LEAST_POWER = 1e-8


class Basis(NamedTuple):
    """The mean signal, and the variance of each cosine coefficient around it."""

    mean: Float[Leaf, "time channel"]
    power: Float[Leaf, "frequency channel"]


@functools.cache
def _cosines(length: int) -> Float[np.ndarray, "time frequency"]:
    matrix = np.sqrt(2 / length) * np.cos(np.pi * np.outer(np.arange(length) + 0.5, np.arange(length)) / length)
    matrix[:, 0] /= np.sqrt(2)
    return matrix.astype(np.float32)


def _along_time(x: Array, matrix: np.ndarray) -> Array:
    rows = x.mT
    return jnp.matmul(rows.reshape(-1, len(matrix)), matrix, precision="highest").reshape(rows.shape).mT


def dct(x: Signal) -> Latent:
    """The orthonormal DCT-II along time. Unlike the FFT it sees no jump between a series' two ends."""
    if x.shape[-2] > LONGEST_MATRIX:
        return jax.scipy.fft.dct(x, norm="ortho", axis=x.ndim - 2)
    return _along_time(x, _cosines(x.shape[-2]))


def idct(coefficients: Latent) -> Signal:
    """The inverse of `dct`."""
    if coefficients.shape[-2] > LONGEST_MATRIX:
        return jax.scipy.fft.idct(coefficients, norm="ortho", axis=coefficients.ndim - 2)
    return _along_time(coefficients, _cosines(coefficients.shape[-2]).T)


def encode(basis: Basis, x: Signal) -> Latent:
    """dct(x - mean) / sqrt(power)."""
    return dct(x - basis.mean) * jax.lax.rsqrt(basis.power)


def decode(basis: Basis, latent: Latent) -> Signal:
    """The inverse of `encode`."""
    return idct(latent * jnp.sqrt(basis.power)) + basis.mean


def identity(length: int, channels: int) -> Basis:
    """The paper's latent: the normalised signal itself, only rotated."""
    return Basis(jnp.zeros((length, channels)), jnp.ones((length, channels)))


def fit(x: Signal, aligned: bool) -> Basis:
    """The mean is kept only for aligned data, and shrunk so that few series do not become their own mean."""
    count, coefficients = len(x), dct(x)
    mean, variance = coefficients.mean(0), coefficients.var(0) / max(count - 1, 1)
    mean = mean * jnp.maximum(1 - variance / (mean**2 + 1e-20), 0) * aligned
    power = ((coefficients - mean) ** 2).mean(0)
    if len(power) > 2:  # The level, at frequency 0, is unrelated to its neighbours.
        padded = jnp.pad(power[1:], ((1, 1), (0, 0)), mode="edge")
        power = power.at[1:].set((padded[:-2] + 2 * padded[1:-1] + padded[2:]) / 4)
    return Basis(idct(mean), jnp.maximum(power, LEAST_POWER * power.mean(0) + 1e-14))


def stretch(basis: Basis, length: int) -> Basis:
    """The same stationary spectrum for series of another length."""
    old, channels = basis.power.shape
    nearest = np.minimum(np.rint(np.arange(length) * old / length).astype(int), old - 1)
    return Basis(np.zeros((length, channels), np.float32), np.asarray(basis.power)[nearest])


def is_aligned(x: Float[np.ndarray, "case time channel"], codes: Int[np.ndarray, " case"]) -> bool:
    """Whether position and class explain clearly more of the values, or of their squares, than chance would."""
    count, classes = len(x), len(np.unique(codes))
    if count < 2 * classes:
        codes, classes = np.zeros_like(codes), 1
    x = x - x.mean(1, keepdims=True)
    for moment in (x, x**2 - (x**2).mean(1, keepdims=True)) if count > 1 else ():
        explained = sum((moment[codes == c].sum(0) ** 2).sum() / (codes == c).sum() for c in np.unique(codes))
        if explained / ((moment**2).sum() + 1e-20) > min(2.5 * classes / count, 0.4 + 0.6 * classes / count) + 0.02:
            return True
    return False


def condition(
    guess: Signal,
    known: Signal,
    mask: Bool[Array, "batch time channel"],
    power: Float[Array, "frequency channel"],
    iterations: int = 16,
) -> Signal:
    """The series nearest to `guess`, under a Gaussian with spectrum `power`, that equals `known` on `mask`.

    If `guess` is a draw from that Gaussian, the result is a draw from its conditional.
    """
    # The floor keeps the system within what float32 can solve.
    power = jnp.maximum(power / power.mean(0), 1e-4)

    def solve(gap: Array, free: Array) -> Array:
        def filtered(x: Array, gain: Array) -> Array:
            return free * idct(dct(x) * gain)

        change, _ = jax.scipy.sparse.linalg.cg(
            lambda x: filtered(x, 1 / power),
            -filtered(gap, 1 / power),
            M=lambda x: filtered(x, power),
            maxiter=iterations,
            tol=1e-4,
        )
        return gap + jnp.nan_to_num(change)

    return guess + jax.vmap(solve)(jnp.where(mask, known - guess, 0), ~mask)
