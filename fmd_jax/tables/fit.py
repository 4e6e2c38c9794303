"""Fitting Sequential RC-TGAN: encode, count, then train the networks."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from fmd_jax import config as configs
from fmd_jax.data import frames, saved_models
from fmd_jax.errors import InputError
from fmd_jax.schema import description, relational, table_schema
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
from fmd_jax.training import devices, loop, wgan
from fmd_jax.training.loop import Phase, Review
from fmd_jax.training.parameters import initial_parameters
from fmd_jax.training.wgan import Params

LEAST_PARENTS_TO_HOLD_OUT = 10
MOST_REVIEWED_ROWS = 16_384
# In nats a row. Held-out parents cannot tell checkpoints this close apart, and later ones are less noisy.
TOLERANCE = 0.002
FULL_BATCH_UNITS = 1200
MOST_STAMPS = 4_000
LEAST_PARENTS_FOR_A_STAMP = 5


def fit_tables(
    parent: Any,
    child: Any = None,
    *,
    key: relational.Key = "",
    time: str = "",
    seed: int | None = None,
    steps: int | None = None,
    config: configs.ConfigLike = None,
    schema: description.SchemaLike = None,
) -> TableModel:
    """Fit Sequential RC-TGAN.

    Args:
      parent: one row for each key. For one flat table pass None, or pass that table alone; its columns that
        are constant within a key then become the parent.
      child: rows with a key and a time, in any order.
      key: the column or columns that link the two.
      time: the child's column of numbers or dates that orders each parent's rows.
      seed: overrides `config.seed`.
      steps: overrides `config.train.steps`.
      config: a config, the name of a bundled one, or changes such as {"data.types": "zip:category"}.
    """
    settings = configs.resolve(configs.tables(), config, seed, steps)
    data = table_schema.from_user(parent, child, settings.data, schema, key, time)
    model = fit(data, settings)
    kinds = frames.kind_of(child if parent is None else parent), frames.kind_of(parent if child is None else child)
    return dataclasses.replace(model, notes=saved_models.Notes({**model.notes, "frames": kinds}))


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


@devices.program("task")
def _held_out_losses(task: TableTask, data: Data, params: Params, batch: losses.Batch) -> Float[Array, " 2"]:
    window = windows.cut(task.design, data.statistics, data.sequences, batch.parent, batch.start, task.steps)
    counts = window.valid & ~data.trains[window.place]
    children = jnp.where(
        counts, losses.child_log_likelihood(task.design, data.statistics, params, window), 0
    ).sum() / jnp.maximum(counts.sum(), 1)
    parents = losses.parent_log_likelihood(
        task.design, data.statistics, params, windows.take_rows(data.sequences.parents, batch.lone_parent)
    )
    return -jnp.stack([parents.mean(), children])


def _reviewer(
    rng: np.random.Generator, task: TableTask, data: Data, tables: Linked, held_parents: np.ndarray, wanted: bool
) -> Callable[[Params], Review]:
    """Each generator keeps its own best checkpoint, by likelihood on what was held out."""
    held_rows = np.flatnonzero(~np.asarray(data.trains))
    if not wanted:
        return loop.keep_latest
    owner = tables.owner[held_rows]
    starts = (
        np.unique(np.stack([owner, (held_rows - tables.offsets[owner]) // task.steps * task.steps], 1), axis=0)
        if len(owner)
        else np.zeros((1, 2), int)
    )
    parent, start = rng.permutation(starts)[: MOST_REVIEWED_ROWS // task.steps].T
    batch = losses.Batch(
        parent,
        start,
        np.flatnonzero(held_parents) if held_parents.any() else np.zeros(1, int),
    )
    data, batch = devices.replicate((data, batch), devices.mesh(jax.local_devices()[:1]))

    def review(params: Params) -> Review:
        parent, child = map(float, jax.device_get(_held_out_losses(task, data, params, batch)))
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

    def use_every_layer(network: networks.SequenceGenerator) -> Array:
        parent = network.embed_parent(
            networks.flatten(rows.features(statistics.parent, rows.no_past(statistics.parent, 1).last))
        )
        past = rows.no_past(statistics.child, 1)
        return network(statistics.child, parent, generator.blank_memory(design, 1), past, Moment(*jnp.zeros((4, 1))))[0]

    params = {
        "parent": initial_parameters(rng, networks.ParentGenerator(design), statistics.parent),
        "child": initial_parameters(rng, networks.SequenceGenerator(design, slots, codes), method=use_every_layer),
    }
    parent = np.zeros((1, statistics.parent.interval.size + len(statistics.parent.interval)))
    sample = {"children": np.zeros((1, 1, slots * (codes + 1)))} | (
        {"parents": parent} if task.adversarial_parents else {}
    )
    moment = jax.eval_shape(lambda: networks.time_features(design, Moment(*jnp.zeros((4, 1)))))
    return params, initial_parameters(
        rng,
        networks.Critic(),
        sample,
        {"parent": parent, "moment": np.zeros((1, 1, len(moment))), "valid": np.ones((1, 1))},
    )


def _phases(config: ConfigDict, steps: int, units: int) -> tuple[Phase, ...]:
    train, loss = config.train, config.loss
    # Short sequences come in larger numbers, and on a CPU rows with many hidden `units` in smaller ones.
    factor = min(max(train.window // steps, 1), 8) * (
        np.clip(FULL_BATCH_UNITS / units, 0.25, 1) if devices.on_cpu() else 1
    )
    batch, critic_batch = (devices.divisible(int(np.ceil(size * factor))) for size in (train.batch, train.critic_batch))
    phases = (
        Phase(loop.ADVERSARIAL, train.n_critic * (loss.adversarial > 0), critic_batch),
        Phase(
            losses.SPECTRAL,
            train.n_steps_for_spec * (loss.spectral > 0 and loss.spectral_kind != "none" and steps > 3),
            critic_batch,
        ),
        Phase(losses.LIKELIHOOD, train.n_likelihood * (loss.likelihood > 0), batch),
    )
    if not any(phase.repeats for phase in phases):
        raise InputError("every loss is switched off; give config.loss.likelihood or config.loss.adversarial a weight")
    return phases


def fit(described: table_schema.Described, config: ConfigDict, checkpoints: Path | None = None) -> TableModel:
    """`fit_tables` for linked tables. With a `checkpoints` folder, an interrupted fit resumes."""
    rng, likelihood = np.random.default_rng(config.seed), config.loss.likelihood > 0
    described.schema.check_answered()
    tables, last = encodings.in_shared_period(described.tables, config.data.min_parents)
    encoding = encodings.fit(tables, described.schema, last, config, rng)
    parents, children = encodings.encode(encoding, tables)
    if encoding.keyless:
        tables, parents, children = _with_keyless(rng, encoding, tables, parents, children)
    parents, children = counting.fill_withheld(parents, rng), counting.fill_withheld(children, rng)
    first = tables.first if config.model.recurrent else np.arange(len(tables.child))
    child_vocabulary = counting.vocabulary(encoding.child_columns, children, first, likelihood)
    parent_vocabulary = counting.vocabulary(encoding.parent_columns, parents, np.arange(len(tables.parent)), likelihood)
    statistics = Statistics(
        parent_vocabulary,
        child_vocabulary,
        _gap_table(encoding, child_vocabulary.interval.shape[1]),
        np.full((len(children.codes), 1), -1, np.int8),
    )
    sequences = windows.sequences(statistics, tables, parents, children)
    design = _design(config, encoding, tables, statistics, sequences)
    if design.stamped:
        fixed = counting.fixed_by_date(
            children.codes,
            np.where(tables.ticks < 0, design.span + 1, tables.ticks.clip(max=design.span + 1)),
            design.span,
        )
        fixed[:, -1] = -1
        statistics = statistics._replace(fixed_by_date=fixed if likelihood else np.full_like(fixed, -1))

    held_parents, held_rows = _hold_out(rng, tables, config.train.validation)
    pools = (tables.owner[~held_rows].astype(np.int32), np.flatnonzero(~held_parents).astype(np.int32))
    data = Data(statistics, sequences, ~held_rows, *pools)
    usual = int(np.quantile(tables.lengths[tables.owner], 0.9))
    task = TableTask(
        design,
        usual if usual <= 1.5 * config.train.window else config.train.window,
        config.loss.spectral_kind,
        not likelihood,
    )
    rates = loop.rates_from(config, default_steps=int(np.clip(2.5 * np.sqrt(children.codes[:10].size), 600, 3000)))
    params, history = loop.train(
        task,
        _phases(config, task.steps, len(children.codes) * design.width),
        wgan.init(*_starting_parameters(rng, task, data)),
        data,
        rates,
        _reviewer(rng, task, data, tables, held_parents, config.train.validation > 0),
        seed=config.seed,
        patience=max(rates.steps // 2, 300),
        checkpoint=checkpoints and checkpoints / "training",
    )
    notes = {
        "config": config.to_dict(),
        "history": history,
        "parents": len(described.tables.parent),
        "schema": described.schema.to_json(),
        "format": described.format and described.format._asdict(),
    }
    return TableModel(statistics, params, encoding, design, saved_models.Notes(notes))
