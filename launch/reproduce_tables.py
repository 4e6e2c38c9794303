"""Sequential RC-TGAN's experiments: the envelope loss against its alternatives, on chains and on real tables.

python launch/reproduce_tables.py [--seeds=5] [--chains=ncp4,ssp7] [--real=PARENT.csv,CHILD.csv,KEY,TIME ...]
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
import studies
from studies import Result

from fmd_jax import config as configs
from fmd_jax.evaluation import table_metrics
from fmd_jax.jobs import table_job
from fmd_jax.schema import grid as grids
from fmd_jax.schema import relational
from fmd_jax.tables import fit
from fmd_jax.training.choices import Choices

METRICS = ("sed", "sed_of_deciles", "sdd_kl", "per_parent_error", "marginals", "autocorrelation")
VARIANTS: dict[str, dict[str, Any]] = {
    "envelope": {},
    "power": {"loss.spectral_kind": "power"},
    # A weight of almost nothing keeps the updates equal in number, and the compiled code shared.
    "none": {"loss.spectral": 1e-30},
    "independent": {"loss.spectral_kind": "none", "model.recurrent": False},
    "no critic": {"loss.adversarial": 0},
}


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

    found = {}
    for variant in flags.variants:
        each = [configs.resolve(base, VARIANTS[variant], seed, flags.steps) for seed in range(flags.seeds)]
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
        if variant not in flags.variants[1:] or flags.seeds < 2:
            return ""
        compared = (found[flags.variants[0]], found[variant])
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
    parser.add_argument("--chains", type=studies.names, default="ncp4,ncp7,ncp12,ssp4,ssp7,ssp12", help="kind and K")
    parser.add_argument("--real", type=studies.names, action="append", default=[], help="PARENT,CHILD,KEY,TIME")
    parser.add_argument(
        "--variants", type=studies.names, default="envelope,power,none,independent", help=", ".join(VARIANTS)
    )
    flags = parser.parse_args()
    data = {name: configs.override(configs.find(name[:3]), {"data.states": name[3:]}) for name in flags.chains}
    for real in flags.real:
        fields = dict(zip(("parent", "child", "key", "time"), real, strict=True))
        data[f"{Path(real[1]).resolve().parent.name}-{Path(real[1]).stem}"] = configs.override(
            configs.tables(), {"data": fields}
        )
    for settings in flags.settings:
        rows = [row for name, config in data.items() for row in run(name, table_job.Job(config), settings, flags)]
        studies.publish(flags.out / f"{settings}.md", studies.markdown(("data", "method", *METRICS, "p"), rows))


if __name__ == "__main__":
    main()
