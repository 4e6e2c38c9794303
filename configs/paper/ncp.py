"""Simulated noisy cyclic processes with Sequential RC-TGAN's method alone.

python -m fmd_jax.main --config=configs/paper/ncp.py
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    settings = config.paper_tables()
    settings.data.chain, settings.data.key, settings.data.time = "ncp", "id", "step"
    return settings
