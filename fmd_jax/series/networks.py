"""Denoisers and the decoder. A denoiser maps a noisy series to its velocity, both as series in time."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fmd_jax.arrays import Leaf
from fmd_jax.series.basis import Signal
from fmd_jax.series.diffusion import Level
from fmd_jax.series.states import Windowing
from fmd_jax.spectral import lapped, windows
from fmd_jax.training import parameters
from fmd_jax.training.layers import dense, fourier_features, neighbours, rms_normalise


class Condition(NamedTuple):
    """What a series is generated from, besides noise. A denoiser also gets the `coarse` view of its input.

    `covariates` are normalised, and have one step if they hold for a whole series.
    """

    label: Int[Leaf, " batch"]
    path: Int[Leaf, "batch windows"]
    length: Int[Leaf, " batch"]
    coarse: Float[Leaf, "batch time channel"] | None = None
    covariates: Float[Leaf, "batch #time covariate"] | None = None


class Context(nn.Module):
    """Embeds the condition: a vector for each series, and one for each place at `centres`."""

    width: int
    classes: int
    states: int
    windowing: Windowing
    aligned: bool
    ragged: bool

    @nn.compact
    def __call__(
        self, condition: Condition, centres: np.ndarray, length: int
    ) -> tuple[Float[Array, "batch width"], Float[Array, "batch place width"]]:
        window, hop, _ = self.windowing
        middles = windows.starts(length, window, hop) + min(window, length) / 2
        nearest = np.searchsorted((middles[1:] + middles[:-1]) / 2, centres)
        whole = dense(self.width, name="label")(jax.nn.one_hot(condition.label, self.classes))
        features = [jax.nn.one_hot(condition.path[:, nearest], self.states)]
        if self.ragged:
            remaining = (condition.length[:, None] - centres) / max(length / len(centres), 1)
            progress = jnp.minimum(centres / condition.length[:, None], 1)
            features += [
                fourier_features(progress, 4),
                jnp.tanh(remaining[..., None] / np.array([1.0, 4.0], np.float32)),
            ]
            whole += dense(self.width, name="length", silent=True)(fourier_features(condition.length / length, 2))
        if condition.covariates is not None:
            whole += dense(self.width, name="covariates")(condition.covariates.mean(1))
            features.append(condition.covariates[:, np.minimum(centres.astype(int), condition.covariates.shape[1] - 1)])
        places = dense(self.width, name="place", silent=True)(jnp.concatenate(features, -1))
        if self.aligned:
            places += self.param("position_embedding", parameters.normal(0.2), (len(centres), self.width))
        return whole, places


class PatchDenoiser(nn.Module):
    """The default: half-overlapping patches, mixed by dilated convolutions and a pooled summary.

    Its cost is linear in the length. It sees the whitened series and a coarse view of the live frequencies.
    """

    context: Context
    patch: int
    dilations: tuple[int, ...]

    @nn.compact
    def __call__(self, white: Signal, level: Level, condition: Condition) -> Signal:
        (batch, length, channels), patch, width = white.shape, self.patch, self.context.width
        coarse = jnp.asarray(condition.coarse)
        count = -(-length // patch)
        margins = ((0, 0), (patch // 2, (count + 1) * patch - length - patch // 2), (0, 0))
        stepwise = condition.covariates is not None and condition.covariates.shape[1] > 1
        views = [
            windows.frame(jnp.pad(jnp.asarray(view), margins), 2 * patch, patch).reshape(batch, count, -1)
            for view in (white, coarse, condition.covariates)[: 2 + stepwise]
        ]
        whole, places = self.context(condition, (np.arange(count, dtype=np.float32) + 0.5) * patch, length)
        whole = nn.silu(whole + dense(width, name="level")(fourier_features(level, 8)))
        hidden = dense(width, name="patches")(jnp.concatenate(views, -1)) + whole[:, None] + places
        for i, dilation in enumerate(self.dilations):
            # Aligned data lets each place choose what it tells the summary and what it hears back.
            tell, hear = 1 + 3 * self.param(
                f"place_{i}", parameters.zeros, (2, count if self.context.aligned else 1, width)
            )
            normal = rms_normalise(hidden)
            summary = whole + nn.silu(dense(width, name=f"summary_{i}")((normal * tell).mean(1)))
            gain, shift = jnp.split(dense(2 * width, name=f"film_{i}", silent=True)(summary)[:, None], 2, -1)
            mixed = dense(width, bias=False, name=f"mix_{i}")(neighbours(normal, (-dilation, 0, dilation)))
            hidden += 0.5 * dense(width, bias=False, name=f"merge_{i}")(nn.silu(mixed * (1 + gain) + shift * hear))
        patches = dense(2 * patch * channels, bias=False, name="out", silent=True)(hidden).reshape(
            batch, count, 2 * patch, channels
        )
        joined = windows.overlap_add(patches, (count + 1) * patch, patch, windows.sine_taper(2 * patch), power=2)
        skip_white, skip_coarse = jnp.split(dense(2 * channels, name="skip", silent=True)(whole)[:, None], 2, -1)
        return joined[:, patch // 2 : patch // 2 + length] + skip_white * white + skip_coarse * coarse


class PaperDenoiser(nn.Module):
    """As printed, per window: FFT, a filter chosen by the state, IFFT, + MLP(t), FiLM; then the dilated convolutions.

    The filter has a gain for each bin, since taps across bins are only a gain in time. Class and position join the
    state as conditions, and the windows are blended at every step.
    """

    context: Context
    taps: int = 5
    channels: int = 16

    @nn.compact
    def __call__(self, white: Signal, level: Level, condition: Condition) -> Signal:
        (batch, length, channels), (window, hop, fft) = white.shape, self.context.windowing
        frames = windows.frame(white, window, hop)
        count, window = frames.shape[1:3]
        whole, places = self.context(
            condition, (windows.starts(length, window, hop) + window / 2).astype(np.float32), length
        )
        state = nn.silu(
            whole[:, None]
            + places
            + dense(self.context.width, name="state")(jax.nn.one_hot(condition.path, self.context.states))
        )
        time = nn.silu(dense(self.context.width, name="level")(fourier_features(level, 8)))
        spectrum = jnp.fft.rfft(frames, fft, axis=2)
        taps = dense(self.taps * channels, name="filter", silent=True)(state).reshape(batch, count, 1, -1, channels)
        beside = neighbours(spectrum, range(-(self.taps // 2), self.taps // 2 + 1))
        gains = dense(spectrum[0, 0].size, name="gains", silent=True)(state + time[:, None]).reshape(spectrum.shape)
        filtered = gains * spectrum + (beside.reshape(batch, count, -1, self.taps, channels) * taps).sum(3)
        frames = jnp.fft.irfft(filtered, fft, axis=2)[:, :, :window] + dense(window * channels, name="time")(
            time
        ).reshape(-1, 1, window, channels)
        gain, shift = jnp.split(
            dense(2 * window * channels, name="film", silent=True)(state).reshape(batch, count, window, -1), 2, -1
        )
        blended = windows.overlap_add((1 + gain) * frames + shift, length, hop, windows.sine_taper(window))
        context = dense(self.channels, name="told")(state + time[:, None])
        hidden = dense(self.channels, name="steps")(jnp.concatenate([white, blended], -1))
        hidden += context[:, lapped.tiling(length, window, hop).block]
        for dilation in (1, 2, 4):
            taken = neighbours(nn.leaky_relu(hidden, 0.2), range(-2 * dilation, 2 * dilation + 1, dilation))
            hidden += dense(self.channels, name=f"convolution_{dilation}")(taken)
        return blended + dense(channels, name="out", silent=True)(dense(self.channels, name="projection")(hidden))


class PaperDecoder(nn.Module):
    """Three convolutions (kernel 5; dilations 1, 2, 4) and two projections, added to the denoised latent."""

    width: int = 16

    @nn.compact
    def __call__(self, latent: Signal) -> Signal:
        hidden = latent
        for dilation in (1, 2, 4):
            hidden = nn.leaky_relu(
                dense(self.width)(neighbours(hidden, range(-2 * dilation, 2 * dilation + 1, dilation)))
            )
        return latent + dense(latent.shape[-1], name="out", silent=True)(dense(self.width)(hidden))


def to_json(module: nn.Module) -> dict[str, Any]:
    """A network's class and sizes; of a user's own, only the name of its class."""
    if type(module) not in _NETWORKS.values():
        return {"own": type(module).__name__}
    sizes = {name: getattr(module, name) for name in type(module).__annotations__ if name not in ("name", "parent")}
    return {
        "class": type(module).__name__,
        **{k: to_json(x) if isinstance(x, nn.Module) else x for k, x in sizes.items()},
    }


def from_json(stored: dict[str, Any]) -> nn.Module:
    """The inverse of `to_json`, for the networks of this module."""
    kinds: dict[str, Any] = {"context": from_json, "windowing": Windowing._make, "dilations": tuple}
    sizes = {name: kinds[name](x) if name in kinds else x for name, x in stored.items() if name != "class"}
    return _NETWORKS[stored["class"]](**sizes)


_NETWORKS: dict[str, Any] = {
    network.__name__: network for network in (Context, PatchDenoiser, PaperDenoiser, PaperDecoder)
}
