"""How far series are from their nearest training series. A shifted copy is still a copy."""

import numpy as np
from jaxtyping import Bool, Float, Int

Signals = Float[np.ndarray, "case time channel"]

MOST_SHIFT = 5
# A near-copy lies within this share of the usual distance between real series.
COPY_RADIUS = 0.25
# Neighbours this many times nearer than the next are one series over again. Where they are more than a quarter of
# the set, they may be a tight class, and the larger figure holds.
TWIN_RATIOS = (10, 50)
NEIGHBOURS = 128
_BLOCK_VALUES = 4_000_000


def distinct(x: Signals) -> Int[np.ndarray, " distinct"]:
    """The first of each group of identical series."""
    return np.sort(list({case.tobytes(): i for i, case in reversed(list(enumerate(x)))}.values()))


def neighbours(
    x: Signals, reference: Signals, count: int
) -> tuple[Float[np.ndarray, "case count"], Int[np.ndarray, "case count"]]:
    """The `count` least Euclidean distances over small shifts, in order, and to which reference series."""
    length = x.shape[1]
    reach = min(MOST_SHIFT, length // 20)
    # Centring keeps the expansion of |a - b|^2 accurate in float32.
    centre = reference.mean(0)[reach : length - reach]
    middle = (x[:, reach : length - reach] - centre).reshape(len(x), -1).astype(np.float32)
    least, which = np.empty((len(x), 0), np.float32), np.empty((len(x), 0), int)
    block = max(_BLOCK_VALUES // max(len(x), middle.shape[1]), 1)
    for first in range(0, len(reference), block):
        squares = np.full((len(x), len(reference[first : first + block])), np.inf, np.float32)
        for shift in range(2 * reach + 1):
            others = reference[first : first + block, shift : shift + len(centre)] - centre
            others = others.reshape(len(others), -1).astype(np.float32, copy=False)
            np.minimum(squares, np.einsum("ij,ij->i", others, others) - 2 * middle @ others.T, out=squares)
        which = np.hstack([which, np.broadcast_to(first + np.arange(squares.shape[1]), squares.shape)])
        least = np.hstack([least, squares])
        kept = np.argpartition(least, min(count, least.shape[1]) - 1)[:, :count]
        least, which = np.take_along_axis(least, kept, 1), np.take_along_axis(which, kept, 1)
    order = least.argsort(1)
    squares = np.take_along_axis(least, order, 1) + np.einsum("ij,ij->i", middle, middle)[:, None]
    return np.sqrt(squares.clip(0)), np.take_along_axis(which, order, 1)


def nearest(x: Signals, reference: Signals) -> tuple[Float[np.ndarray, " case"], Int[np.ndarray, " case"]]:
    """The least distance of `neighbours`, and to which reference series."""
    distances, which = neighbours(x, reference, 1)
    return distances[:, 0], which[:, 0]


def overlap(a: Signals, b: Signals) -> Bool[np.ndarray, " case"]:
    """Whether pairs are windows of one recording that share a third or more, even if each was then standardised.

    They must agree at one shift only: straight lines and pure cycles agree at several.
    """
    length, channel = a.shape[1], np.abs(np.diff(a, axis=1)).sum((0, 1)).argmax()
    sides = [side[..., channel].astype(float) for side in (a, b)]
    a, b = (side - side.mean(1, keepdims=True) for side in sides)
    shifts = np.arange(max(length // 3, 6) - length, length - max(length // 3, 6) + 1)
    sizes = length - np.abs(shifts)

    def sums(x: np.ndarray, starts: np.ndarray) -> np.ndarray:
        running = np.pad(x.cumsum(1), ((0, 0), (1, 0)))
        return running[:, starts + sizes] - running[:, starts]

    ours, theirs = np.maximum(shifts, 0), np.maximum(-shifts, 0)
    products = np.fft.irfft(np.fft.rfft(a, 2 * length) * np.fft.rfft(b, 2 * length).conj())[:, shifts]
    covariance = products - sums(a, ours) * sums(b, theirs) / sizes
    variances = [sums(x**2, starts) - sums(x, starts) ** 2 / sizes for x, starts in ((a, ours), (b, theirs))]
    agree = (
        (covariance > 0) & (covariance**2 > (1 - 1e-7) * variances[0] * variances[1]) & (np.minimum(*variances) > 1e-9)
    )
    return (agree.sum(1) == 1) & ~agree[:, shifts == 0].any(1)


def spacing(x: Signals, reference: Signals, among: bool = False) -> Float[np.ndarray, " case"]:
    """The distance to the nearest reference series that is really another: no twin, and no overlapping window.

    If `x` is `among` the reference, each series skips itself. It is 0 where there is no other.
    """
    distances, which = (part[:, among:] for part in neighbours(x, reference, NEIGHBOURS + 1))
    count, everyone = distances.shape[1], np.arange(len(x))
    if not count:
        return np.zeros(len(x))
    ratios = np.where(4 * (np.arange(1, count) + among) <= len(reference), *TWIN_RATIOS)
    jumps = np.pad(distances[:, 1:] > ratios * distances[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    place = count - 1 - jumps[:, ::-1].argmax(1)
    doubtful = everyone[place < count - 1]
    while len(doubtful):
        doubtful = doubtful[overlap(x[doubtful], reference[which[doubtful, place[doubtful]]])]
        place[doubtful] += 1
        doubtful = doubtful[place[doubtful] < count - 1]
    return distances[everyone, place]
