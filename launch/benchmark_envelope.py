"""Time the spectral envelope against vectorised NumPy, from one-hot input to envelope.

python launch/benchmark_envelope.py [--half-width=2]
"""

import argparse
import functools
import resource
import timeit
from collections.abc import Callable

import jax
import numpy as np
import studies
from jaxtyping import Float

from fmd_jax import spectral


def numpy_envelope(
    y: Float[np.ndarray, "batch time k"], weights: Float[np.ndarray, " width"]
) -> Float[np.ndarray, "batch frequency"]:
    """In float32, with the cheap whitening that only hard categories allow, and one batched `eigvalsh`."""
    length, reach, share = y.shape[1], len(weights) // 2, y.mean(1, keepdims=True)
    d = np.fft.rfft((y - share) / np.sqrt(np.maximum(share, 1e-12) * length), axis=1)
    bins = np.arange(length // 2 + 1)[:, None] + np.arange(-reach, reach + 1)
    near = d[:, np.maximum(np.minimum(bins % length, -bins % length), 1)] * np.sqrt(weights, dtype=np.float32)[:, None]
    parts = np.concatenate([near.real, near.imag], 2)
    return np.linalg.eigvalsh(parts.mT @ parts)[..., -1]


def milliseconds(function: Callable[[], object], repeats: int) -> float:
    """The fastest of some warm calls."""
    return 1000 * min(timeit.repeat(lambda: jax.block_until_ready(function()), number=1, repeat=repeats))


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half-width", type=int, default=2, help="of the Daniell kernel")
    weights, rng = spectral.daniell(parser.parse_args().half_width), np.random.default_rng(0)
    value = functools.partial(spectral.envelope, smoothing=weights)
    gradient = jax.jit(jax.grad(lambda y: value(y).sum()))
    inputs = {
        states: np.eye(states, dtype=np.float32)[rng.integers(states, size=(256, 128))]
        for states in (4, 7, 12, 32, 100)
    }
    ours = {
        states: [milliseconds(functools.partial(f, jax.device_put(y)), 15) for f in (value, gradient)]
        for states, y in inputs.items()
    }
    long = jax.device_put(np.eye(4, dtype=np.float32)[rng.integers(4, size=10**6)])
    print(f"a million steps at K = 4: {milliseconds(lambda: value(long), 3):.0f} ms")
    print(f"peak memory before NumPy runs: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")
    rows = []
    for states, y in inputs.items():
        error = np.abs(value(y[:16]) / numpy_envelope(y[:16], weights) - 1).max()
        theirs, (forward, backward) = (
            milliseconds(functools.partial(numpy_envelope, y, weights), 5 if states < 32 else 1),
            ours[states],
        )
        rows.append(
            [
                states,
                f"{theirs:.0f}",
                f"{forward:.1f}",
                f"{theirs / forward:.1f}",
                f"{backward / forward:.1f}",
                f"{error:.0e}",
            ]
        )
    print(
        studies.markdown(
            ("K", "NumPy, ms", "fmd_jax, ms", "speed-up", "gradient / value", "largest relative error"), rows
        )
    )


if __name__ == "__main__":
    main()
