"""Which checkpoint to keep: never one that copies, and among the others the best on validation data."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int

from fmd_jax.errors import InputError
from fmd_jax.evaluation import novelty
from fmd_jax.series import units
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.model import generate_signals
from fmd_jax.training.loop import Review
from fmd_jax.training.wgan import Params

Signals = Float[np.ndarray, "case time channel"]
# From normalised samples, their class codes and their lengths to more figures for the history.
Watch = Callable[[Signals, np.ndarray, np.ndarray], dict[str, float]]

# Against the distance from a training series to its nearest other one. That is a rough estimate in a small
# set, so these leave a margin to the novelty of 0.5 and the 5% of copies that samples are held to.
LEAST_NOVELTY = 0.6
# The one-step sampler imitates a model that may stand right at that limit, and it sees no training series.
LEAST_DISTILLED_NOVELTY = 0.56
HOPELESS = 0.06
MOST_COPIES = 0.02
WIDEST_NOISE = 1.1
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
    scale: units.Units,
    train: Signals,
    codes: Int[np.ndarray, " case"],
    lengths: Int[np.ndarray, " case"],
    steps: int,
    distance: Callable[[Signals], float] | None = None,
    watch: Watch | None = None,
    least_novelty: float = LEAST_NOVELTY,
) -> Callable[[Params], Review]:
    """Samples each checkpoint and rejects it if it copies. `distance` ranks the rest; else the latest wins.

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
    probes = np.arange(len(train)) if len(train) <= 2 * count else models
    if len(train) < 2 and least_novelty:
        raise InputError(
            "there is only one distinct series, so its samples could only be copies; if it is one long recording, "
            "set config.data.cut to the length of its pieces"
        )
    spacing = novelty.spacing(train[probes], train, among=True)
    typical = np.full(design.classes, np.median(spacing) + 1e-12)
    for code in np.flatnonzero(np.bincount(codes[probes]) > 1):
        # Capped, or a few scattered series would claim all the space between them.
        typical[code] = min(np.median(spacing[codes[probes] == code]), 2 * np.median(spacing)) + 1e-12
    allowed = MOST_COPIES + np.mean(spacing < novelty.COPY_RADIUS * typical[codes[probes]])
    inside = (np.arange(train.shape[1]) < lengths[models, None])[..., None]

    def review(params: Params) -> Review:
        signals = generate_signals(
            np.random.default_rng(0), design, process, params, codes[models], lengths[models], steps
        )
        # As the user would get them: rounding and standardising bring samples closer to the data.
        signals = np.where(
            inside, units.encode(scale, units.decode(scale, np.where(inside, signals, np.nan))), train[models]
        )
        distances, sources = novelty.nearest(signals, train)
        ratios = distances / typical[codes[sources]]
        figures = {"novelty": float(np.median(ratios)), "copies": float(np.mean(ratios < novelty.COPY_RADIUS))}
        if watch:
            figures |= watch(signals, codes[models], lengths[models])
        if least_novelty and (figures["novelty"] < least_novelty or figures["copies"] > allowed):
            # A mild case may pass: early samples are bland, and so lie near the blandest real series.
            return Review({}, figures, stop=figures["novelty"] < least_novelty - HOPELESS)
        if distance:
            figures["validation_fid"] = distance(signals)
        return Review(dict.fromkeys(params, figures.get("validation_fid", 0.0)), figures)

    return review


def calibrated(
    design: Design,
    process: Process,
    params: Params,
    train: Signals,
    codes: Int[np.ndarray, " case"],
    lengths: Int[np.ndarray, " case"],
    steps: int,
) -> Process:
    """`process` with noise up to a tenth wider, as far as that brings the samples' spread up to the data's.

    A denoiser that stops short of copying pulls samples a little towards their class's mean.
    """
    models = np.random.default_rng(0).integers(
        len(train), size=int(np.clip(4 * REVIEWED_VALUES // train[0].size, 16, 4 * REVIEWED_SERIES))
    )

    def widened(factor: float) -> Process:
        return process._replace(states=process.states._replace(masks=process.states.masks * np.float32(factor**2)))

    def spread(x: Signals, labels: np.ndarray) -> float:
        return sum(float(x[labels == code].var(0).sum()) * np.mean(labels == code) for code in np.unique(labels))

    narrow, wide = (
        spread(
            generate_signals(
                np.random.default_rng(0), design, widened(factor), params, codes[models], lengths[models], steps
            ),
            codes[models],
        )
        for factor in (1, WIDEST_NOISE)
    )
    return (
        widened(float(np.interp(spread(train, codes), [narrow, wide], [1, WIDEST_NOISE]))) if wide > narrow else process
    )
