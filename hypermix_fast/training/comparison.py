"""Whether a trained head beats no training, when both are adapted to the support set as `predict` does."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.engines.torch_engine import TorchEngine
from hypermix_fast.evaluation.metrics import auroc
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.prediction.support import AdaptedSupport
from hypermix_fast.training.validation import engine_for

Gain = dict[str, float]  # in points of accuracy and of AUROC

_NEW_EPISODES, _OWN_EPISODES = 150, 12
_WAYS, _OWN_WAYS, _OWN_SHOTS, _QUERIES, _UNKNOWN = 5, 30, 20, 10, 100
# Own classes are tested against only a few unknown classes, so a small gain there may be noise.
_NEEDED = {"new classes": 0.0, "own classes": 1.0}
_TOLERANCE = 0.25  # One figure may fall by this much if the other rises by more.


class _Episode(NamedTuple):
    """Features, with one array for each class in `support` and `queries`."""

    support: list[Floats]
    queries: list[Floats]
    unknown: Floats


def gains(model: HyperMix, start: HyperMix, measured: dict[str, Any], n_shot: int) -> dict[str, Gain]:
    """How far the trained `model` is ahead of the `start`, in the two ways that it may be used.

    On "new classes", the support set is a few images of validation classes. On "own classes", it is the data
    that was given to `train`, from which the start can learn much of what training did. That needs images
    that were kept aside. `measured` is from `validation.measure_features`, with early features.
    """
    rng, val = np.random.default_rng(0), _by_class(measured["features"], measured["labels"])
    uses = {"new classes": _new_classes(list(val.values()), n_shot, rng)}
    if "held_out" in measured:
        trained, held_out = _by_class(*measured["trained"]), _by_class(*measured["held_out"])
        own = [(trained[label], queries) for label, queries in held_out.items()]
        uses["own classes"] = _own_classes(own, list(val.values()), rng)
    return {use: _gain(engine_for(model), engine_for(start), episodes) for use, episodes in uses.items()}


def objection(found: dict[str, Gain], for_new_classes: bool = False) -> str | None:
    """Why the trained head should not be kept, or None if it should."""
    if not for_new_classes and "own classes" not in found:
        return "the classes are too small to keep images aside and check that training helps on them"
    judged = {
        use: gain.values() for use, gain in found.items() if use == "new classes" or not for_new_classes
    }
    if all(sum(gain) > _NEEDED[use] and min(gain) > -_TOLERANCE for use, gain in judged.items()):
        return None
    changes = [f"{gain['accuracy']:+.1f} and {gain['auroc']:+.1f} on {use}" for use, gain in found.items()]
    return f"training changed accuracy and AUROC by {', and by '.join(changes)}"


def _by_class(features: Floats, labels: Any) -> dict[int, Floats]:
    return {int(label): features[labels == label] for label in np.unique(labels)}


def _new_classes(val: list[Floats], n_shot: int, rng: np.random.Generator) -> Iterator[_Episode]:
    ways = min(_WAYS, len(val) - 1)
    for _ in range(_NEW_EPISODES):
        known, unknown = _draw(val, ways, rng)
        yield _Episode(
            [rows[:n_shot] for rows in known], [rows[n_shot:][:_QUERIES] for rows in known], unknown
        )


def _own_classes(
    own: list[tuple[Floats, Floats]], val: list[Floats], rng: np.random.Generator
) -> Iterator[_Episode]:
    """The training classes and half of the validation classes are known. The rest stand for unknowns."""
    for _ in range(_OWN_EPISODES):
        known, unknown = _draw(val, min(_WAYS, len(val) // 2), rng)
        pairs = [own[index] for index in rng.permutation(len(own))[:_OWN_WAYS]]
        pairs += [(rows[2:][:_OWN_SHOTS], rows[:2]) for rows in known]
        yield _Episode([support for support, _ in pairs], [queries for _, queries in pairs], unknown)


def _draw(classes: list[Floats], count: int, rng: np.random.Generator) -> tuple[list[Floats], Floats]:
    """`count` classes with their rows shuffled, and some rows of the other classes."""
    order = rng.permutation(len(classes))
    others = np.concatenate([classes[index] for index in order[count:][:_UNKNOWN]])
    picked = rng.permutation(len(others))[:_UNKNOWN]
    return [rng.permutation(classes[index]) for index in order[:count]], others[picked]


def _gain(trained: TorchEngine, start: TorchEngine, episodes: Iterable[_Episode]) -> Gain:
    skipped = trained.dim - start.dim  # A head that joins fewer stages reads the last of them.
    changes = [_figures(trained, each, 0) - _figures(start, each, skipped) for each in episodes]
    return dict(zip(("accuracy", "auroc"), (100 * np.mean(changes, 0)).tolist(), strict=True))


def _figures(engine: TorchEngine, episode: _Episode, skipped: int) -> Floats:
    support, queries = (np.concatenate(part)[:, skipped:] for part in episode[:2])
    labels, answers = (np.arange(len(part)).repeat([len(rows) for rows in part]) for part in episode[:2])
    fitted = AdaptedSupport(engine, support, labels)
    scores, logits = fitted.answer(queries)
    unknown_scores = fitted.answer(episode.unknown[:, skipped:])[0]
    return np.array([np.mean(logits.argmax(1) == answers), auroc(scores, unknown_scores)])
