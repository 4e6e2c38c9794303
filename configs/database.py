"""Your own database.

python -m fmd_jax.main --config=configs/database.py --config.data.source=FOLDER --config.data.keep=TABLE
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    return config.database()
