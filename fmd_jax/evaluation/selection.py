"""Which checkpoint of a series model to keep: never one that copies, and of the others the best on held-out data."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from fmd_jax.errors import InputError
from fmd_jax.evaluation import novelty
from fmd_jax.training.loop import Review, Reviewer
from fmd_jax.training.parameters import Params

Signals = Float[np.ndarray, "case time channel"]
Index = Int[np.ndarray, " case"]
# From normalised samples, and their class codes to more figures for the history.
Watch = Callable[[Signals, Index], dict[str, float]]

# Against the distance from a training series to its nearest other one. That is a rough estimate in a small
# set, so these leave a margin to the novelty of 0.5 and the 5% of copies that samples are held to.
LEAST_NOVELTY = 0.6
# The one-step sampler imitates a model that may stand right at that limit, and it sees no training series.
LEAST_DISTILLED_NOVELTY = 0.56
HOPELESS = 0.06
MOST_COPIES = 0.02
REVIEWED_SERIES = 256
REVIEWED_VALUES = 250_000
_REMEDY = "if copies do no harm, set config.train.allow_copies=true"


def _validation_fid(train: Signals, codes: Index, held: Signals) -> Callable[[Signals], float]:
    from fmd_jax.evaluation import probes

    embed = probes.fit(probes.Encoder(), train, codes)
    reference = embed(held)
    return lambda signals: probes.frechet_distance(embed(signals), reference)


def _typical_spacing(train: Signals, codes: Index, probes: Index) -> tuple[Float[np.ndarray, " classes"], float]:
    """Each class's usual distance between distinct series, and the share of real series that are near-copies."""
    spacing = novelty.spacing(train[probes], train, among=True)
    typical = np.full(codes.max() + 1, np.median(spacing) + 1e-12)
    for code in np.flatnonzero(np.bincount(codes[probes]) > 1):
        # Capped, or a few scattered series would claim all the space between them.
        typical[code] = min(np.median(spacing[codes[probes] == code]), 2 * np.median(spacing)) + 1e-12
    return typical, float(np.mean(spacing < novelty.COPY_RADIUS * typical[codes[probes]]))


def reviewer(
    draw: Callable[[Params, Index], Signals],
    train: Signals,
    codes: Index,
    held: Signals,
    distilled: bool,
    allow_copies: bool = False,
    watch: Watch | None = None,
) -> Reviewer:
    """Samples each checkpoint and rejects it if it copies. FID on `held` ranks the rest; else the latest wins.

    `draw(params, models)` makes series with the classes and lengths of `train[models]`. Classes are sampled
    equally and measured by their own spacing, so a rare or tight one cannot hide.
    """
    rng, least = np.random.default_rng(0), LEAST_DISTILLED_NOVELTY if distilled else LEAST_NOVELTY
    fid = _validation_fid(train, codes, held) if len(held) > 1 and not distilled else None
    count = int(np.clip(REVIEWED_VALUES // train[0].size, 16, REVIEWED_SERIES))
    # Every reviewed class has company in the reference, however large the set.
    chosen = rng.permutation(len(train))[: max(100 * REVIEWED_VALUES // train[0].size, 64)]
    chosen = chosen[novelty.distinct(train[chosen])]
    if len(chosen) < 2 and not allow_copies:
        raise InputError(
            "there is only one distinct series, so its samples could only be copies. If it is one long recording, "
            f"set config.data.cut to the length of its pieces; {_REMEDY}"
        )
    reference, codes = train[chosen], codes[chosen]
    weights = 1 / np.bincount(codes)[codes]
    models = rng.choice(len(chosen), count, p=weights / weights.sum())
    typical, usual = _typical_spacing(reference, codes, np.arange(len(chosen)) if len(chosen) <= 2 * count else models)

    def review(params: Params) -> Review:
        signals = draw(params, chosen[models])
        distances, sources = novelty.nearest(signals, reference)
        ratios = distances / typical[codes[sources]]
        figures = {"novelty": float(np.median(ratios)), "copies": float(np.mean(ratios < novelty.COPY_RADIUS))}
        figures |= watch(signals, codes[models]) if watch else {}
        if not allow_copies and (figures["novelty"] < least or figures["copies"] > usual + MOST_COPIES):
            # A mild case may pass: early samples are bland, and so lie near the blandest real series.
            objection = f"every checkpoint copied its training series. Give more series that differ; {_REMEDY}"
            return Review({}, figures, stop=figures["novelty"] < least - HOPELESS, objection=objection)
        if fid:
            figures["validation_fid"] = fid(signals)
        # Few held-out series cannot tell close scores apart, and of those the later checkpoint has learnt more.
        score = figures.get("validation_fid", 0.0)
        return Review(dict.fromkeys(params, score), figures, tolerance=score / max(len(held), 1) ** 0.5)

    return review
