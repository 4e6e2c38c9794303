"""ChlorineConcentration of the UCR archive: chlorine levels in a simulated water network.

python -m fmd_jax.main --config=configs/chlorine.py
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    settings = config.series()
    settings.data.name = "ChlorineConcentration"
    return settings
