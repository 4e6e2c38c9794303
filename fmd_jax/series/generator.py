"""The generator as pure functions of its fixed `Design` and its fitted `Process` and parameters."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from fmd_jax.series import basis, diffusion, networks
from fmd_jax.series.basis import Basis, Latent, Signal
from fmd_jax.series.networks import Condition
from fmd_jax.series.states import States, Windowing, sample_paths
from fmd_jax.spectral import masks
from fmd_jax.training import devices
from fmd_jax.training.wgan import Params


class Process(NamedTuple):
    """What is estimated from the data before any gradient step."""

    basis: Basis
    schedule: diffusion.Schedule
    states: States


@dataclasses.dataclass(frozen=True)
class Design:
    """Sizes and switches: all that compiled code depends on, besides array shapes."""

    paper: bool
    width: int
    patch: int
    dilations: tuple[int, ...]
    window: int
    hop: int
    fft: int
    states: int
    classes: int
    aligned: bool
    ragged: bool

    @property
    def windowing(self) -> Windowing:
        """The windows that carry states."""
        return Windowing(self.window, self.hop, self.fft)

    @property
    def denoiser(self) -> nn.Module:
        """The paper's network or the default one."""
        context = networks.Context(self.width, self.classes, self.states, self.windowing, self.aligned, self.ragged)
        return (
            networks.PaperDenoiser(context)
            if self.paper
            else networks.PatchDenoiser(context, self.patch, self.dilations)
        )

    def chunk_size(self, length: int) -> int:
        """Series to generate at once: what fits the cache of a CPU, or fills an accelerator."""
        hidden_values = -(-length // self.patch) * self.width
        return max((2**17 if devices.on_cpu() else 2**23) // hidden_values, 1)


def design_for(model: ConfigDict, shape: tuple[int, ...], classes: int, aligned: bool, ragged: bool) -> Design:
    """Sizes that follow from the data's (cases, time, channels).

    Short series and many channels get shorter patches. Many aligned series get a wider network, since there
    is detail to learn at every position.
    """
    cases, length, channels = shape
    width = model.width * 3 // 2 if aligned and cases >= 300 and model.denoiser != "paper" else model.width
    patch = 16
    while patch > 2 and (patch * channels > 32 or 5 * patch > length):
        patch //= 2
    count = -(-length // patch)
    growth = 2 if count <= 48 else 3
    window = min(model.window, length)
    return Design(
        paper=model.denoiser == "paper",
        width=max(width, min(4 * patch * channels, 512)),
        patch=patch,
        dilations=tuple(growth**i if growth**i < count else 1 for i in range(model.depth)),
        window=window,
        hop=min(model.hop, window),
        fft=max(model.fft, window),
        states=model.states,
        classes=classes,
        aligned=aligned,
        ragged=ragged,
    )


def denoiser(design: Design, process: Process, params: Params, condition: Condition) -> diffusion.Denoiser:
    """The network as a function from a noisy latent and its level to the velocity."""

    def denoise(noisy: Latent, level: diffusion.Level) -> Latent:
        coarse = basis.idct(noisy * diffusion.mixing(process.schedule, level)[2])
        velocity = design.denoiser.apply({"params": params["denoiser"]}, basis.idct(noisy), coarse, level, condition)
        return basis.dct(jnp.asarray(velocity))

    return denoise


def coloured_noise(design: Design, process: Process, white: Signal, path: Int[Array, "batch windows"]) -> Latent:
    """Latent noise whose local spectrum follows the masks of the states on `path`."""
    return basis.dct(masks.colour(white, jnp.asarray(process.states.masks)[path], design.window, design.hop))


def decode(design: Design, process: Process, params: Params, latent: Latent) -> Signal:
    """From a clean latent to the normalised signal."""
    signal = basis.decode(process.basis, latent)
    return jnp.asarray(networks.PaperDecoder().apply({"params": params["decoder"]}, signal)) if design.paper else signal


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
