"""Fitting FMD-GAN: estimate the process, then train the networks."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from fmd_jax.data import saved_models, series_set
from fmd_jax.errors import InputError
from fmd_jax.schema import outliers, series_rules
from fmd_jax.schema.series_files import Source
from fmd_jax.series import covariates, distillation, examples, generator, losses, progress, recipes, texture, units
from fmd_jax.series.examples import Signals
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.losses import Examples, SeriesTask
from fmd_jax.series.model import SeriesModel
from fmd_jax.series.networks import Condition
from fmd_jax.series.sampling import Sampler
from fmd_jax.training import loop, parameters
from fmd_jax.training.choices import Choices
from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Optimiser

# From (draw, training signals, their classes, held-out signals, whether distilling) to the judge of checkpoints.
Select = Callable[..., loop.Reviewer]
FEW_STEPS = 4
# A denoiser that stops short of copying pulls samples towards their class's mean. If they keep less than this share
# of the data's variance, the critic gets to widen them.
LEAST_VARIANCE = 0.9
# Tuning takes this many calls of the network for each update that trained it, at this share of the rate.
TUNING_CALLS, TUNING_RATE = 1.5, 0.1


def _starting_parameters(rng: np.random.Generator, design: Design, data: Examples) -> Params:
    x, condition = jax.tree.map(lambda leaf: leaf[:1], (data.clean, data.condition))
    params = {
        "denoiser": parameters.initial(rng, design.denoiser, x, np.ones(1, np.float32), condition._replace(coarse=x))
    }
    if design.decoder:
        params["decoder"] = parameters.initial(rng, design.decoder, x)
    return params


def _variance(x: np.ndarray, codes: np.ndarray) -> float:
    return sum(float(x[codes == code].var(0).sum()) * np.mean(codes == code) for code in np.unique(codes))


@dataclasses.dataclass
class _Training:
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
        like, sampler = self.train.take(models), Sampler(np.random.default_rng(0), self.design, self.process, params)
        condition = Condition(like.codes, None, like.lengths, None, like.covariates)
        signals = sampler.vary(like, strength, steps) if strength else sampler.generate(condition, steps)
        inside = (np.arange(signals.shape[1]) < like.lengths[:, None])[..., None]
        return units.decode(self.scale, np.where(inside, signals, np.nan))

    def signals(self, params: Params, models: np.ndarray, steps: int, strength: float = 0) -> np.ndarray:
        """The `values`, normalised again. Rounding and standardising have brought them closer to the data."""
        found = units.encode(self.scale, self.values(params, models, steps, strength))
        return np.where(np.isnan(found), self.train.x[models], found)

    def models(self) -> np.ndarray:
        """Enough training series to measure a sample's spread or flatness by, each about equally often."""
        return np.resize(
            np.random.default_rng(0).permutation(len(self.train.x)), np.clip(10**6 // self.train.x[0].size, 16, 1024)
        )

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

        review = self.select(draw, train.x, train.codes, self.held, stage == "tuning")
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
            held, kept = examples.hold_out(self.rng, self.train.codes, 1 / losses.HELD_ONE_IN, overlap)
            order, count = np.append(np.flatnonzero(kept), np.flatnonzero(held)), kept.sum()
            data, task = (
                jax.tree.map(lambda leaf: leaf[order], data),
                dataclasses.replace(task, probing=bool(held.any())),
            )
            until = loop.Until(progress.settled, {"held_out": rates.weights["reconstruction"] * held.sum() / count})
            rates = rates._replace(weights=rates.weights | {"held_out": 0.0})
        phases = recipes.phases(self.config, task, self.train.x.shape, optimiser)
        return self.run(
            "training", phases, params, losses.Data(self.process, data, np.int32(count)), rates, self.steps, until=until
        )

    def wants_tuning(self, params: Params) -> bool:
        """A sampler of few steps always does, and any other if it is too narrow."""
        config, models = self.config, self.models()
        if not config.model.diffusion or config.sample.steps <= FEW_STEPS:
            return config.model.diffusion
        if not (config.loss.adversarial and config.train.n_critic and config.train.n_plain) or config.train.steps:
            return False
        like = self.train.take(models)
        found = _variance(self.signals(params, models, config.sample.steps), like.codes)
        return found < LEAST_VARIANCE * _variance(like.x, like.codes)

    def tuned(self, task: SeriesTask, params: Params, rates: loop.Rates, trained: int) -> Params:
        """For `config.sample.steps`, from a denoiser that was `trained` for so many updates."""
        steps = self.config.sample.steps
        # The fewer the steps, the further the network is from its new job.
        updates, pace = max(int(TUNING_CALLS * trained / steps), 1), max(TUNING_RATE, 1 / steps**2)
        rates = rates._replace(
            steps=updates, warmup=updates // 10, learning_rate=pace * rates.learning_rate, averaging=0.98
        )
        data = distillation.teacher_pairs(
            self.rng, self.design, self.process, params, self.train, max(10 * updates, 256)
        )
        phases = recipes.sampler_phases(self.config, distillation.SamplerTask(task, steps), self.train.x.shape)
        try:
            return self.run("tuning", phases, params, data, rates, steps)[0]
        except loop.Rejected:
            if steps <= FEW_STEPS:
                raise
            return {}


def _classes(series: series_set.SeriesSet, start: SeriesModel | None) -> tuple[np.ndarray, Int[np.ndarray, " case"]]:
    if start is None:
        return series_set.classes_of(series)
    if series.values.shape[1:] != start.process.basis.power.shape or (series.labels is None) != (start.labels is None):
        raise InputError(
            f"start has (steps, channels) of {start.process.basis.power.shape} and "
            f"{'' if start.labels else 'no '}labels; give series like those"
        )
    return start.classes, series_set.class_codes(
        np.zeros(len(series.values)) if start.labels is None else series.labels, start.classes
    )


def fit(
    source: Source, config: ConfigDict, select: Select, choices: Choices, checkpoints: Path | None = None
) -> SeriesModel:
    """`fit_series` for checked data. With a `checkpoints` folder, an interrupted fit resumes."""
    rng, series, start = np.random.default_rng(config.seed), source.series, choices.start
    (classes, codes), lengths = _classes(series, start), series.lengths.astype(np.int32)
    if not config.data.keep_strays:
        series = outliers.without_strays(series)
    signals, scale, aligned = examples.normalised(config.seed, series, codes, lengths)
    given = start.covariates if start else covariates.fit(series)
    signals = signals._replace(covariates=covariates.encode(given, series, signals.x.shape[1]))
    overlap = (config.data.cut - 1) // config.data.stride if config.data.stride else 0
    held, kept = examples.hold_out(rng, codes, config.train.validation, overlap)
    train = signals if kept.all() else signals.take(kept)
    if start:
        design = dataclasses.replace(start.design, denoiser=choices.denoiser or start.design.denoiser)
        process = start.process
    else:
        process, windowing = examples.fit_process(config.seed, config.model, train, len(classes), aligned)
        sizes = recipes.Sizes(len(classes), len(process.states.masks), windowing, aligned, bool(np.ptp(lengths)))
        design = recipes.design(config.model, train.x.shape, sizes, choices.denoiser)
    data = examples.encoded(design, process, train)
    params = _starting_parameters(rng, design, data)
    params = generator.matching(start.params, params) if start else params

    training = _Training(config, select, checkpoints, rng, design, process, scale, train, signals.x[held])
    task, rates = (
        SeriesTask(design, not config.model.diffusion, choices.losses),
        loop.rates_from(config, progress.MOST_STEPS),
    )
    params, history = training.trained(task, params, data, rates, choices.optimiser, overlap)
    tuned = training.tuned(task, params, rates, int(history[-1]["step"])) if training.wants_tuning(params) else {}

    channels, grain = source.schema.channels(series.values.shape[2]), texture.fit(series.values)
    if (flat := texture.flat_shares(series.values)).any():
        samples = training.values(tuned or params, training.models(), config.sample.steps if tuned else training.steps)
        grain = texture.calibrated(grain, samples, flat)
    kept_rules = series_rules.parsed(source, config.data)
    distinct, places = np.unique(lengths, return_inverse=True)
    length_counts = np.zeros((len(classes), len(distinct)), np.int32)
    np.add.at(length_counts, (codes, places), 1)
    labels = None if series.labels is None else tuple(classes.tolist())
    notes = {"config": config.to_dict(), "history": history, "schema": source.schema.to_json(), "layout": source.layout}
    arrays = process, params, tuned, scale, grain, given, distinct, length_counts
    return SeriesModel(*arrays, design, source.form, labels, tuple(channels), kept_rules, saved_models.Notes(notes))
