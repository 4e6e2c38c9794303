"""Starting values for the parameters of a Flax module."""

import contextvars
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fmd_jax.training import devices

Params = dict[str, Any]
_HOST: contextvars.ContextVar[np.random.Generator | None] = contextvars.ContextVar("host", default=None)


def normal(spread: float | None = None) -> nn.initializers.Initializer:
    """Flax's `normal`, by default with LeCun's spread. Within `initial` it draws on the host, and compiles nothing."""

    def initialiser(key: PRNGKeyArray, shape: Any, dtype: Any = np.float32) -> Array:
        scale = max(np.prod(shape[:-1]), 1) ** -0.5 if spread is None else spread
        host = _HOST.get()
        return host.normal(0, scale, shape).astype(dtype) if host else nn.initializers.normal(scale)(key, shape, dtype)  # type: ignore[return-value]

    return initialiser  # type: ignore[return-value]


def zeros(key: PRNGKeyArray, shape: Any, dtype: Any = np.float32, *_: Any) -> Any:
    """Flax's `zeros`, on the host."""
    return np.zeros(shape, dtype)


def initial(rng: np.random.Generator, module: nn.Module, *inputs: Any, method: Any = None) -> Params:
    """Parameters for `module(*inputs)`, from its own initialisers. The inputs only give their shapes."""
    seed, found = np.uint32(rng.integers(2**31)), list[Params]()

    def start(seed: Array, *inputs: Any) -> Params:
        found.append(dict(module.init(devices.key(seed), *inputs, method=method)).get("params", {}))
        return found[-1]

    with devices.enable_x64(False):
        # Ours draw on the host while the module is only traced. Any others need a program.
        host = contextvars.copy_context()
        host.run(_HOST.set, np.random.default_rng(seed))
        host.run(jax.eval_shape, start, seed, *inputs)
        if all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(found)):
            return found[0]
        return jax.device_get(jax.jit(lambda *arguments: start(*arguments))(seed, *inputs))
