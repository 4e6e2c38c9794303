"""What is held out of training, and what its likelihood says: the checkpoint to keep, the fading, and when to stop."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from fmd_jax.schema.grid import Index
from fmd_jax.tables import fading
from fmd_jax.tables.held_out import Split
from fmd_jax.tables.losses import Batch, Data, TableTask, Tally
from fmd_jax.training import devices, loop
from fmd_jax.training.parameters import Params

LEAST_PARENTS_TO_HOLD_OUT = 10
MOST_PARENTS, MOST_ROWS = 2000, 12_288
ROWS_AT_ONCE = 2048
# In nats a row. Held-out parents cannot tell checkpoints this close apart, and later ones are less noisy.
TOLERANCE = 0.002
LEAST_STEPS = 480
# The rate starts to fall once doubling the steps has added less than this share to the gain in held-out likelihood,
# and less than so many nats a slot: an exact link that is learnt at once makes all later gains look small.
LEAST_SHARE, LEAST_NATS = 0.02, 0.01
# So many nats a slot are no gain at all, though over a wide row they add up to more than the tolerance.
NEGLIGIBLE_NATS = 0.001


def hold_out(
    rng: np.random.Generator, lengths: Int[np.ndarray, " parent"], people: Int[np.ndarray, " parent"], share: float
) -> Split:
    """People's parents and their rows or, where people are few, short stretches of rows."""
    totals, count = np.bincount(people, lengths), lengths.sum()
    held = np.zeros(len(totals), bool)
    if np.count_nonzero(totals) < LEAST_PARENTS_TO_HOLD_OUT:
        stretch = np.arange(count) // np.clip(count // 100, 1, 32)
        return Split(~held[people], (rng.permutation(stretch[-1] + 1) >= int(share * (stretch[-1] + 1)))[stretch])
    for group in (np.flatnonzero(totals), np.flatnonzero(totals == 0)):
        held[rng.permutation(group)[: min(round(share * len(group)), MOST_PARENTS)]] = True
    return Split(~held[people], np.repeat(~held[people], lengths))


def some(rng: np.random.Generator, places: Index, stretch: int, most: int) -> Index:
    """Whole stretches of `places`, at `most` that many in all."""
    if len(places) <= most:
        return places
    ranks = rng.permutation(len(places) // stretch + 1)
    return places[ranks[np.arange(len(places)) // stretch] < max(most // stretch, 1)]


_tallies = devices.program("self", kept=devices.TRAININGS_KEPT)(TableTask.tallies)


class Counter(NamedTuple):
    """Tallies any parents and rows, a piece at a time from a program of one shape."""

    task: TableTask
    data: Data
    stretches_at_once: int
    parents_at_once: int

    def batches(self, parents: Index, places: Index) -> list[Batch]:
        """The pieces, filled up with -1."""
        shape = self.stretches_at_once, self.task.stretch
        count = max(-(-len(places) // (shape[0] * shape[1])), -(-len(parents) // self.parents_at_once), 1)
        stretches, groups = (np.full((count, *x), -1, np.int32) for x in (shape, (self.parents_at_once, 1)))
        stretches.flat[: len(places)], groups.flat[: len(parents)] = places, parents
        return [Batch(*pair) for pair in zip(stretches, groups, strict=True)]

    def tallies(self, params: Params, batches: list[Batch]) -> Iterator[dict[str, Tally]]:
        """Of each piece."""
        return (_tallies(self.task, self.data, params, batch) for batch in batches)

    def likelihoods(self, params: Params, batch: Batch) -> dict[str, float]:
        """The summed log likelihood of a piece's parents, and of its rows."""
        return {part: float(tally.likelihood) for part, tally in next(self.tallies(params, [batch])).items()}


def reviewer(rng: np.random.Generator, task: TableTask, data: Data, trained: Split) -> tuple[Counter, loop.Reviewer]:
    """Each generator keeps its own best checkpoint, by likelihood on what was held out. One piece steers the fading."""
    parents = some(rng, np.flatnonzero(~trained.parents), 1, 2 * MOST_PARENTS)
    places = some(rng, np.flatnonzero(~trained.rows), task.stretch, MOST_ROWS)
    held = {"parent": len(parents), "child": len(places)}
    pieces = max(-(-len(places) // ROWS_AT_ONCE), 1)
    sizes = (max(-(-count // pieces), 1) for count in (-(-len(places) // task.stretch), len(parents)))
    counter = Counter(task, devices.replicate(data, devices.mesh(jax.local_devices()[:1])), *sizes)
    batches = counter.batches(parents, places)

    def review(params: Params) -> loop.Review:
        sums = [counter.likelihoods(params, batch) for batch in batches]
        found = {part: -sum(piece[part] for piece in sums) / max(count, 1) for part, count in held.items()}
        # With nothing held out, the least change from the counted start is the safe choice.
        scores = {part: found[part] if held[part] else float(np.abs(params[part]["output"]).sum()) for part in held}
        steered = fading.steering(params, sums[0], lambda tried: counter.likelihoods(tried, batches[0]))
        figures = {f"held_out_{part}": found[part] for part in held}
        return loop.Review(scores, figures, tolerance=TOLERANCE, steered=steered)

    return counter, review


def has_settled(slots: tuple[int, int], history: loop.History) -> bool:
    """Whether the two generators, with so many `slots`, have all but stopped gaining on what is held out."""
    steps = np.array([entry["step"] for entry in history])
    best = np.minimum.accumulate([[entry["held_out_parent"], entry["held_out_child"]] for entry in history])
    gain, lately = best[0] - best[-1], best[steps <= steps[-1] / 2][-1] - best[-1]
    noise = max(TOLERANCE, NEGLIGIBLE_NATS * slots[1])
    slowed = lately.sum() <= LEAST_SHARE * gain.sum() + noise and (lately / slots <= LEAST_NATS).all()
    return bool(steps[-1] >= LEAST_STEPS and slowed)
