"""The report's figures, as SVG."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fmd_jax.evaluation import series_metrics, table_metrics

REAL, GENERATED, OTHER = "#1f6fb2", "#e07b00", "#444444"
MOST_PANELS = 8
# Users' labels stay text: no mathematics between dollar signs, and the browser's fonts for every script.
STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fmd_jax",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 5),
}


class Section(NamedTuple):
    """A heading, a sentence, and captioned SVG figures."""

    title: str
    text: str
    figures: list[tuple[str, str]]

    @contextlib.contextmanager
    def figure(self, caption: str, x_label: str, left: float = 0.13) -> Iterator[Axes]:
        """Draw one more figure."""
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            figure, stream = Figure(figsize=(4.6, 2.5)), io.StringIO()
            axes = figure.add_axes((left, 0.18, 0.97 - left, 0.75), xlabel=x_label)
            yield axes
            if axes.get_legend_handles_labels()[0]:
                axes.legend(frameon=False, fontsize=8)
            figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None, "Type": None, "Format": None})
        self.figures.append((caption, stream.getvalue()))


def _compare(axes: Axes, x: np.ndarray, real: np.ndarray, generated: np.ndarray) -> None:
    axes.plot(x, real, color=REAL, label="real")
    axes.plot(x, generated, color=GENERATED, label="generated", linestyle="--")


def _traces(axes: Axes, real: Float[np.ndarray, "case time"], generated: Float[np.ndarray, "case time"]) -> None:
    for lines, colour, name in ((real, REAL, "real"), (generated, GENERATED, "generated")):
        for i, line in enumerate(lines):
            axes.plot(line[:2000], color=colour, linewidth=0.8, alpha=0.75, label=None if i else name)


def curve(axes: Axes, history: list[dict[str, float]], name: str) -> None:
    """One figure of the training history against the step."""
    axes.plot(*np.array([(entry["step"], entry[name]) for entry in history if name in entry]).T, color=OTHER)


def training_curves(history: list[dict[str, float]]) -> Section:
    """One figure for each loss and each figure of the reviews."""
    section = Section(
        "Training",
        "Losses are means since the previous point. The model kept is the best checkpoint, which need not be the last.",
        [],
    )
    for name in [name for name in history[-1] if name not in ("step", "penalty", "adversarial")]:
        with section.figure(name.replace("_", " "), "step") as axes:
            curve(axes, history, name)
    return section


def state_strip(axes: Axes, paths: Int[np.ndarray, "case windows"], steps: int) -> None:
    """One row of coloured states for each series."""
    axes.imshow(
        paths,
        aspect="auto",
        interpolation="none",
        cmap="tab20" if paths.max() > 9 else "tab10",
        vmin=-0.5,
        vmax=19.5 if paths.max() > 9 else 9.5,
        extent=(0, steps, len(paths), 0),
    )


def series_sections(
    scorer: series_metrics.Scorer, samples: series_metrics.Prepared, labelled: bool, paths: dict[str, np.ndarray]
) -> list[Section]:
    """Examples and spectra for the first classes and channels, and the state `paths` if there are any."""
    examples = Section(
        "Real and generated series", "Five of each, scaled by the training set's mean and deviation.", []
    )
    spectra = Section("Spectra", "Mean normalised power.", [])
    steps, channels = samples.x.shape[1:]
    for code, channel in [(code, channel) for channel in range(channels) for code in np.unique(samples.codes)][
        :MOST_PANELS
    ]:
        caption = (f"class {scorer.classes[code]}" if labelled else "all series") + f", channel {channel + 1}" * (
            channels > 1
        )
        sides = [side.take(side.codes == code) for side in (scorer.whole, samples)]
        if not len(sides[0].x):
            continue
        with examples.figure(caption, "step") as axes:
            _traces(
                axes,
                *(
                    np.where(np.arange(steps) < side.lengths[:5, None], side.x[:5, :, channel], np.nan)
                    for side in sides
                ),
            )
        with spectra.figure(caption, "frequency (cycles per step)") as axes:
            _compare(
                axes,
                np.fft.rfftfreq(steps)[1:],
                *(
                    np.log10(series_metrics.power_spectra(side.x[:200, :, channel, None]).mean(0)[1:, 0] + 1e-12)
                    for side in sides
                ),
            )
            axes.set_ylabel("log10 power")
    strips = Section(
        "Latent states",
        "One row for each series, grouped by class; the colour is the spectral state of each window.",
        [],
    )
    for name, path in paths.items():
        with strips.figure(name, "step") as axes:
            state_strip(axes, path, steps)
    return [examples, spectra, strips]


def table_sections(
    scorer: table_metrics.Scorer, samples: table_metrics.Prepared, analytic: Float[np.ndarray, " frequency"] | None
) -> list[Section]:
    """Four figures for each of the first child columns."""
    envelopes = Section(
        "Spectral envelopes",
        "Means over parents; numbers are taken by decile. "
        "Estimates lie above an analytic envelope, real and generated alike.",
        [],
    )
    marginals = Section("Values", "The share of rows in each category or real decile.", [])
    lags = Section("Autocorrelation", "Means over parents.", [])
    examples = Section("Real and generated sequences", "Two of each: scaled numbers, or categories by rank.", [])
    sides, grid = (scorer.real, samples), np.fft.rfftfreq(scorer.steps)
    for i, bins in enumerate(scorer.columns[:MOST_PANELS]):
        with envelopes.figure(str(bins.name), "frequency (cycles per row)") as axes:
            _compare(axes, grid[1:], *(side.envelope[:, i, 1:].mean(0) for side in sides))
            if analytic is not None:
                axes.plot(grid[1:], analytic[1:], color=OTHER, linewidth=1, label="analytic")
        with marginals.figure(str(bins.name), "share of rows", left=0.25) as axes:
            _bars(axes, bins, [side.counts[:, i].sum(0) for side in sides])
        with lags.figure(str(bins.name), "lag (rows)") as axes:
            _compare(
                axes,
                np.arange(samples.autocorrelation.shape[2]),
                *(side.autocorrelation[:, i].mean(0) for side in sides),
            )
        with examples.figure(str(bins.name), "row") as axes:
            _traces(
                axes,
                *(
                    np.where(side.valid[:2], (side.codes if bins.edges is None else side.values)[:2, i], np.nan)[
                        :, :200
                    ]
                    for side in sides
                ),
            )
    return [envelopes, marginals, lags, examples]


def _bars(axes: Axes, bins: table_metrics.Bins, counts: list[Any]) -> None:
    names = bins.labels if bins.edges is None else [*(f"≤ {edge:.4g}" for edge in bins.edges), "higher"]
    names = [*names, *[""] * (table_metrics.MOST_CATEGORIES - len(names)), "(other)", "(empty)"]
    shown = np.flatnonzero(sum(counts))
    for count, shift, colour, name in zip(counts, (-0.2, 0.2), (REAL, GENERATED), ("real", "generated"), strict=True):
        axes.barh(np.arange(len(shown)) + shift, count[shown] / count.sum(), 0.4, color=colour, label=name)
    axes.set_yticks(np.arange(len(shown)), ["".join(filter(str.isprintable, names[i]))[:16] for i in shown])
    axes.invert_yaxis()
