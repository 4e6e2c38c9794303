"""Spectral features of windows, the masks of FMD-GAN's states, and noise coloured by them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fmd_jax.spectral import windows


def magnitude(x: Float[Array, "*batch time channel"], size: int | None = None) -> Float[Array, "*batch bin channel"]:
    """|FFT| / sqrt(time), zero-padded to `size` points, with a finite gradient at zero."""
    spectrum = jnp.fft.rfft(x, size, axis=-2)
    return jnp.sqrt((spectrum.real**2 + spectrum.imag**2) / x.shape[-2] + 1e-12)


def window_magnitudes(
    x: Float[Array, "*batch time channel"], window: int, hop: int, size: int
) -> Float[Array, "*batch windows bin channel"]:
    """Magnitude spectra of the windows, each first scaled to mean 0 and variance 1."""
    frames = windows.frame(x, window, hop)
    frames = frames - frames.mean(-2, keepdims=True)
    return magnitude(frames * jax.lax.rsqrt((frames**2).mean(-2, keepdims=True) + 1e-6), size)


def log_features(magnitudes: Float[Array, "*batch bin channel"]) -> Float[Array, "*batch feature"]:
    """The log spectra that states are clustered on; the offset tames the empty bin at frequency 0."""
    return jnp.log(magnitudes + 1e-2).reshape(*magnitudes.shape[:-2], -1)


def state_masks(
    magnitudes: Float[Array, "windows bin channel"], states: Int[Array, " windows"], count: int, floor: float
) -> Float[Array, "state bin channel"]:
    """Each state's mean spectrum, min-max scaled to [floor, 1] over bins, then to unit mean.

    The paper has no floor, which leaves one bin without noise, and no final scaling.
    """
    total = jnp.einsum("ws,wbc->sbc", jax.nn.one_hot(states, count), magnitudes)
    low, high = total.min(1, keepdims=True), total.max(1, keepdims=True)
    masks = floor + (1 - floor) * (total - low) / jnp.maximum(high - low, 1e-12)
    return masks / masks.mean(1, keepdims=True)


def colour(
    white: Float[Array, "*batch time channel"], masks: Float[Array, "*batch windows bin channel"], window: int, hop: int
) -> Float[Array, "*batch time channel"]:
    """Filter one white field so that around window n its spectrum is proportional to masks[n].

    `masks` may have any number of bins; they are read at the window's own frequencies.
    """
    frames = windows.frame(white, window, hop)
    window = frames.shape[-2]
    spectrum = jnp.fft.rfft(frames, axis=-2) * jnp.sqrt(at_window_bins(masks, window))
    return windows.overlap_add(jnp.fft.irfft(spectrum, window, -2), white.shape[-2], hop, windows.sine_taper(window))


def at_window_bins(masks: Float[Array, "*batch bin channel"], window: int) -> Float[Array, "*batch window_bin channel"]:
    """The bins of `masks` nearest to the frequencies j / window."""
    last = masks.shape[-2] - 1
    if last == window // 2:
        return masks
    return masks[..., [round(2 * last * j / window) for j in range(window // 2 + 1)], :]
