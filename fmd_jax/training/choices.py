"""The parts of a fit that a user may put in place of the recipe's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import optax
from jaxtyping import Array, Float

from fmd_jax.errors import InputError, listing
from fmd_jax.training.updates import Optimiser

Loss = Callable[[Float[Array, "batch time channel"], Float[Array, "batch time channel"]], Float[Array, "..."]]
NamedLosses = tuple[tuple[str, Loss], ...]
_TAKEN = (
    "step",
    "adversarial",
    "spectral",
    "transition",
    "reconstruction",
    "likelihood",
    "held_out",
    "penalty",
    "critic_gap",
)


class Choices(NamedTuple):
    """None, or no losses, leaves a part to the recipe. `start` is an earlier model to go on from."""

    denoiser: nn.Module | None = None
    optimiser: Optimiser | None = None
    losses: NamedLosses = ()
    start: Any = None


def hashable(module: Any) -> nn.Module:
    """A user's module, as compiled code needs it."""
    if not isinstance(module, nn.Module):
        raise InputError(f"denoiser must be an instance of a flax.linen.Module, not {module!r}")
    tuples: Any = {name: tuple(x) for name, x in vars(module).items() if isinstance(x, list)}
    return module.clone(**tuples)


def checked(denoiser: Any, optimiser: Any, losses: Mapping[str, Loss] | None, start: Any, model: type) -> Choices:
    """What a user gave to the fit of a `model`."""
    if optimiser is not None and not isinstance(optimiser, optax.GradientTransformation):
        raise InputError(f"optimiser must be one of optax, such as optax.adamw(1e-3), not {optimiser!r}")
    losses = {} if losses is None else losses
    if not isinstance(losses, Mapping) or not all(map(callable, losses.values())) or set(losses) & set(_TAKEN):
        raise InputError(f"losses must map names to functions of (fake, real); these are taken: {listing(_TAKEN)}")
    if start is not None and not isinstance(start, model):
        raise InputError(f"start must be a {model.__name__}, not {type(start).__name__}; fmd_jax.load opens saved ones")
    return Choices(None if denoiser is None else hashable(denoiser), optimiser, tuple(losses.items()), start)
