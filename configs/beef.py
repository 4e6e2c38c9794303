"""Beef of the UCR archive: infrared spectra of beef.

python -m fmd_jax.main --config=configs/beef.py
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    settings = config.series()
    settings.data.name = "Beef"
    return settings
