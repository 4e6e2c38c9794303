"""The self-contained HTML report."""

import base64
from pathlib import Path

import jinja2

from fmd_jax.evaluation.entry import Metrics
from fmd_jax.evaluation.figures import Section
from fmd_jax.evaluation.verdicts import Verdict

MEANINGS = {
    "fid": "Fréchet distance to the test set in an LSTM's embedding; lower is better",
    "dtw": "warping distance to the nearest series of the same class; lower is better",
    "cca": "share that a classifier of real data gives their own label",
    "sd": "distance between normalised power spectra; lower is better",
    "tstr": "test accuracy of a classifier trained on these series",
    "variety": "spread against the real data's; 1 is right",
    "novelty": "distance to the nearest training series against fresh real data's; 0 is a copy",
    "copies": "share that nearly repeat training data",
    "sdd_kl": "divergence between mean spectra of numbers (Kullback-Leibler)",
    "sdd_wasserstein": "divergence between mean spectra of numbers (Wasserstein)",
    "sed": "distance between mean envelopes of categories",
    "sed_of_deciles": "distance between mean envelopes of numbers, by decile",
    "per_parent_error": "envelope distance to the most similar real parent",
    "marginals": "total variation of child columns",
    "autocorrelation": "mean error in autocorrelation",
    "parent_marginals": "total variation of parent columns",
}


def number(value: float | None) -> str:
    """Three significant digits, or a dash."""
    return "–" if value is None else f"{value:.3g}"


def render(title: str, remark: str, verdicts: list[Verdict], metrics: Metrics, sections: list[Section]) -> str:
    """The page. All text is escaped, and figures are images, in which no script can run."""
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters |= {"number": number, "base64": lambda svg: base64.b64encode(svg.encode()).decode()}
    measured = {name: row for name, row in metrics.items() if row["generated"] is not None}
    return environment.get_template("report.html").render(
        title=title, remark=remark, verdicts=verdicts, metrics=measured, meanings=MEANINGS, sections=sections
    )
