"""The one-step sampler: the denoiser, retrained to jump from noise to what many steps make of that noise."""

import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from fmd_jax.series import generator
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.losses import Examples
from fmd_jax.training import devices
from fmd_jax.training.parameters import Params

TEACHER_STEPS = 10
MOST_PAIRS = 40_000
MOST_VALUES = 10_000_000

_generate_latents = devices.program("design", "steps")(generator.generate_latents)


def teacher_pairs(
    rng: np.random.Generator,
    design: Design,
    process: Process,
    params: Params,
    codes: Int[np.ndarray, " case"],
    lengths: Int[np.ndarray, " case"],
) -> Examples:
    """Samples of the trained model, each with its noise. The student sees these and no training series."""
    steps, channels = process.basis.power.shape
    chosen = rng.integers(len(codes), size=int(np.clip(MOST_VALUES // (steps * channels), 256, MOST_PAIRS)))
    process, params = devices.replicate((process, params), devices.local_mesh())

    def chunk(key: PRNGKeyArray, label: Array, length: Array) -> Examples:
        clean, condition, noise = _generate_latents(key, design, process, params, label, length, TEACHER_STEPS)
        return Examples(clean, condition, None, noise)

    return devices.map_chunks(chunk, rng, (codes[chosen], lengths[chosen]), design.chunk_size(steps))
