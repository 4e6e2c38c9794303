"""Any number of series from the generator's programs, in chunks of one size so that one program serves every count."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fmd_jax.data.series_set import inside
from fmd_jax.series import calibration, chains, examples, generator, imputation, states
from fmd_jax.series.examples import Signals
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.networks import Condition
from fmd_jax.training import devices
from fmd_jax.training.parameters import Params

Values = Float[np.ndarray, "case time channel"]

_generate = devices.program("design", "steps")(generator.generate)
_vary = devices.program("design", "steps")(generator.vary)
_complete = devices.program("design")(imputation.complete)
_class_errors = devices.program("design")(imputation.class_errors)
_sample_paths = devices.program()(states.sample_paths)


@dataclasses.dataclass
class Sampler:
    """A generator on the host's side. All series are normalised. If `params` are tuned, `untuned` fill in gaps.

    A chunk has at `most` so many series.
    """

    rng: np.random.Generator
    design: Design
    process: Process
    params: Params
    untuned: Params | None = None
    most: float = np.inf

    @functools.cached_property
    def _placed(self) -> tuple[Process, Params]:
        return devices.replicate((self.process, self.params), devices.local_mesh())

    def _map(self, program: Callable[..., Array], rows: tuple[Any, ...], *fixed: Any) -> Any:
        def chunk(key: PRNGKeyArray, *some: Any) -> Array:
            return program(key, self.design, *self._placed, *some, *fixed)

        size = min(self.design.chunk_size(len(self.process.basis.power)), self.most)
        return devices.map_chunks(chunk, self.rng, rows, int(size))

    def generate(self, condition: Condition, steps: int, compiled: Callable[..., Any] = _generate) -> Any:
        """Values from pure noise, or what another `compiled` generator gives. The chain draws any missing paths."""

        def program(key: PRNGKeyArray, design: Design, process: Process, params: Params, given: Condition) -> Array:
            return compiled(
                key, design, process, params, given.label, given.length, steps, given.path, given.covariates
            )

        return self._map(program, (condition,))

    def vary(self, signals: Signals, strength: float, steps: int) -> Values:
        """From noised series."""
        condition = examples.conditions(self.process, self.design.windowing, signals)
        return self._map(_vary, (signals.x, condition), np.float32(strength), max(steps, 2))

    def with_stand_ins(self, signals: Signals) -> Signals:
        """For signals whose unknown values are NaN."""
        return signals._replace(x=imputation.roughly_filled(self.rng, self.design, self.process, signals.x))

    def classes(self, signals: Signals) -> Int[np.ndarray, " case"]:
        """For each series the class that explains its known values and its path best."""
        if self.design.classes == 1:
            return np.zeros(len(signals.x), np.int32)
        condition = examples.conditions(self.process, self.design.windowing, signals)
        errors = self._map(_class_errors, (signals.x, signals.known, condition))
        # Over all levels, the error of a value is about twice its log likelihood.
        scores = chains.log_likelihoods(self.process.states.chain, condition.path)
        scores -= errors * signals.known.sum((1, 2))[:, None] / 2
        return (scores + self.rng.gumbel(size=scores.shape)).argmax(1).astype(np.int32)

    def complete(self, signals: Signals) -> Values:
        """With the unknown values drawn."""
        condition = examples.conditions(self.process, self.design.windowing, signals, self.rng)
        return self._map(_complete, (np.where(signals.known, signals.x, np.nan), condition))

    def alternatives(self, signals: Signals, count: int, labelled: bool) -> calibration.Draws:
        """So many completions of signals with NaNs. Unless they are `labelled`, each takes the class that fits best."""

        def draws(given: Signals, times: int) -> calibration.Draws:
            filled = self.with_stand_ins(given.take(np.tile(np.arange(len(given.x)), times)))
            filled = filled if labelled else filled._replace(codes=self.classes(filled))
            return self.complete(filled).reshape(times, *given.x.shape)

        found, gaps = draws(signals, count), ~signals.known & inside(signals.lengths, signals.x.shape[1])
        if count < calibration.LEAST_DRAWS or not gaps.any():
            return found
        size = min(calibration.TRIED_SERIES, 5 * len(gaps))
        rows, gappy = (np.resize(self.rng.permutation(x), size) for x in (len(gaps), np.flatnonzero(gaps.any((1, 2)))))
        tried, hidden = signals.take(rows), calibration.trial_gaps(gaps[gappy], signals.known[rows])
        trial = draws(
            tried._replace(x=np.where(hidden, np.nan, tried.x), known=tried.known & ~hidden),
            min(count, calibration.MOST_DRAWS),
        )
        return calibration.widened(found, calibration.factor(trial, tried.x, hidden, count))

    def pieces(self, condition: Condition, length: int, steps: int) -> Iterator[Values]:
        """Series of any `length`, a stretch of time at a time. Each piece continues the second half of the last.

        One long piece would start its rhythm in several places at once, out of step with each other.
        """
        trained, (_, hop, _) = len(self.process.basis.power), self.design.windowing
        advance, windows = (
            max(trained // 2 // hop, 1) * min(hop, max(trained // 2, 1)),
            self.design.windowing.count(trained),
        )
        path, covariates = condition.path, condition.covariates
        if path is None and length > trained:
            uniform = self.rng.random((len(condition.label), self.design.windowing.count(length)), np.float32)
            path = np.asarray(_sample_paths(self.process.states, condition.label, uniform))

        def at(start: int) -> Condition:
            places = start // hop + np.arange(windows)
            own = covariates
            if own is not None and own.shape[1] > 1:
                own = own[:, np.minimum(start + np.arange(trained), own.shape[1] - 1)]
            states_there = None if path is None else path[:, np.minimum(places, path.shape[1] - 1)]
            return Condition(condition.label, states_there, np.minimum(condition.length, trained), None, own)

        piece = self.generate(at(0), steps)
        yield piece[:, :length]
        # Few long series come in small chunks, but of few sizes.
        filler = dataclasses.replace(
            self, params=self.untuned or self.params, most=4 ** np.ceil(np.log2(len(piece)) / 2)
        )
        for start in range(advance, length - trained + advance, advance):
            known = np.concatenate([piece[:, advance:], np.full_like(piece[:, :advance], np.nan)], 1)
            piece = filler._map(_complete, (known, at(start)))
            yield piece[:, -advance:][:, : length - start - trained + advance]
