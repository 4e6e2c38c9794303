"""How to read series: the fields of `config.data` that say so, and the user's schema."""

from typing import NamedTuple

from ml_collections import ConfigDict

from fmd_jax.data import names
from fmd_jax.schema import description

NONE = "none"


class Options(NamedTuple):
    """docs/configuration.md explains each. `like` is the schema of the training data, for reading other files."""

    label: str = ""
    id: str = ""
    time: str = ""
    ignore: str = ""
    layout: str = ""
    cut: int = 0
    stride: int = 0
    targets: bool = False
    decimal: str = ""
    date_order: str = ""
    keep_strays: bool = False
    schema: description.SchemaLike = None
    like: description.Schema | None = None

    def reading_like(self, schema: description.Schema) -> "Options":
        """For other files than the training set, whose columns have the roles of its `schema`."""
        return self._replace(schema=None, ignore="", like=schema)

    def uncut(self) -> "Options":
        """For series that are pieces already."""
        return self._replace(cut=0, stride=0)

    @property
    def named(self) -> list[str]:
        """The columns that are named."""
        return [name for name in (self.label, self.id, self.time, *names.split(self.ignore)) if name not in ("", NONE)]


def of(data: ConfigDict, schema: description.SchemaLike = None) -> Options:
    """The options of `config.data`. A `schema` takes the place of the file that it names."""
    return Options(**{field: data[field] for field in Options._fields if field in data})._replace(
        schema=schema or data.schema
    )
