"""People choose round amounts for some things and not for others, so a row says how round its number is."""

import numpy as np
from jaxtyping import Int

from fmd_jax.schema.grid import Values

MOST_STEPS = 4
_LEAST_ROWS = 30


def _is_multiple(values: Values, step: float) -> np.ndarray:
    return np.abs(values / step - np.rint(values / step)) < 1e-6


def steps_of(values: Values, step: float) -> tuple[float, ...]:
    """`step` and any of 0.01, 0.05, 0.1, 0.5, 1, 5 ... whose multiples are far commoner than their neighbours."""
    steps, values = [step], np.abs(values[~np.isnan(values)])
    for coarser in np.outer(10.0 ** np.arange(-2, 7), [1, 5]).ravel() if step else ():
        among = values[_is_multiple(values, steps[-1]) & (values >= coarser)]
        hits, beside = (_is_multiple(among - shift, coarser).sum() for shift in (0, steps[-1]))
        if (
            coarser > step
            and _is_multiple(np.array(coarser), steps[-1])
            and hits > 2 * beside + 0.03 * len(among) + _LEAST_ROWS
        ):
            steps.append(float(coarser))
    # A step that few values stop at is not worth a code.
    shares = np.bincount(of(values, tuple(steps)), minlength=len(steps))[1:]
    kept = np.sort(np.array(steps[1:])[np.argsort(-shares, kind="stable")[: MOST_STEPS - 1]])
    return (step, *kept.tolist()) if len(kept) else ()


def of(values: Values, steps: tuple[float, ...]) -> Int[np.ndarray, " row"]:
    """The place of the coarsest step that each value is a multiple of."""
    return sum((_is_multiple(values, step) for step in steps[1:]), np.zeros(len(values), int))


def given(values: Values, wanted: Int[np.ndarray, " row"], steps: tuple[float, ...], noise: Values) -> Values:
    """Nearby values that are as round as `wanted`. `noise` is uniform, and equal for repeats of one value."""
    step, own = np.array(steps)[wanted], np.array(steps)[of(values, steps)]
    shift = np.ceil(np.abs(noise - 0.5) * np.maximum(own / step - 1, 0)) * np.sign(noise - 0.5)
    return np.round((np.rint(values / step) + shift) * step, 9)
