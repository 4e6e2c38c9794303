"""FordA with FMD-GAN's published settings.

python -m fmd_jax.main --config=configs/paper/forda.py
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    settings = config.paper_series()
    settings.data.name = "FordA"
    return settings
