"""The one training loop: compiled rounds on the device, and reviews between them on the host."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import tqdm.auto
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from fmd_jax import files
from fmd_jax.data import checkpoints
from fmd_jax.errors import TrainingError
from fmd_jax.training import devices, wgan
from fmd_jax.training.wgan import Contest, Losses, Params, Rates, State

SECONDS_BETWEEN_CHECKPOINTS = 10.0
ADVERSARIAL = "adversarial"
History = list[dict[str, float]]


class Task(Protocol):
    """A model's side of training. It must be hashable: equal tasks share compiled code."""

    def draw(self, key: PRNGKeyArray, data: PyTree, phase: "Phase") -> PyTree:
        """A batch with all its randomness; every leaf has a leading axis of `phase.batch`."""

    def losses(self, phase: "Phase", data: PyTree, params: Params, batch: PyTree) -> Losses:
        """The generator's losses in a phase without the critic."""


class AdversarialTask(Task, Protocol):
    """A task that can have an ADVERSARIAL phase."""

    def generate(self, data: PyTree, params: Params, batch: PyTree) -> Contest:
        """The generator's move in the adversarial phase."""

    def score(self, data: PyTree, critic: Params, sample: PyTree, condition: PyTree) -> Float[Array, " batch"]:
        """The critic."""


class Phase(NamedTuple):
    """Part of a round: `repeats` generator updates or, if ADVERSARIAL, that many critic updates and then one."""

    name: str
    repeats: int
    batch: int


class Review(NamedTuple):
    """The host's view of the averaged generator.

    For each top-level part of the parameters, the latest version whose score is within `tolerance` of the
    lowest is kept. `figures` go into the history.
    """

    scores: dict[str, float]
    figures: dict[str, float]
    stop: bool = False
    tolerance: float = 0.0


def keep_latest(params: Params) -> Review:
    """The review that always prefers the newest parameters."""
    return Review(dict.fromkeys(params, 0.0), {})


@dataclasses.dataclass
class _Progress:
    rounds: int = 0
    best_scores: dict[str, float] = dataclasses.field(default_factory=dict)
    improved_at: int = 0
    history: History = dataclasses.field(default_factory=list)
    stopped: bool = False
    accepted: bool = False


def rates_from(config: ConfigDict, default_steps: int) -> Rates:
    """The rates that the `train` and `loss` parts of a config ask for; 0 steps means `default_steps`."""
    train, weights = config.train, {name: value for name, value in config.loss.items() if isinstance(value, float)}
    steps = train.steps or default_steps
    return Rates(
        train.learning_rate, train.critic_rate, weights, steps, min(100, steps // 10), train.final_rate, train.averaging
    )


@devices.program("task", "phases", "mesh")
def run_rounds(
    task: AdversarialTask,
    phases: tuple[Phase, ...],
    mesh: Mesh,
    seed: Array,
    state: State,
    data: PyTree,
    rates: Rates,
    count: Array,
) -> tuple[State, Losses]:
    """`count` rounds, and their mean losses. Randomness depends on seed and step alone, so a run can resume."""

    def adversarial(phase: Phase, state: State) -> tuple[State, Losses]:
        draw_key, mix_key = jax.random.split(jax.random.fold_in(devices.key(seed), state.step))
        flat = task.draw(draw_key, data, phase._replace(batch=phase.repeats * phase.batch))
        batches = jax.tree.map(lambda x: x.reshape(phase.batch, phase.repeats, *x.shape[1:]).swapaxes(0, 1), flat)
        batches, mix = devices.split_batch(
            (batches, jax.random.uniform(mix_key, (phase.repeats, phase.batch))), mesh, 1
        )
        generate, score = functools.partial(task.generate, data), functools.partial(task.score, data)
        return wgan.wgan_gp_step(state, batches, mix, rates, generate=generate, score=score)

    def plain(phase: Phase, state: State, _: None) -> tuple[State, Losses]:
        batch = devices.split_batch(task.draw(jax.random.fold_in(devices.key(seed), state.step), data, phase), mesh)
        return wgan.generator_step(state, batch, rates, losses=functools.partial(task.losses, phase, data))

    @jax.jit  # Traced once, though called for its shapes and again in the loop.
    def one_round(state: State) -> tuple[State, Losses]:
        losses: Losses = {}
        for phase in phases:
            if phase.name == ADVERSARIAL:
                state, found = adversarial(phase, state)
            else:
                state, found = jax.lax.scan(functools.partial(plain, phase), state, length=phase.repeats)
            losses = jax.tree.map(jnp.mean, found) | losses
        return state, losses

    def accumulate(_: Array, carry: tuple[State, Losses]) -> tuple[State, Losses]:
        state, losses = one_round(carry[0])
        return state, jax.tree.map(lambda total, loss: total + loss / count, carry[1], losses)

    zeros = jax.tree.map(lambda leaf: jnp.zeros((), leaf.dtype), jax.eval_shape(one_round, state)[1])
    state, losses = jax.lax.fori_loop(0, count, accumulate, (state, zeros))
    return jax.lax.with_sharding_constraint((state, losses), jax.NamedSharding(mesh, jax.P()))


def train(
    task: Task,
    phases: tuple[Phase, ...],
    state: State,
    data: PyTree,
    rates: Rates,
    review: Callable[[Params], Review] = keep_latest,
    *,
    seed: int,
    over: Sequence[jax.Device] | None = None,
    patience: float = math.inf,
    checkpoint: Path | None = None,
    label: str = "training",
    rejection: str = "every checkpoint was rejected",
) -> tuple[Params, History]:
    """Train for `rates.steps` generator updates, rounded up to whole rounds; return the best parameters.

    Batches are split `over` all devices, unless some are named. Training ends early when a review says so, or
    after `patience` updates without a better score. With `checkpoint`, a later call goes on from the last one
    saved and gives what an unbroken call gives.
    """
    phases = tuple(phase for phase in phases if phase.repeats)
    per_round = sum(1 if phase.name == ADVERSARIAL else phase.repeats for phase in phases)
    total = -(-rates.steps // per_round)
    best, progress = dict(state.average), _Progress()

    def take_stock(losses: dict[str, float]) -> None:
        step, average = progress.rounds * per_round, jax.device_get(state.average)
        if broken := [name for name, value in losses.items() if not math.isfinite(value)]:
            raise TrainingError(
                f"the {broken[0]} loss stopped being finite before step {step}; lower config.train.learning_rate"
            )
        verdict = review(average)
        for part, score in verdict.scores.items():
            progress.best_scores[part] = min(score, progress.best_scores.get(part, math.inf))
            if score <= progress.best_scores[part] + verdict.tolerance:
                best[part], progress.improved_at = average[part], step
        progress.accepted |= step > 0 and bool(verdict.scores)
        progress.history.append({"step": step, **losses, **verdict.figures})
        progress.stopped = step > 0 and (verdict.stop or step - progress.improved_at >= patience)

    if checkpoint:
        files.recover(checkpoint)
    stored = checkpoints.read(checkpoint) if checkpoint and checkpoint.exists() else None
    if stored and stored.version == checkpoints.FORMAT_VERSION:
        state, best = jax.tree.unflatten(jax.tree.structure((state, best)), stored.arrays.values())
        progress = _Progress(**stored.description)
    else:
        take_stock({})
    mesh = devices.mesh(over or jax.devices())
    traced = jax.tree.map(np.float32, rates)
    state, data, traced, device_seed = devices.replicate((state, data, traced, np.uint32(seed)), mesh)
    saved_at = time.monotonic()
    quiet = None if devices.is_writer() else True
    with tqdm.auto.tqdm(
        desc=label,
        total=total * per_round,
        initial=progress.rounds * per_round,
        unit="step",
        leave=False,
        disable=quiet,
    ) as bar:
        while progress.rounds < total and not progress.stopped:
            # Reviews are dense at first, when tiny data sets are already learnt by heart.
            count = np.clip(progress.rounds // 3, max(32 // per_round, 1), max(total // 20, 32 // per_round, 1))
            count = min(count, total - progress.rounds)
            state, losses = run_rounds(task, phases, mesh, device_seed, state, data, traced, np.int32(count))
            progress.rounds += int(count)
            take_stock({name: float(value) for name, value in jax.device_get(losses).items()})
            bar.update(count * per_round)
            if checkpoint and devices.is_writer() and time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                checkpoints.write(checkpoint, checkpoints.named_leaves((state, best)), dataclasses.asdict(progress))
                saved_at = time.monotonic()
    if not progress.accepted:
        raise TrainingError(rejection)
    return best, progress.history
