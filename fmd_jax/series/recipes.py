"""`default` and `paper`: two ways to assemble FMD-GAN from its parts."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
from ml_collections import ConfigDict

from fmd_jax.series import networks
from fmd_jax.series.generator import Design
from fmd_jax.series.losses import SeriesTask
from fmd_jax.series.networks import Context
from fmd_jax.series.states import Windowing
from fmd_jax.training import devices, updates
from fmd_jax.training.loop import Phase
from fmd_jax.training.updates import Optimiser

Shape = tuple[int, ...]
MOST_PATCHES_IN_A_BATCH = 1024


class Recipe(NamedTuple):
    """The networks, whether long series come in smaller batches, and whether the noise is widened after training."""

    denoiser: Callable[[Context, ConfigDict, Shape], nn.Module]
    decoder: nn.Module | None
    shrinks_batches: bool
    widens_noise: bool


def patch_size(length: int, channels: int) -> int:
    """Short series and many channels get shorter patches."""
    return next((size for size in (16, 8, 4) if size * channels <= 32 and 5 * size <= length), 2)


def _patch_denoiser(context: Context, model: ConfigDict, shape: Shape) -> nn.Module:
    """Many aligned series get a wider network, since there is detail to learn at every position."""
    cases, length, channels = shape
    patch = patch_size(length, channels)
    count = -(-length // patch)
    growth = 2 if count <= 48 else 3
    width = max(context.width, model.width * 3 // 2 if context.aligned and cases >= 300 else 0)
    dilations = tuple(growth**i if growth**i < count else 1 for i in range(model.depth))
    return networks.PatchDenoiser(context.clone(width=width), patch, dilations)


RECIPES = {
    "default": Recipe(_patch_denoiser, None, shrinks_batches=True, widens_noise=True),
    "paper": Recipe(lambda context, *_: networks.PaperDenoiser(context), networks.PaperDecoder(), False, False),
}


def design(
    model: ConfigDict, shape: Shape, classes: int, aligned: bool, ragged: bool, denoiser: nn.Module | None
) -> Design:
    """The recipe's design for data of `shape` (cases, time, channels), with any `denoiser` in place of its own."""
    recipe, window, patch = RECIPES[model.denoiser], min(model.window, shape[1]), patch_size(*shape[1:])
    windowing = Windowing(window, min(model.hop, window), max(model.fft, window))
    context = Context(
        max(model.width, min(4 * patch * shape[2], 512)), classes, model.states, windowing, aligned, ragged
    )
    network = recipe.denoiser(context, model, shape) if denoiser is None else denoiser
    return Design(
        network, recipe.decoder, windowing, model.states, classes, aligned, ragged, context.width // patch or 1
    )


@functools.lru_cache(16)  # So that equal fits share compiled code.
def _phases(
    task: SeriesTask, optimiser: Optimiser, plain: int, critic: int, batches: tuple[int, ...]
) -> tuple[Phase, ...]:
    denoising = Phase("denoising", task.draw, task.denoising_losses, optimiser, plain, batches[0])
    if critic:
        return denoising, Phase("adversarial", task.draw, task.generate, optimiser, critic, batches[1], task.score)
    return denoising, Phase("spectral", task.draw, task.all_losses, optimiser, 1, batches[1])


def phases(config: ConfigDict, task: SeriesTask, shape: Shape, optimiser: Optimiser | None) -> tuple[Phase, ...]:
    """Cheap updates on reconstruction, then one on every loss, with the critic's unless that is off."""
    train, sizes = config.train, [config.train.batch, config.train.critic_batch]
    if RECIPES[config.model.denoiser].shrinks_batches and devices.on_cpu():
        # On a CPU a few long series make as good a batch as many short ones.
        most = max(MOST_PATCHES_IN_A_BATCH * patch_size(*shape[1:]) // shape[1], 4)
        sizes = [min(size, most) for size in sizes]
    critic = train.n_critic if config.loss.adversarial else 0
    return _phases(task, optimiser or updates.adam(), train.n_plain, critic, tuple(map(devices.divisible, sizes)))
