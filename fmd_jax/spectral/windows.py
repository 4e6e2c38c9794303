"""Cutting series into overlapping windows, and adding windows back into series."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int


def starts(length: int, window: int, hop: int) -> Int[np.ndarray, " windows"]:
    """First step of each window: every `hop`, plus one that ends on the last step."""
    last = length - min(window, length)
    return np.append(np.arange(0, last, hop), last)


def frame(
    x: Float[Array, "*batch time channel"], window: int, hop: int
) -> Float[Array, "*batch windows window channel"]:
    """The windows that begin at `starts`. A series shorter than `window` is one short window."""
    *batch, length, channels = x.shape
    window = min(window, length)
    count, span = (length - window) // hop + 1, -(-window // hop)
    # Shifted slices, not a gather: the gradient of a gather is a slow scatter.
    size = (count + span - 1) * hop
    padded = jnp.pad(x[..., :size, :], [(0, 0)] * len(batch) + [(0, max(size - length, 0)), (0, 0)])
    blocks = padded.reshape(*batch, count + span - 1, hop, channels)
    regular = jnp.concatenate([blocks[..., i : i + count, :, :] for i in range(span)], -2)[..., :window, :]
    if (length - window) % hop == 0:
        return regular
    return jnp.concatenate([regular, x[..., None, length - window :, :]], -3)


def sine_taper(window: int) -> Float[np.ndarray, " window"]:
    """sin(pi (i + 1/2) / window): positive everywhere, and its squares sum to 1 at half overlap."""
    return np.sin(np.pi * (np.arange(window) + 0.5) / window).astype(np.float32)


def overlap_add(
    frames: Float[Array, "*batch windows window channel"],
    length: int,
    hop: int,
    taper: Float[ArrayLike, " window"] | None = None,
    power: int = 1,
) -> Float[Array, "*batch time channel"]:
    """x[t] = sum_n w[t - o_n] frames[n, t - o_n] / (sum_n w[t - o_n]^power)^(1 / power).

    Power 1 is a weighted mean, which inverts `frame`. Power 2 keeps the variance of independent windows.
    """
    *batch, _, window, channels = frames.shape
    weights = (jnp.ones(window, frames.dtype) if taper is None else jnp.asarray(taper, frames.dtype))[:, None]

    def add(values: Array, shape: tuple[int, ...]) -> Array:
        series = jax.ShapeDtypeStruct(shape, frames.dtype)
        return jax.linear_transpose(lambda x: frame(x, window, hop), series)(values)[0]

    cover = add(jnp.broadcast_to(weights**power, (frames.shape[-3], window, 1)), (length, 1))
    return add(frames * weights, (*batch, length, channels)) * cover ** (-1 / power)
