"""Starting values for the parameters of a Flax module, drawn on the host."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np

from fmd_jax.training.wgan import Params


def initial_parameters(rng: np.random.Generator, module: nn.Module, *inputs: Any, method: Any = None) -> Params:
    """Parameters for `module(*inputs)`, without compiling one random program for each of them.

    The name decides: "kernel" is LeCun normal, "embedding" is small and normal, "scale" is one, and all
    else is zero, as is every parameter of a layer whose name ends in "zero".
    """

    def draw(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        *layers, name = (str(part.key) for part in path)
        if name.endswith(("kernel", "embedding")) and not (layers and layers[-1].endswith("zero")):
            spread = max(np.prod(leaf.shape[:-1]), 1) ** -0.5 if name.endswith("kernel") else 0.2
            return rng.normal(0, spread, leaf.shape).astype(np.float32)
        return np.full(leaf.shape, name == "scale", np.float32)

    shapes = jax.eval_shape(lambda *values: module.init(jax.random.key(0), *values, method=method), *inputs)
    return jax.tree.map_with_path(draw, shapes["params"])
