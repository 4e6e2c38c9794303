"""Fitting FMD-GAN: estimate the process, then train the networks."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from fmd_jax.data import saved_models, series_set
from fmd_jax.errors import InputError
from fmd_jax.schema import outliers, series_rules
from fmd_jax.schema.series_files import Source
from fmd_jax.series import covariates, examples, generator, noise, progress, recipes, texture
from fmd_jax.series.generator import Design
from fmd_jax.series.losses import Examples, SeriesTask
from fmd_jax.series.model import SeriesModel
from fmd_jax.series.stages import Select, Stages
from fmd_jax.training import loop, parameters
from fmd_jax.training.choices import Choices
from fmd_jax.training.parameters import Params


def _starting_parameters(rng: np.random.Generator, design: Design, data: Examples) -> Params:
    x, condition = jax.tree.map(lambda leaf: leaf[:1], (data.clean, data.condition))
    params = {
        "denoiser": parameters.initial(rng, design.denoiser, x, np.ones(1, np.float32), condition._replace(coarse=x))
    }
    if design.decoder:
        params["decoder"] = parameters.initial(rng, design.decoder, x)
    return params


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
    overlap = series.overlap or 0
    held, kept = examples.hold_out(rng, codes, config.train.validation, overlap)
    train = signals if kept.all() else signals.take(kept)
    if start:
        design = dataclasses.replace(start.design, denoiser=choices.denoiser or start.design.denoiser)
        process = start.process
    else:
        process, windowing = examples.fit_process(config.seed, config.model, train, len(classes), aligned)
        sizes = recipes.Sizes(len(classes), len(process.states.masks), windowing, aligned, bool(np.ptp(lengths)))
        design = recipes.design(config.model, train.x.shape, sizes, choices.denoiser)
    process = process._replace(noise=noise.standard(train.x.shape[2]))
    data = examples.encoded(design, process, train)
    params = _starting_parameters(rng, design, data)
    params = generator.matching(start.params, params) if start else params

    training = Stages(config, select, checkpoints, rng, design, process, scale, train, signals.x[held])
    task, rates = (
        SeriesTask(design, not config.model.diffusion, choices.losses),
        loop.rates_from(config, progress.MOST_STEPS),
    )
    params, history = training.trained(task, params, data, rates, choices.optimiser, overlap)
    # Calibration would undo what a user's own loss is for.
    if recipes.RECIPES[config.model.denoiser].calibrates and not choices.losses:
        training.calibrate(params)
    updates = int(history[-1]["step"])
    tuned = training.tuned(task, params, rates, updates) if training.wants_tuning(params, updates) else {}

    channels, grain = source.schema.channels(series.values.shape[2]), texture.fit(series.values)
    if (flat := texture.flat_shares(series.values)).any():
        samples = training.values(tuned or params, training.models, config.sample.steps if tuned else training.steps)
        grain = texture.calibrated(grain, samples, flat)
    kept_rules = series_rules.parsed(source, config.data)
    distinct, places = np.unique(lengths, return_inverse=True)
    length_counts = np.zeros((len(classes), len(distinct)), np.int32)
    np.add.at(length_counts, (codes, places), 1)
    labels = None if series.labels is None else tuple(classes.tolist())
    notes = {"config": config.to_dict(), "history": history, "schema": source.schema.to_json(), "layout": source.layout}
    arrays = training.process, params, tuned, scale, grain, given, distinct, length_counts
    return SeriesModel(*arrays, design, source.form, labels, tuple(channels), kept_rules, saved_models.Notes(notes))
