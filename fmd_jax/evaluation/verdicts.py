"""Evidence, and the verdicts that it adds up to. A verdict is its worst evidence."""

from typing import NamedTuple

GOOD, FAIR, BAD, UNKNOWN = "good", "fair", "bad", "unknown"
# Something unknown outweighs what is good, and no fault that was found.
_SEVERITY = (GOOD, UNKNOWN, FAIR, BAD)
QUESTIONS = {
    "realistic": ("Realistic?", "Yes", "Roughly", "No"),
    "valid": ("Valid?", "Yes", "Mostly", "No"),
    "private": ("Private?", "No leak found", "In doubt", "No"),
    "useful": ("Useful?", "Yes", "Partly", "No"),
    "varied": ("Varied?", "Yes", "Less than the real data", "Collapsed"),
}


class Evidence(NamedTuple):
    """One finding. `excess` ranks those of one grade; `columns` are those that it is about."""

    grade: str
    reason: str
    excess: float = 0.0
    columns: tuple[str, ...] = ()


def graded(excess: float, limits: tuple[float, float], reason: str, *columns: str) -> Evidence:
    """Good up to the first of the `limits`, and fair up to the second."""
    return Evidence(
        (GOOD, FAIR, BAD)[int(excess > limits[0]) + int(excess > limits[1])], reason, excess / limits[0], columns
    )


def worst_first(evidence: list[Evidence]) -> list[Evidence]:
    """In order of grade, then of excess."""
    return sorted(evidence, key=lambda each: (-_SEVERITY.index(each.grade), -each.excess))


class Verdict(NamedTuple):
    """The answer to one of the `QUESTIONS`, with all its evidence, worst first."""

    name: str
    evidence: list[Evidence]

    @property
    def grade(self) -> str:
        """That of the worst evidence."""
        return self.evidence[0].grade

    @property
    def reason(self) -> str:
        """The three weightiest findings; if there are faults, only those."""
        faults = [each for each in self.evidence if each.grade in (FAIR, BAD)]
        return " ".join(each.reason for each in (faults or self.evidence)[: 3 if faults else 2])

    @property
    def question(self) -> str:
        """As the report puts it."""
        return QUESTIONS[self.name][0]

    @property
    def answer(self) -> str:
        """In a few words."""
        return dict(zip((GOOD, FAIR, BAD), QUESTIONS[self.name][1:], strict=True)).get(self.grade, "Unknown")


def verdicts(evidence: dict[str, list[Evidence]]) -> list[Verdict]:
    """One for each question."""
    return [Verdict(name, worst_first(evidence[name])) for name in QUESTIONS]


def to_json(found: list[Verdict]) -> dict[str, dict[str, str]]:
    """The content of verdicts.json."""
    return {verdict.name: {"grade": verdict.grade, "reason": verdict.reason} for verdict in found}
