"""Fast time-series generators in JAX: FMD-GAN for labelled series, Sequential RC-TGAN for tables."""

import importlib
from typing import TYPE_CHECKING, Any

from fmd_jax.errors import InputError, TrainingError

if TYPE_CHECKING:
    from fmd_jax import config, spectral
    from fmd_jax.augmenting import Augmenter
    from fmd_jax.evaluation.entry import evaluate, report
    from fmd_jax.fitting import fit_database, fit_series, fit_tables
    from fmd_jax.loading import load
    from fmd_jax.schema.entry import infer_schema
    from fmd_jax.schema.series_files import read_series
    from fmd_jax.schema.typed_tables import read_table

__version__ = "0.2.0"
__all__ = [
    "Augmenter",
    "InputError",
    "TrainingError",
    "config",
    "evaluate",
    "fit_database",
    "fit_series",
    "fit_tables",
    "infer_schema",
    "load",
    "read_series",
    "read_table",
    "report",
    "spectral",
]

# Imported on first use, so that nobody waits for the parts that they do not need.
_HOMES = {
    "Augmenter": "augmenting",
    "evaluate": "evaluation.entry",
    "report": "evaluation.entry",
    "fit_database": "fitting",
    "fit_series": "fitting",
    "fit_tables": "fitting",
    "load": "loading",
    "read_series": "schema.series_files",
    "read_table": "schema.typed_tables",
    "infer_schema": "schema.entry",
}


def __getattr__(name: str) -> Any:
    if name in ("config", "spectral"):
        return importlib.import_module(f"fmd_jax.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"fmd_jax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fmd_jax' has no attribute {name!r}")
