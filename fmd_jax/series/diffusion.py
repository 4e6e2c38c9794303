"""Forward and reverse diffusion of latents, with an angle for each frequency.

    u = cos(a) u_0 + sin(a) noise,    v = cos(a) noise - sin(a) u_0,    tan(a_f) = tan(base angle) / gain_f

The level runs from 0 (clean) to 1 (pure noise). Strong frequencies have large gains and drown last, so
sampling goes from coarse to fine. With all gains 1 this is the paper's variance-preserving process.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fmd_jax.arrays import Leaf
from fmd_jax.series.basis import Latent
from fmd_jax.training.layers import computed_once

Level = Float[Array, " batch"]
Denoiser = Callable[[Latent, Level], Latent]

LEVELS = 50


class Schedule(NamedTuple):
    """The base angle at levels 0, 1/50, .. 1, and each frequency's gain."""

    angles: Float[Leaf, " level"]
    gain: Float[Leaf, "frequency channel"]


class Masked(NamedTuple):
    """A denoiser of latents that have their masks divided out, and the function that puts those back."""

    velocity: Denoiser
    finish: Callable[[Latent], Latent]

    def __call__(self, noisy: Latent, level: Level) -> Latent:
        return self.velocity(noisy, level)


def linear_schedule(length: int, channels: int) -> Schedule:
    """DDPM's linear betas for the paper's 50 steps, which leave 78% of the signal at level 1/2; then on to none."""
    published = np.sqrt(np.cumprod(np.append(1, 1 - np.linspace(1e-4, 0.02, LEVELS))))[::2]
    further = np.linspace(np.arccos(published[-1]), np.pi / 2, LEVELS // 2 + 1)[1:]
    angles = np.append(np.arccos(published), further)
    return Schedule(angles.astype(np.float32), np.ones((length, channels), np.float32))


def _gain(power: np.ndarray, exponent: float) -> np.ndarray:
    """Against each channel's geometric mean, which one strong frequency does not decide."""
    return np.exp((np.log(power) - np.log(power).mean(0)) * exponent / 2)


def spectral_schedule(power: Float[Leaf, "frequency channel"], exponent: float) -> Schedule:
    """Gains power^(exponent / 2), with levels that advance the power-weighted mean angle evenly."""
    gain = _gain(np.asarray(power), exponent)
    some = np.quantile(gain, np.linspace(0, 1, min(gain.size, 2000)))
    weights = some ** (0.8 / exponent)
    angles = np.arctan(np.concatenate([[0], np.geomspace(1e-4, 1e6, 400), [1e12]]))
    levels = np.arctan2(np.sin(angles)[:, None], np.cos(angles)[:, None] * some) @ weights / weights.sum() / (np.pi / 2)
    return Schedule(
        np.interp(np.linspace(0, 1, LEVELS + 1), levels, angles).astype(np.float32), gain.astype(np.float32)
    )


class Mixing(NamedTuple):
    """cos(a), sin(a), and the emphasis: cos(a) rescaled to mean square 1, which shows the live frequencies."""

    cos: Latent
    sin: Latent
    emphasis: Latent


def mixing(schedule: Schedule, level: Level) -> Mixing:
    """How much signal and noise each frequency has at `level`."""
    # Linear interpolation, without the search that `jnp.interp` would compile.
    distance = jnp.abs(jnp.clip(level, 0, 1)[:, None] * LEVELS - np.arange(LEVELS + 1, dtype=np.float32))
    angle = (jnp.maximum(1 - distance, 0) * schedule.angles).sum(1)[:, None, None]
    signal, noise = computed_once((jnp.cos(angle), jnp.sin(angle)))
    scale = jax.lax.rsqrt((schedule.gain * signal) ** 2 + noise**2)
    emphasis = schedule.gain * scale
    return Mixing(signal * emphasis, noise * scale, emphasis * jax.lax.rsqrt((emphasis**2).mean(1, keepdims=True)))


def forward(schedule: Schedule, clean: Latent, noise: Latent, level: Level) -> tuple[Latent, Latent]:
    """The noisy latent u at `level` and the velocity v: all steps up to there, in closed form."""
    cos, sin, _ = mixing(schedule, level)
    return cos * clean + sin * noise, cos * noise - sin * clean


def estimate_clean(schedule: Schedule, noisy: Latent, velocity: Latent, level: Level) -> Latent:
    """u_0 = cos(a) u - sin(a) v."""
    cos, sin, _ = mixing(schedule, level)
    return cos * noisy - sin * velocity


def forward_trajectory(
    schedule: Schedule, clean: Latent, noises: Float[Array, "step batch frequency channel"]
) -> Float[Array, "step batch frequency channel"]:
    """The paper's chain z' = sqrt(alpha) z + sqrt(1 - alpha) noise, over evenly spaced levels up to 1."""
    cos = mixing(schedule, jnp.linspace(0, 1, len(noises) + 1)).cos

    def step(latent: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        latent = inputs[0] * latent + jnp.sqrt(1 - inputs[0] ** 2) * inputs[1]
        return latent, latent

    return jax.lax.scan(step, clean, (jnp.clip(cos[1:] / cos[:-1], 0, 1), noises))[1]


def reverse(
    denoise: Denoiser | Masked, schedule: Schedule, noise: Latent, steps: int, start: float | Array = 1.0
) -> Latent:
    """Integrate du/da = v from the level `start` (1 is pure noise) to clean data, calling `denoise` `steps` times.

    Each step is second-order Adams-Bashforth, and the next call's velocity corrects it to the trapezoid
    rule at no cost. The last step, which nothing can correct, is Euler's.
    """
    if isinstance(denoise, Masked):
        return denoise.finish(reverse(denoise.velocity, schedule, noise, steps, start))
    if steps == 1:
        return noise - jnp.pi / 2 * denoise(noise, jnp.ones(1))
    levels = start * jnp.linspace(1, 0, steps + 1) ** 0.85
    cos, sin, _ = mixing(schedule, levels)
    turns = jnp.diff(jnp.arctan2(sin, cos), axis=0)
    earlier = jnp.concatenate([jnp.zeros_like(turns[:1]), turns[:-1]])
    leads = jnp.clip(turns / jnp.minimum(earlier, -1e-12), 0, 3).at[jnp.array([0, -1])].set(0) / 2

    def step(carry: tuple[Array, Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array, Array], None]:
        (latent, last_velocity, last_slope), (level, turn, last_turn, lead) = carry, inputs
        velocity = denoise(latent, level[None])
        latent += last_turn * ((velocity + last_velocity) / 2 - last_slope)
        slope = velocity + lead * (velocity - last_velocity)
        return (latent + turn * slope, velocity, slope), None

    still = jnp.zeros_like(noise)
    return jax.lax.scan(step, (noise, still, still), (levels[:-1], turns, earlier, leads))[0][0]
