"""When the denoiser has been trained enough: it has stopped learning, or has begun to learn by heart."""

import numpy as np

from fmd_jax.training.loop import History

LEAST_STEPS, MOST_STEPS = 800, 14_000
# Of the log odds of the loss, in a thousand steps. The loss is 1 for a Gaussian, and 0 for series known by heart.
LEAST_PROGRESS = 0.01
# The loss of held-out series may rise so far above its least: samples go on improving for a while after that.
MOST_RISE = 0.08
# Samples this near to the training series, against the spacing of those, leave just the room that cooling down takes.
NEAR = 0.85


def settled(history: History) -> bool:
    """Whether the latter half of training gained too little, or held-out series or the samples show overfitting."""
    if history[-1]["step"] < LEAST_STEPS:
        return False
    steps, losses = np.array([(entry["step"], entry["reconstruction"]) for entry in history[1:]]).T
    # Each loss is a mean since the review before.
    middles, losses = (steps + np.append(0, steps[:-1])) / 2, losses.clip(1e-6, 0.98)
    odds, half = np.log(losses / (1 - losses)), middles[-1] / 2
    stalled = (np.interp(half, middles, odds) - odds[-1]) / half * 1000 < LEAST_PROGRESS
    held = [entry.get("held_out", 0) for entry in history if entry["step"] > LEAST_STEPS / 2]
    return bool(stalled or held[-1] > min(held) + MOST_RISE or history[-1].get("novelty", 1) < NEAR)
