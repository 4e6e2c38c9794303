"""The one training loop: compiled rounds of phases on the device, and reviews between them on the host."""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tqdm.auto
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from fmd_jax import files
from fmd_jax.data import checkpoints
from fmd_jax.errors import InputError, TrainingError
from fmd_jax.training import devices, updates, wgan
from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Losses, Optimiser, Rates, State

SECONDS_BETWEEN_CHECKPOINTS = 10.0
# Reviews rest on little data, and may not push a weight further than this factor from where it began.
MOST_STEERING = 8.0
History = list[dict[str, float]]


class Rejected(TrainingError):
    """The reviews objected to every checkpoint."""


class Phase(NamedTuple):
    """Part of a round: `repeats` updates of the generator on `loss`, with an optimiser state of its own.

    `draw(key, data, batch)` gives a batch with all its randomness, and `loss(data, params, batch)` named losses.
    With a `critic(data, params, sample, condition)`, `loss` gives a `CriticBatch`, and the critic has `repeats`
    updates before the generator's one. Equal phases share compiled code.
    """

    name: str
    draw: Callable[[PRNGKeyArray, PyTree, int], PyTree]
    loss: Callable[[PyTree, Params, PyTree], Any]
    optimiser: Optimiser
    repeats: int
    batch: int
    critic: Callable[[PyTree, Params, PyTree, PyTree], Array] | None = None


class Review(NamedTuple):
    """The host's view of the averaged generator.

    For each top-level part of the parameters, the latest version whose score is within `tolerance` of the
    lowest is kept. Without scores it is rejected, and `objection` says why. `figures` go into the history.
    From here on, the named weights of the rates are `steered` by a further factor.
    """

    scores: dict[str, float]
    figures: dict[str, float]
    stop: bool = False
    tolerance: float = 0.0
    objection: str = ""
    steered: dict[str, float] | None = None


class Until(NamedTuple):
    """The rate stays at its peak until the history has `settled`, then falls over `fall` times as many updates.

    While it falls, losses have these `weights`.
    """

    settled: Callable[[History], bool]
    weights: dict[str, float]
    fall: float = 1.0


Reviewer = Callable[[Params], Review]


def keep_latest(params: Params) -> Review:
    """The review that always prefers the newest parameters."""
    return Review(dict.fromkeys(params, 0.0), {})


@dataclasses.dataclass
class _Progress:
    rounds: int = 0
    held: int = 0
    best_scores: dict[str, float] = dataclasses.field(default_factory=dict)
    improved_at: int = 0
    history: History = dataclasses.field(default_factory=list)
    stopped: bool = False
    accepted: bool = False
    objection: str = ""
    factors: dict[str, float] = dataclasses.field(default_factory=dict)

    def record(self, step: int, losses: dict[str, float], verdict: Review, patience: float) -> list[str]:
        """Enter a review; return the parts that it makes the best so far."""
        self.best_scores |= {part: min(x, self.best_scores.get(part, x)) for part, x in verdict.scores.items()}
        better = [part for part, x in verdict.scores.items() if x <= self.best_scores[part] + verdict.tolerance]
        self.improved_at = step if better else self.improved_at
        self.history.append({"step": step, **losses, **verdict.figures})
        self.stopped = step > 0 and (verdict.stop or step - self.improved_at >= patience)
        self.accepted, self.objection = self.accepted or (step > 0 and not verdict.objection), verdict.objection
        for name, factor in (verdict.steered or {}).items():
            self.factors[name] = min(max(factor * self.factors.get(name, 1), 1 / MOST_STEERING), MOST_STEERING)
        return better


def rates_from(config: ConfigDict, default_steps: int) -> Rates:
    """The rates that the `train` and `loss` parts of a config ask for; 0 steps means `default_steps`."""
    train, weights = config.train, {name: value for name, value in config.loss.items() if isinstance(value, float)}
    steps = train.steps or default_steps
    return Rates(
        train.learning_rate,
        train.critic_rate,
        weights,
        steps,
        min(100, steps // 10),
        train.final_rate,
        train.averaging,
    )


def _run_phase(
    phase: Phase, mesh: Mesh, key: PRNGKeyArray, data: PyTree, rates: Rates, state: State
) -> tuple[State, Losses]:
    def update(state: State, _: None) -> tuple[State, Losses]:
        batch = devices.split_batch(phase.draw(jax.random.fold_in(key, state.step), data, phase.batch), mesh)
        return updates.generator_step(state, rates, lambda p: phase.loss(data, p, batch), phase.name, phase.optimiser)

    if not phase.critic:
        return jax.lax.scan(update, state, length=phase.repeats)
    draw_key, mix_key = jax.random.split(jax.random.fold_in(key, state.step))
    flat = phase.draw(draw_key, data, phase.repeats * phase.batch)
    batches = jax.tree.map(lambda x: x.reshape(phase.batch, phase.repeats, *x.shape[1:]).swapaxes(0, 1), flat)
    batches, mix = devices.split_batch((batches, jax.random.uniform(mix_key, (phase.repeats, phase.batch))), mesh, 1)
    generate, score = functools.partial(phase.loss, data), functools.partial(phase.critic, data)
    return wgan.wgan_gp_step(
        state, batches, mix, rates, generate=generate, score=score, name=phase.name, optimiser=phase.optimiser
    )


@devices.program("phases", "mesh", kept=devices.TRAININGS_KEPT)
def run_rounds(
    phases: tuple[Phase, ...], mesh: Mesh, seed: Array, state: State, data: PyTree, rates: Rates, count: Array
) -> tuple[State, Losses]:
    """`count` rounds, and their mean losses. Randomness depends on seed and step alone, so a run can resume."""

    @jax.jit  # Traced once, though called for its shapes and again in the loop.
    def one_round(state: State) -> tuple[State, Losses]:
        losses: Losses = {}
        for phase in phases:
            state, found = _run_phase(phase, mesh, devices.key(seed), data, rates, state)
            losses = jax.tree.map(jnp.mean, found) | losses
        return state, losses

    def accumulate(_: Array, carry: tuple[State, Losses]) -> tuple[State, Losses]:
        state, losses = one_round(carry[0])
        return state, jax.tree.map(lambda total, loss: total + loss / count, carry[1], losses)

    zeros = jax.tree.map(lambda leaf: jnp.zeros((), leaf.dtype), jax.eval_shape(one_round, state)[1])
    state, losses = jax.lax.fori_loop(0, count, accumulate, (state, zeros))
    return jax.lax.with_sharding_constraint((state, losses), jax.NamedSharding(mesh, jax.P()))


def _resumed(checkpoint: Path | None, fresh: tuple[State, Params]) -> tuple[tuple[State, Params], _Progress] | None:
    """A checkpoint of an earlier format is passed over: its state is that of other code."""
    if checkpoint:
        files.recover(checkpoint)
    stored = checkpoints.read(checkpoint) if checkpoint and checkpoint.exists() else None
    if stored is None or stored.version != checkpoints.FORMAT_VERSION:
        return None
    return jax.tree.unflatten(jax.tree.structure(fresh), stored.arrays.values()), _Progress(**stored.description)


def train(
    phases: Sequence[Phase],
    generator: Params,
    critic: Params,
    data: PyTree,
    rates: Rates,
    review: Reviewer = keep_latest,
    *,
    seed: int,
    over: Sequence[jax.Device] | None = None,
    patience: float = math.inf,
    until: Until | None = None,
    checkpoint: Path | None = None,
    label: str = "training",
    cancelled: threading.Event | None = None,
) -> tuple[Params, History]:
    """Train for `rates.steps` generator updates, rounded up to whole rounds; return the best parameters.

    Batches are split `over` all devices, unless some are named. Training ends early when a review says so, or
    after `patience` updates without a better score. With `until`, `rates.steps` is only the most. With `checkpoint`, a
    later call goes on from the last one saved and gives what an unbroken call gives. Ctrl-C reaches only the main
    thread, which sets `cancelled` for the others.
    """
    phases = tuple(phase for phase in phases if phase.repeats)
    if not phases:
        raise InputError("every phase of training is switched off; give a loss a weight and some updates")
    optimisers = {phase.name: phase.optimiser for phase in phases}
    optimisers |= {"critic": wgan.critic_optimiser()} if any(phase.critic for phase in phases) else {}
    per_round = sum(1 if phase.critic else phase.repeats for phase in phases)
    most, fewest = -(-rates.steps // per_round), max(32 // per_round, 1)
    stretch = 1 + until.fall if until else 1
    longest_hold = int(most / stretch) if until else 0
    fresh = updates.start(generator, critic, optimisers), dict(generator)
    (state, best), progress = _resumed(checkpoint, fresh) or (fresh, _Progress())

    def take_stock(losses: dict[str, float]) -> None:
        step, average = progress.rounds * per_round, jax.device_get(state.average)
        if broken := [name for name, value in losses.items() if not math.isfinite(value)]:
            raise TrainingError(
                f"the {broken[0]} loss stopped being finite before step {step}; lower config.train.learning_rate"
            )
        best.update({part: average[part] for part in progress.record(step, losses, review(average), patience)})

    def advance(now: Rates, count: int) -> tuple[State, Losses]:
        traced = devices.replicate(jax.tree.map(np.float32, now), mesh)
        return run_rounds(phases, mesh, device_seed, state, data, traced, np.int32(count))

    mesh, saved_at = devices.mesh(over or jax.devices()), time.monotonic()
    state, data, device_seed = devices.replicate((state, data, np.uint32(seed)), mesh)
    with ThreadPoolExecutor(1) as pool:
        if mesh.size == 1 and review is not keep_latest:  # The rounds compile while the review does.
            pool.submit(advance, rates, 0)
        if not progress.history:
            take_stock({})
    quiet, done = None if devices.is_writer() and label else True, progress.rounds * per_round
    with tqdm.auto.tqdm(desc=label, initial=done, unit="step", leave=False, disable=quiet) as bar:
        while not progress.stopped:
            if cancelled and cancelled.is_set():
                raise KeyboardInterrupt
            if until and not progress.held and (progress.rounds >= longest_hold or until.settled(progress.history)):
                progress.held = progress.rounds
            total = math.ceil(stretch * progress.held) or most
            if progress.rounds >= total:
                break
            hold = progress.held or longest_hold
            end = hold if hold > progress.rounds else total
            bar.total = None if end < total else total * per_round
            weights = rates.weights | (until.weights if until and progress.held else {})
            weights |= {name: factor * weights[name] for name, factor in progress.factors.items()}
            now = rates._replace(steps=total * per_round, hold=hold * per_round, weights=weights)
            # Reviews are dense at first, when tiny data sets are already learnt by heart.
            count = min(max(min(progress.rounds // 4, total // 16), fewest), end - progress.rounds)
            state, losses = advance(now, count)
            progress.rounds += count
            take_stock({name: float(value) for name, value in jax.device_get(losses).items()})
            bar.update(count * per_round)
            if checkpoint and devices.is_writer() and time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                checkpoints.write(checkpoint, checkpoints.named_leaves((state, best)), dataclasses.asdict(progress))
                saved_at = time.monotonic()
    if not progress.accepted:
        raise Rejected(progress.objection)
    return best, progress.history
