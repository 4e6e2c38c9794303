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
import scipy.fft
import scipy.linalg
from jaxtyping import Array, Bool, Float, Int

from fmd_jax.arrays import Leaf

# Functions that both the host and the programs need take NumPy and JAX arrays alike.
Signal = Float[Leaf, "batch time channel"]
Latent = Float[Leaf, "batch frequency channel"]

# Up to this length a matrix product is faster than an FFT.
LONGEST_MATRIX = 512
LEAST_POWER = 1e-8
LEAST_CHANNEL_POWER = 1e-6
# In nats a value. Channels that hardly go together are left as they are, with their own piles and spikes.
LEAST_MIXING_GAIN = 0.05


class Basis(NamedTuple):
    """The mean signal, and the variance of each cosine coefficient around it.

    Those are of the components `x @ unmix`, which are uncorrelated in their values and in their steps.
    """

    mean: Float[Leaf, "time channel"]
    power: Float[Leaf, "frequency channel"]
    unmix: Float[Leaf, "channel channel"]
    mix: Float[Leaf, "channel channel"]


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
    if isinstance(x, np.ndarray):
        return scipy.fft.dct(x, norm="ortho", axis=-2)
    if x.shape[-2] > LONGEST_MATRIX:
        return jax.scipy.fft.dct(x, norm="ortho", axis=x.ndim - 2)
    return _along_time(x, _cosines(x.shape[-2]))


def idct(coefficients: Latent) -> Signal:
    """The inverse of `dct`."""
    if isinstance(coefficients, np.ndarray):
        return scipy.fft.idct(coefficients, norm="ortho", axis=-2)
    if coefficients.shape[-2] > LONGEST_MATRIX:
        return jax.scipy.fft.idct(coefficients, norm="ortho", axis=coefficients.ndim - 2)
    return _along_time(coefficients, _cosines(coefficients.shape[-2]).T)


def _mixed(x: Signal, matrix: Float[Leaf, "channel channel"]) -> Signal:
    if len(matrix) == 1:
        return x
    return (
        x @ matrix
        if isinstance(x, np.ndarray) and isinstance(matrix, np.ndarray)
        else jnp.matmul(x, matrix, precision="highest")
    )


def components(basis: Basis, x: Signal) -> Signal:
    """(x - mean) @ unmix."""
    return _mixed(x - basis.mean, basis.unmix)


def encode(basis: Basis, x: Signal) -> Latent:
    """dct(components) / sqrt(power)."""
    return dct(components(basis, x)) * basis.power**-0.5


def decode(basis: Basis, latent: Latent) -> Signal:
    """The inverse of `encode`."""
    return _mixed(idct(latent * basis.power**0.5), basis.mix) + basis.mean


def identity(length: int, channels: int) -> Basis:
    """The paper's latent: the normalised signal itself, only rotated."""
    ones, same = np.ones((length, channels), np.float32), np.eye(channels, dtype=np.float32)
    return Basis(0 * ones, ones, same, same)


def _unmixing(x: Float[np.ndarray, "case time channel"]) -> Float[np.ndarray, "channel channel"]:
    """Whitens centred channels, and then turns them so that their steps are uncorrelated too (Tong et al. 1991)."""
    channels, rows = x.shape[2], x.shape[0] * x.shape[1]
    sides = [side.reshape(-1, channels).astype(float) for side in (x, np.diff(x, axis=1, prepend=x[:, :1]))]
    # Few rows cannot show that a direction is empty.
    floor = max(LEAST_CHANNEL_POWER, (channels / rows) ** 2)
    values, steps = (side.T @ side / rows for side in sides)
    values, steps = (each + floor * np.diag(each.diagonal() + 1e-3) for each in (values, steps))
    gain = max(np.log(each.diagonal()).sum() - np.linalg.slogdet(each)[1] for each in (values, steps)) / 2 / channels
    return scipy.linalg.eigh(steps, values)[1] if gain > LEAST_MIXING_GAIN else np.eye(channels)


def power_of(coefficients: Float[np.ndarray, "case frequency channel"]) -> Float[np.ndarray, "frequency channel"]:
    """The mean square of each coefficient, smoothed over its neighbours."""
    power = (coefficients**2).mean(0)
    if len(power) > 2:  # The level, at frequency 0, is unrelated to its neighbours.
        padded = np.pad(power[1:], ((1, 1), (0, 0)), mode="edge")
        power[1:] = (padded[:-2] + 2 * padded[1:-1] + padded[2:]) / 4
    return np.maximum(power, LEAST_POWER * power.mean(0) + 1e-14)


def fit(x: Float[np.ndarray, "case time channel"], aligned: bool) -> Basis:
    """The mean is kept only for aligned data, and shrunk so that few series do not become their own mean."""
    count, coefficients = len(x), dct(x)
    mean, variance = coefficients.mean(0), coefficients.var(0) / max(count - 1, 1)
    mean = mean * np.maximum(1 - variance / (mean**2 + 1e-20), 0) * aligned
    unmix = _unmixing(x - idct(mean))
    power = power_of(_mixed(coefficients - mean, unmix.astype(np.float32)))
    return Basis(idct(mean), power, unmix.astype(np.float32), np.linalg.inv(unmix).astype(np.float32))


def stretched(spectrum: Float[Leaf, "frequency channel"], length: int) -> Float[np.ndarray, "length channel"]:
    """The same stationary spectrum for series of another length."""
    nearest = np.rint(np.arange(length) * len(spectrum) / length).astype(int)
    return np.asarray(spectrum)[np.minimum(nearest, len(spectrum) - 1)]


def is_aligned(x: Float[np.ndarray, "case time channel"], codes: Int[np.ndarray, " case"]) -> bool:
    """Whether position and class explain clearly more of the values, or of their squares, than chance would.

    The squares are not of values less their series' mean, which in any smooth series are largest at the ends.
    """
    count, classes = len(x), len(np.unique(codes))
    if count < 2 * classes:
        codes, classes = np.zeros_like(codes), 1
    for moment in (x, x**2) if count > 1 else ():
        moment = moment - moment.mean(1, keepdims=True)
        explained = sum((moment[codes == c].sum(0) ** 2).sum() / (codes == c).sum() for c in np.unique(codes))
        if explained / ((moment**2).sum() + 1e-20) > min(2.5 * classes / count, 0.4 + 0.6 * classes / count) + 0.02:
            return True
    return False


def condition(
    guess: Signal, known: Signal, mask: Bool[Array, "batch time channel"], basis: Basis, iterations: int = 16
) -> Signal:
    """The series nearest to `guess`, under the Gaussian of `basis`, that equals `known` on `mask`.

    If `guess` is a draw from that Gaussian, the result is a draw from its conditional.
    """
    # The floor keeps the system within what float32 can solve.
    means = basis.power.mean(0)
    power = jnp.maximum(basis.power, 1e-4 * jnp.maximum(means, 1e-2 * means.max()))
    alone = 1 / _mixed(1 / power, basis.unmix.T**2) if len(means) > 1 else power

    def filtered(x: Array, matrix: Array, gain: Array) -> Array:
        return _mixed(idct(dct(_mixed(x, matrix)) * gain), matrix.T)

    def solve(gap: Array, free: Array) -> Array:
        wholly = free.all(1, keepdims=True)

        def rough_inverse(x: Array) -> Array:
            """The covariance where a whole step is free, and each channel's own given the others elsewhere."""
            together = wholly * filtered(wholly * x, basis.mix.T, power)
            return together + (free & ~wholly) * idct(dct(x * ~wholly) * alone) if len(means) > 1 else together

        change, _ = jax.scipy.sparse.linalg.cg(
            lambda x: free * filtered(x, basis.unmix, 1 / power),
            free * -filtered(gap, basis.unmix, 1 / power),
            M=rough_inverse,
            maxiter=iterations,
            tol=1e-4,
        )
        return gap + jnp.nan_to_num(change)

    return guess + jax.vmap(solve)(jnp.where(mask, known - guess, 0), ~mask)
