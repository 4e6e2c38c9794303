"""`fmd_jax.load`: open a saved model of any kind and any released format."""

from typing import Any

import flax.linen as nn
import flax.traverse_util

from fmd_jax import files, kinds
from fmd_jax.data import checkpoints
from fmd_jax.errors import InputError


def load(path: files.PathLike, denoiser: nn.Module | None = None) -> Any:
    """The model saved in `path`, or in its `model` folder if it is a workdir.

    A saved model holds no code, so one that was fitted with a `denoiser` of your own needs it again.
    """
    inner = files.real_path(path) / "model"
    flat, description, version = checkpoints.read(inner if inner.is_dir() else path)
    if (kind := description.get("kind")) not in kinds.KINDS:
        raise InputError(f"{path} is a training checkpoint, not a model; run the same command again to finish it")
    arrays = flax.traverse_util.unflatten_dict(flat, sep="/")
    if version == 1:
        kinds.part(kind, "from_format_1")(arrays, description)
    return kinds.part(kind, "restore")(arrays, description, denoiser)
