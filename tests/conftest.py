import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
# One cache for the whole test run, inherited by workers and subprocesses.
if "FMD_JAX_CACHE" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(prefix="fmd_jax_tests")
    os.environ["FMD_JAX_CACHE"] = _CACHE.name
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
sys.path.insert(0, str(ROOT))


@pytest.fixture(scope="session", autouse=True)
def shared_programs():
    from fmd_jax.training import devices

    devices.enable_compile_cache()


def waves(count=40, length=48, seed=0):
    """Two classes of noisy sines, with periods 24 and 8, around 100."""
    rng = np.random.default_rng(seed)
    slow = np.arange(count) % 4 == 0
    angle = 2 * np.pi * np.arange(length) / np.where(slow, 24, 8)[:, None] + rng.normal(0, 0.3, (count, 1))
    x = 100 + 10 * rng.uniform(0.8, 1.2, (count, 1)) * np.sin(angle) + rng.normal(0, 1, (count, length))
    return x, np.where(slow, "slow", "fast")


def write_ucr(path, x, y):
    path.write_text(
        "".join("\t".join([str(label), *map(repr, row.tolist())]) + "\n" for row, label in zip(x, y, strict=True))
    )
    return path


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=400,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command line in this process; return its status and what it printed."""
    from fmd_jax.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.fixture
def reference_data():
    """A folder of outside data that is not distributed with the project; see WORKSPACE.md."""
    if "FMD_JAX_REFERENCE_DATA" not in os.environ:
        pytest.skip("FMD_JAX_REFERENCE_DATA is not set")
    return Path(os.environ["FMD_JAX_REFERENCE_DATA"])
