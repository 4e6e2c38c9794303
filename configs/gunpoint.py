"""GunPoint of the UCR archive: hand positions while drawing a gun or pointing.

python -m fmd_jax.main --config=configs/gunpoint.py
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    settings = config.series()
    settings.data.name = "GunPoint"
    return settings
