"""All that is settled about each table of a database before training, and that a model keeps."""

from typing import Any, NamedTuple

from fmd_jax.data.json_fields import frozen
from fmd_jax.schema.links import Link
from fmd_jax.schema.walk import Place

# A way from a row to another: links by their text, and "" for the step to the parent.
Path = tuple[str, ...]
Labels = tuple[str, ...]


class Fact(NamedTuple):
    """What a parent knows of its relatives: a `column` of the ancestor `table`, or `how` a table's rows sum up.

    Those rows are the children of an ancestor or, if `earlier`, of one of the parent's earlier siblings. A "share"
    is that of the rows with one `label`.
    """

    table: str
    column: Any
    how: str = ""
    earlier: bool = False
    label: str = ""

    def __str__(self) -> str:
        name = self.table if self.how == "count" else f"{self.table}.{self.column}"
        name += f" is {self.label}" * bool(self.label)
        return f"{'earlier.' * self.earlier}{self.how}({name})" if self.how else name


class Choice(NamedTuple):
    """How a link picks a row. One to a kept table names one of the `listed` keys, or any other.

    Otherwise it asks for a rank in popularity, and in each of the target's `traits`: a column, with its common
    labels if it has labels. The paths `ours` and `theirs` mostly lead from the two rows to one. If `distinct`,
    no parent picks a row twice.
    """

    link: Link
    listed: Labels | None = None
    traits: tuple[tuple[Any, Labels], ...] = ()
    ours: Path = ()
    theirs: Path = ()
    distinct: bool = False


class Step(NamedTuple):
    """A table of so many `rows`, with these `columns` and pandas types, in none of whose `uniques` two rows agree.

    A parent's rows are in order of `time`, or else of the labels in `sorting`. A root is drawn together with its
    `first_child`, and every other table knows the `context` of its parent. Its popularity is drawn for each of
    the links that are `counted`.
    """

    place: Place
    rows: int
    columns: tuple[tuple[Any, str], ...]
    uniques: tuple[tuple[Any, ...], ...] = ()
    time: Any = None
    sorting: tuple[tuple[Any, Labels], ...] = ()
    first_child: str = ""
    counted: tuple[Link, ...] = ()
    choices: tuple[Choice, ...] = ()
    context: tuple[Fact, ...] = ()

    @property
    def table(self) -> str:
        """Its name."""
        return self.place.table


def from_json(stored: list[Any]) -> Step:
    """A step from the nested lists that JSON makes of it."""
    step = Step(**frozen(dict(zip(Step._fields, stored, strict=True))))
    table, owner, others = step.place
    return step._replace(
        place=Place(table, owner and Link(*owner), tuple(map(Link._make, others))),
        counted=tuple(map(Link._make, step.counted)),
        choices=tuple(Choice(Link(*choice[0]), *choice[1:]) for choice in step.choices),
        context=tuple(map(Fact._make, step.context)),
    )
