"""Fitting FMD-GAN: estimate the process, then train the networks."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from fmd_jax.data import saved_models, series_set
from fmd_jax.errors import InputError
from fmd_jax.schema import outliers
from fmd_jax.schema.series_files import Source
from fmd_jax.series import distillation, examples, generator, recipes, units
from fmd_jax.series.critic import Critic
from fmd_jax.series.examples import Signals
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.losses import Data, Examples, SeriesTask
from fmd_jax.series.model import SeriesModel, generate_signals
from fmd_jax.training import loop, parameters
from fmd_jax.training.choices import Choices
from fmd_jax.training.parameters import Params

# From (draw, training signals, their classes, held-out signals, whether distilling) to the judge of checkpoints.
Select = Callable[..., loop.Reviewer]
WIDEST_NOISE = 1.1


def _starting_parameters(rng: np.random.Generator, design: Design, data: Examples) -> tuple[Params, Params]:
    x, condition = jax.tree.map(lambda leaf: leaf[:1], (data.clean, data.condition))
    params = {
        "denoiser": parameters.initial(rng, design.denoiser, x, np.ones(1, np.float32), condition._replace(coarse=x))
    }
    if design.decoder:
        params["decoder"] = parameters.initial(rng, design.decoder, x)
    return params, parameters.initial(rng, Critic(design.classes), x, condition.label)


def _as_users_get(
    design: Design, process: Process, scale: units.Units, train: Signals, steps: int, params: Params, models: np.ndarray
) -> np.ndarray:
    """Signals like `train.take(models)`, rounded and standardised, which brings them closer to the data."""
    like = train.take(models)
    signals = generate_signals(np.random.default_rng(0), design, process, params, like.codes, like.lengths, steps)
    inside = (np.arange(signals.shape[1]) < like.lengths[:, None])[..., None]
    return np.where(inside, units.encode(scale, units.decode(scale, np.where(inside, signals, np.nan))), like.x)


def _with_wider_noise(design: Design, process: Process, params: Params, train: Signals, steps: int) -> Process:
    """Up to a tenth wider, as far as that brings the samples' spread up to the data's.

    A denoiser that stops short of copying pulls samples a little towards their class's mean.
    """
    like = train.take(np.random.default_rng(0).integers(len(train.x), size=np.clip(10**6 // train.x[0].size, 16, 1024)))

    def widened(factor: float) -> Process:
        return process._replace(states=process.states._replace(masks=process.states.masks * np.float32(factor**2)))

    def spread(x: np.ndarray, codes: np.ndarray) -> float:
        return sum(float(x[codes == code].var(0).sum()) * np.mean(codes == code) for code in np.unique(codes))

    narrow, wide = (
        spread(
            generate_signals(np.random.default_rng(0), design, each, params, like.codes, like.lengths, steps),
            like.codes,
        )
        for each in (process, widened(WIDEST_NOISE))
    )
    return (
        widened(float(np.interp(spread(train.x, train.codes), [narrow, wide], [1, WIDEST_NOISE])))
        if wide > narrow
        else process
    )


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
    held = examples.hold_out(rng, codes, config.train.validation)
    train, ragged = signals.take(~held), bool(lengths.min() < lengths.max())
    if start:
        design, process = (
            dataclasses.replace(start.design, denoiser=choices.denoiser or start.design.denoiser),
            start.process,
        )
    else:
        design = recipes.design(config.model, train.x.shape, len(classes), aligned, ragged, choices.denoiser)
        process = examples.fit_process(config.seed, config.model, design, train)
    data = examples.encoded(design, process, train)
    params, critic = _starting_parameters(rng, design, data)
    params = generator.matching(start.params, params) if start else params
    count = len(train.x)
    rates = loop.rates_from(config, int(np.clip(max(900 * count**0.42, 40 * count * aligned), 2000, 30_000)))

    def run(stage: str, params: Params, data: Examples, steps: int, updates: int) -> tuple[Params, loop.History]:
        draw = functools.partial(_as_users_get, design, process, scale, train, steps)
        review = select(draw, train.x, train.codes, signals.x[held], stage == "distilling")
        phases = recipes.phases(
            config, SeriesTask(design, steps == 1, choices.losses), train.x.shape, choices.optimiser
        )
        settings = {"seed": config.seed, "checkpoint": checkpoints and checkpoints / stage, "label": stage}
        return loop.train(
            phases, params, critic, Data(process, data), rates._replace(steps=updates), review, **settings
        )

    steps = distillation.TEACHER_STEPS if config.model.diffusion else 1
    params, history = run("training", params, data, steps, rates.steps)
    if recipes.RECIPES[config.model.denoiser].widens_noise:
        process = _with_wider_noise(design, process, params, train, steps)
    one_step: Params = {}
    if config.sample.steps == 1 and config.model.diffusion:
        pairs = distillation.teacher_pairs(rng, design, process, params, train.codes, train.lengths)
        one_step, _ = run("distilling", params, pairs, 1, 2 * rates.steps)

    distinct, places = np.unique(lengths, return_inverse=True)
    length_counts = np.zeros((len(classes), len(distinct)), np.int32)
    np.add.at(length_counts, (codes, places), 1)
    labels = None if series.labels is None else tuple(classes.tolist())
    notes = {"config": config.to_dict(), "history": history, "schema": source.schema.to_json(), "layout": source.layout}
    return SeriesModel(
        process,
        params,
        one_step,
        scale,
        distinct,
        length_counts,
        design,
        source.form,
        labels,
        saved_models.Notes(notes),
    )
