"""A fitted FMD-GAN: an immutable pytree whose methods call the pure functions."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fmd_jax import files
from fmd_jax.data import saved_models, series_set
from fmd_jax.data.series_set import Form, SeriesSet
from fmd_jax.errors import InputError, check_count
from fmd_jax.schema import description as schemas
from fmd_jax.series import basis, diffusion, generator, imputation, networks, states, units
from fmd_jax.series.generator import Design, Process
from fmd_jax.series.units import Units
from fmd_jax.training import choices, devices
from fmd_jax.training.parameters import Params

Count = int | Mapping[Any, int] | None
VALUES_PER_BLOCK = 2_000_000


@devices.program("design", "steps")
def _generate_chunk(
    key: PRNGKeyArray, design: Design, process: Process, params: Params, label: Array, length: Array, steps: int
) -> Array:
    return generator.generate(key, design, process, params, label, length, steps)


def generate_signals(
    rng: np.random.Generator,
    design: Design,
    process: Process,
    params: Params,
    codes: Int[np.ndarray, " case"],
    lengths: Int[np.ndarray, " case"],
    steps: int,
) -> Float[np.ndarray, "case time channel"]:
    """Any number of normalised series, in chunks of one size so that one program serves every count."""
    process, params = devices.replicate((process, params), devices.local_mesh())

    def chunk(key: PRNGKeyArray, label: Array, length: Array) -> Array:
        return _generate_chunk(key, design, process, params, label, length, steps)

    return devices.map_chunks(
        chunk, rng, (codes.astype(np.int32), lengths.astype(np.int32)), design.chunk_size(len(process.basis.power))
    )


@flax.struct.dataclass
class SeriesModel:
    """Made by `fmd_jax.fit_series` or `fmd_jax.load`.

    `length_counts[c, i]` training series of class c had `lengths[i]` steps. `one_step` holds the distilled
    parameters, if there are any.
    """

    process: Process
    params: Params
    one_step: Params
    units: Units
    lengths: Int[np.ndarray, " distinct"]
    length_counts: Int[np.ndarray, "classes distinct"]
    design: Design = flax.struct.field(pytree_node=False)
    form: Form = flax.struct.field(pytree_node=False)
    labels: tuple[Any, ...] | None = flax.struct.field(pytree_node=False)
    notes: saved_models.Notes = flax.struct.field(pytree_node=False)

    @property
    def schema(self) -> schemas.Schema:
        """The schema that the model was fitted with."""
        return schemas.from_json(self.notes["schema"])

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of the class codes that the pure functions take."""
        return np.array(self.labels or (0,))

    def _class_counts(self, count: Count) -> Int[np.ndarray, " classes"]:
        trained = np.asarray(self.length_counts, np.int64).sum(1)
        if not isinstance(count, Mapping):
            exact = trained / trained.sum() * check_count("count", trained.sum() if count is None else count)
            counts = exact.astype(np.int64)
            counts[np.argsort(counts - exact, kind="stable")[: round(exact.sum() - counts.sum())]] += 1
            return counts
        if self.labels is None:
            raise InputError("this model was trained without labels; give count as one number")
        counts = np.zeros_like(trained)
        for label, wanted in count.items():
            counts[series_set.class_codes([label], self.classes)] += check_count(f"the count of class {label}", wanted)
        return counts

    def _sampler(self, steps: int | None) -> tuple[Params, int]:
        config = self.notes["config"]
        steps = check_count("steps", config["sample"]["steps"] if steps is None else steps, 1)
        if not config["model"]["diffusion"]:
            return self.params, 1
        if steps == 1 and not self.one_step:
            raise InputError(
                "this model has no one-step sampler; train it with config.sample.steps=1, or ask for more steps"
            )
        return (self.one_step if steps == 1 else self.params), steps

    def process_for(self, length: int) -> Process:
        """The process for series of `length` steps, which may exceed the training length for unaligned data."""
        trained, channels = self.process.basis.power.shape
        if length <= trained:
            return self.process
        if self.design.aligned or self.design.ragged:
            cause = "have unequal lengths" if self.design.ragged else "are aligned by position"
            raise InputError(
                f"the training series {cause}, so the model knows nothing past step {trained}; "
                f"ask for at most that, not {length}"
            )
        series_set.check_size(1, length, channels)
        longer = basis.stretch(self.process.basis, length)
        gain = basis.stretch(self.process.basis._replace(power=self.process.schedule.gain), length).power
        return self.process._replace(basis=longer, schedule=self.process.schedule._replace(gain=gain))

    def stream(
        self, count: Count = None, seed: int = 0, steps: int | None = None, length: int | None = None
    ) -> Iterator[SeriesSet]:
        """The samples of `sample`, in blocks of bounded size."""
        remaining, (params, steps) = self._class_counts(count), self._sampler(steps)
        length = (
            self.notes["config"]["sample"]["length"] or None if length is None else check_count("length", length, 1)
        )
        process, rng = self.process_for(length or 0), np.random.default_rng(check_count("seed", seed))
        total, channels = process.basis.power.shape
        if not remaining.any():
            yield SeriesSet(np.empty((0, length or total, channels)), None if self.labels is None else self.classes[:0])
        while remaining.any():
            taken = rng.multivariate_hypergeometric(
                remaining, min(remaining.sum(), max(VALUES_PER_BLOCK // (total * channels), 1))
            )
            remaining -= taken
            codes = rng.permutation(np.repeat(np.arange(len(taken)), taken))
            lengths = np.full(len(codes), length or total)
            for code in np.flatnonzero(taken) if self.design.ragged and not length else ():
                seen = np.asarray(self.length_counts[code])
                lengths[codes == code] = rng.choice(self.lengths, taken[code], p=seen / seen.sum())
            signal = generate_signals(rng, self.design, process, params, codes, lengths, steps)[:, :length]
            if self.design.ragged:
                signal = np.where((np.arange(signal.shape[1]) < lengths[:, None])[..., None], signal, np.nan)
            values = units.decode(self.units, signal, whole_series=signal.shape[1] == total)
            yield SeriesSet(values, None if self.labels is None else self.classes[codes])

    def sample(
        self, count: Count = None, seed: int = 0, steps: int | None = None, length: int | None = None
    ) -> tuple[Any, np.ndarray | None]:
        """New series and their labels, in the units, type and layout of the training data.

        Args:
          count: a number, shared out in the training proportions, or {label: number}. By default as many
            as were trained on.
          seed: the same seed and count give the same samples.
          steps: calls of the denoiser; by default `config.sample.steps`.
          length: steps in each series; by default drawn from the training lengths of its class.
        """
        blocks = list(self.stream(count, seed, steps, length))
        labels = None if self.labels is None else np.concatenate([block.labels for block in blocks])
        return self.form.restore(SeriesSet(np.concatenate([block.values for block in blocks]), labels)), labels

    def impute(self, x: Any, y: Any = None, draws: int | None = None, seed: int = 0) -> Any:
        """`x` with its NaNs filled in and its known values untouched. NaNs at the end give a forecast.

        Classes are inferred unless `y` gives them. With `draws`, that many alternatives are stacked on a
        new first axis.
        """
        if not self.notes["config"]["model"]["diffusion"]:
            raise InputError("filling in needs diffusion, and this model was trained with config.model.diffusion=False")
        given, form = series_set.as_series(x, y)
        (cases, total, channels), count = given.values.shape, check_count("draws", 1 if draws is None else draws, 1)
        if channels != len(self.units.centre):
            raise InputError(
                f"x has {channels} channels but the model has {len(self.units.centre)}; pass (cases, time, channels)"
            )
        series_set.check_size(cases * count, total, channels)
        process = self.process_for(total)
        lengths = np.array([len(case) for case in x] if form.ragged_list else [total] * cases, np.int32)
        signal = np.pad(
            units.encode(self.units, given.values),
            ((0, 0), (0, len(process.basis.power) - total), (0, 0)),
            constant_values=np.nan,
        )
        codes = (
            None if given.labels is None or self.labels is None else series_set.class_codes(given.labels, self.classes)
        )
        rng = np.random.default_rng(check_count("seed", seed))
        drawn = imputation.impute(rng, self.design, process, self.params, signal, codes, lengths, count)[:, :, :total]
        filled = np.where(
            np.isnan(given.values), units.decode(self.units, drawn, whole_series=False), given.values
        ).astype(form.dtype)
        filled = filled[..., 0] if form.flat else filled
        alternatives = (
            [[case[:n] for case, n in zip(one, lengths, strict=True)] for one in filled] if form.ragged_list else filled
        )
        return alternatives[0] if draws is None else alternatives

    def state_paths(self, x: Any) -> Int[np.ndarray, "case windows"]:
        """The latent state of each window of the given series."""
        signal = series_set.interpolated(units.encode(self.units, series_set.as_series(x)[0].values))
        return states.paths_of(signal, self.process.states, self.design.windowing)

    def save(self, path: files.PathLike) -> None:
        """Write one portable folder, which `fmd_jax.load` opens. It holds no training series."""
        design = {name: networks.to_json(x) if isinstance(x, nn.Module) else x for name, x in vars(self.design).items()}
        static = {"design": design, "form": dataclasses.asdict(self.form), "labels": self.labels}
        saved_models.save(path, "series", self, {**static, "notes": dict(self.notes)})


def _design(stored: dict[str, Any], denoiser: nn.Module | None) -> Design:
    own = stored["denoiser"].get("own")
    if bool(own) == (denoiser is None):
        raise InputError(
            f"this model has its maker's own denoiser; open it with fmd_jax.load(path, denoiser={own}(...))"
            if own
            else "this model has a built-in denoiser; leave denoiser= out"
        )
    parts: dict[str, Any] = {
        "denoiser": choices.hashable(denoiser) if own else networks.from_json(stored["denoiser"]),
        "decoder": stored["decoder"] and networks.from_json(stored["decoder"]),
        "windowing": states.Windowing(*stored["windowing"]),
    }
    return Design(**stored | parts)


def restore(arrays: dict[str, Any], description: dict[str, Any], denoiser: nn.Module | None = None) -> SeriesModel:
    """The inverse of `SeriesModel.save`."""
    process, design, labels = arrays["process"], _design(description["design"], denoiser), description["labels"]
    if denoiser is not None:
        x, one = np.zeros((1, *process["basis"]["power"].shape), np.float32), np.ones(1, np.int32)
        condition = networks.Condition(one, np.zeros((1, design.windowing.count(x.shape[1])), np.int32), one, x)
        wanted = jax.eval_shape(design.denoiser.init, devices.key(0), x, one * 1.0, condition)["params"]
        generator.matching(arrays["params"]["denoiser"], wanted)
    return SeriesModel(
        process=Process(
            basis.Basis(**process["basis"]),
            diffusion.Schedule(**process["schedule"]),
            states.States(**process["states"]),
        ),
        params=arrays["params"],
        one_step=arrays.get("one_step", {}),
        units=Units(**arrays["units"]),
        lengths=arrays["lengths"],
        length_counts=arrays["length_counts"],
        design=design,
        form=Form(**description["form"]),
        labels=None if labels is None else tuple(labels),
        notes=saved_models.Notes(description["notes"]),
    )
