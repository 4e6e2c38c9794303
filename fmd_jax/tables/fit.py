"""Fitting Sequential RC-TGAN: encode, count, then train the networks."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, Bool
from ml_collections import ConfigDict

from fmd_jax.data import saved_models
from fmd_jax.schema import table_schema
from fmd_jax.schema.relational import Linked
from fmd_jax.tables import columns, counting, generator, losses, networks, rows, windows
from fmd_jax.tables import encoding as encodings
from fmd_jax.tables.columns import Slots
from fmd_jax.tables.encoding import Encoding
from fmd_jax.tables.generator import Gaps, Statistics
from fmd_jax.tables.losses import Data, TableTask
from fmd_jax.tables.model import TableModel
from fmd_jax.tables.networks import Design, Moment
from fmd_jax.tables.numeric import Numeric
from fmd_jax.tables.windows import Sequences
from fmd_jax.training import devices, loop, parameters, updates
from fmd_jax.training.choices import Choices
from fmd_jax.training.loop import Phase, Review
from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Optimiser

LEAST_PARENTS_TO_HOLD_OUT = 10
MOST_REVIEWED_ROWS = 16_384
# In nats a row. Held-out parents cannot tell checkpoints this close apart, and later ones are less noisy.
TOLERANCE = 0.002
FULL_BATCH_UNITS = 1200
MOST_STAMPS = 4_000
LEAST_PARENTS_FOR_A_STAMP = 5


def _with_keyless(
    rng: np.random.Generator, encoding: Encoding, tables: Linked, parents: Slots, children: Slots
) -> tuple[Linked, Slots, Slots]:
    """Each keyless row, up to as many as there are parents, as the only row of a stand-in."""
    count = len(tables.parent)
    chosen = rng.permutation(len(tables.keyless))[:count]
    models, rows = rng.integers(count, size=len(chosen)), tables.keyless.take(chosen)
    loose = encodings.encode_children(encoding, rows, pd.Series(np.full(len(rows), encoding.least_gap)))
    tables = tables._replace(
        parent=pd.concat([tables.parent, tables.parent.take(models)]),
        child=pd.concat([tables.child, rows]),
        owner=np.append(tables.owner, count + np.arange(len(rows))),
        ticks=np.append(tables.ticks, tables.keyless_ticks[chosen]),
    )
    return tables, columns.append(parents, encodings.stand_ins(parents, models)), columns.append(children, loose)


def _gap_table(encoding: Encoding, codes: int) -> Gaps:
    codec = encoding.gap.codec
    assert isinstance(codec, Numeric)
    values = np.resize(np.nan_to_num(codec.mass_values), codes)
    return Gaps(*(np.array(x, np.float32) for x in (values, codec.positions or (0, 1), codec.knots or (0, 1))))


def _design(config: ConfigDict, encoding: Encoding, tables: Linked, statistics: Statistics, data: Sequences) -> Design:
    span, slots = max(encoding.last, 1), len(statistics.child.interval)
    return Design(
        width=min(config.model.width + 8 * (slots - 1), 3 * config.model.width),
        recurrent=config.model.recurrent,
        parent_numeric=bool(statistics.parent.interval.any()),
        child_numeric=bool(statistics.child.interval.any()),
        span=span,
        periods=tuple(period for period in encoding.clock.periods() if period < span),
        stamped=config.model.recurrent
        and span <= MOST_STAMPS
        and min(len(tables.child) / (span + 1), len(tables.parent)) >= LEAST_PARENTS_FOR_A_STAMP
        and counting.dates_matter(data.children, tables.ticks.clip(0, span), tables.first),
        season=counting.season(np.asarray(data.children.level), tables.first),
        least_gap=encoding.least_gap,
        irregular=bool(encoding.gap.radices),
        longest=max(int(encodings.span_of(encoding.count)[1]), 1),
        mean_length=len(tables.child) / len(tables.parent),
    )


def _hold_out(
    rng: np.random.Generator, tables: Linked, share: float
) -> tuple[Bool[np.ndarray, " parent"], Bool[np.ndarray, " row"]]:
    """Parents and their rows or, where parents are few, single rows."""
    parents, fertile = np.zeros(len(tables.parent), bool), np.count_nonzero(tables.lengths)
    if fertile < LEAST_PARENTS_TO_HOLD_OUT:
        return parents, rng.permutation(len(tables.owner)) < int(share * len(tables.owner))
    for group in (np.flatnonzero(tables.lengths), np.flatnonzero(tables.lengths == 0)):
        parents[rng.permutation(group)[: min(round(share * len(group)), 2000)]] = True
    return parents, parents[tables.owner]


_held_out_likelihoods = devices.program("self", "held_out")(TableTask.mean_likelihoods)


def _reviewer(
    rng: np.random.Generator, task: TableTask, data: Data, tables: Linked, held_parents: np.ndarray
) -> loop.Reviewer:
    """Each generator keeps its own best checkpoint, by likelihood on what was held out."""
    held_rows = np.flatnonzero(~np.asarray(data.trains))
    owner = tables.owner[held_rows]
    starts = (
        np.unique(np.stack([owner, (held_rows - tables.offsets[owner]) // task.steps * task.steps], 1), axis=0)
        if len(owner)
        else np.zeros((1, 2), int)
    )
    parent, start = rng.permutation(starts)[: MOST_REVIEWED_ROWS // task.steps].T
    lone = np.flatnonzero(held_parents) if held_parents.any() else np.zeros(1, int)
    batch = losses.Batch(*(x.astype(np.int32) for x in (parent, start, lone)))
    data, batch = devices.replicate((data, batch), devices.mesh(jax.local_devices()[:1]))

    def review(params: Params) -> Review:
        parent, child = (-float(x) for x in _held_out_likelihoods(task, data, params, batch, True))
        # With nothing held out, the least change from the counted start is the safe choice.
        change = {part: float(np.abs(params[part]["output"]).sum()) for part in params}
        scores = {
            "parent": parent if held_parents.any() else change["parent"],
            "child": child if len(owner) else change["child"],
        }
        return Review(scores, {"held_out_parent": parent, "held_out_child": child}, tolerance=TOLERANCE)

    return review


def _starting_parameters(rng: np.random.Generator, task: TableTask, data: Data) -> tuple[Params, Params]:
    design, statistics = task.design, data.statistics
    slots, codes = statistics.child.interval.shape

    def use_every_layer(network: networks.SequenceGenerator, statistics: Statistics, zeros: Array) -> Array:
        parent = network.embed_parent(
            networks.flatten(rows.features(statistics.parent, rows.no_past(statistics.parent, 1).last))
        )
        past = rows.no_past(statistics.child, 1)
        return network(statistics.child, parent, generator.blank_memory(design, 1), past, Moment(*zeros))[0]

    params = {
        "parent": parameters.initial(rng, networks.ParentGenerator(design), statistics.parent),
        "child": parameters.initial(
            rng, networks.SequenceGenerator(design, slots, codes), statistics, np.zeros((4, 1)), method=use_every_layer
        ),
    }
    parent = np.zeros((1, statistics.parent.interval.size + len(statistics.parent.interval)))
    sample = {"children": np.zeros((1, 1, slots * (codes + 1)))} | (
        {"parents": parent} if task.adversarial_parents else {}
    )
    moment = jax.eval_shape(lambda: networks.time_features(design, Moment(*jnp.zeros((4, 1)))))
    return params, parameters.initial(
        rng,
        networks.Critic(),
        sample,
        {"parent": parent, "moment": np.zeros((1, 1, len(moment))), "valid": np.ones((1, 1))},
    )


@functools.lru_cache(16)  # So that equal fits share compiled code.
def _assembled(task: TableTask, optimiser: Optimiser, plan: tuple[tuple[int, int, float], ...]) -> tuple[Phase, ...]:
    reading = functools.partial(task.draw, generating=bool(task.extra_losses))
    parts: list[Any] = [
        ("adversarial", task.draw, task.generate, task.score),
        (losses.SPECTRAL, task.draw, task.spectral_losses, None),
        (losses.LIKELIHOOD, reading, task.likelihood_losses, None),
    ]
    return tuple(
        Phase(name, draw, loss, optax.chain(optimiser, optax.scale(pace)), repeats, batch, critic)
        for (name, draw, loss, critic), (repeats, batch, pace) in zip(parts, plan, strict=True)
    )


def _phases(config: ConfigDict, task: TableTask, units: int, optimiser: Optimiser | None) -> tuple[Phase, ...]:
    """Adam would undo a weight on a phase's only loss, so the weight sets that phase's pace."""
    train, loss = config.train, config.loss
    # Short sequences come in larger numbers, and on a CPU rows with many hidden `units` in smaller ones.
    factor = min(max(train.window // task.steps, 1), 8) * (
        np.clip(FULL_BATCH_UNITS / units, 0.25, 1) if devices.on_cpu() else 1
    )
    batch, critic_batch = (devices.divisible(int(np.ceil(size * factor))) for size in (train.batch, train.critic_batch))
    spectral = loss.spectral if loss.spectral_kind != "none" and task.steps > 3 else 0
    plan = [
        (train.n_critic, critic_batch, loss.adversarial),
        (train.n_steps_for_spec, critic_batch, spectral),
        (train.n_likelihood, batch, loss.likelihood),
    ]
    heaviest = max((weight for repeats, _, weight in plan if repeats), default=0) or 1
    return _assembled(
        task, optimiser or updates.adam(), tuple((n * (w > 0), size, w / heaviest) for n, size, w in plan)
    )


def _count(
    config: ConfigDict, encoding: Encoding, tables: Linked, parents: Slots, children: Slots
) -> tuple[Statistics, Design]:
    """All that is settled before the first gradient step."""
    likelihood = config.loss.likelihood > 0
    first = tables.first if config.model.recurrent else np.arange(len(tables.child))
    child = counting.vocabulary(encoding.child_columns, children, first, likelihood)
    parent = counting.vocabulary(encoding.parent_columns, parents, np.arange(len(tables.parent)), likelihood)
    unfixed = np.full((len(children.codes), 1), -1, np.int8)
    statistics = Statistics(parent, child, _gap_table(encoding, child.interval.shape[1]), unfixed)
    design = _design(config, encoding, tables, statistics, windows.sequences(statistics, tables, parents, children))
    if design.stamped:
        inside = (tables.ticks >= 0) & (tables.ticks <= design.span) & likelihood
        statistics = statistics._replace(
            fixed_by_date=counting.fixed_by_date(children.codes[:, inside], tables.ticks[inside], design.span)
            if likelihood
            else np.tile(unfixed, design.span + 2)
        )
    return statistics, design


def fit(
    described: table_schema.Described, config: ConfigDict, choices: Choices, checkpoints: Path | None = None
) -> TableModel:
    """`fit_tables` for linked tables. With a `checkpoints` folder, an interrupted fit resumes."""
    described.schema.check_answered()
    rng, start = np.random.default_rng(config.seed), choices.start
    tables, last = encodings.in_shared_period(described.tables, config.data.min_parents)
    encoding = encodings.fit(tables, described.schema, last, config, rng)
    encoding = encodings.reused(start.encoding, encoding) if start else encoding
    parents, children = encodings.encode(encoding, tables)
    if encoding.keyless:
        tables, parents, children = _with_keyless(rng, encoding, tables, parents, children)
    parents, children = counting.fill_withheld(parents, rng), counting.fill_withheld(children, rng)
    statistics, design = (
        (start.statistics, start.design) if start else _count(config, encoding, tables, parents, children)
    )

    held_parents, held_rows = _hold_out(rng, tables, config.train.validation)
    pools = (tables.owner[~held_rows].astype(np.int32), np.flatnonzero(~held_parents).astype(np.int32))
    data = Data(statistics, windows.sequences(statistics, tables, parents, children), ~held_rows, *pools)
    usual = int(np.quantile(tables.lengths[tables.owner], 0.9))
    steps = usual if usual <= 1.5 * config.train.window else config.train.window
    task = TableTask(design, steps, config.loss.spectral_kind, not config.loss.likelihood, choices.losses)
    rates = loop.rates_from(config, default_steps=int(np.clip(2.5 * np.sqrt(children.codes[:10].size), 600, 3000)))
    params, critic = _starting_parameters(rng, task, data)
    selects = config.train.validation and not choices.losses  # Likelihood cannot judge what another loss is for.
    params, history = loop.train(
        _phases(config, task, len(children.codes) * design.width, choices.optimiser),
        start.params if start else params,
        critic,
        data,
        rates,
        _reviewer(rng, task, data, tables, held_parents) if selects else loop.keep_latest,
        seed=config.seed,
        patience=max(rates.steps // 2, 300),
        checkpoint=checkpoints and checkpoints / "training",
    )
    notes = {
        "config": config.to_dict(),
        "history": history,
        "parents": len(described.tables.parent),
        "schema": described.schema.to_json(),
        "frames": described.frames,
        "format": described.format and described.format._asdict(),
    }
    return TableModel(statistics, params, encoding, design, saved_models.Notes(notes))
