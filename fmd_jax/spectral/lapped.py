"""The local cosine transform: orthogonal, with a block of coefficients for each window. For NumPy and JAX arrays.

Blocks meet halfway between the middles of windows. The signal is folded smoothly across each joint, so that
scaling one block's coefficients leaves no jump (Coifman and Meyer 1991).
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from fmd_jax.arrays import Leaf
from fmd_jax.spectral import windows


class Tiling(NamedTuple):
    """The `edges` of the blocks; and for each coefficient its block, and the nearest of `hop` frequency bands."""

    edges: Int[np.ndarray, " windows+1"]
    block: Int[np.ndarray, " time"]
    band: Int[np.ndarray, " time"]


@functools.lru_cache(64)
def tiling(length: int, window: int, hop: int) -> Tiling:
    """Of a series of `length` steps."""
    starts = windows.starts(length, window, hop)
    edges = np.concatenate([[0], (starts[1:] + starts[:-1] + window) // 2, [length]])
    block = np.repeat(np.arange(len(starts)), np.diff(edges))
    return Tiling(edges, block, ((np.arange(length) - edges[block] + 0.5) * hop / np.diff(edges)[block]).astype(int))


def _folded(x: Any, edges: Int[np.ndarray, " windows+1"], direction: int) -> Any:
    """Rotate each pair of steps that mirror each other in a joint."""
    mirror, angle, sizes = np.arange(edges[-1]), np.zeros(edges[-1], np.float32), np.diff(edges)
    for joint, radius in zip(edges[1:-1], np.minimum(sizes[1:], sizes[:-1]) // 2, strict=True):
        offsets = np.arange(-radius, radius)
        mirror[joint + offsets], place = joint - 1 - offsets, (offsets + 0.5) / max(radius, 1)
        angle[joint + offsets] = direction * np.pi / 4 * (np.sign(place) - np.sin(np.pi / 2 * place))
    return np.cos(angle) * x + np.sin(angle) * x[..., mirror]


def _in_blocks(x: Any, edges: Int[np.ndarray, " windows+1"], inverse: bool) -> Any:
    """The DCT-IV of each block; of the last the DCT-II, which sees no jump at the series' end."""
    parts, start = [], 0
    for (size, last), run in itertools.groupby(zip(np.diff(edges), edges[1:] == edges[-1], strict=True)):
        stop, orders = start + size * len(list(run)), np.arange(size) + (0 if last else 0.5)
        cosines = np.cos(np.pi / size * np.outer(np.arange(size) + 0.5, orders))
        cosines = (cosines / np.linalg.norm(cosines, axis=0)).astype(np.float32)
        blocks = x[..., start:stop].reshape(-1, size) @ (cosines.T if inverse else cosines)
        parts.append(blocks.reshape(*x.shape[:-1], stop - start))
        start = stop
    return x.__array_namespace__().concat(parts, axis=-1)


def forward(x: Float[Leaf, "*batch time channel"], window: int, hop: int) -> Float[Leaf, "*batch time channel"]:
    """The coefficients, block after block, each from low to high frequencies."""
    edges = tiling(x.shape[-2], window, hop).edges
    return _in_blocks(_folded(x.mT, edges, 1), edges, False).mT


def inverse(x: Float[Leaf, "*batch time channel"], window: int, hop: int) -> Float[Leaf, "*batch time channel"]:
    """The series with these coefficients."""
    edges = tiling(x.shape[-2], window, hop).edges
    return _folded(_in_blocks(x.mT, edges, True), edges, -1).mT
