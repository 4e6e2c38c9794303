"""Whether samples give training records away: by lying near them, by showing who was in, or by repeating values."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.stats
from jaxtyping import Float

from fmd_jax.evaluation import detector
from fmd_jax.evaluation.columns import Side
from fmd_jax.evaluation.verdicts import BAD, GOOD, UNKNOWN, Evidence, graded
from fmd_jax.schema import rarity

Distances = Float[np.ndarray, " record"]
_TAIL = 12


class Closeness(NamedTuple):
    """Distances to the nearest record of another set."""

    samples_to_train: Distances
    samples_to_test: Distances
    train_to_samples: Distances
    test_to_samples: Distances


def copies(share: float, usual: float, count: int, what: str) -> Evidence:
    """From the share of `count` samples that are near-copies, and that of unseen real data."""
    error = 2 * np.sqrt(2 * max(usual, 1 / count) / count)
    reason = f"{share:.1%} of the samples nearly copy {what}; unseen real data does so for {usual:.1%}."
    return graded(share - usual - error, (0.02, 0.1), reason)


def membership(distances: Closeness | None, train: int = 0, test: int = 0) -> tuple[list[Evidence], dict[str, float]]:
    """Both tests that need unseen data, and their figures. `train` and `test` count the records searched."""
    if distances is None:
        reason = (
            "Whether the samples show who was in the training data cannot be tested without real data that "
            "training did not see; give config.data.test."
        )
        return [Evidence(UNKNOWN, reason)], {"closer": np.nan, "membership": np.nan}
    ours, theirs, members, others = distances
    closer, expected = (
        float(np.mean((ours < theirs) + (ours == theirs) * train / (train + test))),
        train / (train + test),
    )
    error = np.sqrt(expected * (1 - expected) * (1 / len(ours) + 1 / (train + test)))
    reason = (
        f"{closer:.0%} of the samples are closer to a training record than to a held-out one; chance gives "
        f"{expected:.0%}."
    )
    evidence = [graded((closer - expected - 2 * error) / (2 - 2 * expected), (0.08, 0.25), reason)]
    auc = detector.auc(-np.append(members, others), np.arange(len(members) + len(others)) < len(members))
    reason = f"The distance to the nearest sample tells training records from held-out ones with AUC {auc:.2f}."
    evidence.append(graded(auc - 0.5 - 2 * detector.auc_error(len(members), len(others)), (0.08, 0.25), reason))
    return evidence, {"closer": closer, "membership": auc}


def _repeats(name: str, real: Side, ours: Side, least: int, step: float) -> Evidence | None:
    """Unseen real data repeats some rare values too: as often as one real parent repeats those of the others."""
    codes, distinct = pd.factorize(real.values)
    holders = rarity.holders(codes, real.owner, len(distinct))

    def hits(values: np.ndarray) -> np.ndarray:
        return rarity.holders(pd.Index(distinct).get_indexer(values), ours.owner, len(distinct))[holders < least]

    found = hits(ours.values)
    if not found.any():
        return None
    seen = holders[(holders > 1) & (holders <= least)].sum() + 1
    # Up to twice the real rate passes. That rate is itself a count, so the two are compared as such.
    odds = 2 * len(np.unique(ours.owner)) / len(np.unique(real.owner))
    chance = scipy.stats.binom.sf(found.sum() - 1, found.sum() + seen, odds / (odds + 1))
    if step:  # A generator that fills in the grid hits rare numbers no more often than their neighbours.
        near = sum(hits((ours.values + shift * step).round(6)).sum() for shift in (-1, 1))
        chance = max(chance, scipy.stats.binom.sf(found.sum() - 1, found.sum() + near, 0.5))
    reason = f"{np.count_nonzero(found):,} value(s) of {name} that fewer than {least} real parents have appear"
    reason += (
        ", far more often than in unseen real data." if chance < 1e-3 else ", no more often than in unseen real data."
    )
    return Evidence(BAD if chance < 1e-3 else GOOD, reason, -chance, (name,))


def extreme(name: str, real: Side, ours: Side, step: float) -> Evidence | None:
    """An extreme that few have, where values lie so far apart that no other data would hit it."""
    known = ~np.isnan(real.values)
    for sign, word in ((1, "highest"), (-1, "lowest")) if known.any() else ():
        tail = np.unique(sign * real.values[known])[::-1][:_TAIL]
        holders = [len(np.unique(real.owner[sign * real.values == value])) for value in tail]
        spacing = (
            np.gcd.reduce(np.rint(tail / step).astype(np.int64)) * step
            if step and np.abs(tail).max() < 1e15 * step
            else 0
        )
        sparse = (
            len(tail) > 3
            and max(holders) == 1
            and np.median(-np.diff(tail)) > 100 * spacing * len(ours.values) / len(real.values)
        )
        if sparse and (sign * ours.values == tail[0]).any():
            return Evidence(
                BAD, f"The {word} real value of {name}, which is one parent's own, appears exactly.", 1, (name,)
            )
    return None


def rare_values(name: str, real: Side, ours: Side, least: int, step: float | None = None) -> list[Evidence]:
    """Real values that fewer than `least` parents have; for numbers rounded to `step`, their extremes too.

    The values themselves are never named.
    """
    found = (
        _repeats(name, real, ours, least, step or 0),
        None if step is None or least == 1 else extreme(name, real, ours, step),
    )
    return list(filter(None, found))
