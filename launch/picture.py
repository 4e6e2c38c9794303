"""Draw the README's picture from a default fit: python launch/picture.py."""

from pathlib import Path

from matplotlib.figure import Figure

import fmd_jax
from fmd_jax.data import ucr
from fmd_jax.evaluation.figures import GENERATED, REAL

if __name__ == "__main__":
    x, y = fmd_jax.read_series(ucr.locate("GunPoint")[0])
    sides = {"real": (x, y, REAL), "generated": (*fmd_jax.fit_series(x, y).sample(seed=1), GENERATED)}
    figure = Figure(figsize=(10, 2.2), layout="constrained")
    panels = iter(figure.subplots(1, 4, sharey=True))
    for label, title in ((1, "gun"), (2, "point")):
        for side, (series, labels, colour) in sides.items():
            panel = next(panels)
            panel.plot(series[labels == label][:12].T, color=colour, linewidth=0.9, alpha=0.8)
            panel.set_title(f"{title}, {side}", fontsize=11)
            panel.set_axis_off()
    figure.savefig(Path(__file__).resolve().parent.parent / "docs/gunpoint.png", dpi=110)
