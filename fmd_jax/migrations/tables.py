"""Table models of format 1 as format 2, with the protections that need no training data."""

import dataclasses
from typing import Any

import numpy as np

from fmd_jax.data import numbers
from fmd_jax.migrations import clocks
from fmd_jax.schema import description, identifiers
from fmd_jax.tables import columns, numeric, rows

Json = dict[str, Any]


def _blur(codec: Json, least: int, ranks: bool) -> None:
    """Knots were real values and the bounds were the extremes; both move between neighbours."""
    knots, positions = np.array(codec["knots"]), np.array(codec["positions"])
    if ranks and len(knots) > 2:
        count = (1 + np.exp(-positions[0] * numeric.LOGISTIC_SPREAD)) / 2
        rank = min(least - 0.7, count / 4)
        reach = np.log((count - rank) / rank) / numeric.LOGISTIC_SPREAD
        inner = (positions[1:] + positions[:-1]) / 2
        places = np.array([-reach, *inner[np.abs(inner) < reach], reach])
        # An empty stretch keeps its shores, near enough.
        places = np.unique(
            [*places, *(0.9 * positions[1:] + 0.1 * positions[:-1]), *(0.1 * positions[1:] + 0.9 * positions[:-1])]
        )
        places = places[np.abs(places) <= reach]
    else:
        places = positions[[0, -1]] + np.array([0.01, -0.01]) * np.ptp(positions)
    knots, step = np.interp(places, positions, knots), codec["step"]
    low, high = numeric.on_grid(knots[0], knots[-1], step, codec["decimals"])
    codec.update(knots=knots.tolist(), positions=places.tolist(), low=low, high=high)


def _withhold(column: Json, counts: np.ndarray, least: int) -> None:
    """A value of few parents gives way to the commonest or, if all are rare, to a made-up one."""
    codec = column["codec"]
    field = "masses" if "masses" in codec else "values"
    first = max(len(codec.get("edges", ())) - 1, 0)
    values, counts = codec[field], counts[first : first + len(codec[field])]
    rare = [i for i, value in enumerate(values) if value is not None and counts[i] < least - 0.5]
    common = [i for i in np.argsort(-counts) if values[i] is not None and i not in rare]
    for i in rare if common or all(isinstance(values[i], str) for i in rare) else ():
        if field == "masses":
            values[i] = min((values[j] for j in common), key=lambda value: abs(value - values[i]))
        else:
            values[i] = values[common[0]] if common else f"{column['name']}_{i + 1}"
            codec["withholds"] = True
    column["categories"] = [value for value in column["categories"] if value in values]


def _column(column: Json, least: int, ranks: bool) -> None:
    codec = column["codec"]
    clocks.from_format_1(column["clock"])
    if "knots" not in codec:
        prefix = "" if numbers.is_number_type(column["dtype"]) else f"{column['name']}_"
        form = identifiers.numbered(prefix, "", len(str(codec["first_number"])))
        column["codec"] = {"values": codec["values"], "form": dataclasses.asdict(form) if codec["invents"] else None}
        column["codec"]["withholds"] = bool(codec["withheld"])
    elif codec["knots"] and least > 1:
        _blur(codec, least, ranks)
        if column["clock"]:  # Its origin was the earliest date.
            start = codec["low"]
            column["clock"]["origin"] += int(start) * column["clock"]["step"]
            codec["masses"] = [mass if mass is None else mass - start for mass in codec["masses"]]
            codec.update(knots=[knot - start for knot in codec["knots"]], low=0.0, high=codec["high"] - start)


def _schema(encoding: Json) -> Json:
    def described(name: Any, parts: tuple[str, ...], key: list[Any]) -> description.Column:
        kind = "date" if name == encoding["time"] and encoding["clock"]["spelling"] else "number"
        for column in (column for part in parts for column in encoding[part] if column["name"] == name):
            codec = column["codec"]
            made_up = codec.get("form") and not any(codec["values"])
            kind = "date" if column["clock"] else "number" if "knots" in codec else "id" if made_up else "category"
        return description.Column(
            name, "key" if name in key else "time" if name == encoding["time"] else "attribute", kind
        )

    parent = [described(n, ("lifted", "parent", "keys"), encoding["parent_key"]) for n in encoding["parent_names"]]
    child = [described(n, ("keys", "lifted", "child"), encoding["child_key"]) for n in encoding["child_names"]]
    return description.Schema("tables", {"parent": parent, "child": child}, rules=[]).to_json()


def _linear_start(vocabulary: Json, parent_features: int) -> None:
    """A position was expected from the last one alone."""
    slots, codes = vocabulary["interval"].shape
    linear = rows.unlinked(slots, codes, parent_features)
    linear["own"][:, 1, 0], linear["innovation"][:, 1] = vocabulary.pop("persistence"), vocabulary["innovation"]
    vocabulary.update(linear)


def from_format_1(arrays: Json, stored: Json) -> None:
    """Rewrite both in place."""
    stored["encoding"] = stored.pop("schema")
    encoding, notes = stored["encoding"], stored["notes"]
    least, ranks = notes["config"]["data"]["min_parents"], notes["config"]["model"]["ranks"]
    for layer in arrays["params"]["child"].values():
        if isinstance(layer, dict):
            layer["bias"] = layer["bias"][:, 0]
    if "stamps" in arrays["params"]["child"]:  # They were stored at a quarter of their effect.
        arrays["params"]["child"]["stamps"] = 4 * arrays["params"]["child"]["stamps"]
    clocks.from_format_1(encoding["clock"])
    for column in (column for part in ("parent", "lifted", "child", "keys") for column in encoding[part]):
        _column(column, least, ranks)
    # The counted prior of the parents shows how many had each value.
    slot, counts = 0, np.exp(arrays["statistics"]["parent"]["prior"][..., -1]) * notes["parents"]
    for column in (*encoding["parent"], *encoding["lifted"]) if notes["config"]["loss"]["likelihood"] else ():
        slots = len(columns.from_json(column).radices)
        if slots == 1:
            _withhold(column, counts[slot], least)
        slot += slots
    notes.update(schema=_schema(encoding), format={"suffix": notes.pop("suffix", ".csv")})
    timing = ("clock", "count", "start", "gap", "last", "least_gap", "from_end")
    encoding["timeline"] = {name: encoding.pop(name) for name in timing}
    for column in (column for column in encoding["parent"] if column["name"] in encoding["child_names"]):
        column["alias"] = f"parent.{column['name']}"
    slots, codes = arrays["statistics"]["parent"]["interval"].shape
    _linear_start(arrays["statistics"]["parent"], 0)
    _linear_start(arrays["statistics"]["child"], slots * (codes + 1))
