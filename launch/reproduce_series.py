"""FMD-GAN's experiments: its tables 3 to 5, its sweeps and its figures.

python launch/reproduce_series.py [--root=UCR_FOLDER] [--seeds=5] [--parts=tables,ablations,sweeps,figures]
"""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import numpy as np
import studies
from studies import Result

import fmd_jax
from fmd_jax import config as configs
from fmd_jax import fitting
from fmd_jax.data.series_set import SeriesSet
from fmd_jax.evaluation import figures, series_figures, series_metrics
from fmd_jax.jobs import series_job
from fmd_jax.main import prepare_process
from fmd_jax.training.choices import Choices

METRICS = ("fid", "dtw", "cca", "sd", "tstr", "novelty", "copies")
ABLATIONS: dict[str, dict[str, Any]] = {
    "full": {},
    "NoMask": {"model.masks": False},
    "NoMarkov": {"model.markov": False},
    "NoDiff": {
        "model.diffusion": False,
        "loss.reconstruction": 0,
        "loss.adversarial": 1,
        "train.n_plain": 0,
        "sample.strength": 0,
    },
    "NoAdv": {"loss.adversarial": 0},
}
SWEEPS = {"model.states": (2, 4, 6, 8, 10, 12), "loss.transition": (0.001, 0.01, 0.05, 0.1, 0.2, 0.5)}
SAMPLES = 1000


class Study:
    """All runs on one data set share its classifier and encoder, and all of one shape share compiled code."""

    def __init__(self, name: str, flags: argparse.Namespace) -> None:
        self.name, self.flags = name, flags
        self.job = series_job.Job(configs.override(configs.find(name), {"data.root": flags.root}))

    @functools.cached_property
    def scorer(self) -> series_metrics.Scorer:
        """Fitted once."""
        return series_metrics.Scorer(self.job.train, self.job.test)

    def references(self) -> dict[str, Result]:
        """Real data, a copy and a Gaussian."""
        return studies.cell(
            self.flags.out, f"{self.name}-references", configs.series(), lambda _: self.scorer.references
        )[0]

    def scores(self, x: np.ndarray, y: np.ndarray | None) -> Result:
        """Of samples."""
        return self.scorer.score(self.scorer.prepare(SeriesSet(x[..., None], y)))

    def run(self, settings: str, changes: dict[str, Any], seed: int, watched: bool = False) -> tuple[Result, Path]:
        """Train, sample and score. A `watched` run is scored during training too."""
        base = configs.paper_series() if settings == "paper" else configs.series()
        config = configs.resolve(base, changes, seed, self.flags.steps)

        def watch(signals: np.ndarray, codes: np.ndarray) -> dict[str, float]:
            scores = self.scorer.score(
                series_metrics.Prepared(signals, codes, np.full(len(codes), signals.shape[1])), usefulness=False
            )
            return {name: scores[name] for name in ("fid", "dtw", "cca")}

        def compute(folder: Path) -> Result:
            started = time.perf_counter()
            model = fitting.guarded_fit(self.job.data, config, Choices(), watch=watch if watched else None)
            seconds, (x, y) = time.perf_counter() - started, model.sample(SAMPLES, seed)
            found = {"seconds": seconds}
            if config.sample.strength:
                found |= {f"noise {name}": score for name, score in self.scores(x, y).items()}
                sources = self.job.train.take(
                    np.resize(np.random.default_rng(0).permutation(len(self.job.train.values)), SAMPLES)
                )
                x, y = model.vary(sources.values[..., 0], sources.labels, config.sample.strength, seed)
            model.save(folder / "model")
            np.savez(folder / "samples.npz", X=x.astype(np.float32), y=np.asarray(y))
            return self.scores(x, y) | found

        return studies.cell(self.flags.out, self.name + "-watched" * watched, config, compute)

    def over_seeds(self, settings: str, changes: dict[str, Any], prefix: str = "") -> dict[str, list[Any]]:
        """Each metric for each seed; with the `prefix` "noise ", of samples from pure noise where others are scored."""
        results = [self.run(settings, changes, seed)[0] for seed in range(self.flags.seeds)]
        return {metric: [result.get(prefix + metric) for result in results] for metric in METRICS}

    def rows(self, settings: str, variants: dict[str, dict[str, Any]]) -> list[list[str]]:
        """A table row for each variant, then for each reference."""
        found = {name: self.over_seeds(settings, changes) for name, changes in variants.items()}
        if "paper" in variants:
            found = {"from noised series": found["paper"], "from pure noise": self.over_seeds(settings, {}, "noise ")}
        found |= {name: {metric: [scores[metric]] for metric in METRICS} for name, scores in self.references().items()}
        return [[self.job.name, name, *map(studies.summary, scores.values())] for name, scores in found.items()]


def draw_sensitivity(small: list[Study], settings: str, path: Path) -> None:
    """FID, DTW and CCA against the number of states and the weight of the KL loss."""
    figure, axes = studies.panels(len(SWEEPS), 3)
    for row, (field, values) in zip(axes, SWEEPS.items(), strict=True):
        for study in small:
            found = [study.over_seeds(settings, {field: value}) for value in values]
            for panel, metric in zip(row, METRICS, strict=False):
                scores = np.array([result[metric] for result in found])
                panel.errorbar(list(map(str, values)), scores.mean(1), scores.std(1), label=study.job.name, marker="o")
                panel.set(xlabel=field, ylabel=metric)
    axes[0, 0].legend()
    studies.save(figure, path)


def draw_figures(study: Study, settings: str, path: Path) -> None:
    """For each class a test series, its nearest sample, their residual and its states; t-SNE; training curves."""
    from sklearn.manifold import TSNE

    model = fmd_jax.load(study.run(settings, {}, 0, watched=True)[1])
    x, y = model.sample(300)
    scorer, samples = study.scorer, study.scorer.prepare(SeriesSet(x[..., None], y))
    figure, axes = studies.panels(len(scorer.classes) + 2, 3)
    for row, (code, label) in zip(axes, enumerate(scorer.classes), strict=False):
        assert study.job.test is not None
        real, candidates = study.job.test.values[study.job.test.labels == label][0, :, 0], x[y == label]
        nearest = candidates[((candidates - real) ** 2).sum(1).argmin()]
        row[0].plot(real, color=figures.REAL, label="test series")
        row[0].plot(nearest, color=figures.GENERATED, label="nearest sample")
        row[0].set_title(f"{study.job.name}, class {scorer.classes[code]}")
        row[1].plot(real - nearest, color=figures.OTHER)
        row[1].set_title("residual")
        series_figures.state_strip(row[2], model.state_paths(nearest[None]), len(real), model.design.states)
        row[2].set(title="states of the sample", yticks=[])
    axes[0, 0].legend()
    points = TSNE(random_state=0).fit_transform(np.concatenate([scorer.embed(scorer.test), scorer.embed(samples)]))
    scatter, *curves = axes[-2:].ravel()
    for part, side, marker in zip(np.split(points, [len(scorer.test.x)]), (scorer.test, samples), "o^", strict=True):
        scatter.scatter(*part.T, c=side.codes, marker=marker, s=12, alpha=0.6, cmap="coolwarm", linewidths=0)
    scatter.set(title="t-SNE: test ●, generated ▲", xticks=[], yticks=[])
    for panel, name in zip(curves, ("reconstruction", "novelty", "fid", "dtw", "cca"), strict=True):
        figures.curve(panel, model.notes["history"], name)
        panel.set(title=name, xlabel="step")
    studies.save(figure, path)


def main() -> None:
    """Run the parts asked for."""
    parser = studies.parser(__doc__, "runs/series-study")
    parser.add_argument("--root", default="", help="a local copy of the UCR archive")
    parser.add_argument("--parts", type=studies.names, default="tables,ablations,sweeps,figures")
    parser.add_argument("--sets", type=studies.names, default="ecg200,gunpoint,coffee,beef,chlorine,forda")
    flags = parser.parse_args()
    prepare_process()
    everything = [Study(name, flags) for name in flags.sets]
    small = [study for study in everything if study.name in ("ecg200", "gunpoint")]
    sweeps = {f"{field}={value}": {field: value} for field, values in SWEEPS.items() for value in values}
    for settings in flags.settings:
        tables: dict[str, Any] = {
            "tables": (everything, {settings: {}}),
            "ablations": (small, ABLATIONS),
            "sweeps": (small, sweeps),
        }
        for part in [part for part in tables if part in flags.parts]:
            rows = [row for study in tables[part][0] for row in study.rows(settings, tables[part][1])]
            studies.publish(flags.out / f"{settings}-{part}.md", studies.markdown(("set", "method", *METRICS), rows))
        if "sweeps" in flags.parts:
            draw_sensitivity(small, settings, flags.out / f"{settings}-sensitivity.png")
        for study in small if "figures" in flags.parts else ():
            draw_figures(study, settings, flags.out / f"{settings}-{study.name}.png")


if __name__ == "__main__":
    main()
