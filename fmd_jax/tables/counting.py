"""What is counted from encoded rows before training: levels, first-order statistics, supports and the season."""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from fmd_jax.tables import rows
from fmd_jax.tables.columns import Column, Slots
from fmd_jax.tables.rows import Row, Vocabulary

Index = Int[np.ndarray, " row"]

# A pair of codes that never occurs is forbidden if chance would have shown it this often.
EXPECTED_TO_FORBID = 12
ROWS_TO_MAKE_A_RULE = 30
LONGEST_SEASON = 400
MOST_SEASON_ROWS = 200_000


def _never_seen(counts: Int[np.ndarray, "a b"]) -> Bool[np.ndarray, "a b"]:
    """Pairs that are plainly impossible: unseen though expected, or against a rule that a common code obeys."""
    across, down = counts.sum(1, keepdims=True), counts.sum(0, keepdims=True)
    decided = ((counts.max(1, keepdims=True) == across) & (across >= ROWS_TO_MAKE_A_RULE)) | (
        (counts.max(0, keepdims=True) == down) & (down >= ROWS_TO_MAKE_A_RULE)
    )
    expected = across / max(counts.sum(), 1) * down
    return (counts == 0) & ((expected >= EXPECTED_TO_FORBID) | (decided & (np.minimum(across, down) >= 1)))


def _pair_counts(a: Index, b: Index, size: int) -> Int[np.ndarray, "size size"]:
    return np.bincount(a.astype(np.int32) * size + b, minlength=size * size).reshape(size, size)


def fill_withheld(slots: Slots, rng: np.random.Generator) -> Slots:
    """Give cells without a code, such as rare categories, the code of some other row."""
    codes, positions = slots.codes.copy(), slots.positions.copy()
    for slot in np.flatnonzero((codes < 0).any(1)):
        gaps, known = np.flatnonzero(codes[slot] < 0), np.flatnonzero(codes[slot] >= 0)
        donors = rng.choice(known, len(gaps)) if len(known) else gaps
        codes[slot, gaps], positions[slot, gaps] = codes[slot, donors].clip(0), positions[slot, donors]
    return Slots(codes, positions)


def with_levels(
    vocabulary: Vocabulary, slots: Slots, first: Index
) -> tuple[Row, Float[np.ndarray, "slot row"], Float[np.ndarray, "slot row"]]:
    """Rows with their levels, and the running mean and count of those measured since the row `first`."""
    levels, means, counts = (np.zeros(slots.codes.shape, np.float32) for _ in range(3))
    for slot, (code, position) in enumerate(zip(*slots, strict=True)):
        measured = np.asarray(vocabulary.measured)[slot, code] & (code >= 0)
        own = (
            np.where(np.asarray(vocabulary.interval)[slot, code], position, np.asarray(vocabulary.centre)[slot, code])
            * measured
        )
        latest = np.maximum.accumulate(np.where(measured, np.arange(len(code)), -1))
        levels[slot] = np.where(latest >= first, own[latest], 0)
        total, seen = np.cumsum(own, dtype=float), np.cumsum(measured)
        counts[slot] = seen - (seen - measured)[first]
        means[slot] = (total - (total - own)[first]) / np.maximum(counts[slot], 1)
    return Row(slots.codes, levels), means, counts


def _levels(
    edges: tuple[float, ...], radix: int, code: Index, position: np.ndarray, size: int
) -> dict[str, np.ndarray]:
    """Where each code of one slot lies on the scale of positions. Categories are placed by their ranks."""
    modes, seen = len(edges[1:]), np.bincount(code, minlength=size)
    low, high, spread = np.zeros(size), np.ones(size), np.ones(size)
    centre = (2 * np.cumsum(seen) - seen) / len(code) - 1
    if modes:
        low[:modes], high[:modes] = edges[:-1], edges[1:]
        centre = np.bincount(code, position, size) / np.maximum(seen, 1)
        spread = np.maximum(
            np.sqrt(np.bincount(code, (position - centre[code]) ** 2, size) / np.maximum(seen, 1)), 0.02
        )
    kinds = {"interval": np.arange(size) < modes, "measured": np.arange(size) < (modes or radix)}
    return {"low": low, "high": high, "centre": centre, "spread": spread, **kinds}


def _autoregression(position: np.ndarray, moved: Index) -> dict[str, float]:
    """How a position follows from the one before, in the rows that `moved`."""
    if len(moved) <= 10:
        return {"persistence": 0.0, "innovation": 1.0}
    now, before = position[moved].astype(float), position[moved - 1].astype(float)
    persistence = np.clip(now @ before / (before @ before + 1e-9), -1, 1)
    return {"persistence": persistence, "innovation": max(np.sqrt(np.mean((now - persistence * before) ** 2)), 1e-3)}


def _transitions(pairs: Int[np.ndarray, "choice past"], modes: int) -> Float[np.ndarray, "choice past"]:
    """The log probability of each choice after each code."""
    shares = pairs + 0.3 * (pairs.sum(1, keepdims=True) + 1e-3) / pairs.sum()
    # The logistic shares the mass out among the intervals.
    shares[:modes] = shares[:modes].sum(0)
    prior = np.log(shares / shares.sum(0))
    unseen = (pairs == 0) & (np.outer(pairs.sum(1) / pairs.sum(), pairs.sum(0)) >= EXPECTED_TO_FORBID)
    prior[modes:-1, :-1] += rows.FORBIDDEN * unseen[modes:-1, :-1]
    return prior


def _slot(
    edges: tuple[float, ...],
    radix: int,
    code: Index,
    position: np.ndarray,
    follows: np.ndarray,
    size: int,
    counted: bool,
) -> dict[str, Any]:
    modes, past = len(edges[1:]), np.where(follows, np.roll(code, 1), size)
    repeats = follows & (code < modes) & (code == past) & (position == np.roll(position, 1))
    repeats &= repeats.sum() >= 0.01 * len(code)
    pairs = _pair_counts(np.where(repeats, size, code), past, size + 1)
    prior = _transitions(pairs, modes) if counted else np.zeros(pairs.shape)
    prior[radix:size] = rows.IMPOSSIBLE
    prior[size, modes if repeats.any() else 0 :] = rows.IMPOSSIBLE
    moved = np.flatnonzero(follows & (code < modes) & (past < modes) & ~repeats & counted)
    return {"prior": prior, **_levels(edges, radix, code, position, size), **_autoregression(position, moved)}


def vocabulary(columns: tuple[Column, ...], slots: Slots, first: Index, counted: bool) -> Vocabulary:
    """If not `counted`, the prior is flat and nothing is forbidden, so that all must be learnt."""
    shapes = [(getattr(column.codec, "edges", ()), radix) for column in columns for radix in column.radices] or [
        ((), 1)
    ]
    count, size, follows = len(shapes), max(radix for _, radix in shapes), np.arange(len(first)) > first
    found = [
        _slot(*shape, code, position, follows, size, counted)
        for shape, code, position in zip(shapes, *slots, strict=True)
    ]
    tables = {
        name: np.array([slot[name] for slot in found], bool if name in ("interval", "measured") else np.float32)
        for name in found[0]
    }
    clashes = np.zeros((count, size, count, size), bool)
    for slot, later in itertools.combinations(range(count if counted else 0), 2):
        clashes[slot, :, later] = _never_seen(_pair_counts(slots.codes[slot], slots.codes[later], size))
    return Vocabulary(clashes=clashes, **tables)


def dates_matter(children: Row, ticks: Index, first: Index) -> bool:
    """Whether sequences move together at the same tick, clearly beyond chance (an F ratio on their changes)."""
    later = np.flatnonzero(np.arange(len(first)) > first)
    sizes = np.bincount(ticks[later])
    groups = np.count_nonzero(sizes)
    for code, level in zip(*map(np.asarray, children), strict=True) if groups > 1 else ():
        for change in (level[later] - level[later - 1], 1.0 * (code[later] != code[later - 1])):
            between = (np.bincount(ticks[later], change - change.mean()) ** 2 / np.maximum(sizes, 1)).sum() / (
                groups - 1
            )
            if between > change.var() * (1.3 + 5 * np.sqrt(2 / groups)) + 1e-9:
                return True
    return False


def fixed_by_date(codes: Int[np.ndarray, "slot row"], ticks: Index, span: int) -> Int[np.ndarray, "slot tick"]:
    """The code that a great many rows have at a tick, without exception, such as a holiday; otherwise -1."""
    fixed, crowded = (
        np.full((len(codes), span + 2), -1, np.int8),
        np.bincount(ticks, minlength=span + 2) >= ROWS_TO_MAKE_A_RULE,
    )
    for slot, code in enumerate(codes):
        fixed[slot, ticks] = code
        unanimous = crowded & (np.bincount(ticks, code != fixed[slot, ticks], span + 2) == 0)
        # A usual code is often unanimous by chance. It counts if the column is unanimous as a rule.
        chance = (np.bincount(code) / len(code))[fixed[slot]] ** np.bincount(ticks, minlength=span + 2)
        fixed[slot, ~(unanimous & ((chance < 1e-9) | (unanimous.sum() >= crowded.sum() / 3)))] = -1
    return fixed


def season(levels: Float[np.ndarray, "slot row"], first: Index) -> int:
    """The lag at which autocorrelation has risen most above its earlier low, or 0 if it nowhere does."""
    levels, first = levels[:, :MOST_SEASON_ROWS], first[:MOST_SEASON_ROWS]
    position, lengths = np.arange(len(first)) - first, np.bincount(first)
    longest = min(LONGEST_SEASON, int(np.median(lengths[first])) // 2)
    if longest < 2:
        return 0
    # Zeros between the sequences keep them from meeting in one FFT.
    places = np.arange(len(first)) + longest * (np.cumsum(position == 0) - 1)
    spaced = np.zeros((len(levels) + 1, places[-1] + longest + 1), np.float32)
    spaced[:-1, places] = [level - (np.bincount(first, level) / np.maximum(lengths, 1))[first] for level in levels]
    spaced[-1, places] = 1
    products = np.fft.irfft(np.abs(np.fft.rfft(spaced, 2 ** int(np.ceil(np.log2(spaced.shape[1]))))) ** 2)[
        :, : longest + 1
    ]
    correlation = products[:-1] / (products[:-1, :1] + 1e-9)
    rise = correlation.clip(0) - np.minimum.accumulate(correlation, 1).clip(0)
    strength = (rise * (rise > 0.15 + 3 / np.sqrt(np.maximum(products[-1], 1)))).sum(0)
    return int(strength.argmax())
