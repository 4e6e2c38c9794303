"""Simulated symmetric sticky processes with Sequential RC-TGAN's method alone.

python -m fmd_jax.main --config=configs/paper/ssp.py
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    settings = config.paper_tables()
    settings.data.chain, settings.data.key, settings.data.time = "ssp", "id", "step"
    return settings
