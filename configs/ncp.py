"""A simulated database of noisy cyclic processes.

python -m fmd_jax.main --config=configs/ncp.py
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    settings = config.tables()
    settings.data.chain, settings.data.key, settings.data.time = "ncp", "id", "step"
    return settings
