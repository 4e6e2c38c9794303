"""The top eigenpair of many small positive semi-definite matrices, with finite gradients at ties."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

# Beyond this size a batched matrix product beats arithmetic along the batch.
LARGEST_UNROLLED = 16
# This many stay in a CPU's nearest caches through all squarings.
CACHED_MATRICES = 64


def _trace(matrices: Inexact[Array, "n n *batch"]) -> Float[Array, "*batch"]:
    if len(matrices) > LARGEST_UNROLLED:
        return jnp.trace(matrices).real
    return sum((matrices[i, i].real for i in range(1, len(matrices))), matrices[0, 0].real)


def _top_projector(matrices: Inexact[Array, "n n batch"]) -> Inexact[Array, "n n batch"]:
    """v v^H for the top eigenvector v, or a mean of such at a tie."""

    def shrink(power: Array) -> Array:
        return 1 / jnp.maximum(_trace(power), 1e-18)

    def square(_: int, power: Array) -> Array:
        if len(power) > LARGEST_UNROLLED:
            return jnp.einsum("ikb,kjb->ijb", power, power, precision="highest") * shrink(power) ** 2
        terms = (power[:, k, None] * power[k] for k in range(1, len(power)))
        return sum(terms, power[:, 0, None] * power[0]) * shrink(power) ** 2

    # A^(2^s) leaves a relative error in the eigenvalue of at most about 0.3 / 2^s, reached at near ties.
    power = jax.lax.fori_loop(0, 10 if jnp.finfo(matrices.dtype).bits <= 32 else 32, square, matrices)
    return power * shrink(power)


def _in_blocks(matrices: Inexact[Array, "n n *batch"]) -> tuple[Float[Array, "*batch"], Inexact[Array, "n n *batch"]]:
    """Top eigenvalues and their projectors."""
    flat = matrices.reshape(*matrices.shape[:2], -1)
    count = flat.shape[2]
    block = min(CACHED_MATRICES, count) if jax.default_backend() == "cpu" else count
    flat = jnp.pad(flat, ((0, 0), (0, 0), (0, -count % block)))

    def solve(start: Array) -> tuple[Array, Array]:
        some = jax.lax.dynamic_slice_in_dim(flat, start, block, 2)
        projector = _top_projector(some)
        return (projector.conj() * some).real.reshape(-1, block).sum(0), projector

    values, projectors = jax.lax.map(solve, jnp.arange(0, count, block))
    projectors = jnp.moveaxis(projectors, 0, 2).reshape(flat.shape)[..., :count]
    return values.ravel()[:count].reshape(matrices.shape[2:]), projectors.reshape(matrices.shape)


@jax.custom_jvp
def top_eigenvalue(matrices: Inexact[Array, "n n *batch"]) -> Float[Array, "*batch"]:
    """tr(P A), with P the top projector, which is also the gradient.

    The matrix axes come first so that the arithmetic runs along the batch.
    """
    return _in_blocks(matrices)[0]


@top_eigenvalue.defjvp
def _top_eigenvalue_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values, projectors = _in_blocks(primals[0])
    return values, (projectors.conj() * tangents[0]).real.sum((0, 1))


def top_eigenvector(matrices: Inexact[Array, "*batch n n"]) -> Inexact[Array, "*batch n"]:
    """The unit top eigenvector. Its gradient is first-order perturbation theory, less any tied directions."""
    fixed = jax.lax.stop_gradient(matrices)
    values, vectors = jnp.linalg.eigh(fixed)
    top, gaps = vectors[..., -1], values[..., -1:] - values
    distinct = gaps > 100 * jnp.finfo(gaps.dtype).eps * values[..., -1:]
    pull = jnp.einsum("...ij,...ik,...k->...j", vectors.conj(), matrices - fixed, top, precision="highest")
    shift = jnp.where(distinct, pull / jnp.where(distinct, gaps, 1), 0)
    return top + jnp.einsum("...ij,...j->...i", vectors, shift, precision="highest")
