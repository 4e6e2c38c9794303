"""Sequential RC-TGAN's losses, and the task that hands them to the training loop."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from fmd_jax import spectral
from fmd_jax.tables import generator, networks, rows, windows
from fmd_jax.tables.generator import Statistics
from fmd_jax.tables.networks import Critic, Design
from fmd_jax.tables.windows import Sequences, Window
from fmd_jax.training.loop import Phase
from fmd_jax.training.wgan import Contest, Losses, Params

LIKELIHOOD, SPECTRAL = "likelihood", "spectral"
PARENT_PRIOR = 0.2
SMOOTHING = spectral.daniell(1)
# The envelope of a slot is taken over its commonest codes.
MOST_ENVELOPE_CODES = 16
View = Float[Array, "batch time slot code+1"]


class Data(NamedTuple):
    """What stays on the device. `pool` lists the owner of each row that training may start from."""

    statistics: Statistics
    sequences: Sequences
    trains: Bool[Array, " row"]
    pool: Int[Array, " pooled"]
    parent_pool: Int[Array, " trained"]


class Batch(NamedTuple):
    """Windows by parent and first row, other parents for the parent generator, and the draws for generating."""

    parent: Int[Array, " batch"]
    start: Int[Array, " batch"]
    lone_parent: Int[Array, " batch"]
    uniform: Float[Array, "batch time slot draw"] | None = None
    parent_uniform: Float[Array, "batch slot draw"] | None = None


def envelope_loss(
    real: View, fake: View, valid: Bool[Array, "batch time"], categories: Int[Array, " slot"]
) -> Float[Array, ""]:
    """The paper's SED between the mean envelopes of two batches, over categories and modes."""
    indicators = jnp.stack([real, fake])[..., : min(real.shape[-1] - 1, MOST_ENVELOPE_CODES)].transpose(0, 3, 1, 2, 4)
    envelopes = spectral.envelope(indicators, SMOOTHING, valid)
    return spectral.sed(jax.lax.stop_gradient(envelopes[0]), envelopes[1], categories).mean()


def power_spectrum_loss(
    real: View, fake: View, valid: Bool[Array, "batch time"], vocabulary: rows.Vocabulary
) -> Float[Array, ""]:
    """The ablation: the distance between mean normalised spectra of the values, with categories as fixed numbers."""
    views = jnp.stack([real, fake])
    values = (views[..., :-1] * (vocabulary.centre + 4 * vocabulary.spread * views[..., -1:])).sum(-1)
    densities = spectral.normalised_density(values, SMOOTHING, valid).transpose(0, 3, 1, 2)
    return spectral.sed(densities[0], densities[1], 2).mean()


def child_log_likelihood(
    design: Design, statistics: Statistics, params: Params, window: Window
) -> Float[Array, "time batch"]:
    """Of each row of a window, summed over its slots."""
    law, _ = generator.child_laws(design, statistics, params, window.parents, window.trace, window.valid)
    past = window.trace.past if design.recurrent else rows.no_past(statistics.child, window.valid.size)
    slots = rows.log_likelihood(statistics.child, law, window.trace.row, past, design.child_numeric)
    if design.irregular:  # A last row has no gap.
        slots = slots.at[-1].multiply(window.trace.moment.rows_left > 0)
    return slots.sum(0).reshape(window.valid.shape)


def parent_log_likelihood(
    design: Design, statistics: Statistics, params: Params, parents: rows.Row
) -> Float[Array, " batch"]:
    """Of each parent, summed over its slots."""
    law, past = generator.parent_laws(design, statistics, params, parents)
    return rows.log_likelihood(statistics.parent, law, parents, past, design.parent_numeric).sum(0)


@dataclasses.dataclass(frozen=True)
class TableTask:
    """Windows of `steps` rows. Without likelihood (`adversarial_parents`), the critic trains the parent generator too."""

    design: Design
    steps: int
    spectral_kind: str
    adversarial_parents: bool

    def draw(self, key: PRNGKeyArray, data: Data, phase: Phase) -> Batch:
        """Every row is equally likely to be in a window, apart from a gentle fall towards the ends of long sequences."""
        shapes = [(3,)]
        if phase.name != LIKELIHOOD:
            (slots, codes), (parent_slots, parent_codes) = (
                data.statistics.child.interval.shape,
                data.statistics.parent.interval.shape,
            )
            shapes += [(self.steps, slots, codes + 3), (parent_slots, parent_codes + 3)]  # type: ignore[list-item]
        sizes = np.cumsum([math.prod(shape) for shape in shapes])
        parts = jnp.split(jax.random.uniform(key, (phase.batch, sizes[-1])), sizes[:-1], 1)
        picks, *uniforms = (part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True))

        def pick(pool: Array, uniform: Array) -> Array:
            return pool[jnp.minimum((uniform * len(pool)).astype(int), len(pool) - 1)]

        parent = pick(data.pool, picks[:, 0])
        length = data.sequences.length[parent]
        start = jnp.clip((picks[:, 1] * length).astype(int) - self.steps // 2, 0, jnp.maximum(length - self.steps, 0))
        return Batch(parent, start, pick(data.parent_pool, picks[:, 2]), *uniforms)

    def _views(self, data: Data, params: Params, batch: Batch) -> tuple[Window, View, View]:
        """Real windows and generated ones from the same starts. Gradients reach each row's own draw, not its past."""
        design, statistics = self.design, data.statistics
        window = windows.cut(design, statistics, data.sequences, batch.parent, batch.start, self.steps)
        cursor = windows.cursor_at(design, statistics, data.sequences, batch.parent, batch.start)
        uniform = jnp.moveaxis(jnp.asarray(batch.uniform), 0, -1)
        _, trace, _ = generator.roll_out(
            design, statistics, jax.lax.stop_gradient(params), window.parents, cursor, uniform[:, :, :2]
        )
        law, _ = generator.child_laws(design, statistics, params, window.parents, trace, window.valid)
        uniform = uniform.transpose(1, 2, 0, 3).reshape(*uniform.shape[1:3], -1)
        fake = rows.relaxed(statistics.child, law, trace.row, trace.past, uniform, design.child_numeric)
        real = rows.critic_view(statistics.child, window.trace.row)
        real, fake = (
            (view.reshape(*view.shape[:2], *window.valid.shape) * window.valid).transpose(3, 2, 0, 1)
            for view in (real, fake)
        )
        return window, real, fake

    def losses(self, phase: Phase, data: Data, params: Params, batch: Batch) -> Losses:
        """The likelihood phase, or the paper's spectral one."""
        design, statistics = self.design, data.statistics
        if phase.name == SPECTRAL:
            window, real, fake = self._views(data, params, batch)
            if self.spectral_kind == "power":
                return {SPECTRAL: power_spectrum_loss(real, fake, window.valid.T, statistics.child)}
            categories = (statistics.child.prior[:, :-1, -1] > rows.IMPOSSIBLE).sum(1)
            return {SPECTRAL: envelope_loss(real, fake, window.valid.T, jnp.minimum(categories, MOST_ENVELOPE_CODES))}
        window = windows.cut(design, statistics, data.sequences, batch.parent, batch.start, self.steps)
        counts = window.valid & data.trains[window.place]
        children = jnp.where(counts, child_log_likelihood(design, statistics, params, window), 0).sum() / jnp.maximum(
            counts.sum(), 1
        )
        parents = parent_log_likelihood(
            design, statistics, params, windows.take_rows(data.sequences.parents, batch.lone_parent)
        )
        # A prior on the parent's influence: with few parents, their attributes would serve as names.
        influence = sum((params["child"][layer]["kernel"] ** 2).sum() for layer in ("parent_in", "parent_out"))
        # Adam undoes the factor on the parents; it only keeps their noisier gradient from deciding the clipping.
        return {LIKELIHOOD: -children - 0.05 * parents.mean() + PARENT_PRIOR * influence / len(data.parent_pool)}

    def generate(self, data: Data, params: Params, batch: Batch) -> Contest:
        """Real and generated children of the same real parents."""
        design, statistics = self.design, data.statistics
        window, real_view, fake_view = self._views(data, params, batch)
        real, fake = ({"children": view.reshape(*view.shape[:2], -1)} for view in (real_view, fake_view))
        if self.adversarial_parents:
            uniform = jnp.moveaxis(jnp.asarray(batch.parent_uniform), 0, -1)
            drawn, _ = generator.draw_parents(design, statistics, jax.lax.stop_gradient(params), uniform)
            law, past = generator.parent_laws(design, statistics, params, drawn)
            fake["parents"] = networks.flatten(
                rows.relaxed(statistics.parent, law, drawn, past, uniform, design.parent_numeric)
            ).T
            real["parents"] = networks.flatten(
                rows.critic_view(statistics.parent, windows.take_rows(data.sequences.parents, batch.lone_parent))
            ).T
        condition = {
            "parent": networks.flatten(rows.features(statistics.parent, window.parents)).T,
            "moment": networks.time_features(design, window.trace.moment).reshape(-1, *window.valid.shape).T,
            "valid": window.valid.T,
        }
        return Contest(real, fake, condition, {})

    def score(
        self, data: Data, critic: Params, sample: dict[str, Array], condition: dict[str, Array]
    ) -> Float[Array, " batch"]:
        """The critic, which sees the parent."""
        return jnp.asarray(Critic().apply({"params": critic}, sample, condition))
