"""Which checkpoint to keep: never one that copies, and among the others the best on validation data."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int

from fmd_jax.evaluation import novelty
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.model import generate_signals
from fmd_jax.training.loop import Review
from fmd_jax.training.wgan import Params

Signals = Float[np.ndarray, "case time channel"]

# Against the distance from a training series to its nearest other one.
LEAST_NOVELTY = 0.55
MOST_COPIES = 0.02
REVIEWED_SERIES = 256
REVIEWED_VALUES = 250_000


def hold_out(rng: np.random.Generator, codes: Int[np.ndarray, " case"], share: float) -> Bool[np.ndarray, " case"]:
    """A stratified `share` of the cases that leaves every class at least two."""
    held = np.zeros(len(codes), bool)
    for code in np.unique(codes):
        members = rng.permutation(np.flatnonzero(codes == code))
        held[members[: max(min(round(share * len(members)), len(members) - 2), 0)]] = True
    return held


def reviewer(
    design: Design,
    process: Process,
    train: Signals,
    codes: Int[np.ndarray, " case"],
    lengths: Int[np.ndarray, " case"],
    steps: int,
    distance: Callable[[Signals], float] | None = None,
) -> Callable[[Params], Review]:
    """Samples each checkpoint and stops training once it copies. `distance` ranks the rest; else the latest wins.

    Classes are sampled equally and measured by their own spacing, so a rare or tight one cannot hide.
    """
    rng = np.random.default_rng(0)
    count = int(np.clip(REVIEWED_VALUES // train[0].size, 16, REVIEWED_SERIES))
    # Every reviewed class has company in the reference, however large the set.
    reference = rng.permutation(len(train))[: max(100 * REVIEWED_VALUES // train[0].size, 64)]
    reference = reference[novelty.distinct(train[reference])]
    train, codes, lengths = train[reference], codes[reference], lengths[reference]
    weights = 1 / np.bincount(codes)[codes]
    models = rng.choice(len(train), count, p=weights / weights.sum())
    spacing = novelty.nearest_distances(train[models], train, themselves=models)
    typical = np.array([np.median(spacing[codes[models] == code]) for code in codes[models]])
    typical = np.where(np.bincount(codes)[codes[models]] > 1, typical, np.median(spacing)) + 1e-12
    allowed = MOST_COPIES + np.mean(spacing < novelty.COPY_RADIUS * typical)
    inside = (np.arange(train.shape[1]) < lengths[models, None])[..., None]

    def review(params: Params) -> Review:
        signals = generate_signals(np.random.default_rng(0), design, process, params, codes[models], lengths[models], steps)
        signals = np.where(inside, signals, train[models])
        ratios = novelty.nearest_distances(signals, train) / typical
        figures = {"novelty": float(np.median(ratios)), "copies": float(np.mean(ratios < novelty.COPY_RADIUS))}
        if len(train) > 1 and (figures["novelty"] < LEAST_NOVELTY or figures["copies"] > allowed):
            return Review({}, figures, stop=True)
        if distance:
            figures["validation_fid"] = distance(signals)
        return Review(dict.fromkeys(params, figures.get("validation_fid", 0.0)), figures)

    return review
