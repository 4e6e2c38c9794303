"""Tuning the denoiser for a set number of steps, as a whole sampler.

It is held to what ten steps of the trained model make of the same noise, while the critic compares its finished
samples with real series.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fmd_jax.arrays import Leaf
from fmd_jax.series import diffusion, generator, losses
from fmd_jax.series.basis import Latent, Signal
from fmd_jax.series.examples import Signals
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.networks import Condition
from fmd_jax.series.sampling import Sampler
from fmd_jax.training import devices
from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Losses
from fmd_jax.training.wgan import CriticBatch

TEACHER_STEPS = 10
MOST_VALUES = 10_000_000

_generate_latents = devices.program("design", "steps")(generator.generate_latents)


class Pairs(NamedTuple):
    """The trained model's samples, their noise, and the real series whose class and covariates they were given."""

    clean: Latent
    condition: Condition
    noise: Latent
    partner: Int[Leaf, " case"]


class Data(NamedTuple):
    """What stays on the device."""

    process: Process
    pairs: Pairs
    real: Signal


def teacher_pairs(
    rng: np.random.Generator, design: Design, process: Process, params: Params, train: Signals, most: int
) -> Data:
    """Up to `most` pairs, in which each training series is a partner about equally often."""
    partners = np.resize(rng.permutation(len(train.x)), int(np.clip(MOST_VALUES // train.x[0].size, 256, most)))
    like = train.take(partners)
    given = Condition(like.codes, None, like.lengths, None, like.covariates)
    clean, condition, noise = Sampler(rng, design, process, params).generate(given, TEACHER_STEPS, _generate_latents)
    return Data(process, Pairs(clean, condition, noise, partners.astype(np.int32)), train.x)


@dataclasses.dataclass(frozen=True)
class SamplerTask:
    """The gradient passes through all the `steps`."""

    task: losses.SeriesTask
    steps: int

    def draw(self, key: PRNGKeyArray, data: Data, size: int) -> Pairs:
        """Some of the pairs."""
        return losses.some_of(data.pairs, jax.random.uniform(key, (size,)))

    def generate(self, data: Data, params: Params, batch: Pairs) -> CriticBatch:
        """Real series and finished samples, and the distance of those from the teacher's."""
        design, process = self.task.design, data.process
        denoise = generator.denoiser(design, process, params, batch.condition)
        latent = diffusion.reverse(denoise, process.schedule, batch.noise, self.steps)
        fake, real = generator.decode(design, process, params, latent), data.real[batch.partner]
        error = generator.masked(design, process, latent - batch.clean, batch.condition.path, -0.5)
        error *= diffusion.mixing(process.schedule, jnp.full(1, 0.5)).emphasis
        found = {name: jnp.mean(loss(fake, real)) for name, loss in self.task.extra_losses}
        return CriticBatch(real, fake, batch.condition.label, found | {"reconstruction": (error**2).mean()})

    def denoising_losses(self, data: Data, params: Params, batch: Pairs) -> Losses:
        """Those that need no critic."""
        return self.generate(data, params, batch).losses

    def score(self, data: Data, critic: Params, sample: Signal, condition: Array) -> Float[Array, " batch"]:
        """The critic's score of series, given their classes."""
        return self.task.score(data, critic, sample, condition)  # type: ignore[arg-type]
