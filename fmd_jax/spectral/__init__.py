"""Pure spectral functions: windows, masks, densities, the spectral envelope and Markov chains."""

from fmd_jax.spectral import chains, masks, windows
from fmd_jax.spectral.analysis import Analysis, Peak, analyse
from fmd_jax.spectral.density import (
    cross_spectrum,
    daniell,
    frequencies,
    modified_daniell,
    normalised_density,
    periodogram,
    split_cosine_bell,
)
from fmd_jax.spectral.divergence import envelope_distance, per_parent_error, sdd, sed
from fmd_jax.spectral.envelopes import envelope, optimal_scalings, significance_threshold

__all__ = [
    "Analysis",
    "Peak",
    "analyse",
    "chains",
    "cross_spectrum",
    "daniell",
    "envelope",
    "envelope_distance",
    "frequencies",
    "masks",
    "modified_daniell",
    "normalised_density",
    "optimal_scalings",
    "per_parent_error",
    "periodogram",
    "sdd",
    "sed",
    "significance_threshold",
    "split_cosine_bell",
    "windows",
]
