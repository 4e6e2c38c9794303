"""Dynamic time warping, compiled and batched."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def dtw(
    a: Float[Array, "pair time channel"],
    b: Float[Array, "pair other_time channel"],
    a_lengths: Int[Array, " pair"] | None = None,
    b_lengths: Int[Array, " pair"] | None = None,
) -> Float[Array, " pair"]:
    """For each pair, the root of the least sum of squared distances along a warping path, with no band.

    The table is filled one anti-diagonal at a time, with the pairs along the last axis.
    """
    (pairs, rows, _), columns = a.shape, b.shape[1]
    last_row = jnp.full(pairs, rows - 1) if a_lengths is None else a_lengths - 1
    last_diagonal = last_row + (columns if b_lengths is None else b_lengths) - 1
    far = 1e15
    left, right = (
        a.transpose(2, 1, 0),
        jnp.pad(b.transpose(2, 1, 0)[:, ::-1], ((0, 0), (rows - 1, rows - 1), (0, 0)), constant_values=far),
    )
    wall = jnp.full((1, pairs), far**2)

    def fill(diagonal: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # Both earlier diagonals have a row for the wall above the table.
        before_last, last, result = carry
        opposite = jax.lax.dynamic_slice_in_dim(right, rows + columns - 2 - diagonal, rows, 1)
        cost = ((left - opposite) ** 2).sum(0) + jnp.minimum(jnp.minimum(last[1:], last[:-1]), before_last[:-1])
        reached = jnp.take_along_axis(cost, last_row[None], 0)[0]
        return last, jnp.concatenate([wall, cost]), jnp.where(diagonal == last_diagonal, reached, result)

    outside = jnp.broadcast_to(wall, (rows + 1, pairs))
    return jnp.sqrt(
        jax.lax.fori_loop(0, rows + columns - 1, fill, (outside.at[0].set(0), outside, jnp.zeros(pairs)))[2]
    )
