"""The generator as pure functions of its fixed `Design` and its fitted `Process` and parameters."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fmd_jax.arrays import Leaf
from fmd_jax.errors import InputError
from fmd_jax.series import basis, diffusion
from fmd_jax.series.basis import Basis, Latent, Signal
from fmd_jax.series.networks import Condition
from fmd_jax.series.noise import Noise
from fmd_jax.series.regimes import Regimes
from fmd_jax.series.states import States, Windowing, sample_paths
from fmd_jax.training import devices
from fmd_jax.training.parameters import Params

# An accelerator's own chunk would be many times a review. A CPU's is no larger, so that one program serves both.
REVIEWED_AT_ONCE = 256


class Process(NamedTuple):
    """What is estimated from the data without gradient steps. `effects` is the linear part of the covariates'."""

    basis: Basis
    schedule: diffusion.Schedule
    states: Regimes | States
    effects: Float[Leaf, "covariate channel"] | None = None
    noise: Noise | None = None


@dataclasses.dataclass(frozen=True)
class Design:
    """The networks and sizes: all that compiled code depends on, besides array shapes.

    `decoder` is None where the basis alone decodes. `units` is about the denoiser's hidden values for each step.
    """

    denoiser: nn.Module
    decoder: nn.Module | None
    windowing: Windowing
    states: int
    classes: int
    aligned: bool
    ragged: bool
    units: int

    def chunk_size(self, length: int) -> int:
        """Series to generate at once: what fits the cache of a CPU, or fills an accelerator."""
        size = max((2**17 if devices.on_cpu() else 2**23) // (length * self.units), 1)
        return min(size, REVIEWED_AT_ONCE) if devices.on_cpu() else size


def stretched(process: Process, length: int) -> Process:
    """The process of unaligned series, for another length."""
    flat, schedule, states, *rest = process
    power = basis.stretched(flat.power, length)
    longer = schedule._replace(gain=basis.stretched(schedule.gain, length))
    return Process(flat._replace(mean=0 * power, power=power), longer, states.stretched(length), *rest)


def matching(given: Params, wanted: Params) -> Params:
    """`given`, if its names and shapes are those `wanted`."""
    if jax.tree.map(jnp.shape, given) != jax.tree.map(jnp.shape, wanted):
        raise InputError("the denoiser's parameters differ from the model's; give it the sizes that it was fitted with")
    return given


def unexplained(process: Process, x: Signal, covariates: Leaf) -> Signal:
    """The components of `x`, less its mean and the linear effect of any covariates: what states are about."""
    return basis.components(process.basis, x if covariates is None else x - covariates @ process.effects)


def encode(design: Design, process: Process, x: Signal, condition: Condition) -> Latent:
    """What the diffusion runs on: the latent of what is `unexplained`, with the masks of its path divided out."""
    coefficients = basis.dct(unexplained(process, x, condition.covariates))
    return process.states.scaled(coefficients, condition.path, design.windowing, -0.5) * process.basis.power**-0.5


def masked(
    design: Design, process: Process, latent: Latent, path: Int[Leaf, "batch windows"], exponent: float
) -> Latent:
    """The latent of a signal whose windows are filtered by their masks to the power of `exponent`."""
    scale = process.basis.power**0.5
    return process.states.scaled(latent * scale, path, design.windowing, exponent) / scale


def finish(design: Design, process: Process, clean: Latent, condition: Condition) -> Latent:
    """From the result of `encode` to the latent of the series itself."""
    latent = masked(design, process, clean, condition.path, 0.5)
    if condition.covariates is None:
        return latent
    return latent + basis.encode(process.basis, process.basis.mean + condition.covariates @ process.effects)


def denoiser(design: Design, process: Process, params: Params, condition: Condition) -> diffusion.Masked:
    """The network as a function from a noisy latent and its level to the velocity."""

    def denoise(noisy: Latent, level: diffusion.Level) -> Latent:
        seen = condition._replace(coarse=basis.idct(noisy * diffusion.mixing(process.schedule, level).emphasis))
        level = jnp.broadcast_to(level, len(noisy))
        velocity = jnp.asarray(design.denoiser.apply({"params": params["denoiser"]}, basis.idct(noisy), level, seen))
        if velocity.shape != noisy.shape:
            raise InputError(f"the denoiser must return the shape of its input, {noisy.shape}, not {velocity.shape}")
        return basis.dct(velocity)

    return diffusion.Masked(denoise, lambda clean: finish(design, process, clean, condition))


def coloured_noise(design: Design, process: Process, white: Signal, path: Int[Array, "batch windows"]) -> Latent:
    """The noise of the diffusion, as a latent."""
    return basis.dct(process.states.coloured(white, path, design.windowing))


def decode(design: Design, process: Process, params: Params, latent: Latent) -> Signal:
    """From a clean latent to the normalised signal."""
    signal = basis.decode(process.basis, latent)
    return jnp.asarray(design.decoder.apply({"params": params["decoder"]}, signal)) if design.decoder else signal


def draw_white_and_path(
    key: PRNGKeyArray, design: Design, process: Process, label: Int[Array, " batch"]
) -> tuple[Signal, Int[Array, "batch windows"]]:
    """White noise, and a state path from each label's chain."""
    steps, channels = process.basis.power.shape
    count = design.windowing.count(steps)
    # One call for both: each call of the random generator adds to the compile time.
    draws: Float[Array, "batch draw"] = jax.random.normal(key, (len(label), count + steps * channels))
    path = sample_paths(process.states, label, jax.scipy.special.ndtr(draws[:, :count]))
    return draws[:, count:].reshape(-1, steps, channels), path


def generate_latents(
    key: PRNGKeyArray,
    design: Design,
    process: Process,
    params: Params,
    label: Int[Array, " batch"],
    length: Int[Array, " batch"],
    steps: int,
    path: Int[Array, "batch windows"] | None = None,
    covariates: Float[Array, "batch #time covariate"] | None = None,
) -> tuple[Latent, Condition, Latent]:
    """Clean latents, and the conditions and noise that they came from. Without a `path` the chain draws one."""
    white, drawn = draw_white_and_path(key, design, process, label)
    condition = Condition(label, drawn if path is None else path, length, None, covariates)
    noise = coloured_noise(design, process, white, condition.path)
    noise = process.noise.of(noise) if process.noise else noise
    clean = diffusion.reverse(denoiser(design, process, params, condition), process.schedule, noise, steps)
    return clean, condition, noise


def generate(
    key: PRNGKeyArray,
    design: Design,
    process: Process,
    params: Params,
    label: Int[Array, " batch"],
    length: Int[Array, " batch"],
    steps: int,
    path: Int[Array, "batch windows"] | None = None,
    covariates: Float[Array, "batch #time covariate"] | None = None,
) -> Signal:
    """New normalised series of the given classes; steps from `length` on are filler."""
    latent = generate_latents(key, design, process, params, label, length, steps, path, covariates)[0]
    return decode(design, process, params, latent)


def vary(
    key: PRNGKeyArray,
    design: Design,
    process: Process,
    params: Params,
    x: Signal,
    condition: Condition,
    strength: Float[Array, ""],
    steps: int,
) -> Signal:
    """Normalised series, noised up to the level `strength` and denoised again."""
    noise = coloured_noise(design, process, jax.random.normal(key, x.shape), condition.path)
    noisy, _ = diffusion.forward(process.schedule, encode(design, process, x, condition), noise, strength[None])
    latent = diffusion.reverse(denoiser(design, process, params, condition), process.schedule, noisy, steps, strength)
    return decode(design, process, params, latent)
