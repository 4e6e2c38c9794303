"""ECG200 of the UCR archive: single heartbeats.

python -m fmd_jax.main --config=configs/ecg200.py
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    settings = config.series()
    settings.data.name = "ECG200"
    return settings
