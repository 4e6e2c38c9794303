"""A simulated database of symmetric sticky processes.

python -m fmd_jax.main --config=configs/ssp.py
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    settings = config.tables()
    settings.data.chain, settings.data.key, settings.data.time = "ssp", "id", "step"
    return settings
