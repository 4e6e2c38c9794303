"""Your own tables.

python -m fmd_jax.main --config=configs/tables.py --config.data.parent=P.csv \\
    --config.data.child=C.csv --config.data.key=id --config.data.time=step
"""

from ml_collections import ConfigDict

from fmd_jax import config


def get_config() -> ConfigDict:
    """The settings."""
    return config.tables()
