"""Starting values for the parameters of a Flax module."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fmd_jax.training import devices

Params = dict[str, Any]


def normal(spread: float | None = None) -> nn.initializers.Initializer:
    """Flax's `normal`, by default with LeCun's spread. It draws on the host, which spares a program for each shape."""

    def initialiser(key: PRNGKeyArray, shape: Any, dtype: Any = np.float32) -> Array:
        scale = max(np.prod(shape[:-1]), 1) ** -0.5 if spread is None else spread
        if isinstance(key, jax.core.Tracer):
            return nn.initializers.normal(scale)(key, shape, dtype)
        return np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(0, scale, shape).astype(dtype)

    return initialiser  # type: ignore[return-value]


def zeros(key: PRNGKeyArray, shape: Any, dtype: Any = np.float32, *_: Any) -> Any:
    """Flax's `zeros`, on the host."""
    return np.zeros(shape, dtype)


def initial(rng: np.random.Generator, module: nn.Module, *inputs: Any, method: Any = None) -> Params:
    """Parameters for `module(*inputs)`, from its own initialisers. The inputs only give their shapes."""
    with devices.enable_x64(False):
        shapes = jax.eval_shape(lambda: inputs)
        variables = module.lazy_init(devices.key(rng.integers(2**31)), *shapes, method=method)
    return jax.device_get(dict(variables).get("params", {}))
