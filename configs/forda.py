"""FordA of the UCR archive: engine noise.

python -m fmd_jax.main --config=configs/forda.py
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    settings = config.series()
    settings.data.name = "FordA"
    return settings
