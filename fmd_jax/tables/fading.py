"""How fast weights fade. Held-out likelihood sets that for each group of layers, as training goes on.

If held-out rows would be likelier with a group's weights a little smaller, it has learnt by heart and fades faster;
if not, slower. So a parent or a date keeps as much influence as new parents bear out.
"""

from collections.abc import Callable

import jax
import numpy as np

from fmd_jax.training import updates
from fmd_jax.training.parameters import Params

# Each group is the layers of these names, less those of a group further in. The first is the parent generator.
GROUPS = (
    ("fading of parents", ("parent",)),
    ("fading of rows", ("child",)),
    ("fading of the parent's effect", ("parent_in", "parent_out")),
    ("fading of dates", ("stamps",)),
)
# The share of itself that a weight loses in a pass over the data, at the full learning rate, to begin with.
FIRST_FADING = 0.1
# On tiny data one update is a whole pass, and weights would fade before anything is learnt.
MOST_PASSES = 0.08
TRIED_SCALE = 0.99
FASTER, SLOWER = 2.0, 0.6
Likelihoods = dict[str, float]


def first_decays(passes: dict[str, float], learning_rate: float) -> dict[str, float]:
    """By group, if an update sees so many `passes` over the data of the "parent" and of the "child" generator."""
    parts = ["parent", *["child"] * (len(GROUPS) - 1)]
    return {
        group: FIRST_FADING * min(passes[part], MOST_PASSES) / learning_rate
        for (group, _), part in zip(GROUPS, parts, strict=True)
    }


def _scaled(params: Params, groups: tuple[str, ...]) -> Params:
    def scaled(path: jax.tree_util.KeyPath, x: np.ndarray) -> np.ndarray:
        return x * np.float32(TRIED_SCALE) if updates.group_of(GROUPS, path) in groups else x

    return jax.tree.map_with_path(scaled, params)


def steering(params: Params, before: Likelihoods, trial: Callable[[Params], Likelihoods]) -> dict[str, float]:
    """The factor for each group's decay, from the likelihoods of the same held-out rows `before` and in a `trial`."""
    (parents, _), *others = GROUPS
    present = [group for group, layers in others if layers[0] in ("child", *params["child"])]
    # The generators share no weights, so each trial serves the parents too.
    after = {group: trial(_scaled(params, (parents, group))) for group in present}
    gains = {group: found["child"] - before["child"] for group, found in after.items()}
    gains[parents] = after[present[0]]["parent"] - before["parent"]
    return {group: FASTER if gain > 0 else SLOWER for group, gain in gains.items()}
