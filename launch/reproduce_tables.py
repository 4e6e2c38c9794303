"""Sequential RC-TGAN's experiments: the envelope loss against its alternatives, on chains and on real tables.

python launch/reproduce_tables.py [--seeds=5] [--chains=ncp4,ssp7,cycles] [--real=PARENT.csv,CHILD.csv,KEY,TIME ...]
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
import studies
from studies import Result

from fmd_jax import config as configs
from fmd_jax.evaluation import table_metrics
from fmd_jax.jobs import table_job
from fmd_jax.main import prepare_process
from fmd_jax.schema import grid as grids
from fmd_jax.schema import relational
from fmd_jax.tables import fit
from fmd_jax.training.choices import Choices

METRICS = ("sed", "sed_of_deciles", "sdd_kl", "per_parent_error", "marginals", "autocorrelation")
Variants = dict[str, dict[str, Any]]
_A_QUARTER = {"train.n_likelihood": 3, "train.n_critic": 1, "train.n_steps_for_spec": 1}
# Each is tested against the first.
VARIANTS: dict[str, Variants] = {
    "paper": {
        "envelope": {},
        "power": {"loss.spectral_kind": "power"},
        # A weight of almost nothing keeps the updates equal in number.
        "none": {"loss.spectral": 1e-30},
        "independent": {"loss.spectral_kind": "none", "model.recurrent": False},
    },
    "default": {
        "likelihood": {"loss.spectral": 0, "loss.adversarial": 0},
        **{
            f"{name} {weight}": {"loss.spectral": 0, "loss.adversarial": 0, f"loss.{loss}": weight, **_A_QUARTER}
            for name, loss in (("envelope", "spectral"), ("critic", "adversarial"))
            for weight in (0.03, 0.3)
        },
    },
}


def faint_cycles(folder: Path, parents: int = 300, steps: int = 256) -> list[str]:
    """Write a database where one row says little of the next: four states whose odds turn with a hidden phase."""
    rng = np.random.default_rng(0)
    period, phase = rng.uniform(12, 32, parents).round(1), rng.random(parents)
    turns = (np.arange(steps) / period[:, None] + phase[:, None])[..., None] + np.arange(4) / 4
    states = (0.8 * np.cos(2 * np.pi * turns) + rng.gumbel(size=turns.shape)).argmax(-1)
    ids, times = np.indices(states.shape).reshape(2, -1)
    folder.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"id": np.arange(parents), "period": period}).to_csv(folder / "parent.csv", index=False)
    child = pd.DataFrame({"id": ids, "step": times, "state": np.array(list("abcd"))[states.ravel()]})
    child.to_csv(folder / "child.csv", index=False)
    return [str(folder / "parent.csv"), str(folder / "child.csv"), "id", "step"]


def run(name: str, job: table_job.Job, settings: str, flags: argparse.Namespace) -> list[list[str]]:
    """Table rows for one data set, and a figure of its first column's envelopes."""
    real_grid = grids.of_tables(job.tables, job.schema)
    scorer = functools.cache(lambda: table_metrics.Scorer(real_grid))
    base = configs.paper_tables() if settings == "paper" else configs.tables()

    def envelope(tables: table_metrics.Prepared) -> list[float]:
        return tables.envelope[:, 0].mean(0).tolist()

    def score(config: Any, _: Path) -> Result:
        model = fit.fit(job.data, config, Choices())
        # Children of the real parents, so that errors of the parent generator do not hide those of the sequences.
        parents = job.tables.parent.drop(columns=list(job.tables.parent_key))
        tables = model.sample(
            parents=parents.take(np.tile(parents.index, max(1000 // len(parents), 1))), seed=config.seed
        )
        drawn = relational.link(*tables, job.tables.key, job.tables.time)
        prepared = scorer().prepare(grids.of_tables(drawn, job.schema, real_grid))
        return scorer().score(prepared) | {"envelope": envelope(prepared)}

    found, variants = {}, flags.variants or list(VARIANTS[settings])
    for variant in variants:
        each = [configs.resolve(base, VARIANTS[settings][variant], seed, flags.steps) for seed in range(flags.seeds)]
        found[variant] = [studies.cell(flags.out, name, config, functools.partial(score, config))[0] for config in each]
    references, _ = studies.cell(
        flags.out, f"{name}-references", base, lambda _: scorer().references | {"envelope": envelope(scorer().real)}
    )
    real = references.pop("envelope")
    figure, ((axes,),) = studies.panels(1, 1)
    grid, analytic = np.linspace(0, 0.5, len(real)), job.analytic_envelope(2 * len(real) - 2)
    curves = {
        "real": real,
        **{variant: np.mean([r["envelope"] for r in results], 0) for variant, results in found.items()},
    }
    for label, curve in (curves | ({} if analytic is None else {"analytic": analytic})).items():
        axes.semilogy(grid[1:], curve[1:], label=label, linewidth=2 if label == "real" else 1)
    axes.set(title=name, xlabel="frequency", ylabel="mean envelope")
    axes.legend(fontsize=6)
    studies.save(figure, flags.out / f"{settings}-{name}.png")

    def p_value(variant: str) -> str:
        """Welch's t-test of SED, summed over categories and deciles, against the first variant's."""
        if variant not in variants[1:] or flags.seeds < 2:
            return ""
        compared = (found[variants[0]], found[variant])
        sides = ([np.nansum([result["sed"], result["sed_of_deciles"]]) for result in side] for side in compared)
        return f"{scipy.stats.ttest_ind(*sides, equal_var=False).pvalue:.2g}"

    everything = found | {label: [scores] for label, scores in references.items()}
    return [
        [name, label, *(studies.summary([r[metric] for r in results]) for metric in METRICS), p_value(label)]
        for label, results in everything.items()
    ]


def main() -> None:
    """Run every variant on every data set."""
    parser = studies.parser(__doc__, "runs/tables-study")
    parser.add_argument(
        "--chains", type=studies.names, default="ncp4,ncp7,ncp12,ssp4,ssp7,ssp12,cycles", help="kind and K, or cycles"
    )
    parser.add_argument("--real", type=studies.names, action="append", default=[], help="PARENT,CHILD,KEY,TIME")
    parser.add_argument("--variants", type=studies.names, default="", help="of VARIANTS; by default all")
    flags = parser.parse_args()
    prepare_process()
    chains = [name for name in flags.chains if name != "cycles"]
    data = {name: configs.override(configs.find(name[:3]), {"data.states": name[3:]}) for name in chains}
    cycles = [faint_cycles(flags.out / "cycles")] if "cycles" in flags.chains else []
    for real in cycles + flags.real:
        fields = dict(zip(("parent", "child", "key", "time"), real, strict=True))
        data[f"{Path(real[1]).resolve().parent.name}-{Path(real[1]).stem}"] = configs.override(
            configs.tables(), {"data": fields}
        )
    for settings in flags.settings:
        rows = [row for name, config in data.items() for row in run(name, table_job.Job(config), settings, flags)]
        studies.publish(flags.out / f"{settings}.md", studies.markdown(("data", "method", *METRICS, "p"), rows))


if __name__ == "__main__":
    main()
