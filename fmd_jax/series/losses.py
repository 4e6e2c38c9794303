"""FMD-GAN's losses, and the task that hands them to the training loop."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from fmd_jax.arrays import Leaf
from fmd_jax.series import basis, diffusion, generator, states
from fmd_jax.series.basis import Latent, Signal
from fmd_jax.series.critic import Critic
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.networks import Condition
from fmd_jax.spectral import masks
from fmd_jax.training.choices import NamedLosses
from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Losses
from fmd_jax.training.wgan import CriticBatch

Known = Bool[Array, "batch time channel"]


def reconstruction_error(error: Latent, known: Known | None = None) -> Float[Array, " batch"]:
    """Each series' mean squared error, over its known values only."""
    if known is None:
        return (error**2).mean((1, 2))
    return (known * basis.idct(error) ** 2).sum((1, 2)) / jnp.maximum(known.sum((1, 2)), 1)


def spectral_loss(fake: Signal, real: Signal) -> Float[Array, ""]:
    """mean (|FFT(fake)| - |FFT(real)|)^2."""
    return ((masks.magnitude(fake) - masks.magnitude(real)) ** 2).mean()


def transition_loss(fake: Signal, fitted: states.States, windowing: states.Windowing) -> Float[Array, ""]:
    """KL(P_theta || P_hat) averaged over the states visited; P_theta counts soft assignments, so it has a gradient."""
    membership = states.soft_assign(fake, fitted.centres, windowing)
    generated = states.transition_matrix(membership)
    divergence = (generated * (jnp.log(generated) - jnp.log(fitted.pooled))).sum(1)
    return jax.lax.stop_gradient(membership.mean((0, 1))) @ divergence * (membership.shape[1] > 1)


class Examples(NamedTuple):
    """Series to learn from. `known` is None if all values are; `noise` is None unless each has its own."""

    clean: Float[Leaf, "case frequency channel"]
    condition: Condition
    known: Bool[Leaf, "case time channel"] | None
    noise: Latent | None = None


class Data(NamedTuple):
    """What stays on the device during training."""

    process: Process
    examples: Examples


class Batch(NamedTuple):
    """Examples with their noise and its level."""

    examples: Examples
    level: diffusion.Level


@dataclasses.dataclass(frozen=True)
class SeriesTask:
    """Denoising at random levels or, if `one_step`, a single jump from pure noise.

    The critic and the spectral, transition and extra losses see the one-step estimate of the clean series.
    """

    design: Design
    one_step: bool = False
    extra_losses: NamedLosses = ()

    def draw(self, key: PRNGKeyArray, data: Data, size: int) -> Batch:
        """Half the series keep their own state path and half get one from the chain, as in sampling."""
        pick_key, noise_key = jax.random.split(key)
        pick, jitter, coin = jax.random.uniform(pick_key, (3, size))
        count = len(data.examples.clean)
        examples = jax.tree.map(lambda x: x[jnp.minimum((pick * count).astype(int), count - 1)], data.examples)
        if examples.noise is None:
            own = examples.condition
            white, drawn = generator.draw_white_and_path(noise_key, self.design, data.process, own.label)
            path = jnp.where(coin[:, None] < 0.5, own.path, drawn)
            noise = generator.coloured_noise(self.design, data.process, white, path)
            examples = examples._replace(condition=own._replace(path=path), noise=noise)
        # One level from each slice of [0, 1] steadies the gradient.
        return Batch(examples, (jnp.arange(size) + jitter) / size)

    def _estimate(self, process: Process, params: Params, batch: Batch) -> tuple[Latent, Losses]:
        (clean, condition, known, noise), level = batch
        assert noise is not None
        denoise = generator.denoiser(self.design, process, params, condition)
        if self.one_step:
            estimate = diffusion.reverse(denoise, process.schedule, noise, 1)
            error = (estimate - clean) * diffusion.mixing(process.schedule, jnp.full(1, 0.5)).emphasis
        else:
            noisy, velocity = diffusion.forward(process.schedule, clean, noise, level)
            predicted = denoise(noisy, level)
            estimate = diffusion.estimate_clean(process.schedule, noisy, predicted, level)
            error = (predicted - velocity) * diffusion.mixing(process.schedule, level).emphasis
        return estimate, {"reconstruction": reconstruction_error(error, known).mean()}

    def _compared(self, data: Data, params: Params, batch: Batch) -> CriticBatch:
        estimate, losses = self._estimate(data.process, params, batch)
        real = basis.decode(data.process.basis, batch.examples.clean)
        fake = generator.decode(self.design, data.process, params, estimate)
        if batch.examples.known is not None:
            fake = jnp.where(batch.examples.known, fake, real)
        losses |= {name: jnp.mean(loss(fake, real)) for name, loss in self.extra_losses}
        return CriticBatch(real, fake, batch.examples.condition.label, losses)

    def denoising_losses(self, data: Data, params: Params, batch: Batch) -> Losses:
        """The reconstruction loss and any extra ones: the cheap steps."""
        return self._compared(data, params, batch).losses

    def all_losses(self, data: Data, params: Params, batch: Batch) -> Losses:
        """Every loss that needs no critic."""
        return self.generate(data, params, batch).losses

    def generate(self, data: Data, params: Params, batch: Batch) -> CriticBatch:
        """Real and estimated series, with `all_losses`."""
        real, fake, label, losses = self._compared(data, params, batch)
        losses["spectral"] = spectral_loss(fake, real)
        losses["transition"] = transition_loss(fake, data.process.states, self.design.windowing)
        return CriticBatch(real, fake, label, losses)

    def score(self, data: Data, critic: Params, sample: Signal, condition: Array) -> Float[Array, " batch"]:
        """The critic's score of series, given their classes."""
        return jnp.asarray(Critic(self.design.classes).apply({"params": critic}, sample, condition))
