"""The top eigenpair of many small positive semi-definite matrices, with finite gradients at ties."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

# Beyond this size LAPACK beats repeated squaring.
LARGEST_SQUARED = 16


def _trace(matrices: Inexact[Array, "n n *batch"]) -> Float[Array, "*batch"]:
    return sum((matrices[i, i].real for i in range(1, len(matrices))), matrices[0, 0].real)


def _top_projector(matrices: Inexact[Array, "n n batch"]) -> Inexact[Array, "n n batch"]:
    """v v^H for the top eigenvector v, or a mean of such at a tie."""
    if len(matrices) > LARGEST_SQUARED:
        top = jnp.linalg.eigh(jnp.moveaxis(matrices, -1, 0))[1][..., -1].T
        return top[:, None] * top.conj()

    def unit_trace(power: Array) -> Array:
        return power * (1 / jnp.maximum(_trace(power), jnp.finfo(power.dtype).tiny))

    def square(_: int, power: Array) -> Array:
        return sum((power[:, k, None] * power[k] for k in range(1, len(power))), power[:, 0, None] * power[0])

    # A^(2^s) leaves a relative error in the eigenvalue of at most about 0.3 / 2^s, reached at near ties.
    # Two squarings of a unit-trace matrix cannot underflow, so one scaling serves both.
    pairs = 5 if jnp.finfo(matrices.dtype).bits <= 32 else 16
    return jax.lax.fori_loop(0, pairs, lambda i, power: unit_trace(square(i, square(i, power))), unit_trace(matrices))


def top_eigenvalue(matrices: Inexact[Array, "n n *batch"]) -> Float[Array, "*batch"]:
    """tr(P A), with P the top projector held constant, so the gradient is P.

    The matrix axes come first so that the arithmetic runs along the batch.
    """
    flat = matrices.reshape(*matrices.shape[:2], -1)
    projector = _top_projector(jax.lax.stop_gradient(flat))
    return (projector.conj() * flat).real.sum((0, 1)).reshape(matrices.shape[2:])


def top_eigenvector(matrices: Inexact[Array, "*batch n n"]) -> Inexact[Array, "*batch n"]:
    """The unit top eigenvector. Its gradient is first-order perturbation theory, less any tied directions."""
    fixed = jax.lax.stop_gradient(matrices)
    values, vectors = jnp.linalg.eigh(fixed)
    top, gaps = vectors[..., -1], values[..., -1:] - values
    distinct = gaps > 100 * jnp.finfo(gaps.dtype).eps * values[..., -1:]
    pull = jnp.einsum("...ij,...ik,...k->...j", vectors.conj(), matrices - fixed, top, precision="highest")
    shift = jnp.where(distinct, pull / jnp.where(distinct, gaps, 1), 0)
    return top + jnp.einsum("...ij,...j->...i", vectors, shift, precision="highest")
