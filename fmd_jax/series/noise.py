"""The noise that sampling starts from, set so that samples have the data's level and spread.

A small network's samples are a few percent too calm, and a little off centre. Changing their noise, and not the
samples themselves, keeps them among the shapes that it has learnt.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from fmd_jax.arrays import Leaf
from fmd_jax.series.basis import Latent

# In deviations, and in their logarithm. Samples that are further off are so in ways that other noise does not mend.
MOST_CORRECTION = 0.1


class Noise(NamedTuple):
    """Each component is `gain` times standard noise, plus a `shift` at frequency 0."""

    shift: Float[Leaf, " channel"]
    gain: Float[Leaf, " channel"]

    def of(self, standard: Latent) -> Latent:
        """From standard noise."""
        return self.gain * standard + self.shift * (np.arange(standard.shape[1]) == 0)[:, None]


def standard(channels: int) -> Noise:
    """Before calibration."""
    return Noise(np.zeros(channels, np.float32), np.ones(channels, np.float32))


def calibrated(real: Latent, made: Latent, power: Float[Leaf, "frequency channel"]) -> Noise:
    """From latents of real series and of samples from standard noise. A Gaussian's samples follow one to one.

    The spread is a mean of roots over the series, so that neither a few spiky ones nor a few flat ones decide it.
    A wrong scale shows whether frequencies count alike or by their `power`, and only that much is corrected: samples
    may be far off at frequencies too faint to matter.
    """

    def log_spread(x: Latent, weights: Leaf | float) -> Float[np.ndarray, " channel"]:
        return 2 * np.log(np.sqrt(np.abs(weights * (x - x.mean(0))).mean(1)).mean(0) + 1e-6)

    shortfalls = [log_spread(real, weights) - log_spread(made, weights) for weights in (1.0, np.sqrt(power))]
    agreed = np.clip(0, np.minimum(*shortfalls), np.maximum(*shortfalls))
    shift, log_gain = np.clip([real[:, 0].mean(0) - made[:, 0].mean(0), agreed], -MOST_CORRECTION, MOST_CORRECTION)
    return Noise(shift.astype(np.float32), np.exp(log_gain).astype(np.float32))
