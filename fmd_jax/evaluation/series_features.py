"""Series as the features that an analyst would look at, and the field's predictive and correlational scores."""

import itertools
import warnings

import numpy as np
from jaxtyping import Float

from fmd_jax.data.series_set import inside
from fmd_jax.evaluation.series_metrics import Prepared, power_spectra

MOST_PAIRS = 28
LAGS = 8
Signals = Float[np.ndarray, "case time channel"]


def masked(series: Prepared) -> Signals:
    """With NaN after each end."""
    return np.where(inside(series.lengths, series.x.shape[1]), series.x, np.nan)


def channel_correlations(x: Signals) -> Float[np.ndarray, "channel channel"]:
    """Over all steps of all series."""
    rows = x.reshape(-1, x.shape[2])
    rows = rows[~np.isnan(rows).any(1)].astype(float)
    standard = (rows - rows.mean(0)) / (rows.std(0) + 1e-12)
    return standard.T @ standard / len(rows)


def closest_pairs(real: Prepared) -> list[tuple[int, int]]:
    """The most correlated pairs of channels."""
    strength = np.abs(channel_correlations(masked(real)))
    return sorted(itertools.combinations(range(len(strength)), 2), key=lambda pair: -strength[pair])[:MOST_PAIRS]


def features(
    series: Prepared, channels: list[str], pairs: list[tuple[int, int]]
) -> dict[str, Float[np.ndarray, " case"]]:
    """For each channel its level, shape, steps and spectrum; for `pairs` of channels, how they move together."""
    x, length = masked(series), series.x.shape[1]
    steps = np.diff(x, axis=1, prepend=np.nan)
    power = power_spectra(series.x)
    edges = np.unique(np.geomspace(1, power.shape[1], 7).astype(int))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # About series too short for a feature.
        size = np.sqrt(np.nanmean(steps**2, 1))
        unit = steps / (size[:, None] + 1e-12)
        found = {
            # Standardised series have their level and spread to within a rounding that means nothing.
            "level": np.nanmean(x, 1).round(2),
            "spread": np.nanstd(x, 1).round(2),
            "minimum": np.nanmin(x, 1),
            "maximum": np.nanmax(x, 1),
            "size of steps": size,
            "roughness": np.nanmedian(np.abs(np.diff(steps, axis=1, prepend=np.nan)), 1),
            "largest steps": np.nanmean(unit**4, 1),
            "smoothness": np.nanmean(unit * np.roll(unit, 1, 1), 1),
            "flat stretches": np.mean(steps == 0, 1),
            **{
                f"power at {a / length:.2g} to {b / length:.2g} cycles a step": power[:, a:b].sum(1)
                for a, b in itertools.pairwise(edges)
            },
            **{
                f"value at step {step + 1}": x[:, step] for step in np.unique(np.linspace(0, length - 1, 8).astype(int))
            },
        }
        named = {
            f"the {what} of {name}": values[:, i] for i, name in enumerate(channels) for what, values in found.items()
        }
        for a, b in pairs:
            named[f"how {channels[a]} moves with {channels[b]}"] = np.nanmean(unit[..., a] * unit[..., b], 1)
            named[f"{channels[a]} - {channels[b]}"] = np.nanmean(x[..., a] - x[..., b], 1)
    return named | {"the class": series.codes * 1.0, "the length": series.lengths * 1.0}


def _next_steps(series: Prepared, lags: int) -> tuple[np.ndarray, np.ndarray]:
    x = masked(series)[: max(50_000 // series.x.shape[1], 20)]
    windows = np.lib.stride_tricks.sliding_window_view(x, lags + 1, 1).reshape(-1, x.shape[2], lags + 1)[:50_000]
    windows = windows[~np.isnan(windows).any((1, 2))].astype(float)
    return np.column_stack(
        [windows[..., :-1].reshape(len(windows), lags * x.shape[2]), np.ones(len(windows))]
    ), windows[..., -1]


def predictive(taught: Prepared, test: Prepared) -> float:
    """The mean absolute error on `test`, in deviations, of a linear forecast of the next step fitted to `taught`."""
    lags = min(LAGS, max(200 // test.x.shape[2], 1), int(np.median(test.lengths)) - 1)
    (x, y), (inputs, truth) = _next_steps(taught, lags), _next_steps(test, lags)
    if lags < 1 or not len(x):
        return np.nan
    return float(np.abs(inputs @ np.linalg.solve(x.T @ x + 1e-6 * len(x) * np.eye(x.shape[1]), x.T @ y) - truth).mean())


def correlational(ours: Prepared, real: Prepared) -> float:
    """The summed error of the channels' correlations, over 10, as Diffusion-TS defines it."""
    errors = np.abs(channel_correlations(masked(ours)) - channel_correlations(masked(real)))
    return float(np.tril(errors, -1).sum() / 10) if len(errors) > 1 else np.nan
