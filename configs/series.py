"""Your own series.

python -m fmd_jax.main --config=configs/series.py --config.data.train=A.tsv
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    return config.series()
