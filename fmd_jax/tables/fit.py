"""Fitting Sequential RC-TGAN: encode, count, then train the networks."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, Bool, Int
from ml_collections import ConfigDict

from fmd_jax.data import saved_models
from fmd_jax.schema import table_schema
from fmd_jax.tables import encoding_fit, fading, generator, losses, networks, preparing, timeline, windows
from fmd_jax.tables.design import Moment
from fmd_jax.tables.generator import Cursor, Statistics
from fmd_jax.tables.losses import Data, TableTask, Tally
from fmd_jax.tables.model import TableModel
from fmd_jax.training import devices, loop, parameters, updates
from fmd_jax.training.choices import Choices
from fmd_jax.training.loop import Phase, Review
from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Optimiser

LEAST_PARENTS_TO_HOLD_OUT = 10
MOST_REVIEWED_ROWS = 12_288
# In nats a row. Held-out parents cannot tell checkpoints this close apart, and later ones are less noisy.
TOLERANCE = 0.002
MOST_REVIEWED_PARENTS = 2000
LEAST_STEPS, MOST_STEPS = 480, 4000
STEPS_WITHOUT_REVIEWS = 1500
# The rate starts to fall once doubling the steps has added less than this share to the gain in held-out likelihood.
LEAST_PROGRESS = 0.02
# The fall is short, since at a low rate small tables are soon learnt by heart.
FALL = 0.25
CALIBRATION_BATCHES = 4
ROWS_AT_ONCE = 2048
Index = Int[np.ndarray, " chosen"]
Counter = Callable[[Params, Index, Index], Iterator[dict[str, Tally]]]


def _hold_out(
    rng: np.random.Generator, lengths: Int[np.ndarray, " parent"], people: Int[np.ndarray, " parent"], share: float
) -> tuple[Bool[np.ndarray, " parent"], Bool[np.ndarray, " row"]]:
    """People's parents and their rows or, where people are few, short stretches of rows."""
    totals, count = np.bincount(people, lengths), lengths.sum()
    held = np.zeros(len(totals), bool)
    if np.count_nonzero(totals) < LEAST_PARENTS_TO_HOLD_OUT:
        stretch = np.arange(count) // np.clip(count // 100, 1, 32)
        return held[people], (rng.permutation(stretch[-1] + 1) < int(share * (stretch[-1] + 1)))[stretch]
    for group in (np.flatnonzero(totals), np.flatnonzero(totals == 0)):
        held[rng.permutation(group)[: min(round(share * len(group)), MOST_REVIEWED_PARENTS)]] = True
    return held[people], np.repeat(held[people], lengths)


_tallies = devices.program("self")(TableTask.tallies)


def _counter(task: TableTask, data: Data, most_rows: int, most_parents: int) -> Counter:
    """The tallies of any parents and rows, a piece at a time from a program of one shape."""
    pieces = -(-most_rows // ROWS_AT_ONCE)
    shape, most_parents = (-(-most_rows // (pieces * task.stretch)), task.stretch), -(-most_parents // pieces)
    data = devices.replicate(data, devices.mesh(jax.local_devices()[:1]))

    def count(params: Params, parents: Index, places: Index) -> Iterator[dict[str, Tally]]:
        batches = max(-(-len(places) // (shape[0] * shape[1])), -(-len(parents) // most_parents), 1)
        stretches, groups = np.full((batches, *shape), -1, np.int32), np.full((batches, most_parents, 1), -1, np.int32)
        stretches.flat[: len(places)], groups.flat[: len(parents)] = places, parents
        for batch in zip(stretches, groups, strict=True):
            yield jax.device_get(_tallies(task, data, params, losses.Batch(*batch)))

    return count


def _total(pieces: Iterable[dict[str, Tally]]) -> dict[str, Tally]:
    return jax.tree.map(lambda *parts: np.sum(parts, 0), *pieces)


def _some(rng: np.random.Generator, places: Index, stretch: int, most: int) -> Index:
    """Whole stretches of `places`, at `most` that many in all."""
    group = np.arange(len(places)) // stretch
    return (
        places[rng.permutation(len(places) // stretch + 1)[group] < max(most // stretch, 1)]
        if len(places) > most
        else places
    )


def _reviewer(count: Counter, parents: Index, places: Index) -> loop.Reviewer:
    """Each generator keeps its own best checkpoint, by likelihood on what was held out. One piece steers the fading."""

    def review(params: Params) -> Review:
        pieces = list(count(params, parents, places))
        found = {part: -float(tally.mean) for part, tally in _total(pieces).items()}
        # With nothing held out, the least change from the counted start is the safe choice.
        held = {"parent": len(parents), "child": len(places)}
        scores = {part: found[part] if held[part] else float(np.abs(params[part]["output"]).sum()) for part in held}
        steered = fading.steering(params, pieces[0], lambda tried: next(count(tried, parents, places)))
        figures = {f"held_out_{part}": found[part] for part in held}
        return Review(scores, figures, tolerance=TOLERANCE, steered=steered)

    return review


def _has_settled(history: loop.History) -> bool:
    """Whether the two generators together have all but stopped gaining on what is held out."""
    steps = np.array([entry["step"] for entry in history])
    best = np.minimum.accumulate([[entry["held_out_parent"], entry["held_out_child"]] for entry in history]).sum(1)
    gain, lately = best[0] - best[-1], best[steps <= steps[-1] / 2][-1] - best[-1]
    return bool(steps[-1] >= LEAST_STEPS and lately <= LEAST_PROGRESS * gain + TOLERANCE)


def _calibrated(params: Params, tallies: dict[str, Tally]) -> Params:
    """With each choice expected as often as it was made. Noisy steps leave the rare ones furthest off."""

    def bias(part: str) -> np.ndarray:
        old, change = params[part]["output_bias"], np.log((tallies[part].made + 2) / (tallies[part].expected + 2))
        return (old + np.pad(change, ((0, 0), (0, old.shape[1] - change.shape[1])))[..., None]).astype(old.dtype)

    return {part: params[part] | {"output_bias": bias(part)} for part in params}


def _starting_parameters(rng: np.random.Generator, task: TableTask, data: Data) -> tuple[Params, Params]:
    design, statistics = task.design, data.statistics
    slots, codes = statistics.child.interval.shape

    def use_every_layer(
        network: networks.SequenceGenerator, statistics: Statistics, features: Array, cursor: Cursor
    ) -> Array:
        parent = network.embed_parent(features.T)
        context = network(statistics.child, parent, cursor.memory, cursor.past, cursor.moment)[0]
        return network.day_outputs(context) if design.daily else context

    # Only shapes go in: each operation on a real array would be compiled.
    cursor = jax.eval_shape(
        functools.partial(generator.begin, design), statistics, Moment(*np.zeros((4, 1), np.float32))
    )
    parent = np.zeros((1, statistics.parent.interval.size + len(statistics.parent.interval)), np.float32)
    params = {
        "parent": parameters.initial(rng, networks.ParentGenerator(design), statistics.parent),
        "child": parameters.initial(
            rng, networks.SequenceGenerator(design, slots, codes), statistics, parent, cursor, method=use_every_layer
        ),
    }
    sample = {"children": np.zeros((1, 1, slots * (codes + 1)))} | (
        {"parents": parent} if task.adversarial_parents else {}
    )
    moment = jax.eval_shape(functools.partial(networks.time_features, design), cursor.moment)
    return params, parameters.initial(
        rng,
        networks.Critic(),
        sample,
        {"parent": parent, "moment": np.zeros((1, 1, len(moment))), "valid": np.ones((1, 1))},
    )


@functools.lru_cache(16)  # So that equal fits share compiled code.
def _assembled(task: TableTask, given: Optimiser | None, plan: tuple[tuple[int, int, float], ...]) -> tuple[Phase, ...]:
    optimiser, fades = (given, []) if given else (updates.adam(), [fading.optimiser()])
    reading = functools.partial(task.draw, generating=bool(task.extra_losses))
    parts: list[Any] = [
        ("adversarial", task.draw, task.generate, task.score),
        (losses.SPECTRAL, task.draw, task.spectral_losses, None),
        (losses.LIKELIHOOD, reading, task.likelihood_losses, None),
    ]
    return tuple(
        Phase(
            name,
            draw,
            loss,
            optax.chain(optimiser, optax.scale(pace), *fades * (name == losses.LIKELIHOOD)),
            repeats,
            batch,
            critic,
        )
        for (name, draw, loss, critic), (repeats, batch, pace) in zip(parts, plan, strict=True)
    )


def _phases(config: ConfigDict, task: TableTask, optimiser: Optimiser | None) -> tuple[Phase, ...]:
    """Adam would undo a weight on a phase's only loss, so the weight sets that phase's pace."""
    train, loss = config.train, config.loss
    # Short sequences are generated in larger numbers.
    sizes = train.batch, train.critic_batch * min(max(train.window // task.steps, 1), 8)
    batch, critic_batch = map(devices.divisible, sizes)
    spectral = loss.spectral if loss.spectral_kind != "none" and task.steps > 3 else 0
    plan = [
        (train.n_critic, critic_batch, loss.adversarial),
        (train.n_steps_for_spec, critic_batch, spectral),
        (train.n_likelihood, batch, loss.likelihood),
    ]
    heaviest = max((weight for repeats, _, weight in plan if repeats), default=0) or 1
    paces = tuple((n * (w > 0), size, w / heaviest) for n, size, w in plan)
    return _assembled(task, optimiser, paces)


def fit(
    described: table_schema.Described,
    config: ConfigDict,
    choices: Choices,
    checkpoints: Path | None = None,
    cancelled: threading.Event | None = None,
) -> TableModel:
    """`fit_tables` for linked tables. With a `checkpoints` folder, an interrupted or `cancelled` fit resumes."""
    described.schema.check_answered()
    rng, start = np.random.default_rng(config.seed), choices.start
    tables, last = timeline.in_shared_period(described.tables, config.data.min_parents)
    encoding = encoding_fit.fit(tables, described.schema, last, config, rng)
    encoding = encoding_fit.reused(start.encoding, encoding, last) if start else encoding
    encoded = preparing.encode(rng, encoding, tables)
    parents = np.arange(len(encoded.lengths))
    people = parents if tables.people is None else pd.factorize(tables.whose(parents.clip(max=len(tables.parent))))[0]
    if start:
        statistics, design = start.statistics, dataclasses.replace(start.design, first_day=encoding.timeline.first_day)
        sequences = windows.sequences(statistics, *encoded)
    else:
        statistics, design, sequences = preparing.count(config, encoding, encoded, people)

    held = _hold_out(rng, encoded.lengths, people, config.train.validation)
    parent_pool, pool = (np.flatnonzero(~part).astype(np.int32) for part in held)
    data = Data(statistics, sequences, pool, parent_pool)
    usual = int(np.quantile(np.repeat(encoded.lengths, encoded.lengths), 0.9))
    steps = usual if usual <= 1.5 * config.train.window else config.train.window
    stretch = max(steps, config.train.window)
    given = sum(len(column.radices) for column in encoding.parent) + bool(encoding.keyless) if described.given else 0
    task = TableTask(
        design, steps, stretch, config.loss.spectral_kind, not config.loss.likelihood, choices.losses, given
    )
    params, critic = _starting_parameters(rng, task, data)
    selects = config.train.validation and not choices.losses  # Likelihood cannot judge what another loss is for.
    rates = loop.rates_from(config, MOST_STEPS if selects else STEPS_WITHOUT_REVIEWS)
    batch = devices.divisible(config.train.batch)
    passes = {"parent": batch * losses.PARENTS_PER_STRETCH / len(parent_pool), "child": batch * stretch / len(pool)}
    rates = rates._replace(weights=rates.weights | fading.first_decays(passes, config.train.learning_rate))
    held_parents = _some(rng, np.flatnonzero(held[0]), 1, 2 * MOST_REVIEWED_PARENTS)
    held_rows = _some(rng, np.flatnonzero(held[1]), stretch, MOST_REVIEWED_ROWS)
    count = _counter(task, data, max(len(held_rows), 1), max(len(held_parents), 1))
    params, history = loop.train(
        _phases(config, task, choices.optimiser),
        start.params if start else params,
        critic,
        data,
        rates,
        _reviewer(count, held_parents, held_rows) if selects else loop.keep_latest,
        seed=config.seed,
        patience=max(rates.steps // 2, 300),
        until=loop.Until(_has_settled, {}, FALL) if selects and not config.train.steps else None,
        checkpoint=checkpoints and checkpoints / "training",
        cancelled=cancelled,
    )
    if selects and config.loss.likelihood and len(held_parents):
        parents, places = (
            _some(rng, np.arange(len(part)), n, CALIBRATION_BATCHES * most)
            for part, n, most in zip(held, (1, stretch), (MOST_REVIEWED_PARENTS, MOST_REVIEWED_ROWS), strict=True)
        )
        for _ in range(2):
            params = _calibrated(params, _total(count(params, parents, places)))
    notes = {
        "config": config.to_dict(),
        "history": history,
        "parents": len(described.tables.parent),
        "schema": described.schema.to_json(),
        "frames": described.frames,
        "format": described.format and described.format._asdict(),
    }
    return TableModel(statistics, params, encoding, design, saved_models.Notes(notes))
