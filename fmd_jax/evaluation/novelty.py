"""How far series are from their nearest training series. A shifted copy is still a copy."""

import numpy as np
from jaxtyping import Float, Int

Signals = Float[np.ndarray, "case time channel"]

MOST_SHIFT = 5
# A near-copy lies within this share of the usual distance between real series.
COPY_RADIUS = 0.25
_BLOCK_VALUES = 4_000_000


def distinct(x: Signals) -> Int[np.ndarray, " distinct"]:
    """The first of each group of identical series."""
    return np.sort(list({case.tobytes(): i for i, case in reversed(list(enumerate(x)))}.values()))


def nearest(
    x: Signals, reference: Signals, themselves: Int[np.ndarray, " case"] | None = None
) -> tuple[Float[np.ndarray, " case"], Int[np.ndarray, " case"]]:
    """The least Euclidean distance over small shifts, and to which reference series, other than `themselves`."""
    length = x.shape[1]
    reach = min(MOST_SHIFT, length // 20)
    # Centring keeps the expansion of |a - b|^2 accurate in float32.
    centre = reference.mean(0)[reach : length - reach]
    middle = (x[:, reach : length - reach] - centre).reshape(len(x), -1).astype(np.float32)
    least, block = np.full(len(x), np.inf), max(_BLOCK_VALUES // max(len(x), middle.shape[1]), 1)
    which = np.zeros(len(x), int)
    for first in range(0, len(reference), block):
        for shift in range(2 * reach + 1):
            others = reference[first : first + block, shift : shift + len(centre)] - centre
            others = others.reshape(len(others), -1).astype(np.float32, copy=False)
            squares = np.einsum("ij,ij->i", others, others) - 2 * middle @ others.T
            if themselves is not None:
                squares[themselves[:, None] == first + np.arange(len(others))] = np.inf
            closest = squares.min(1)
            least, which = np.minimum(least, closest), np.where(closest < least, first + squares.argmin(1), which)
    return np.sqrt(np.nan_to_num(least + np.einsum("ij,ij->i", middle, middle), posinf=0).clip(0)), which
