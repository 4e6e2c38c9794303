"""Filling in unknown values with the trained denoiser, without retraining."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from fmd_jax.data import series_set
from fmd_jax.series import basis, diffusion, generator, losses
from fmd_jax.series.basis import Basis, Signal
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.networks import Condition
from fmd_jax.training import devices
from fmd_jax.training.parameters import Params

STEPS = 16
CLASSIFYING_LEVELS = 12


def complete(
    key: PRNGKeyArray,
    design: Design,
    process: Process,
    params: Params,
    x: Signal,
    condition: Condition,
) -> Signal:
    """A draw of the NaNs of the normalised series `x`, given its other values.

    At each level a clean series is drawn from a Gaussian around the network's estimate, conditioned on the
    known values, and then noised afresh, which lets the network repair what the Gaussian got wrong.
    """
    known, (start_key, noise_key) = ~jnp.isnan(x), jax.random.split(key)
    denoise, flat = generator.denoiser(design, process, params, condition), process.basis
    levels = jnp.linspace(1, 0, STEPS + 1) ** 0.85

    def step(noisy: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, None]:
        level, following, step_key = inputs
        _, sin, _ = diffusion.mixing(process.schedule, level)
        doubt, white = jax.random.normal(step_key, (2, *x.shape))
        estimate = diffusion.estimate_clean(process.schedule, noisy, denoise(noisy, level), level)
        guess = basis.decode(flat, denoise.finish(estimate + sin * doubt))
        filled = basis.condition(guess, x, known, flat._replace(power=flat.power * sin[0] ** 2))
        clean = generator.encode(design, process, filled, condition)
        noise = generator.coloured_noise(design, process, white, condition.path)
        return diffusion.forward(process.schedule, clean, noise, following)[0], None

    start = generator.coloured_noise(design, process, jax.random.normal(start_key, x.shape), condition.path)
    clean, _ = jax.lax.scan(step, start, (levels[:-1, None], levels[1:, None], jax.random.split(noise_key, STEPS)))
    return jnp.where(known, x, basis.decode(flat, denoise.finish(clean)))


def class_errors(
    key: PRNGKeyArray,
    design: Design,
    process: Process,
    params: Params,
    x: Signal,
    known: losses.Known,
    condition: Condition,
) -> Float[Array, "batch classes"]:
    """The denoising error on the known values under each class, with the same noise for all."""
    clean = generator.encode(design, process, x, condition)

    def error(inputs: tuple[Array, Array]) -> Array:
        label, index = jnp.full(len(x), inputs[0]), inputs[1]
        level = (index[None] + 0.5) / CLASSIFYING_LEVELS
        white = jax.random.normal(jax.random.fold_in(key, index), x.shape)
        noisy, velocity = diffusion.forward(
            process.schedule, clean, generator.coloured_noise(design, process, white, condition.path), level
        )
        predicted = generator.denoiser(design, process, params, condition._replace(label=label))(noisy, level)
        return losses.reconstruction_error(
            (predicted - velocity) * diffusion.mixing(process.schedule, level).emphasis, known
        )

    errors = jax.lax.map(error, jnp.divmod(jnp.arange(design.classes * CLASSIFYING_LEVELS), CLASSIFYING_LEVELS))
    return errors.reshape(design.classes, CLASSIFYING_LEVELS, -1).mean(1).T


@devices.program()
def _gaussian_fill(key: PRNGKeyArray, fitted: Basis, x: Signal) -> Signal:
    guess = basis.decode(fitted, jax.random.normal(key, x.shape))
    return jnp.where(jnp.isnan(x), basis.condition(guess, x, ~jnp.isnan(x), fitted, 32), x)


def stand_ins(
    seed: int, x: Float[np.ndarray, "case time channel"], aligned: bool
) -> Float[np.ndarray, "case time channel"]:
    """`x` with Gaussian draws in its gaps, for the network to look at; no loss is taken on them.

    Straight lines would teach it that series are smoother than they are. The Gaussian is refitted to its own
    draws a few times (stochastic EM).
    """
    filled, gappy = series_set.interpolated(x), np.isnan(x).any((1, 2))
    for i in range(4 if gappy.any() else 0):
        filled[gappy] = _gaussian_fill(jax.random.fold_in(devices.key(seed), i), basis.fit(filled, aligned), x[gappy])
    return filled


def roughly_filled(
    rng: np.random.Generator, design: Design, process: Process, x: Float[np.ndarray, "case time channel"]
) -> Float[np.ndarray, "case time channel"]:
    """`x` with draws from the Gaussian of the basis in its gaps."""
    if not np.isnan(x).any():
        return x
    return devices.map_chunks(
        lambda key, part: _gaussian_fill(key, process.basis, part), rng, (x,), design.chunk_size(x.shape[1])
    )
