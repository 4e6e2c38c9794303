import ast
import graphlib
import re
import runpy

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from conftest import ROOT, waves

import fmd_jax
from fmd_jax import InputError
from fmd_jax.data.simulated import simulate

# Each may import only from those before it; the two models stand side by side.
FLOW = [
    "errors arrays files kinds config spectral",
    "data",
    "schema",
    "training",
    "series tables",
    "migrations evaluation",
    "fitting loading",
    "jobs augmenting",
    "main",
]


def test_the_page_on_composing_does_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = {"__name__": __name__}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/composing.md").read_text(encoding="utf-8"), re.S):
        exec(example, found)
    x, y, x_new, y_new = (found[name] for name in ("x", "y", "x_new", "y_new"))

    def error(series, labels):
        return max(np.abs(series[labels == k].mean(0) - x[y == k].mean(0)).mean() for k in (0, 1))

    assert error(x_new, y_new) < 0.15 < error(x_new, np.arange(200) % 2)
    tuned, labels = found["tuned"].sample(200)
    assert error((tuned - 5) / 2, labels) < 0.15
    assert np.diff(found["smooth"].sample(200)[0], 2).std() < 0.75 * np.diff(x, 2).std()
    assert found["height"](found["raised"]) > found["height"](found["noise"]) + 0.01
    assert found["state"].generator["shift"] > 0.5
    with pytest.raises(InputError, match=r"denoiser=Perceptron\(\.\.\.\)"):
        fmd_jax.load("mine")
    with pytest.raises(InputError, match="sizes that it was fitted with"):
        fmd_jax.load("mine", denoiser=found["Perceptron"](classes=2, width=8))


@pytest.mark.usefixtures("unoptimised")
def test_tables_take_a_loss_an_optimiser_and_a_start():
    tables, settings = (
        simulate("ssp", 60, 8, 2),
        {"key": "id", "time": "step", "config": {"loss.adversarial": 0, "loss.spectral": 0}},
    )
    losses = {"first state": lambda fake, real: -30 * jnp.mean(fake[..., 0])}
    skewed = fmd_jax.fit_tables(*tables, steps=60, losses=losses, optimiser=optax.adam(0.02), **settings)
    later = tables[0], tables[1].assign(step=tables[1]["step"] + 100)
    frozen = fmd_jax.fit_tables(*later, steps=30, start=skewed, optimiser=optax.sgd(0), **settings)
    for model, first in ((skewed, 0), (frozen, 100)):
        child = model.sample(200)[1]
        assert child["state"].value_counts(normalize=True).max() > 0.8
        assert child["step"].min() == first


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"denoiser": jnp.sin}, "flax.linen.Module"),
        ({"optimiser": optax.adam}, "optax.adamw"),
        ({"losses": {"spectral": min}}, "taken"),
        ({"start": "model"}, "fmd_jax.load"),
    ],
)
def test_a_wrong_part_gets_one_message(parts, message):
    with pytest.raises(InputError, match=message):
        fmd_jax.fit_series(*waves(), **parts)


def test_imports_follow_the_flow_and_make_no_cycle():
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in (ROOT / "fmd_jax").rglob("[!_]*.py")}
    rank, graph = {name: i for i, names in enumerate(FLOW) for name in names.split()}, {}
    for module, path in paths.items():
        nodes = [n for n in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(n, ast.ImportFrom)]
        graph[module] = {
            x for n in nodes for name in n.names for x in (n.module, f"{n.module}.{name.name}") if x in paths
        }
        for ours, theirs in ((module.split(".")[1], other.split(".")[1]) for other in graph[module]):
            assert ours == theirs or rank[theirs] < rank[ours] or rank[theirs] == 0, f"{module} imports {theirs}"
    graphlib.TopologicalSorter(graph).prepare()


def test_the_reference_is_current():
    assert runpy.run_path(ROOT / "launch/api_reference.py")["page"]() == (ROOT / "docs/api.md").read_text(
        encoding="utf-8"
    )
