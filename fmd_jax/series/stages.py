"""The two stages of training: the denoiser, and then if need be the whole sampler."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from fmd_jax.data.series_set import inside
from fmd_jax.series import basis, distillation, examples, losses, noise, progress, recipes, units
from fmd_jax.series.examples import Signals
from fmd_jax.series.generator import REVIEWED_AT_ONCE, Design, Process
from fmd_jax.series.losses import Examples, SeriesTask
from fmd_jax.series.networks import Condition
from fmd_jax.series.sampling import Sampler
from fmd_jax.training import loop, parameters
from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Optimiser

# From (draw, training signals, their classes, held-out signals, whether distilling) to the judge of checkpoints.
Select = Callable[..., loop.Reviewer]
FEW_STEPS = 4
# A denoiser that stops short of copying pulls samples towards their class's mean. If they keep less than this share
# of the data's variance, the critic gets to widen them.
LEAST_VARIANCE = 0.95
# Tuning takes this many calls of the network for each update that trained it, at this share of the rate.
TUNING_CALLS, TUNING_RATE = 1.5, 0.1
MOST_WIDENING = 300
MOST_MEASURED_VALUES = 1_500_000
# A shorter fit is a trial, and not worth compiling a critic for.
LEAST_TRAINED = 500


def _variance(x: np.ndarray, codes: np.ndarray) -> float:
    return sum(float(x[codes == code].var(0).sum()) * np.mean(codes == code) for code in np.unique(codes))


@dataclasses.dataclass
class Stages:
    """What the stages of a fit share."""

    config: ConfigDict
    select: Select
    checkpoints: Path | None
    rng: np.random.Generator
    design: Design
    process: Process
    scale: units.Units
    train: Signals
    held: np.ndarray

    @property
    def steps(self) -> int:
        """Of the sampler that judges the denoiser."""
        return distillation.TEACHER_STEPS if self.config.model.diffusion else 1

    def values(self, params: Params, models: np.ndarray, steps: int, strength: float = 0) -> np.ndarray:
        """Samples like `train.take(models)`, in the user's units."""
        like = self.train.take(models)
        sampler = Sampler(np.random.default_rng(0), self.design, self.process, params, most=REVIEWED_AT_ONCE)
        condition = Condition(like.codes, None, like.lengths, None, like.covariates)
        signals = sampler.vary(like, strength, steps) if strength else sampler.generate(condition, steps)
        return units.decode(self.scale, np.where(inside(like.lengths, signals.shape[1]), signals, np.nan))

    def signals(self, params: Params, models: np.ndarray, steps: int, strength: float = 0) -> np.ndarray:
        """The `values`, normalised again. Rounding and standardising have brought them closer to the data."""
        found = units.encode(self.scale, self.values(params, models, steps, strength))
        return np.where(np.isnan(found), self.train.x[models], found)

    @functools.cached_property
    def models(self) -> np.ndarray:
        """Enough training series to measure a sample's level, spread or flatness by, each about equally often."""
        cases, most = len(self.train.x), max(MOST_MEASURED_VALUES // self.train.x[0].size, 16)
        return np.resize(np.random.default_rng(0).permutation(cases), min(max(cases, 1024), most))

    def run(
        self,
        stage: str,
        phases: tuple[loop.Phase, ...],
        params: Params,
        data: Any,
        rates: loop.Rates,
        steps: int,
        **more: Any,
    ) -> tuple[Params, loop.History]:
        """One stage, whose checkpoints are judged by samples of so many `steps`."""
        train, critic, strength = self.train, {}, self.config.sample.strength * (stage == "training")
        if any(phase.critic for phase in phases):
            critic = parameters.initial(self.rng, losses.critic_of(self.design), train.x[:1], train.codes[:1])

        def draw(params: Params, models: np.ndarray) -> np.ndarray:
            return self.signals(params, models, steps, strength)

        review = self.select(draw, train.x, train.codes, self.held, stage == "distilling")
        settings = {
            "seed": self.config.seed,
            "checkpoint": self.checkpoints and self.checkpoints / stage,
            "label": stage,
        }
        return loop.train(phases, params, critic, data, rates, review, **settings, **more)

    def trained(
        self,
        task: SeriesTask,
        params: Params,
        data: Examples,
        rates: loop.Rates,
        optimiser: Optimiser | None,
        overlap: int,
    ) -> tuple[Params, loop.History]:
        """The denoiser. Unless the steps are given, an eighth of the series is held out until the cooling down."""
        until, count = None, len(data.clean)
        if not self.config.train.steps:
            kept = examples.hold_out(self.rng, self.train.codes, 1 / losses.HELD_ONE_IN, overlap)[1]
            # Windows that overlap much may leave too few to train on meanwhile.
            kept |= kept.mean() < 0.5
            order, count = np.argsort(~kept, kind="stable"), int(kept.sum())
            data, task = jax.tree.map(lambda leaf: leaf[order], data), dataclasses.replace(task, probing=not kept.all())
            until = loop.Until(
                progress.settled, {"held_out": rates.weights["reconstruction"] * (len(kept) / count - 1)}
            )
            rates = rates._replace(weights=rates.weights | {"held_out": 0.0})
        phases = recipes.phases(self.config, task, self.train.x.shape, optimiser)
        return self.run(
            "training", phases, params, losses.Data(self.process, data, np.int32(count)), rates, self.steps, until=until
        )

    def calibrate(self, params: Params) -> None:
        """Set the noise of the process so that samples have the data's level and spread."""
        sides = self.train.x[self.models], self.signals(params, self.models, self.steps)
        real, made = (basis.encode(self.process.basis, x) for x in sides)
        self.process = self.process._replace(noise=noise.calibrated(real, made, self.process.basis.power))

    def wants_tuning(self, params: Params, trained: int) -> bool:
        """A sampler of few steps always does, and any other if so many updates and its noise left it too narrow."""
        config, like = self.config, self.train.take(self.models)
        if not config.model.diffusion or config.sample.steps <= FEW_STEPS:
            return config.model.diffusion
        if not (config.loss.adversarial and config.train.n_critic and config.train.n_plain) or trained < LEAST_TRAINED:
            return False
        samples = self.signals(params, self.models, self.steps)
        return _variance(samples, like.codes) < LEAST_VARIANCE * _variance(like.x, like.codes)

    def tuned(self, task: SeriesTask, params: Params, rates: loop.Rates, trained: int) -> Params:
        """For `config.sample.steps`, from a denoiser that was `trained` for so many updates."""
        steps = self.config.sample.steps
        # The fewer the steps, the further the network is from its new job.
        updates = max(int(TUNING_CALLS * trained / steps), 1)
        updates, pace = updates if steps <= FEW_STEPS else min(updates, MOST_WIDENING), max(TUNING_RATE, 1 / steps**2)
        rates = rates._replace(
            steps=updates, warmup=updates // 10, learning_rate=pace * rates.learning_rate, averaging=0.98
        )
        data = distillation.teacher_pairs(
            self.rng, self.design, self.process, params, self.train, max(10 * updates, 256)
        )
        phases = recipes.sampler_phases(self.config, distillation.SamplerTask(task, steps), self.train.x.shape)
        try:
            return self.run("distilling", phases, params, data, rates, steps)[0]
        except loop.Rejected:
            if steps <= FEW_STEPS:
                raise
            return {}
