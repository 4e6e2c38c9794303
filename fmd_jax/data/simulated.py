"""The chain databases of Sequential RC-TGAN's paper, as tables."""

import jax
import numpy as np
import pandas as pd

from fmd_jax import spectral
from fmd_jax.errors import check_limit


def simulate(
    kind: spectral.chains.Kind, parents: int = 500, steps: int = 128, states: int = 7, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The paper's benchmark database as tables: (id, alpha) and (id, step, state)."""
    check_limit("rows in a table", parents * steps, "simulate fewer parents or steps")
    alpha, paths = jax.device_get(
        spectral.chains.benchmark_database(jax.random.key(seed, impl="threefry2x32"), kind, parents, steps, states)
    )
    names = pd.Series([f"s{state}" for state in range(states)]).array
    child = {
        "id": np.repeat(np.arange(parents), steps),
        "step": np.tile(np.arange(steps), parents),
        "state": names.take(paths.ravel()),
    }
    return pd.DataFrame({"id": np.arange(parents), "alpha": alpha.astype(float).round(4)}), pd.DataFrame(child)
