"""Filling in unknown values with the trained denoiser, without retraining."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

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
    label: Int[Array, " batch"],
    length: Int[Array, " batch"],
) -> Signal:
    """A draw of the NaNs of the normalised series `x`, given its other values.

    At each level a clean series is drawn from a Gaussian around the network's estimate, conditioned on the
    known values, and then noised afresh, which lets the network repair what the Gaussian got wrong.
    """
    known, (start_key, noise_key) = ~jnp.isnan(x), jax.random.split(key)
    white, path = generator.draw_white_and_path(start_key, design, process, label)
    denoise = generator.denoiser(design, process, params, Condition(label, path, length))
    levels = jnp.linspace(1, 0, STEPS + 1) ** 0.85

    def step(noisy: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, None]:
        level, following, step_key = inputs
        velocity = denoise(noisy, level)
        _, sin, _ = diffusion.mixing(process.schedule, level)
        doubt, white = jax.random.normal(step_key, (2, *x.shape))
        guess = basis.decode(
            process.basis, diffusion.estimate_clean(process.schedule, noisy, velocity, level) + sin * doubt
        )
        clean = basis.encode(process.basis, basis.condition(guess, x, known, process.basis.power * sin[0] ** 2))
        noise = generator.coloured_noise(design, process, white, path)
        return diffusion.forward(process.schedule, clean, noise, following)[0], None

    start = generator.coloured_noise(design, process, white, path)
    clean, _ = jax.lax.scan(step, start, (levels[:-1, None], levels[1:, None], jax.random.split(noise_key, STEPS)))
    return jnp.where(known, x, basis.decode(process.basis, clean))


def class_errors(
    key: PRNGKeyArray,
    design: Design,
    process: Process,
    params: Params,
    x: Signal,
    known: losses.Known,
    length: Int[Array, " batch"],
) -> Float[Array, "batch classes"]:
    """The denoising error on the known values under each class, with the same noise for all."""
    clean = basis.encode(process.basis, x)

    def error(inputs: tuple[Array, Array]) -> Array:
        label, index = jnp.full(len(x), inputs[0]), inputs[1]
        level = (index[None] + 0.5) / CLASSIFYING_LEVELS
        white, path = generator.draw_white_and_path(jax.random.fold_in(key, index), design, process, label)
        noisy, velocity = diffusion.forward(
            process.schedule, clean, generator.coloured_noise(design, process, white, path), level
        )
        predicted = generator.denoiser(design, process, params, Condition(label, path, length))(noisy, level)
        return losses.reconstruction_error(
            (predicted - velocity) * diffusion.mixing(process.schedule, level).emphasis, known
        )

    errors = jax.lax.map(error, jnp.divmod(jnp.arange(design.classes * CLASSIFYING_LEVELS), CLASSIFYING_LEVELS))
    return errors.reshape(design.classes, CLASSIFYING_LEVELS, -1).mean(1).T


fit_basis = devices.program()(basis.fit)


@devices.program()
def _gaussian_fill(key: PRNGKeyArray, fitted: Basis, x: Signal) -> Signal:
    guess = basis.decode(fitted, jax.random.normal(key, x.shape))
    return jnp.where(jnp.isnan(x), basis.condition(guess, x, ~jnp.isnan(x), fitted.power, 32), x)


def stand_ins(
    seed: int, x: Float[np.ndarray, "case time channel"], aligned: bool
) -> Float[np.ndarray, "case time channel"]:
    """`x` with Gaussian draws in its gaps, for the network to look at; no loss is taken on them.

    Straight lines would teach it that series are smoother than they are. The Gaussian is refitted to its own
    draws a few times (stochastic EM).
    """
    filled, gappy = series_set.interpolated(x), np.isnan(x).any((1, 2))
    for i in range(4 if gappy.any() else 0):
        filled[gappy] = _gaussian_fill(jax.random.fold_in(devices.key(seed), i), fit_basis(filled, aligned), x[gappy])
    return filled


_complete = devices.program("design")(complete)
_class_errors = devices.program("design")(class_errors)


def impute(
    rng: np.random.Generator,
    design: Design,
    process: Process,
    params: Params,
    x: Float[np.ndarray, "case time channel"],
    codes: Int[np.ndarray, " case"] | None,
    lengths: Int[np.ndarray, " case"],
    draws: int,
) -> Float[np.ndarray, "draw case time channel"]:
    """Completions of any number of series. Without `codes`, each draw takes the class that explains it best."""
    process, params = devices.replicate((process, params), devices.local_mesh())
    each = functools.partial(devices.map_chunks, size=max(design.chunk_size(x.shape[1]) // 2, 1))
    repeated, lengths = np.tile(x, (draws, 1, 1)), np.tile(lengths, draws)

    def errors(key: PRNGKeyArray, series: Array, length: Array) -> Array:
        fill_key, key = jax.random.split(key)
        return _class_errors(
            key, design, process, params, _gaussian_fill(fill_key, process.basis, series), ~jnp.isnan(series), length
        )

    def completion(key: PRNGKeyArray, series: Array, label: Array, length: Array) -> Array:
        return _complete(key, design, process, params, series, label, length)

    if codes is not None or design.classes == 1:
        labels = np.zeros(len(repeated), np.int32) if codes is None else np.tile(codes, draws)
    else:
        # The tiny noise settles the ties of a series with no known value.
        found = each(errors, rng, (repeated, lengths))
        labels = (found + rng.random(found.shape) * 1e-9).argmin(1).astype(np.int32)
    return each(completion, rng, (repeated, labels, lengths)).reshape(draws, *x.shape)
