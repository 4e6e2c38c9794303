"""Series from files of every format and from users' objects: read, described, and written back in kind."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from fmd_jax import files
from fmd_jax.data import numpy_files, series_set, text_files
from fmd_jax.data.series_set import Form, SeriesSet
from fmd_jax.data.text_files import Format
from fmd_jax.errors import InputError
from fmd_jax.schema import description, outliers
from fmd_jax.schema.description import Column, Schema
from fmd_jax.schema.series_options import NONE, Options

if TYPE_CHECKING:
    from fmd_jax.schema.series_sheets import Parsed

# What a writer needs in order to repeat the input's format, as JSON: "format", "suffix" and that format's own.
Layout = dict[str, Any]
UCR_LAYOUT: Layout = {"format": "ucr", "suffix": ".tsv", "separator": "\t"}
NUMPY_LAYOUT: Layout = {"format": "npz", "suffix": ".npz", "names": ["X", "y"]}


_DEFAULTS = Options()


class Source(NamedTuple):
    """Series with their schema, how Python gets them, how to write more, and their real ids and times."""

    series: SeriesSet
    schema: Schema
    form: Form
    layout: Layout
    origin: dict[str, Any]


def _plain_schema(layout: str, series: SeriesSet) -> Schema:
    channels = [Column(f"channel {i + 1}", "channel", "number") for i in range(series.values.shape[2])]
    label = [] if series.labels is None else [Column("label", "label", "category")]
    return Schema("series", {"series": [*label, *channels]}, layout)


def _from_frame(frame: Any, form: Format, options: Options, place: str, answered: bool) -> tuple["Parsed", Schema]:
    from fmd_jax.schema import series_layout, series_sheets

    schema = series_layout.describe(frame, options, place)
    if answered:
        schema.check_answered()
    return series_sheets.read_frame(frame, schema, form, options, place), schema


def _parse(path: files.PathLike, options: Options, answered: bool) -> tuple["Parsed", Schema | None, Format]:
    from fmd_jax.data import delimited, table_files
    from fmd_jax.schema import archive_formats, series_layout, series_sheets

    file = table_files.without_sheet(path)[0]
    content, compression = text_files.suffixes(file)
    if table_files.is_parquet(file):
        form = Format(content if file.is_file() else ".parquet")
        return *_from_frame(table_files.read_parquet(file), form, options, str(file), answered), form
    if content in (".ts", ".arff"):
        text, encoding = text_files.read(text_files.existing(file))
        reader = archive_formats.read_ts if content == ".ts" else archive_formats.read_arff
        return reader(text, str(file), options), None, Format(content + compression, encoding=encoding)
    sheet, given = table_files.open_sheet(path, options.decimal), description.given(options.schema, "series")
    layout = options.layout or given.layout
    if not options.named and layout in ("", "ucr") and (first := series_layout.first_series(sheet, layout)):
        unlabelled = given.tables and not given.with_role("series", "label")
        return (
            series_sheets.read_ucr(sheet, first, options._replace(label=NONE) if unlabelled else options),
            None,
            sheet.format,
        )
    cells = delimited.read_cells(sheet, options.named)
    return *_from_frame(cells, sheet.format, options, str(file), answered), sheet.format


def _is_recording(x: Any, y: Any, options: Options) -> bool:
    """Whether an array runs down its rows. With a label for each row, those must be too short to cut."""
    if not options.cut or y is None or (isinstance(y, list) and np.ndim(y[0])) or np.size(y) == 1:
        return options.cut > 0
    return np.ndim(x[:1]) == 1 or (np.ndim(x[:1]) == 2 and np.shape(x[:1])[1] < options.cut)


def _finished(source: Source, options: Options) -> Source:
    """Cut and checked, with the schema's remarks."""
    series = series_set.checked(source.series, options.cut, options.stride)
    series = series_set.with_targets(series, options.targets or source.layout.get("targets", False))
    (cases, steps, channels), classes = series.values.shape, len(series_set.classes_of(series)[0])
    source.schema.size = f"{cases:,} series of {'up to ' * bool(series.lengths.min() < steps)}{steps:,} steps"
    source.schema.size += f" and {channels} channels" * (channels > 1) + f" in {classes} classes" * (classes > 1)
    source.schema.size += ", with numeric targets" * (series.targets is not None)
    measured = [column for column in source.schema.tables["series"] if column.role in ("step", "channel")]
    for column, count in zip(measured, outliers.strays(series).sum((0, 1)), strict=False):
        column.note = f"{count:,} stray value(s) count as gaps" if count and not options.keep_strays else ""
    return source._replace(series=series)


def read(
    path: files.PathLike,
    options: Options = _DEFAULTS,
    as_given: bool = False,
    answered: bool = True,
) -> Source:
    """The series in a file, cut and checked unless wanted `as_given`. Open questions are an error if `answered`."""
    schema: Schema | None = None
    origin: dict[str, Any] = {}
    if Path(path).suffix.lower() in (".npy", ".npz"):
        x, y, layout = numpy_files.read(text_files.existing(path))
        layout["suffix"], recording = Path(path).suffix.lower(), _is_recording(x, y, options)
    else:
        (x, y, layout, origin), schema, form = _parse(path, options, answered)
        x, layout, recording = x[..., 0] if x.shape[2] == 1 else x, form._asdict() | layout, False
    try:
        series, held = series_set.as_series(x, y, recording, options.cut)
        schema = schema or _plain_schema("ucr" if layout["format"] == "ucr" else "array", series)
        source = Source(series, schema, held, layout, origin)
        return source if as_given else _finished(source, options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _has_named_columns(x: Any) -> bool:
    return hasattr(x, "columns") and not (hasattr(x, "index") and all(isinstance(name, int) for name in x.columns))


def from_user(x: Any, y: Any, options: Options, answered: bool = True, covariates: Any = None) -> Source:
    """The series in a file, a table, an array or a list; cut and checked."""
    if isinstance(x, str | Path):
        if y is not None or covariates is not None:
            raise InputError("a file holds its own labels; give y and covariates only with series in memory")
        return read(x, options, answered=answered)
    schema, layout, recording = None, NUMPY_LAYOUT, _is_recording(x, y, options)
    if _has_named_columns(x):
        from fmd_jax.data import frames

        frame = frames.as_pandas(x)
        # An index that only names whole series, such as the dates of daily curves, says nothing of their layout.
        telling = recording or frame.index.nlevels > 1 or (frame.index.has_duplicates and y is None)
        frame = frames.unindexed(frame) if telling else frame.reset_index(drop=True)
        reading = options._replace(
            label=options.label or NONE * (y is not None), layout=options.layout or "long" * recording
        )
        parsed, schema = _from_frame(frame, Format(""), reading, "x", answered)
        types = [frame[c.name].dtype for c in schema.tables["series"] if c.role in ("step", "channel")]
        exact = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in types)
        x = parsed.values.astype(np.result_type(*types) if exact and not np.isnan(parsed.values).any() else float)
        flat = schema.layout == "wide" or (x.shape[2] == 1 and not recording)
        x, y, recording = x[..., 0] if flat else x, parsed.labels if y is None else y, False
    series, form = series_set.as_series(x, y, recording, options.cut)
    if covariates is not None:
        series = series._replace(covariates=series_set.as_covariates(covariates, *series.values.shape[:2]))
    return _finished(Source(series, schema or _plain_schema("array", series), form, layout, {}), options)


def read_series(path: files.PathLike, **options: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Series and labels from a file of any supported format, ready for `fit_series`.

    The series are (cases, time) or (cases, time, channels), with NaN for gaps and after the end of short ones.
    The options are `label`, `id`, `time`, `ignore`, `layout`, `cut`, `stride`, `targets`, `decimal`, `date_order`
    and `schema`, as in `config.data`.
    """
    source = read(path, Options(**options))
    return source.form.restore(source.series), source.series.y


def rounded(
    values: Float[np.ndarray, "case time channel"], spread: Float[np.ndarray, " channel"]
) -> Float[np.ndarray, "case time channel"]:
    """Values to seven digits of each channel's `spread`, which is all that a float32 network can mean."""
    channels = zip(np.moveaxis(values, -1, 0), spread, strict=True)
    return np.stack([np.round(x, max(6 - int(np.floor(np.log10(s))), 0)) if s > 1e-290 else x for x, s in channels], -1)


def write(
    path: Path,
    blocks: Iterable[SeriesSet],
    count: int,
    form: Form,
    layout: Layout,
    classes: tuple[Any, ...] | None,
    ragged: bool,
    seed: int = 0,
) -> None:
    """Write `count` series to a new file, holding one block at a time."""
    saved = Format(**{field: layout[field] for field in Format._fields if field in layout})
    if layout["format"] in ("npy", "npz"):
        numpy_files.write(path, blocks, count, form, layout)
    elif layout["format"] in ("wide", "long") or saved.suffix == ".xlsx":
        from fmd_jax.schema import series_sheets

        series_sheets.write(path, blocks, count, layout, saved, seed)
    else:
        from fmd_jax.data import series_text

        series_text.write(path, blocks, layout, saved, classes, ragged)
