"""The generator as pure functions of its fixed `Design` and its fitted `Process` and parameters."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fmd_jax.errors import InputError
from fmd_jax.series import basis, diffusion
from fmd_jax.series.basis import Basis, Latent, Signal
from fmd_jax.series.networks import Condition
from fmd_jax.series.states import States, Windowing, sample_paths
from fmd_jax.spectral import masks
from fmd_jax.training import devices
from fmd_jax.training.parameters import Params


class Process(NamedTuple):
    """What is estimated from the data before any gradient step."""

    basis: Basis
    schedule: diffusion.Schedule
    states: States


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
        return max((2**17 if devices.on_cpu() else 2**23) // (length * self.units), 1)


def matching(given: Params, wanted: Params) -> Params:
    """`given`, if its names and shapes are those `wanted`."""
    if jax.tree.map(jnp.shape, given) != jax.tree.map(jnp.shape, wanted):
        raise InputError("the denoiser's parameters differ from the model's; give it the sizes that it was fitted with")
    return given


def denoiser(design: Design, process: Process, params: Params, condition: Condition) -> diffusion.Denoiser:
    """The network as a function from a noisy latent and its level to the velocity."""

    def denoise(noisy: Latent, level: diffusion.Level) -> Latent:
        seen = condition._replace(coarse=basis.idct(noisy * diffusion.mixing(process.schedule, level).emphasis))
        level = jnp.broadcast_to(level, len(noisy))
        velocity = jnp.asarray(design.denoiser.apply({"params": params["denoiser"]}, basis.idct(noisy), level, seen))
        if velocity.shape != noisy.shape:
            raise InputError(f"the denoiser must return the shape of its input, {noisy.shape}, not {velocity.shape}")
        return basis.dct(velocity)

    return denoise


def coloured_noise(design: Design, process: Process, white: Signal, path: Int[Array, "batch windows"]) -> Latent:
    """Latent noise whose local spectrum follows the masks of the states on `path`."""
    return basis.dct(
        masks.colour(white, jnp.asarray(process.states.masks)[path], design.windowing.window, design.windowing.hop)
    )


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
) -> tuple[Latent, Condition, Latent]:
    """Clean latents, and the conditions and noise that they came from."""
    white, path = draw_white_and_path(key, design, process, label)
    noise, condition = coloured_noise(design, process, white, path), Condition(label, path, length)
    return (
        diffusion.reverse(denoiser(design, process, params, condition), process.schedule, noise, steps),
        condition,
        noise,
    )


def generate(
    key: PRNGKeyArray,
    design: Design,
    process: Process,
    params: Params,
    label: Int[Array, " batch"],
    length: Int[Array, " batch"],
    steps: int,
) -> Signal:
    """New normalised series of the given classes; steps from `length` on are filler."""
    return decode(design, process, params, generate_latents(key, design, process, params, label, length, steps)[0])
