"""Periodograms, smoothing and tapers. White noise of variance 1 has density 1."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Complex, Float, Inexact

Weights = Float[ArrayLike, " width"]
Mask = Bool[ArrayLike, "*batch time"]


def frequencies(length: int) -> Float[np.ndarray, " frequency"]:
    """j / length for j = 0 .. length // 2, in cycles per step."""
    return np.fft.rfftfreq(length)


def daniell(half_width: int) -> Float[np.ndarray, " width"]:
    """Equal weights on 2 half_width + 1 bins."""
    return np.full(2 * half_width + 1, 1 / (2 * half_width + 1))


def modified_daniell(*half_widths: int) -> Float[np.ndarray, " width"]:
    """Daniell weights with halved ends, convolved. R's `spans=c(7, 7)` is `modified_daniell(3, 3)`."""
    kernels = [np.convolve([0.5, 0.5], np.full(2 * m, 1 / (2 * m))) for m in half_widths if m]
    return functools.reduce(np.convolve, kernels, np.ones(1))


def as_weights(smoothing: Weights | None) -> Float[Array, " width"]:
    """Smoothing weights as an array, checked as far as tracing allows."""
    smoothing = np.ones(1) if smoothing is None else smoothing
    weights = jnp.asarray(smoothing)
    if weights.ndim != 1 or len(weights) % 2 == 0:
        raise ValueError(f"smoothing must be a list of weights of odd length, not of shape {weights.shape}")
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(smoothing)):
        known = np.asarray(smoothing)
        if known.min() < 0 or abs(known.sum() - 1) > 1e-3:
            raise ValueError(f"smoothing weights must be non-negative and sum to 1; these sum to {known.sum():g}")
    return weights


def split_cosine_bell(mask: Bool[Array, "*batch time"], proportion: float) -> Float[Array, "*batch time"]:
    """A taper over `proportion` of each end of the valid steps, as R's `spec.taper`; 0 elsewhere."""
    place, count = jnp.cumsum(mask, -1) - 0.5, mask.sum(-1, keepdims=True)
    edge = jnp.maximum(jnp.floor(count * proportion), 0.5)
    return mask * jnp.sin(jnp.pi / 2 * jnp.clip(jnp.minimum(place, count - place) / edge, 0, 1)) ** 2


def centred(
    y: Float[ArrayLike, "*batch time column"], mask: Mask | None
) -> tuple[Float[Array, "*batch column time"], Bool[Array, "*batch time"]]:
    """Columns with time last, mean zero and zeros at masked steps, whatever those held; and the mask."""
    y = jnp.asarray(y)
    if y.ndim < 2:
        raise ValueError(f"expected shape (..., time, columns), not {y.shape}; one-hot encode labels, or use analyse")
    y = y.astype(jnp.result_type(y.dtype, jnp.float32)).mT
    mask = jnp.ones(y.shape[-1], bool) if mask is None else jnp.asarray(mask, bool)
    valid = mask[..., None, :]
    # Measuring from the maximum makes a constant column exactly zero.
    top = jax.lax.stop_gradient(jnp.where(valid, y, jnp.finfo(y.dtype).min).max(-1, keepdims=True))
    y = jnp.where(valid, y - top, 0)
    return jnp.where(valid, y - y.sum(-1, keepdims=True) / jnp.maximum(valid.sum(-1, keepdims=True), 1), 0), mask


def transform(
    columns: Float[Array, "*batch column time"], mask: Bool[Array, "*batch time"], taper: float
) -> Complex[Array, "*batch column frequency"]:
    """The DFT d(j) of tapered columns, scaled so that |d|^2 is the periodogram."""
    bell = (split_cosine_bell(mask, taper) if taper else mask).astype(columns.dtype)[..., None, :]
    return jnp.fft.rfft(columns * bell * jax.lax.rsqrt(jnp.maximum((bell**2).sum(-1, keepdims=True), 1e-12)))


def factors(
    d: Complex[Array, "*batch frequency"], length: int, reach: int, real: bool
) -> Inexact[Array, "2 *batch frequency+2*reach"]:
    """Vectors a, b with I(j) = a a^H + b b^H (its real part if `real`), for `reach` more bins on each side.

    Bins wrap around the circle. Bin 0, emptied by centring, becomes the mean of bins 1 and -1.
    """
    bins = np.arange(-reach, length // 2 + 1 + reach) % length
    source = np.clip(np.minimum(bins, length - bins), min(1, length // 2), None)
    if length >= 4:
        wrapped = jnp.concatenate([d[..., source[: reach + 1]], d[..., 1:], d[..., source[len(source) - reach :]]], -1)
    else:
        wrapped = d[..., source]
    if real:
        return jnp.stack([wrapped.real, wrapped.imag])
    wrapped = jnp.where(2 * bins > length, wrapped.conj(), wrapped)
    return jnp.stack([jnp.where(bins == 0, wrapped.real, wrapped), jnp.where(bins == 0, wrapped.imag, 0)])


def smooth(
    values: Inexact[Array, "*batch padded"], weights: Float[Array, " width"]
) -> Inexact[Array, "*batch frequency"]:
    """Weighted moving average along the last axis, which shrinks by width - 1."""
    weights, count = weights.astype(values.real.dtype), values.shape[-1] - len(weights) + 1

    def add(i: Array, total: Array) -> Array:
        return total + weights[i] * jax.lax.dynamic_slice_in_dim(values, i, count, -1)

    return jax.lax.fori_loop(0, len(weights), add, jnp.zeros_like(values[..., :count]), unroll=16)


def spectral_matrices(
    pair: Inexact[Array, "2 column *batch padded"], weights: Float[Array, " width"]
) -> Inexact[Array, "column column *batch frequency"]:
    """The smoothed periodogram matrices of `factors`, matrix axes first."""
    return smooth(pair[0][:, None] * pair[0].conj() + pair[1][:, None] * pair[1].conj(), weights)


def periodogram(
    y: Float[ArrayLike, "*batch time column"],
    smoothing: Weights | None = None,
    mask: Mask | None = None,
    taper: float = 0.0,
) -> Float[Array, "*batch frequency column"]:
    """I(j) = |sum_t (y_t - mean) exp(-2 pi i j t / time)|^2 / valid steps for each column, smoothed."""
    weights, (columns, valid) = as_weights(smoothing), centred(y, mask)
    pair = factors(transform(columns, valid, taper), columns.shape[-1], len(weights) // 2, real=True)
    return smooth((pair**2).sum(0), weights).mT


def cross_spectrum(
    y: Float[ArrayLike, "*batch time column"],
    smoothing: Weights | None = None,
    mask: Mask | None = None,
    taper: float = 0.0,
) -> Complex[Array, "*batch frequency column column"]:
    """The Hermitian matrices d(j) d(j)^H, smoothed; their diagonals are the `periodogram`."""
    weights, (columns, valid) = as_weights(smoothing), centred(y, mask)
    d = jnp.moveaxis(transform(columns, valid, taper), -2, 0)
    matrices = spectral_matrices(factors(d, columns.shape[-1], len(weights) // 2, real=False), weights)
    return jnp.moveaxis(matrices, (0, 1), (-2, -1))


def normalised_density(
    y: Float[ArrayLike, "*batch time column"],
    smoothing: Weights | None = None,
    mask: Mask | None = None,
    taper: float = 0.0,
) -> Float[Array, "*batch frequency column"]:
    """The periodogram scaled to integrate to 1 over [-1/2, 1/2]; flat for a constant column."""
    power = periodogram(y, smoothing, mask, taper)
    total = integrate(power.mT)[..., None, :]
    return jnp.where(total > 0, power / jnp.where(total > 0, total, 1), 1)


def bin_widths(count: int) -> Float[np.ndarray, " frequency"]:
    """The share of [-1/2, 1/2] that each of `count` bins from 0 to 1/2 stands for (trapezoid rule)."""
    widths = np.ones(count)
    widths[[0, -1]] = 0.5
    return widths / widths.sum()


def integrate(values: Float[Array, "*batch frequency"]) -> Float[Array, "*batch"]:
    """The integral over [-1/2, 1/2] of an even function given on [0, 1/2]."""
    return (values * bin_widths(values.shape[-1]).astype(values.dtype)).sum(-1)
