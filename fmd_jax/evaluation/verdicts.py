"""Plain answers from the metrics, for the top of the report."""

from typing import NamedTuple

from fmd_jax.evaluation.entry import Metrics

GOOD, FAIR, BAD, UNKNOWN = "good", "fair", "bad", "unknown"
COPY_ALLOWANCE = 0.05


class Verdict(NamedTuple):
    """A question, its answer, how good that is, and the figures behind it."""

    question: str
    answer: str
    grade: str
    reason: str


def _judge(
    question: str,
    scores: dict[str, float | None],
    answers: tuple[str, str, str],
    limits: tuple[float, float],
    reason: str,
    badness: str,
) -> Verdict:
    """`badness` is "ratio", "excess" or "shortfall" against the real score, or "low" for minus the generated one."""
    ours, real = scores["generated"], scores["real"]
    if ours is None or (real is None and badness != "low"):
        return Verdict(
            question, "Cannot tell", UNKNOWN, "The data has too few series, or too few classes, to measure this."
        )
    real = real or 0.0
    measure = {"ratio": ours / max(real, 1e-9), "excess": ours - real, "shortfall": real - ours, "low": -ours}[badness]
    level = (measure > limits[0]) + (measure > limits[1])
    return Verdict(question, answers[level], (GOOD, FAIR, BAD)[level], reason.format(ours=ours, real=real))


def _copied(metrics: Metrics, what: str) -> Verdict:
    answers = ("No", "Warning: some are copies", "Warning: many are copies")
    reason = f"{{ours:.1%}} are near-copies of {what}; for fresh real data it is {{real:.1%}}."
    return _judge("Copied?", metrics["copies"], answers, (COPY_ALLOWANCE, 4 * COPY_ALLOWANCE), reason, "excess")


def for_series(metrics: Metrics) -> list[Verdict]:
    """Realistic, right class, varied, copied."""
    plain = ("Yes", "Roughly", "No")
    return [
        _judge(
            "Realistic?", metrics["fid"], plain, (3, 10), "FID is {ours:.3g}; real data scores {real:.3g}.", "ratio"
        ),
        _judge(
            "Right class?",
            metrics["cca"],
            plain,
            (0.05, 0.15),
            "A classifier agrees with {ours:.0%} of the labels, and with {real:.0%} on real data.",
            "shortfall",
        ),
        _judge(
            "Varied?",
            metrics["variety"],
            ("Yes", "Less than the real data", "Warning: collapsed"),
            (-0.75, -0.5),
            "Within a class they spread {ours:.0%} as widely as the training series.",
            "low",
        ),
        _copied(metrics, "a training series"),
    ]


def for_tables(metrics: Metrics) -> list[Verdict]:
    """Realistic values, rhythm, the link to parents, copied."""
    plain = ("Yes", "Roughly", "No")
    return [
        _judge(
            "Realistic?",
            metrics["marginals"],
            plain,
            (0.03, 0.1),
            "Values are {ours:.3f} from the real distribution; two real halves are {real:.3f} apart.",
            "excess",
        ),
        _judge(
            "Right rhythm?",
            metrics["autocorrelation"],
            plain,
            (0.03, 0.1),
            "Autocorrelations are off by {ours:.3f}; between real halves, by {real:.3f}.",
            "excess",
        ),
        _judge(
            "Right parent?",
            metrics["per_parent_error"],
            plain,
            (1.2, 1.6),
            "Envelopes are {ours:.3g} from those of the most similar real parent; real ones, {real:.3g}.",
            "ratio",
        ),
        _judge(
            "Varied?",
            metrics["variety"],
            ("Yes", "Less than the real data", "Warning: collapsed"),
            (-0.75, -0.5),
            "Two sequences differ {ours:.0%} as often as two real ones.",
            "low",
        ),
        _copied(metrics, "a real sequence"),
    ]
