"""Sequential RC-TGAN's losses, and the task that hands them to the training loop."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from fmd_jax import spectral
from fmd_jax.arrays import Leaf
from fmd_jax.tables import generator, networks, rows, windows
from fmd_jax.tables.generator import Statistics
from fmd_jax.tables.networks import Critic, Design
from fmd_jax.tables.windows import Sequences, Window
from fmd_jax.training.choices import NamedLosses
from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Losses
from fmd_jax.training.wgan import CriticBatch

LIKELIHOOD, SPECTRAL = "likelihood", "spectral"
PARENT_PRIOR = 0.02
SMOOTHING = spectral.daniell(1)
# The envelope of a slot is taken over its commonest codes.
MOST_ENVELOPE_CODES = 16
View = Float[Array, "*side batch time slot code+1"]
Spectra = Float[Array, "*side slot batch frequency"]


class Data(NamedTuple):
    """What stays on the device. `pool` lists the owner of each row that training may start from."""

    statistics: Statistics
    sequences: Sequences
    trains: Bool[Leaf, " row"]
    pool: Int[Leaf, " pooled"]
    parent_pool: Int[Leaf, " trained"]


class Batch(NamedTuple):
    """Windows by parent and first row, other parents for the parent generator, and the draws for generating."""

    parent: Int[Leaf, " batch"]
    start: Int[Leaf, " batch"]
    lone_parent: Int[Leaf, " batch"]
    uniform: Float[Leaf, "batch time slot draw"] | None = None
    parent_uniform: Float[Leaf, "batch slot draw"] | None = None


def envelopes(view: View, valid: Bool[Array, "batch time"]) -> Spectra:
    """The spectral envelope of each slot's categories or modes."""
    indicators = view[..., : min(view.shape[-1] - 1, MOST_ENVELOPE_CODES)]
    return spectral.envelope(jnp.moveaxis(indicators, -2, -4), SMOOTHING, valid)


def power_spectra(view: View, valid: Bool[Array, "batch time"], vocabulary: rows.Vocabulary) -> Spectra:
    """For the ablation: the normalised spectrum of each slot's values, with categories as fixed numbers."""
    values = (view[..., :-1] * (vocabulary.centre + 4 * vocabulary.spread * view[..., -1:])).sum(-1)
    return jnp.moveaxis(spectral.normalised_density(values, SMOOTHING, valid), -1, -3)


def spectral_loss(
    real: Spectra, fake: Spectra, categories: Int[Array, " slot"], log_likelihood: Float[Array, " batch"]
) -> Float[Array, ""]:
    """The paper's SED between mean spectra, with the gradient E[influence of a sequence * grad log p(sequence)].

    That estimate is unbiased and counts a row's effect on all later rows. The straight-through one is not:
    followed alone, it drives sticky chains to a standstill.
    """
    distance, slope = jax.value_and_grad(lambda spectra: spectral.sed(real, spectra, categories).mean())(fake)
    # The same parent's real sequence is a baseline that removes what the parent alone explains.
    influence = (slope * (fake - real)).sum((0, 2))
    surrogate = jax.lax.stop_gradient(influence - influence.mean()) @ log_likelihood
    return jax.lax.stop_gradient(distance - surrogate) + surrogate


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


def _batch_first(view: Float[Array, "slot code+1 row"], valid: Bool[Array, "time batch"]) -> View:
    return (view.reshape(*view.shape[:2], *valid.shape) * valid).transpose(3, 2, 0, 1)


@dataclasses.dataclass(frozen=True)
class TableTask:
    """Windows of `steps` rows. With `adversarial_parents` the critic trains the parent generator too."""

    design: Design
    steps: int
    spectral_kind: str
    adversarial_parents: bool
    extra_losses: NamedLosses = ()

    def draw(self, key: PRNGKeyArray, data: Data, size: int, generating: bool = True) -> Batch:
        """Every row is equally likely to be in a window, or somewhat less so near the ends of a long sequence."""
        (slots, codes), (parent_slots, parent_codes) = (
            x.interval.shape for x in (data.statistics.child, data.statistics.parent)
        )
        shapes = [(3,), *[(self.steps, slots, codes + 3), (parent_slots, parent_codes + 3)] * generating]
        sizes = np.cumsum([math.prod(shape) for shape in shapes])
        parts = jnp.split(jax.random.uniform(key, (size, sizes[-1])), sizes[:-1], 1)
        picks, *uniforms = (part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True))

        def pick(pool: Array, uniform: Array) -> Array:
            return pool[jnp.minimum((uniform * len(pool)).astype(int), len(pool) - 1)]

        parent = pick(data.pool, picks[:, 0])
        length = data.sequences.length[parent]
        start = jnp.clip((picks[:, 1] * length).astype(int) - self.steps // 2, 0, jnp.maximum(length - self.steps, 0))
        return Batch(parent, start, pick(data.parent_pool, picks[:, 2]), *uniforms)

    def _roll_out(
        self, data: Data, params: Params, batch: Batch
    ) -> tuple[Window, Window, Float[Array, "slot draw row"]]:
        """Real windows, generated ones from the same starts, and the draws that made them. No gradient passes."""
        design, statistics = self.design, data.statistics
        window = windows.cut(design, statistics, data.sequences, batch.parent, batch.start, self.steps)
        cursor = windows.cursor_at(design, statistics, data.sequences, batch.parent, batch.start)
        uniform = jnp.moveaxis(jnp.asarray(batch.uniform), 0, -1)
        _, trace, _ = generator.roll_out(
            design, statistics, jax.lax.stop_gradient(params), window.parents, cursor, uniform[:, :, :2]
        )
        return window, window._replace(trace=trace), uniform.transpose(1, 2, 0, 3).reshape(*uniform.shape[1:3], -1)

    def spectral_losses(self, data: Data, params: Params, batch: Batch) -> Losses:
        """The paper's spectral phase."""
        vocabulary, (real, fake, _) = data.statistics.child, self._roll_out(data, params, batch)
        views = jnp.stack(
            [_batch_first(rows.critic_view(vocabulary, side.trace.row), real.valid) for side in (real, fake)]
        )
        categories = jnp.minimum((vocabulary.prior[:, :-1, -1] > rows.IMPOSSIBLE).sum(1), MOST_ENVELOPE_CODES)
        spectra = (
            power_spectra(views, real.valid.T, vocabulary)
            if self.spectral_kind == "power"
            else envelopes(views, real.valid.T)
        )
        likelihood = jnp.where(fake.valid, child_log_likelihood(self.design, data.statistics, params, fake), 0).sum(0)
        return {SPECTRAL: spectral_loss(spectra[0], spectra[1], categories, likelihood)} | self._extra(
            data, params, batch
        )

    def _extra(self, data: Data, params: Params, batch: Batch) -> Losses:
        return self.generate(data, params, batch).losses if self.extra_losses else {}

    def mean_likelihoods(self, data: Data, params: Params, batch: Batch, held_out: bool = False) -> tuple[Array, Array]:
        """Of a parent and of a child row, over the rows that train or over those `held_out`."""
        design, statistics = self.design, data.statistics
        window = windows.cut(design, statistics, data.sequences, batch.parent, batch.start, self.steps)
        counts = window.valid & (data.trains[window.place] != held_out)
        children = jnp.where(counts, child_log_likelihood(design, statistics, params, window), 0)
        parents = parent_log_likelihood(
            design, statistics, params, windows.take_rows(data.sequences.parents, batch.lone_parent)
        )
        return parents.mean(), children.sum() / jnp.maximum(counts.sum(), 1)

    def likelihood_losses(self, data: Data, params: Params, batch: Batch) -> Losses:
        """The likelihood phase."""
        (parents, children), statistics = self.mean_likelihoods(data, params, batch), data.statistics
        # A prior on the parent's influence: with few parents and many attributes, those would serve as names.
        influence = sum((params["child"][layer]["kernel"] ** 2).sum() for layer in ("parent_in", "parent_out"))
        # Adam undoes the factor on the parents; it only keeps their noisier gradient from deciding the clipping.
        prior = PARENT_PRIOR * influence * len(statistics.parent.interval) / len(data.parent_pool)
        return {LIKELIHOOD: prior - children - 0.05 * parents} | self._extra(data, params, batch)

    def generate(self, data: Data, params: Params, batch: Batch) -> CriticBatch:
        """Real and generated children of the same real parents. Gradients reach each row's own draw only."""
        design, statistics = self.design, data.statistics
        window, generated, uniform = self._roll_out(data, params, batch)
        law, _ = generator.child_laws(design, statistics, params, window.parents, generated.trace, window.valid)
        views = (
            rows.critic_view(statistics.child, window.trace.row),
            rows.relaxed(
                statistics.child, law, generated.trace.row, generated.trace.past, uniform, design.child_numeric
            ),
        )
        real, fake = (
            {"children": _batch_first(view, window.valid).reshape(*window.valid.T.shape, -1)} for view in views
        )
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
        extra = {name: jnp.mean(loss(fake["children"], real["children"])) for name, loss in self.extra_losses}
        return CriticBatch(real, fake, condition, extra)

    def score(
        self, data: Data, critic: Params, sample: dict[str, Array], condition: dict[str, Array]
    ) -> Float[Array, " batch"]:
        """The critic, which sees the parent."""
        return jnp.asarray(Critic().apply({"params": critic}, sample, condition))
