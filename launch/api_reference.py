"""Write docs/api.md from the docstrings: python launch/api_reference.py. A test keeps it current."""

import ast
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each module with the names to show; none for all its public ones.
SHOWN = {
    "fitting": "fit_series fit_tables fit_database",
    "loading": "",
    "augmenting": "",
    "schema.entry": "",
    "schema.series_files": "read_series",
    "schema.typed_tables": "read_table",
    "evaluation.entry": "",
    "schema.description": "Schema Column",
    "series.model": "SeriesModel",
    "tables.model": "TableModel",
    "tables.database": "DatabaseModel",
    **{f"series.{name}": "" for name in ("states", "diffusion", "generator")},
    "series.regimes": "Regimes",
    "series.losses": "reconstruction_error spectral_loss transition_loss",
    "training.loop": "Phase Review Until train",
    "training.updates": "State Rates adam generator_step",
    "training.wgan": "",
    **{
        f"spectral.{name}": ""
        for name in ("windows", "masks", "lapped", "density", "envelopes", "divergence", "analysis", "chains")
    },
}


def _signature(node: ast.FunctionDef | ast.ClassDef) -> str:
    if isinstance(node, ast.ClassDef):
        if made := [x for x in node.body if isinstance(x, ast.FunctionDef) and x.name == "__init__"]:
            return _signature(made[0]).replace("__init__", node.name)
        return f"{node.name}({', '.join(ast.unparse(x.target) for x in node.body if isinstance(x, ast.AnnAssign))})"
    if any(ast.unparse(decorator) == "property" for decorator in node.decorator_list):
        return node.name
    for argument in (*node.args.args, *node.args.kwonlyargs, *filter(None, [node.args.kwarg])):
        argument.annotation = None
    return f"{node.name}({ast.unparse(node.args).removeprefix('self').removeprefix(', ')})"


def _entries(body: list[ast.stmt], wanted: list[str], owner: str = "") -> Iterator[str]:
    for node in body:
        if (
            isinstance(node, ast.FunctionDef | ast.ClassDef)
            and node.name[0] != "_"
            and node.name in (wanted or [node.name])
        ):
            summary, _, arguments = (ast.get_docstring(node) or "").partition("\n\nArgs:\n")
            bullets = [
                f"- `{line[2:].replace(':', '`:', 1)}" if line[2] != " " else line[2:]
                for line in arguments.splitlines()
            ]
            yield "\n\n".join(filter(None, [f"**`{owner}{_signature(node)}`**", summary, "\n".join(bullets)]))
            if isinstance(node, ast.ClassDef):
                yield from _entries(node.body, [], f"{node.name}.")


def page() -> str:
    """The reference, as Markdown."""
    parts = [
        "# Reference",
        "Made from the docstrings by `launch/api_reference.py`. The source gives each array's shape.",
    ]
    for module, names in SHOWN.items():
        tree = ast.parse((ROOT / "fmd_jax" / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8"))
        parts += [f"## `fmd_jax.{module}`", ast.get_docstring(tree) or "", *_entries(tree.body, names.split())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(page(), encoding="utf-8")
