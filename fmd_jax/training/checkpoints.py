"""A folder of arrays (Orbax) and a JSON description, with a checksum over both. Nothing in it is code."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fmd_jax import files
from fmd_jax.errors import InputError

DESCRIPTION = "description.json"
ARRAYS = "arrays"
FORMAT_VERSION = 1
Arrays = dict[str, np.ndarray]


def _checksum(arrays: Arrays, description: Any) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(f"{name}{arrays[name].shape}{arrays[name].dtype}".encode() + arrays[name].tobytes())
    return digest.hexdigest()


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # Only the writing process comes here, so Orbax must not wait for the others.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def write(folder: files.PathLike, arrays: Arrays, description: Any) -> None:
    """Write atomically. Arrays are stored from the host, so they open on any kind of device."""
    arrays = {name: np.asarray(value) for name, value in arrays.items()}
    description = json.loads(json.dumps(description))
    manifest = {
        "format_version": FORMAT_VERSION,
        "checksum": _checksum(arrays, description),
        "arrays": {name: [value.dtype.name, value.shape] for name, value in arrays.items()},
        "description": description,
    }
    # Orbax pays by the array and refuses empty ones, so all go in one.
    packed = np.frombuffer(b"".join(value.tobytes() for value in arrays.values()), np.uint8)
    with files.atomic(folder) as scratch:
        scratch.mkdir()
        # Orbax logs a traceback for the errors that it raises.
        logger = logging.getLogger("absl")
        was_disabled, logger.disabled = logger.disabled, True
        try:
            _checkpointer().save(scratch / ARRAYS, {"bytes": packed})
        except ValueError as error:  # How TensorStore reports a full disk.
            raise OSError(f"cannot write {folder}; is the disk full? ({str(error).split(':')[0]})") from error
        finally:
            logger.disabled = was_disabled
        # It names this machine's folders, and Orbax needs it on cloud storage only.
        (scratch / ARRAYS / "commit_success.txt").unlink(missing_ok=True)
        (scratch / DESCRIPTION).write_text(json.dumps(manifest), encoding="utf-8")


def read(folder: files.PathLike) -> tuple[Arrays, Any]:
    """The inverse of `write`."""
    path = Path(folder).absolute()
    files.recover(path)
    if not (path / DESCRIPTION).is_file():
        raise InputError(f"{folder} is not a saved model: it has no {DESCRIPTION}")
    try:
        manifest = json.loads((path / DESCRIPTION).read_text(encoding="utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {manifest['format_version']}, from a newer fmd_jax than this one, "
                f"which reads up to {FORMAT_VERSION}; upgrade fmd_jax"
            )
        packed, arrays, offset = _checkpointer().restore(path / ARRAYS)["bytes"], {}, 0
        for name, (dtype, shape) in manifest["arrays"].items():
            arrays[name] = np.frombuffer(packed, dtype, int(np.prod(shape)), offset).reshape(shape).copy()
            offset += arrays[name].nbytes
        if _checksum(arrays, manifest["description"]) != manifest["checksum"]:
            raise ValueError("the checksum does not match")
    except InputError:
        raise
    except Exception as error:  # Orbax raises bare Exceptions too.
        cause = str(error).splitlines()[0][:100] if str(error) else type(error).__name__
        raise InputError(f"{folder} is damaged ({cause}); copy it again, or delete it and train anew") from error
    return arrays, manifest["description"]
