"""FMD-GAN's losses, and the task that hands them to the training loop."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from fmd_jax.arrays import Leaf
from fmd_jax.series import basis, diffusion, generator, states
from fmd_jax.series.basis import Latent, Signal
from fmd_jax.series.critic import Critic
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.networks import Condition
from fmd_jax.series.regimes import Regimes
from fmd_jax.spectral import masks
from fmd_jax.training.choices import NamedLosses
from fmd_jax.training.layers import computed_once
from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Losses
from fmd_jax.training.wgan import CriticBatch

HELD_ONE_IN = 8
Known = Bool[Array, "batch time channel"]


def reconstruction_error(
    error: Latent, known: Float[Array, "batch time channel"] | None = None
) -> Float[Array, " batch"]:
    """Each series' mean squared error, over its values as far as they are `known`."""
    if known is None:
        return (error**2).mean((1, 2))
    return (known * basis.idct(error) ** 2).sum((1, 2)) / jnp.maximum(known.sum((1, 2)), 1)


def spectral_loss(fake: Signal, real: Signal) -> Float[Array, ""]:
    """mean (|FFT(fake)| - |FFT(real)|)^2."""
    return ((masks.magnitude(fake) - masks.magnitude(real)) ** 2).mean()


def transition_loss(fake: Signal, fitted: Regimes | states.States, windowing: states.Windowing) -> Float[Array, ""]:
    """KL(P_theta || P_hat) averaged over the states visited; P_theta counts soft assignments, so it has a gradient."""
    membership = fitted.membership(fake, windowing)
    generated = states.transition_matrix(membership)
    divergence = (generated * (jnp.log(generated) - jnp.log(fitted.chain.pooled))).sum(1)
    return jax.lax.stop_gradient(membership.mean((0, 1))) @ divergence * (membership.shape[1] > 1)


class Examples(NamedTuple):
    """Series to learn from. `known` is None if all values are."""

    clean: Float[Leaf, "case frequency channel"]
    condition: Condition
    known: Bool[Leaf, "case time channel"] | None


class Data(NamedTuple):
    """What stays on the device during training. If the task is `probing`, examples from `trained` on are held out."""

    process: Process
    examples: Examples
    trained: Int[Leaf, ""] | int = 0


class Batch(NamedTuple):
    """Examples with their noise and its level."""

    examples: Examples
    noise: Latent
    level: diffusion.Level


def some_of(cases: PyTree, uniform: Float[Array, " batch"]) -> PyTree:
    """A case for each uniform draw."""
    count = len(jax.tree.leaves(cases)[0])
    return jax.tree.map(lambda x: x[jnp.minimum((uniform * count).astype(int), count - 1)], cases)


def critic_of(design: Design) -> Critic:
    """The critic that goes with a design."""
    return Critic(design.classes, design.aligned)


@dataclasses.dataclass(frozen=True)
class SeriesTask:
    """Denoising at random levels or, if `one_step`, a single jump from pure noise.

    Extra losses see the one-step estimates of the clean series. The critic and the spectral and transition losses see
    those from the lower half of the levels only: a mean over all that heavy noise leaves open should not look real.
    If it is `probing`, the last eighth of a batch is held-out series, whose error is a loss of its own.
    """

    design: Design
    one_step: bool = False
    extra_losses: NamedLosses = ()
    probing: bool = False

    def _learnt(self, size: int) -> int:
        return size - self.probing * (size > 1) * max(size // HELD_ONE_IN, 1)

    def draw(self, key: PRNGKeyArray, data: Data, size: int) -> Batch:
        """Each series with noise for its own state path."""
        shape = data.examples.clean.shape[1:]
        # One call for all: each call of the random generator adds to the compile time.
        draws = computed_once(jax.random.normal(key, (size, 2 + math.prod(shape))))
        pick, jitter = computed_once(jax.scipy.special.ndtr(draws[:, :2]).T)
        learnt, places = self._learnt(size), np.arange(size)
        if self.probing:
            share = data.trained / len(data.examples.clean)
            pick = jnp.where(places < learnt, pick * share, share + pick * (1 - share))
        examples, white = some_of(data.examples, pick), draws[:, 2:].reshape(size, *shape)
        noise = generator.coloured_noise(self.design, data.process, white, examples.condition.path)
        # One level from each slice of [0, 1] steadies the gradient.
        return Batch(examples, noise, (jitter + places % learnt) / np.where(places < learnt, learnt, size - learnt))

    def _estimate(self, process: Process, params: Params, batch: Batch) -> tuple[Latent, Losses]:
        (clean, condition, known), noise, level = batch
        denoise = generator.denoiser(self.design, process, params, condition).velocity
        if self.one_step:
            estimate = diffusion.reverse(denoise, process.schedule, noise, 1)
            error = (estimate - clean) * diffusion.mixing(process.schedule, jnp.full(1, 0.5)).emphasis
        else:
            noisy, velocity = diffusion.forward(process.schedule, clean, noise, level)
            predicted = denoise(noisy, level)
            estimate = diffusion.estimate_clean(process.schedule, noisy, predicted, level)
            error = (predicted - velocity) * diffusion.mixing(process.schedule, level).emphasis
        # A component is known as far as the channels that it is made of are.
        loadings = process.basis.unmix**2
        weights = None if known is None else known @ (loadings / loadings.sum(0))
        learnt, held = jnp.split(reconstruction_error(error, weights), [self._learnt(len(error))])
        return estimate, {"reconstruction": learnt.mean()} | ({"held_out": held.mean()} if len(held) else {})

    def _compared(self, data: Data, params: Params, batch: Batch) -> CriticBatch:
        (clean, condition, known), (estimate, losses) = batch.examples, self._estimate(data.process, params, batch)
        clean, estimate = (generator.finish(self.design, data.process, side, condition) for side in (clean, estimate))
        real = basis.decode(data.process.basis, clean)
        fake = generator.decode(self.design, data.process, params, estimate)
        fake = fake if known is None else jnp.where(known, fake, real)
        if self.design.decoder:
            losses["reconstruction"] += ((fake - real) ** 2).mean()
        losses |= {name: jnp.mean(loss(fake, real)) for name, loss in self.extra_losses}
        return CriticBatch(real, fake, condition, losses)

    def denoising_losses(self, data: Data, params: Params, batch: Batch) -> Losses:
        """The reconstruction loss and any extra ones: the cheap steps."""
        return self._compared(data, params, batch).losses

    def all_losses(self, data: Data, params: Params, batch: Batch) -> Losses:
        """Every loss that needs no critic."""
        return self.generate(data, params, batch).losses

    def generate(self, data: Data, params: Params, batch: Batch) -> CriticBatch:
        """Real and estimated series, with `all_losses`."""
        *sides, losses = self._compared(data, params, batch)
        real, fake, condition = sides if self.one_step else jax.tree.map(lambda x: x[: -(-len(x) // 2)], sides)
        losses["spectral"] = spectral_loss(fake, real)
        rest = generator.unexplained(data.process, fake, condition.covariates)
        losses["transition"] = transition_loss(rest, data.process.states, self.design.windowing)
        return CriticBatch(real, fake, condition.label, losses)

    def score(self, data: Data, critic: Params, sample: Signal, condition: Array) -> Float[Array, " batch"]:
        """The critic's score of series, given their classes."""
        centred = sample - data.process.basis.mean
        return jnp.asarray(critic_of(self.design).apply({"params": critic}, centred, condition))
