"""Fast time-series generators in JAX: FMD-GAN for labelled series, Sequential RC-TGAN for tables."""

import importlib.metadata
import os
from typing import TYPE_CHECKING, Any

from fmd_jax.errors import InputError, TrainingError

if TYPE_CHECKING:
    from fmd_jax import config, spectral
    from fmd_jax.data.series_files import read_series
    from fmd_jax.data.table_files import read_table
    from fmd_jax.evaluation.entry import evaluate
    from fmd_jax.loading import load
    from fmd_jax.series.fit import fit_series
    from fmd_jax.tables.fit import fit_tables

# These releases of jaxlib compute some fused CPU kernels wrongly. This package's own programs avoid them in any
# case; the flag covers a user's `jax.jit` around our functions too, unless JAX has already run something.
if importlib.metadata.version("jaxlib") in ("0.10.2", "0.11.0") and "ynn_fusion" not in os.environ.get("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_experimental_ynn_fusion_type=individual_dot"

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "TrainingError",
    "config",
    "evaluate",
    "fit_series",
    "fit_tables",
    "load",
    "read_series",
    "read_table",
    "spectral",
]

# Imported on first use, so that nobody waits for the parts that they do not need.
_HOMES = {
    "evaluate": "evaluation.entry",
    "fit_series": "series.fit",
    "fit_tables": "tables.fit",
    "load": "loading",
    "read_series": "data.series_files",
    "read_table": "data.table_files",
}


def __getattr__(name: str) -> Any:
    if name in ("config", "spectral"):
        return importlib.import_module(f"fmd_jax.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"fmd_jax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fmd_jax' has no attribute {name!r}")
