"""Fitting FMD-GAN: estimate the process, then train the networks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from fmd_jax import config as configs
from fmd_jax.data import saved_models, series_set
from fmd_jax.schema import description, outliers, series_files, series_options
from fmd_jax.series import basis, diffusion, distillation, generator, imputation, networks, selection, states, units
from fmd_jax.series.critic import Critic
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.losses import Data, Examples, SeriesTask
from fmd_jax.series.model import SeriesModel
from fmd_jax.series.networks import Condition
from fmd_jax.training import devices, loop, wgan
from fmd_jax.training.loop import Phase
from fmd_jax.training.parameters import initial_parameters
from fmd_jax.training.wgan import Params

Signals = Float[np.ndarray, "case time channel"]
MOST_PATCHES_IN_A_BATCH = 1024


def fit_series(
    x: Any,
    y: Any = None,
    *,
    seed: int | None = None,
    steps: int | None = None,
    config: configs.ConfigLike = None,
    schema: description.SchemaLike = None,
) -> SeriesModel:
    """Fit FMD-GAN.

    Args:
      x: (cases, time) or (cases, time, channels) as a NumPy, JAX or pandas object, or a list of series of
        unequal lengths. NaN is a missing value. With `config.data.cut`, one recording (time[, channels]).
      y: a label for each series, or None.
      seed: overrides `config.seed`.
      steps: overrides `config.train.steps`.
      config: a config, the name of a bundled one, or changes such as {"model.states": 4}.
    """
    settings = configs.resolve(configs.series(), config, seed, steps)
    return fit(series_files.from_user(x, y, series_options.of(settings.data, schema)), settings)


def fit_process(
    seed: int, model: ConfigDict, design: Design, x: Signals, codes: Int[np.ndarray, " case"]
) -> tuple[Process, Int[np.ndarray, "case windows"]]:
    """The basis, schedule and states of normalised series without gaps, and their state paths."""
    found, paths = jax.device_get(
        devices.program("classes", "windowing", "count", "pca", "aligned")(states.fit)(
            devices.key(seed), x, codes, design.classes, design.windowing, design.states, model.pca, design.aligned
        )
    )
    if model.whitening:
        fitted = jax.device_get(devices.program()(basis.fit)(x, design.aligned))
        schedule = diffusion.spectral_schedule(fitted.power, model.whitening)
        # The basis holds the mean spectrum already, so the masks keep only how states differ from it.
        found = found._replace(
            masks=found.masks
            / np.tensordot(np.bincount(paths.ravel(), minlength=design.states) / paths.size, found.masks, 1).astype(
                np.float32
            )
        )
    else:
        fitted, schedule = basis.identity(*x.shape[1:]), diffusion.linear_schedule(*x.shape[1:])
    if not model.masks:
        found = found._replace(masks=np.ones_like(found.masks))
    if not model.markov:
        found = found._replace(
            **{name: np.full_like(getattr(found, name), 1 / design.states) for name in ("first", "chain", "pooled")}
        )
    return jax.device_get(Process(fitted, schedule, found)), paths


def _starting_parameters(rng: np.random.Generator, design: Design, examples: Examples) -> tuple[Params, Params]:
    x, condition = jax.tree.map(lambda leaf: leaf[:1], (examples.clean, examples.condition))
    params = {"denoiser": initial_parameters(rng, design.denoiser, x, x, np.ones(1, np.float32), condition)}
    if design.paper:
        params["decoder"] = initial_parameters(rng, networks.PaperDecoder(), x)
    return params, initial_parameters(rng, Critic(design.classes), x, condition.label)


def _phases(config: ConfigDict, design: Design, length: int) -> tuple[Phase, ...]:
    train = config.train
    # On a CPU a few long series make as good a batch as many short ones.
    most = (
        max(MOST_PATCHES_IN_A_BATCH * design.patch // length, 4)
        if devices.on_cpu() and not design.paper
        else train.batch + train.critic_batch
    )
    batch, critic_batch = (devices.divisible(min(size, most)) for size in (train.batch, train.critic_batch))
    return Phase("denoise", train.n_plain, batch), Phase(loop.ADVERSARIAL, train.n_critic, critic_batch)


def _validation_distance(train: Signals, codes: np.ndarray, held: Signals) -> Callable[[Signals], float] | None:
    if len(held) < 2:
        return None
    from fmd_jax.evaluation import probes

    probe = probes.fit(train, codes, int(codes.max()) + 1)
    reference = probe.read(held)[1]
    return lambda signals: probes.frechet_distance(probe.read(signals)[1], reference)


def fit(
    source: series_files.Source,
    config: ConfigDict,
    checkpoints: Path | None = None,
    watch: selection.Watch | None = None,
) -> SeriesModel:
    """`fit_series` for checked data. With a `checkpoints` folder, an interrupted fit resumes."""
    rng, series, form = np.random.default_rng(config.seed), source.series, source.form
    (classes, all_codes), all_lengths, (_, length, _) = (
        series_set.classes_of(series),
        series.lengths.astype(np.int32),
        series.values.shape,
    )
    values = series.values if config.data.keep_strays else np.where(outliers.strays(series), np.nan, series.values)
    scale = units.fit(values)
    gappy = units.encode(scale, values)
    known = ~np.isnan(gappy) | (np.arange(length) >= all_lengths[:, None])[..., None]
    rough = units.fade_padding(series_set.interpolated(gappy), all_lengths)
    aligned = basis.is_aligned(rough, all_codes)
    signals = imputation.stand_ins(config.seed, np.where(known, rough, np.nan), aligned)

    held = selection.hold_out(rng, all_codes, config.train.validation)
    x, codes, lengths, known = signals[~held], all_codes[~held], all_lengths[~held], known[~held]
    design = generator.design_for(config.model, x.shape, len(classes), aligned, bool(all_lengths.min() < length))
    process, paths = fit_process(config.seed, config.model, design, x, codes)
    examples = Examples(
        jax.device_get(devices.program()(basis.encode)(process.basis, x)),
        Condition(codes, paths, lengths),
        None if known.all() else known,
    )
    rates = loop.rates_from(
        config, default_steps=int(np.clip(max(900 * len(x) ** 0.42, 40 * len(x) * aligned), 2000, 30_000))
    )

    def train(
        name: str,
        one_step: bool,
        state: wgan.State,
        examples: Examples,
        rates: wgan.Rates,
        review: Callable[[Params], loop.Review],
    ) -> tuple[Params, loop.History]:
        task, data = SeriesTask(design, one_step), Data(process, examples)
        return loop.train(
            task,
            _phases(config, design, length),
            state,
            data,
            rates,
            review,
            seed=config.seed,
            checkpoint=checkpoints and checkpoints / name,
            label=name,
            rejection="every checkpoint copied its training series; give more series that differ, or, "
            "if copies do no harm, set config.train.allow_copies=true",
        )

    start, critic = _starting_parameters(rng, design, examples)
    steps = distillation.TEACHER_STEPS if config.model.diffusion else 1
    review = selection.reviewer(
        design,
        process,
        scale,
        x,
        codes,
        lengths,
        steps,
        _validation_distance(x, codes, signals[held]),
        watch,
        selection.LEAST_NOVELTY * (not config.train.allow_copies),
    )
    params, history = train("training", not config.model.diffusion, wgan.init(start, critic), examples, rates, review)
    process = process if design.paper else selection.calibrated(design, process, params, x, codes, lengths, steps)
    one_step: Params = {}
    if config.sample.steps == 1 and config.model.diffusion:
        pairs = distillation.teacher_pairs(rng, design, process, params, codes, lengths)
        one_step, _ = train(
            "distilling",
            True,
            wgan.init(params, critic),
            pairs,
            rates._replace(steps=2 * rates.steps),
            selection.reviewer(
                design,
                process,
                scale,
                x,
                codes,
                lengths,
                1,
                least_novelty=selection.LEAST_DISTILLED_NOVELTY * (not config.train.allow_copies),
            ),
        )

    distinct, places = np.unique(all_lengths, return_inverse=True)
    length_counts = np.zeros((len(classes), len(distinct)), np.int32)
    np.add.at(length_counts, (all_codes, places), 1)
    labels = None if series.labels is None else tuple(classes.tolist())
    notes = saved_models.Notes(
        {"config": config.to_dict(), "history": history, "schema": source.schema.to_json(), "layout": source.layout}
    )
    return SeriesModel(process, params, one_step, scale, distinct, length_counts, design, form, labels, notes)
