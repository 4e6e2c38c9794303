"""Coffee of the UCR archive: infrared spectra of coffee.

python -m fmd_jax.main --config=configs/coffee.py
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    settings = config.series()
    settings.data.name = "Coffee"
    return settings
