"""What time does to all parents alike: dates that move them or fix a value, the season, and openings and closes.

Each is taken only if it clearly raises the likelihood of rows that were left out.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from fmd_jax.schema import rarity
from fmd_jax.schema.grid import Index
from fmd_jax.tables import held_out, rows
from fmd_jax.tables.rows import Row, Vocabulary

Codes = Int[np.ndarray, "slot row"]
LONGEST_SEASON = 400
MOST_ROWS = 200_000
DOUBTS = (0.3, 3, 30, 300)
# Rows this far apart in one sequence count as separate evidence.
_STRETCH = 16
_SEASONAL_SLOTS = 3
# In nats.
_CLEAR_GAIN = 5


def _clear_by(group: Index, gains: Float[np.ndarray, " row"]) -> bool:
    return held_out.is_clear(np.bincount(group, gains)[np.bincount(group) > 0])


def _best(value: Index, base: Index, context: Index, fold: held_out.Fold) -> Float[np.ndarray, " row"]:
    found = held_out.likelihood(value, base, context, fold, DOUBTS)
    return found[found.sum(1).argmax()]


def move_by_date(children: Row, ticks: Index, owner: Index) -> bool:
    """Whether the change of any slot at a tick is foretold by that of other parents."""
    later = np.flatnonzero(np.diff(owner[:MOST_ROWS]) == 0) + 1
    ticks, fold, none = ticks[later], owner[later] % 2 == 0, 0 * later
    for code, level in zip(*map(np.asarray, children), strict=True) if len(later) else ():
        change = level[later] - level[later - 1]
        kind = 2 * np.searchsorted(np.quantile(change, [0.25, 0.5, 0.75]), change) + (code[later] != code[later - 1])
        if _clear_by(later // _STRETCH, _best(kind, none, ticks, fold) - _best(kind, none, none, fold)):
            return True
    return False


def _unanimous(code: Index, ticks: Index, size: int) -> Int[np.ndarray, " tick"]:
    found = np.full(size, -1, np.int8)
    found[ticks] = code
    return np.where(np.bincount(ticks, code != found[ticks], size) == 0, found, np.int8(-1))


def fixed_by_date(codes: Codes, ticks: Index, owner: Index, span: int, least: int) -> Int[np.ndarray, "slot tick"]:
    """The code that all rows of a tick have, such as a holiday's, or else -1. It takes `least` parents.

    A usual code is often unanimous by chance. It counts if half of the parents, where they agree on it, are best
    believed without doubt about the other half.
    """
    fixed, fold = np.array([_unanimous(code, ticks, span + 2) for code in codes]), owner % 2 == 0
    fixed[:, rarity.holders(ticks, owner, span + 2) < least] = -1
    for slot in np.flatnonzero((fixed >= 0).any(1)):
        code = codes[slot]
        agreed = np.where(fold, *(_unanimous(code[half], ticks[half], span + 2)[ticks] for half in (~fold, fold)))
        sure, doubtful = held_out.likelihood(code, 0 * ticks, ticks, fold, DOUBTS[:2])
        for value in np.unique(fixed[slot]).tolist():
            if not _clear_by(ticks[agreed == value], (sure - doubtful)[agreed == value]):
                fixed[slot, fixed[slot] == value] = -1
    return fixed


def _rises(levels: Float[np.ndarray, "slot row"], first: Index, longest: int) -> Float[np.ndarray, "slot lag"]:
    """How far the autocorrelation at each lag has risen above its earlier low."""
    lengths = np.maximum(np.bincount(first), 1)
    # Zeros between the sequences keep them from meeting in one FFT.
    places = np.arange(len(first)) + longest * (np.cumsum(np.arange(len(first)) == first) - 1)
    spaced = np.zeros((len(levels), places[-1] + longest + 1), np.float32)
    spaced[:, places] = [level - (np.bincount(first, level) / lengths)[first] for level in levels]
    products = np.fft.irfft(np.abs(np.fft.rfft(spaced, 2 ** int(np.ceil(np.log2(spaced.shape[1]))))) ** 2)
    correlation = (products[:, : longest + 1] / (products[:, :1] + 1e-9)).clip(0)
    return correlation - np.minimum.accumulate(correlation, 1)


def season(children: Row, first: Index) -> int:
    """The lag at which autocorrelation has risen most, if the row there foretells more than one at any lag; or 0."""
    (codes, levels), first = (np.asarray(x)[:, :MOST_ROWS] for x in children), first[:MOST_ROWS]
    longest = min(LONGEST_SEASON, int(np.median(np.bincount(first)[first])) // 2)
    rises = _rises(levels, first, longest)
    if not (lag := int((rises**2).sum(0).argmax())):
        return 0
    late = np.flatnonzero(np.arange(len(first)) - first >= lag)
    any_lag, stretch = (
        np.random.default_rng(0).integers(1, np.minimum(2 * lag, late - first[late]) + 1),
        late // _STRETCH,
    )
    for code in codes[np.argsort(-rises[:, lag])[:_SEASONAL_SLOTS]]:
        found, other = (_best(code[late], code[late - 1], code[late - x], stretch % 2 == 0) for x in (lag, any_lag))
        if _clear_by(stretch, found - other):
            return lag
    return 0


def _leanings(made: np.ndarray, expected: Float[np.ndarray, "fold code phase"]) -> Float[np.ndarray, "code phase"]:
    """Log ratios of Poisson counts to those expected, for the codes whose ratios carry over to the other fold."""
    other = (made[::-1] + 0.5) / (expected[::-1] + 0.5)
    gains = held_out.poisson_gain(made, expected, other).sum((0, 2))
    return np.log((made.sum(0) + 0.5) / (expected.sum(0) + 0.5)) * (gains > _CLEAR_GAIN)[:, None]


def by_phase(
    vocabulary: Vocabulary, codes: Codes, used: Bool[np.ndarray, "slot row"], owner: Index, phases: list[Index]
) -> Float[np.ndarray, "slot code phase"]:
    """How much likelier than after the last code alone each code is, so many rows from the start and from the end.

    A network that is kept from overfitting is slow to learn when a rare code is due, such as a closing one.
    Where sequences have no set end, there are only the `phases` from the start.
    """
    slots, size = vocabulary.interval.shape
    found = np.zeros((slots, size, 2, rows.PHASES), np.float32)
    for slot in np.flatnonzero(~np.asarray(vocabulary.twinned)):
        shares = np.exp(vocabulary.prior[slot, :size]) * ~vocabulary.interval[slot, :, None]
        pasts = np.where(phases[0] > 0, np.roll(codes[slot], 1), size)
        for side, phase in enumerate(phases):
            cells = (((owner % 2 * (size + 1) + x) * rows.PHASES + phase)[used[slot]] for x in (codes[slot], pasts))
            made, after = (
                np.bincount(x, minlength=2 * (size + 1) * rows.PHASES).reshape(2, size + 1, -1) for x in cells
            )
            found[slot, :, side] = _leanings(made[:, :size] * ~vocabulary.interval[slot, :, None], shares @ after)
    # Where sequences are of one length, both sides tell the same.
    found[:, :, 0] *= ~found[:, :, 1].any(-1, keepdims=True)
    return found.reshape(slots, size, -1)
