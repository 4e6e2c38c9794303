"""Fitting Sequential RC-TGAN: encode, count, then train the networks."""

from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from fmd_jax import config as configs
from fmd_jax import loading
from fmd_jax.data import relational
from fmd_jax.data.relational import Linked
from fmd_jax.errors import InputError
from fmd_jax.tables import counting, generator, losses, networks, rows, windows
from fmd_jax.tables import schema as schemas
from fmd_jax.tables.generator import Gaps, Statistics
from fmd_jax.tables.losses import Data, TableTask
from fmd_jax.tables.model import TableModel
from fmd_jax.tables.networks import Design, Moment
from fmd_jax.tables.numeric import Numeric
from fmd_jax.tables.schema import Schema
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
    parent: pd.DataFrame | None,
    child: pd.DataFrame | None = None,
    *,
    key: relational.Key = "",
    time: str = "",
    seed: int | None = None,
    steps: int | None = None,
    config: configs.ConfigLike = None,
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
    parent, child = (None, parent) if child is None else (parent, child)
    tables = relational.link(
        parent, child, key or settings.data.key, time or settings.data.time, settings.data.date_order
    )
    return fit(tables, parent is None, settings)


def _gap_table(schema: Schema, codes: int) -> Gaps:
    codec = schema.gap.codec
    assert isinstance(codec, Numeric)
    values = np.resize(np.nan_to_num(codec.mass_values), codes)
    return Gaps(*(np.array(x, np.float32) for x in (values, codec.positions or (0, 1), codec.knots or (0, 1))))


def _design(config: ConfigDict, schema: Schema, tables: Linked, statistics: Statistics, data: Sequences) -> Design:
    span, slots = max(schema.last, 1), len(statistics.child.interval)
    return Design(
        width=min(config.model.width + 8 * (slots - 1), 3 * config.model.width),
        recurrent=config.model.recurrent,
        parent_numeric=bool(statistics.parent.interval.any()),
        child_numeric=bool(statistics.child.interval.any()),
        span=span,
        periods=tuple(period for period in schema.clock.periods() if period < span),
        stamped=config.model.recurrent
        and span <= MOST_STAMPS
        and min(len(tables.child) / (span + 1), len(tables.parent)) >= LEAST_PARENTS_FOR_A_STAMP
        and counting.dates_matter(data.children, tables.ticks, tables.offsets[tables.owner]),
        season=counting.season(np.asarray(data.children.level), tables.offsets[tables.owner]),
        least_gap=schema.least_gap,
        irregular=bool(schema.gap.radices),
        longest=int(tables.lengths.max()),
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


def fit(tables: Linked, flat: bool, config: ConfigDict, checkpoints: Path | None = None) -> TableModel:
    """`fit_tables` for linked tables. With a `checkpoints` folder, an interrupted fit resumes."""
    devices.enable_compile_cache()
    rng, likelihood = np.random.default_rng(config.seed), config.loss.likelihood > 0
    schema = schemas.fit(tables, config, flat, rng)
    parents, children = (counting.fill_withheld(slots, rng) for slots in schemas.encode(schema, tables))
    first = tables.offsets[tables.owner] if config.model.recurrent else np.arange(len(tables.child))
    child_vocabulary = counting.vocabulary(schema.child_columns, children, first, likelihood)
    parent_vocabulary = counting.vocabulary(schema.parent_columns, parents, np.arange(len(tables.parent)), likelihood)
    statistics = Statistics(
        parent_vocabulary,
        child_vocabulary,
        _gap_table(schema, child_vocabulary.interval.shape[1]),
        np.full((len(children.codes), 1), -1, np.int8),
    )
    sequences = windows.sequences(statistics, tables, parents, children)
    design = _design(config, schema, tables, statistics, sequences)
    if design.stamped:
        fixed = counting.fixed_by_date(children.codes, tables.ticks, design.span)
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
    notes = loading.Notes({"config": config.to_dict(), "history": history, "parents": len(tables.parent)})
    return TableModel(statistics, params, schema, design, notes)
