import contextlib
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
# Idle threads of OpenMP spin, on a core that the other worker needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
sys.path.insert(0, str(ROOT))


def pytest_collection_modifyitems(items):
    """The slowest files first, so that the workers finish together."""
    slow = ("table_model", "series_model", "launchers", "safe_defaults", "command_line", "training", "keeping_rules")
    slow += ("database_model", "composing", "states", "recordings", "series_functions")
    places = {f"test_{name}": place for place, name in enumerate(slow)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session", autouse=True)
def shared_programs():
    from fmd_jax.main import prepare_process

    prepare_process()


@pytest.fixture
def unoptimised(monkeypatch):
    """For a test whose programs run briefly and serve no other: they compile much sooner, in subprocesses too."""
    import jax

    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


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


@contextlib.contextmanager
def compiled_names():
    """Gives a list that fills with the name of each program that is compiled, in any thread."""
    import jax

    def note(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    names = []
    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    names = []  # Colab's JAX cannot take a listener back.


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


def assert_same_past(model, steps=40):
    """What a table model's roll-out feeds back is what training reads from the same rows."""
    import jax
    import jax.numpy as jnp

    from fmd_jax.tables import columns, generator, windows
    from fmd_jax.tables.design import Moment

    design, (statistics, params) = model.design, jax.tree.map(jnp.asarray, (model.statistics, model.params))

    def whole(function, *fixed):
        """As one program: operation by operation, compiling takes several times as long."""
        return jax.jit(function, static_argnums=(0, *fixed))

    parents, _ = whole(generator.draw_parents)(
        design, statistics, params, jnp.full((len(statistics.parent.interval), 2, 1), 0.5)
    )
    moment = Moment(jnp.zeros(1), jnp.zeros(1, int), jnp.full(1, steps - 1), jnp.full(1, design.span * 1.0))
    uniform = jax.random.uniform(jax.random.key(0), (steps, len(statistics.child.interval), 3, 1))
    _, trace = whole(generator.roll_out)(
        design, statistics, params, parents, whole(generator.begin)(design, statistics, moment), uniform
    )
    slots = (columns.Slots(*map(np.array, row)) for row in (parents, trace.row))
    data = windows.sequences(
        model.statistics, np.full(1, steps), np.array(trace.moment.tick), np.full(1, design.span), *slots
    )
    cut = whole(windows.cut, 5)(
        design, statistics, jax.tree.map(jnp.asarray, data), jnp.zeros(1, int), jnp.zeros(1, int), steps
    ).trace
    if design.twins:  # Only the slots that go by a twin look for it.
        twinned = np.asarray(statistics.child.twinned)
        cut, trace = (x._replace(past=x.past._replace(twin=x.past.twin.level[twinned])) for x in (cut, trace))
    pair = (x._replace(gap=x.gap[:-1]) for x in (cut, trace))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), *pair)


def shop_tables():
    """Gold customers buy three times as many, heavy products cost more, and one customer has a note of their own."""
    import pandas as pd

    rng = np.random.default_rng(0)
    joined = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 300, 150), "D")
    customers = pd.DataFrame({"id": range(150), "region_id": rng.integers(1, 5, 150)})
    customers = customers.assign(tier=rng.choice(["gold", "plain"], 150), joined=joined.strftime("%Y-%m-%d"))
    owner = np.repeat(np.arange(150), np.append(5, rng.integers(0, 5, 149)))
    day = joined[owner] + pd.to_timedelta(rng.integers(0, 200, len(owner)), "D")
    orders = pd.DataFrame(
        {"order_id": 5000 + np.arange(len(owner)), "customer_id": owner, "day": day.strftime("%Y-%m-%d")}
    )
    products = pd.DataFrame({"product_id": range(60), "weight": rng.uniform(1, 9, 60).round(2)})
    sizes, popularity = rng.integers(1, 4, len(owner)), rng.dirichlet(np.ones(60))
    product = np.concatenate([rng.choice(60, size, False, popularity) for size in sizes])
    lines = pd.DataFrame({"order_id": orders.order_id.repeat(sizes).to_numpy(), "product_id": product})
    lines["count"] = rng.integers(1, 4, len(lines)) * np.where(customers.tier[owner].repeat(sizes) == "gold", 3, 1)
    lines["price"] = (10 * products.weight.to_numpy()[product] + rng.uniform(-5, 5, len(lines))).round().astype(int)
    lines["total"] = lines["count"] * lines.price
    lines["note"] = np.where(owner.repeat(sizes) == 0, "one persons secret", rng.choice(["gift", "own"], len(lines)))
    regions = pd.DataFrame({"id": range(1, 5), "title": ["north", "east", "south", "west"]})
    return {"regions": regions, "products": products, "customers": customers, "orders": orders, "lines": lines}
