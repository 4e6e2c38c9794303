"""The parent generator, the recurrent sequence generator and the critic. Rows are the last axis throughout."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from fmd_jax.tables import rows, schedule
from fmd_jax.tables.design import Design, Moment
from fmd_jax.tables.rows import Past, Vocabulary
from fmd_jax.training import parameters
from fmd_jax.training.layers import dense


def flatten(x: Float[Array, "slot feature row"]) -> Float[Array, "slot*feature row"]:
    """All slots' features on one axis."""
    return x.reshape(-1, x.shape[-1])


def stamp_index(design: Design, moment: Moment) -> Int[Array, " row"]:
    """Each tick of the real period, and one last index, of which nothing is known, for all others."""
    return jnp.where((moment.tick < 0) | (moment.tick > design.span), design.span + 1, moment.tick).astype(int)


def time_features(design: Design, moment: Moment) -> Float[Array, "feature row"]:
    """Place in the period, in the sequence and in each calendar cycle, and the pace that would end on time."""
    progress, reach = (
        jnp.clip(moment.tick / float(design.span), 0, 1) * 2 - 1,
        1 + np.log(design.longest, dtype=np.float32),
    )
    rows_left = moment.rows_left * (not design.open_ended)
    counts = [jnp.log1p(jnp.clip(count, 0, design.longest)) / reach for count in (moment.number, rows_left)]
    found = [progress, 2 * progress**2 - 1, (4 * progress**2 - 3) * progress, (moment.number == 0) * 2.0, *counts]
    for period in design.periods:
        angle = 2 * np.pi * (moment.tick % period) / period
        found += [wave(harmonic * angle) for harmonic in (1, 2, 3) for wave in (jnp.sin, jnp.cos)]
    if design.irregular:
        pace = jnp.maximum(moment.ticks_left, 0) / jnp.maximum(rows_left, 1)
        found.append(jnp.clip(jnp.log((pace + 1) / (design.span / design.mean_length + 1)), -6, 6) / 2)
    if design.inner:
        found += [
            2.0 * (moment.ticks_left <= 0),
            2.0 * (rows_left == 0),
            2.0 * (rows_left == 1),
            jnp.log1p(jnp.maximum(moment.ticks_left, 0)) / 3,
        ]
    return jnp.stack(found + (schedule.features(design, moment) if design.daily else []))


class ParentGenerator(nn.Module):
    """A parent is one row with no past and no context."""

    design: Design

    @nn.compact
    def __call__(self, vocabulary: Vocabulary) -> rows.Weights:
        slots, codes = vocabulary.interval.shape
        return rows.declare_weights(self, slots, codes, self.design, child=False)


class SequenceGenerator(nn.Module):
    """Gives each row its context, from its parent, its moment, its past and a gated linear recurrence."""

    design: Design
    slots: int
    codes: int

    def setup(self) -> None:
        """Declare the layers."""
        width = self.design.width
        self.parent_in, self.parent_out, self.past_in = dense(width), dense(width), dense(width)
        self.gates, self.recall = dense(2 * (width // 2)), dense(width)
        self.weights = rows.declare_weights(self, self.slots, self.codes, self.design, child=True)
        if self.design.daily:
            self.day_in, self.day_out = dense(width), dense(schedule.BLOCK + schedule.DAY_FEATURES, silent=True)
        if self.design.stamped:
            self.stamps = self.param("stamps", parameters.zeros, (self.design.span + 2, width))

    def row_weights(self) -> rows.Weights:
        """The parameters of the row itself."""
        return self.weights

    def day_outputs(self, hidden: Float[Array, "width row"]) -> Float[Array, "output row"]:
        """What `schedule.day_logits` takes, from a whole row."""
        return self.day_out(nn.silu(self.day_in(nn.silu(hidden.T)))).T

    def embed_parent(self, parent: Float[Array, "feature batch"]) -> Float[Array, "width batch"]:
        """The parent's share of every row's context."""
        first = self.parent_in(parent.T)
        return (first + self.parent_out(nn.silu(first))).T

    def __call__(
        self,
        vocabulary: Vocabulary,
        parent: Float[Array, "width batch"],
        memory: Float[Array, "half batch"],
        past: Past,
        moment: Moment,
        valid: Bool[Array, "time batch"] | None = None,
    ) -> tuple[Float[Array, "width row"], Float[Array, "half batch"]]:
        """Contexts of time x batch rows, and the memory after the last of those that are `valid`.

        There is one `parent` for each sequence or, where a stretch holds several sequences, for each row.
        """
        batch = memory.shape[1]
        steps, parent = len(moment.tick) // batch, jnp.tile(parent, len(moment.tick) // parent.shape[1])
        if not self.design.recurrent:
            return parent, memory
        inputs = [time_features(self.design, moment), past.mean]
        for row in (past.last, past.seasonal) if self.design.season or self.design.echoes else (past.last,):
            inputs += [flatten(rows.one_hot(row.code, self.codes)), row.level]
        hidden = self.past_in(jnp.concatenate(inputs).T).T + parent
        if self.design.stamped:
            hidden += jnp.asarray(self.stamps)[stamp_index(self.design, moment)].T
        gate, news = jnp.split(self.gates(nn.silu(hidden).T).T, 2)
        # The units start with memories from one row to some thirty.
        gate = nn.sigmoid(gate - np.linspace(-1, 3.5, len(gate), dtype=np.float32)[:, None])
        gate = gate if valid is None else gate * valid.ravel()

        def remember(memory: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
            memory = inputs[0] * memory + inputs[1]
            return memory, memory

        kept, news = (1 - gate) * (moment.number > 0), gate * news
        memory, memories = jax.lax.scan(
            remember, memory, tuple(x.reshape(-1, steps, batch).swapaxes(0, 1) for x in (kept, news))
        )
        return hidden + self.recall(memories.swapaxes(0, 1).reshape(len(gate), -1).T).T, memory


class Critic(nn.Module):
    """Scores pairs of neighbouring rows beside their parent and moment, and any generated parent on its own."""

    width: int = 48

    @nn.compact
    def __call__(self, sample: dict[str, Array], condition: dict[str, Array]) -> Float[Array, " batch"]:
        """`sample` and `condition` have the batch first, as the WGAN-GP step needs."""
        children, valid = sample["children"], condition["valid"]
        earlier = jnp.pad(children, ((0, 0), (1, 0), (0, 0)))[:, :-1]
        hidden = dense(self.width)(jnp.concatenate([children, earlier, condition["moment"]], -1))
        hidden = nn.leaky_relu(hidden + dense(self.width)(condition["parent"])[:, None], 0.2)
        scores = dense(1)(nn.leaky_relu(dense(self.width)(hidden), 0.2))[..., 0]
        # Divided by the root, the sum has a slope near 1 at any length, as the penalty wants.
        total = (scores * valid).sum(1) * jax.lax.rsqrt(jnp.maximum(valid.sum(1), 1.0))
        if "parents" in sample:
            total += dense(1)(nn.leaky_relu(dense(self.width)(sample["parents"]), 0.2))[:, 0]
        return total
