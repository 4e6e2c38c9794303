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
from fmd_jax.tables.design import Design
from fmd_jax.tables.generator import Statistics
from fmd_jax.tables.networks import Critic
from fmd_jax.tables.windows import Sequences, Window
from fmd_jax.training.choices import NamedLosses
from fmd_jax.training.parameters import Params
from fmd_jax.training.updates import Losses
from fmd_jax.training.wgan import CriticBatch

LIKELIHOOD, SPECTRAL = "likelihood", "spectral"
# Half the precision of a normal prior on every weight. It counts for less the more rows there are.
WEIGHT_PRIOR = {"parent": 3.0, "child": 2.0}
PARENTS_PER_STRETCH = 16
SMOOTHING = spectral.daniell(1)
# The envelope of a slot is taken over its commonest codes.
MOST_ENVELOPE_CODES = 16
View = Float[Array, "*side batch time slot code+1"]
Spectra = Float[Array, "*side slot batch frequency"]


class Data(NamedTuple):
    """What stays on the device. `pool` lists the rows that train."""

    statistics: Statistics
    sequences: Sequences
    pool: Int[Leaf, " pooled"]
    parent_pool: Int[Leaf, " trained"]


class Batch(NamedTuple):
    """Stretches of rows by their places, parents for the parent generator, and the draws for generating; -1 is none."""

    places: Int[Leaf, "batch time"]
    lone_parent: Int[Leaf, "batch some"]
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


class Tally(NamedTuple):
    """A summed log likelihood of so many `rows`, and the choices that each was expected to make and made."""

    likelihood: Float[Array, ""]
    rows: Int[Array, ""]
    expected: Float[Array, "slot choice row"]
    made: Float[Array, "slot choice row"]

    @property
    def mean(self) -> Float[Array, ""]:
        """The log likelihood of a row."""
        return self.likelihood / self.rows.clip(1)


def _tally(likelihood: Array, valid: Array, law: rows.Law, made: Array, counts: Bool[Array, "*slot row"]) -> Tally:
    shares = (jnp.where(counts[..., None, :], x, 0) for x in (jnp.exp(law.log_choice), made))
    return Tally(jnp.where(valid, likelihood, 0).sum(), valid.sum(), *shares)


def child_log_likelihood(
    design: Design, statistics: Statistics, params: Params, window: Window
) -> tuple[Float[Array, "time batch"], Tally]:
    """Of each row of a window, summed over its slots."""
    laws, row = (
        generator.child_laws(design, statistics, params, window.parents, window.trace, window.valid),
        window.trace.row,
    )
    slots = rows.log_likelihood(statistics.child, laws.slots, row, laws.past, design.child_numeric)
    valid = window.valid.ravel()
    counts = jnp.broadcast_to(valid, slots.shape)
    if design.irregular and not design.open_ended:  # A last row has no gap.
        counts = counts.at[-1].set(valid & (window.trace.moment.rows_left > 0))
    total = jnp.where(counts, slots, 0).sum(0) + laws.day * counts[-1]
    made = rows.choices(statistics.child, row, laws.past)
    return total.reshape(window.valid.shape), _tally(total, valid, laws.slots, made, counts)


def _penalty(params: Params) -> Float[Array, ""]:
    weights = [x for path, x in jax.tree.leaves_with_path(params) if "bias" not in jax.tree_util.keystr(path)]
    return (jnp.concatenate([x.ravel() for x in weights]) ** 2).sum()


def _batch_first(view: Float[Array, "slot code+1 row"], valid: Bool[Array, "time batch"]) -> View:
    return (view.reshape(*view.shape[:2], *valid.shape) * valid).transpose(3, 2, 0, 1)


@dataclasses.dataclass(frozen=True)
class TableTask:
    """The likelihood reads stretches of `stretch` rows, and `steps` rows are generated at a time.

    With `adversarial_parents` the critic trains the parent generator too. A parent's first `given` slots are never
    drawn, and so not learnt.
    """

    design: Design
    steps: int
    stretch: int
    spectral_kind: str
    adversarial_parents: bool
    extra_losses: NamedLosses = ()
    given: int = 0

    def draw(self, key: PRNGKeyArray, data: Data, size: int, generating: bool = True) -> Batch:
        """Every row is about equally likely to be in a stretch."""
        (slots, codes), (parent_slots, parent_codes) = (
            x.interval.shape for x in (data.statistics.child, data.statistics.parent)
        )
        shapes = [
            (1 + PARENTS_PER_STRETCH,),
            *[(self.steps, slots, codes + 4), (parent_slots, parent_codes + 3)] * generating,
        ]
        sizes = np.cumsum([math.prod(shape) for shape in shapes])
        parts = jnp.split(jax.random.uniform(key, (size, sizes[-1])), sizes[:-1], 1)
        picks, *uniforms = (part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True))

        first = (picks[:, 0] * len(data.pool)).astype(int) % len(data.pool)
        lone = (picks[:, 1:] * len(data.parent_pool)).astype(int) % len(data.parent_pool)
        parent = data.sequences.owner[data.pool[first]]
        # A sequence that fits in a stretch is read from its start, as it is generated.
        number = data.pool[first] - data.sequences.offset[parent]
        first -= number * (data.sequences.length[parent] <= self.stretch)
        return Batch(
            data.pool[(first[:, None] + jnp.arange(self.stretch)) % len(data.pool)], data.parent_pool[lone], *uniforms
        )

    def _roll_out(
        self, data: Data, params: Params, batch: Batch
    ) -> tuple[Window, Window, Float[Array, "slot draw row"]]:
        """Real windows, generated ones from the same starts, and the draws that made them. No gradient passes."""
        design, statistics = self.design, data.statistics
        parent = data.sequences.owner[batch.places[:, 0]]
        latest = jnp.maximum(data.sequences.length[parent] - self.steps, 0)
        start = jnp.clip(batch.places[:, 0] - data.sequences.offset[parent] - self.steps // 2, 0, latest)
        window = windows.cut(design, statistics, data.sequences, parent, start, self.steps)
        cursor = windows.cursor_at(design, statistics, data.sequences, parent, start)
        uniform = jnp.moveaxis(jnp.asarray(batch.uniform), 0, -1)
        _, trace = generator.roll_out(
            design, statistics, jax.lax.stop_gradient(params), window.parents, cursor, uniform[:, :, :3]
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
        likelihood = child_log_likelihood(self.design, data.statistics, params, fake)[0].sum(0)
        return {SPECTRAL: spectral_loss(spectra[0], spectra[1], categories, likelihood)} | self._extra(
            data, params, batch
        )

    def _extra(self, data: Data, params: Params, batch: Batch) -> Losses:
        return self.generate(data, params, batch).losses if self.extra_losses else {}

    def tallies(self, data: Data, params: Params, batch: Batch) -> dict[str, Tally]:
        """Of the parents and of the child rows."""
        design, statistics, valid = self.design, data.statistics, jnp.ravel(batch.lone_parent) >= 0
        parents = windows.take_rows(data.sequences.parents, jnp.ravel(batch.lone_parent).clip(0))
        law, past = generator.parent_laws(design, statistics, params, parents)
        likelihood = rows.log_likelihood(statistics.parent, law, parents, past, design.parent_numeric)[
            self.given :
        ].sum(0)
        window = windows.packed(design, statistics, data.sequences, jnp.asarray(batch.places).T)
        return {
            "parent": _tally(likelihood, valid, law, rows.choices(statistics.parent, parents, past), valid),
            "child": child_log_likelihood(design, statistics, params, window)[1],
        }

    def likelihood_losses(self, data: Data, params: Params, batch: Batch) -> Losses:
        """The likelihood phase."""
        tallies, counts = self.tallies(data, params, batch), {"parent": len(data.parent_pool), "child": len(data.pool)}
        parents, children = (
            WEIGHT_PRIOR[part] * _penalty(params[part]) / count - tallies[part].mean for part, count in counts.items()
        )
        # Adam undoes the factor on the parents; it only keeps their noisier gradient from deciding the clipping.
        return {LIKELIHOOD: children + 0.05 * parents} | self._extra(data, params, batch)

    def generate(self, data: Data, params: Params, batch: Batch) -> CriticBatch:
        """Real and generated children of the same real parents. Gradients reach each row's own draw only."""
        design, statistics = self.design, data.statistics
        window, generated, uniform = self._roll_out(data, params, batch)
        law = generator.child_laws(design, statistics, params, window.parents, generated.trace, window.valid).slots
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
                rows.critic_view(statistics.parent, windows.take_rows(data.sequences.parents, batch.lone_parent[:, 0]))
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
