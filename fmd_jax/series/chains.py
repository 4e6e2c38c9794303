"""Markov chains over states, on the host: counting them, and the best path through a series."""

import itertools

import numpy as np
from jaxtyping import Bool, Float, Int

from fmd_jax.series.states import MOST_POSITIONED_CHAINS, Chain, transition_matrix

Paths = Int[np.ndarray, "case windows"]
# In windows. A state that has lasted longer counts as this old.
OLDEST = 12
# How many moves the simpler chain weighs, beside those counted in a context.
BACK_OFFS = (0.1, 1.0, 10.0, 1000.0)


def best_paths(
    evidence: Float[np.ndarray, "case windows state"],
    pooled: Float[np.ndarray, "state state"],
    rng: np.random.Generator | None = None,
) -> Paths:
    """The likeliest paths, given each window's log likelihoods (Viterbi); with `rng`, draws from their posterior."""
    scores, log_moves = evidence.transpose(1, 2, 0).copy(), np.log(pooled)
    combine = np.logaddexp if rng else np.maximum
    for last, now in itertools.pairwise(scores):
        now += combine.reduce((last - last.max(0))[:, None] + log_moves[..., None])
    scores += rng.gumbel(size=scores.shape) if rng else 0
    path = [scores[-1].argmax(0)]
    for now in scores[-2::-1]:
        path.append((now + log_moves[:, path[-1]]).argmax(0))
    return np.stack(path[::-1], 1).astype(np.int32)


def _pasts(paths: Paths) -> tuple[Paths, Paths]:
    """For each window the state before its own, or that itself in the first run, and its age."""
    places = np.arange(paths.shape[1])
    began = np.maximum.accumulate(places * (np.diff(paths, prepend=paths[:, :1]) != 0), 1)
    return np.take_along_axis(paths, np.maximum(began - 1, 0), 1), np.minimum(places - began, OLDEST - 1)


def _counted(places: tuple[np.ndarray, ...], shape: tuple[int, ...]) -> np.ndarray:
    return np.bincount(np.ravel_multi_index(places, shape), minlength=np.prod(shape)).reshape(shape)


def _shares(counts: np.ndarray, prior: np.ndarray, weight: float) -> np.ndarray:
    return ((counts + weight * prior) / (counts.sum(-1, keepdims=True) + weight)).astype(np.float32)


def fit(
    paths: Paths,
    inside: Bool[np.ndarray, "case windows"],
    codes: Int[np.ndarray, " case"],
    sizes: tuple[int, int],
    aligned: bool,
) -> Chain:
    """Counted from the windows `inside` each series, for `sizes` (classes, states).

    The context, which is none, the past or, if the data is `aligned`, the position, and how far it is trusted are
    those that best predict each move from all the others.
    """
    (classes, count), (case, place) = sizes, np.nonzero(inside[:, 1:])
    label, now, following, unused = codes[case], paths[case, place], paths[case, place + 1], np.zeros_like(case)
    visits = _counted((codes[np.nonzero(inside)[0]], paths[inside]), sizes)
    occupancy = _shares(visits, np.full(count, 1 / count), 1e-3)
    plain_counts = _counted((label, now, following), (classes, count, count))
    plain = _shares(plain_counts, occupancy[:, None], 0.1)
    plain_left_out = (plain_counts[label, now, following] - 1 + 0.1 * occupancy[label, following]) / (
        plain_counts.sum(-1)[label, now] - 0.9
    )
    contexts: dict[tuple[int, ...], tuple[np.ndarray, ...]] = {(1, 1, 1): (unused, unused, unused)}
    if aligned and 0 < classes * (paths.shape[1] - 1) <= MOST_POSITIONED_CHAINS:
        contexts[paths.shape[1] - 1, 1, 1] = place, unused, unused
    contexts[1, count, OLDEST] = unused, *(past[case, place] for past in _pasts(paths))

    def candidates(shape: tuple[int, ...]) -> list[tuple[float, np.ndarray, float]]:
        places = (label, *contexts[shape], now, following)
        counts = _counted(places, (classes, *shape, count, count))
        own, total = counts[places] - 1, counts.sum(-1)[places[:-1]] - 1
        return [(np.log((own + w * plain_left_out) / (total + w)).sum(), counts, w) for w in BACK_OFFS]

    _, counts, weight = max((each for shape in contexts for each in candidates(shape)), key=lambda each: each[0])
    return Chain(
        _shares(_counted((codes, paths[:, 0]), sizes), occupancy, 0.1),
        _shares(counts, plain[:, None, None, None], weight),
        np.asarray(transition_matrix(np.eye(count, dtype=np.float32)[paths] * inside[..., None])),
    )


def without_order(chain: Chain, paths: Paths, codes: Int[np.ndarray, " case"]) -> Chain:
    """For the ablation: each class's states as often as in `paths`, but each window on its own."""
    classes, count = chain.first.shape
    visits = _counted((np.repeat(codes, paths.shape[1]), paths.ravel()), (classes, count))
    first = _shares(visits, np.full(count, 1 / count), 1e-3)
    return chain._replace(first=first, moves=np.tile(first[:, None, None, None, None], (1, 1, 1, 1, count, 1)))


def log_likelihoods(chain: Chain, paths: Paths) -> Float[np.ndarray, "case classes"]:
    """Of each path under each class's chain."""
    moves, (before, age) = np.asarray(chain.moves), (past[:, :-1] for past in _pasts(paths))
    _, positions, befores, ages, *_ = moves.shape
    places = np.arange(paths.shape[1] - 1) % positions, before % befores, np.minimum(age, ages - 1)
    each = (np.log(own[*places, paths[:, :-1], paths[:, 1:]] + 1e-30).sum(1) for own in moves)
    return np.stack(list(each), 1) + np.log(np.asarray(chain.first)[:, paths[:, 0]].T + 1e-30)
