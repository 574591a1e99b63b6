"""Whether a trained head beats no training, when both are adapted to the support set as `predict` does."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.evaluation.metrics import auroc
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.prediction.adaptation import Adaptation

_EPISODES, _WAYS, _QUERIES, _UNKNOWN = 150, 5, 10, 50
_TOLERANCE = 0.25  # in points. One figure may fall by this much if the other rises by more.

Pool = tuple[Indices, Indices]  # rows of the features, and their classes
Episode = tuple[Indices, Indices, Indices, Indices, Indices]  # support, labels, queries, labels, unknown


def gain_over_no_training(
    model: HyperMix, start: HyperMix, measured: dict[str, Any], n_shot: int
) -> dict[str, float]:
    """The points of accuracy and AUROC by which the trained `model` is ahead of the `start`.

    `measured` is from `validation.measure_features`. The episodes are of validation classes and, if images
    were kept aside, as many again of training classes, since a model is often used on those.
    """
    parts = [(measured["features"], measured["labels"])]
    parts += [measured[name] for name in ("trained", "held_out") if name in measured]
    features = np.concatenate([part for part, _ in parts])
    rows = np.split(np.arange(len(features)), np.cumsum([len(labels) for _, labels in parts])[:-1])
    val, *own = [(part, labels) for part, (_, labels) in zip(rows, parts, strict=True)]
    episodes = [*_episodes(val, val, val, n_shot), *(_episodes(own[0], own[1], val, n_shot) if own else ())]
    vectors, plain = _vectors(model, features), _vectors(start, features)
    gains = np.mean([_figures(vectors, each) - _figures(plain, each) for each in episodes], 0)
    return dict(zip(("accuracy", "auroc"), (100 * gains).tolist(), strict=True))


@torch.no_grad()
def _vectors(model: HyperMix, features: Floats) -> Floats:
    """What `predict` adapts. A head that joins fewer stages reads the last of the features."""
    own = torch.from_numpy(features[:, -model.head.dim :]).to(model.backbone.mean)
    return model.head.eval().queries(own).cpu().numpy()


def is_better(gain: dict[str, float]) -> bool:
    return sum(gain.values()) > 0 and min(gain.values()) > -_TOLERANCE


def _episodes(shown: Pool, asked: Pool, others: Pool, n_shot: int) -> Iterator[Episode]:
    """The support comes from `shown`, known queries from `asked`, and unknown ones from `others`."""
    rng, classes, one_pool = np.random.default_rng(0), np.unique(asked[1]), shown is others
    for _ in range(_EPISODES):
        chosen = rng.permutation(classes)[: min(_WAYS, len(classes) - one_pool)]
        support = [rng.permutation(shown[0][shown[1] == label])[:n_shot] for label in chosen]
        left = [
            np.setdiff1d(asked[0][asked[1] == label], used)
            for label, used in zip(chosen, support, strict=True)
        ]
        queries = [rng.permutation(rows)[:_QUERIES] for rows in left]
        outside = others[0][~np.isin(others[1], chosen)] if one_pool else others[0]
        yield *_labelled(support), *_labelled(queries), rng.permutation(outside)[:_UNKNOWN]


def _labelled(classes: list[Indices]) -> Pool:
    return np.concatenate(classes), np.arange(len(classes)).repeat([len(rows) for rows in classes])


def _figures(vectors: Floats, episode: Episode) -> Floats:
    support, labels, queries, answers, unknown = episode
    adaptation = Adaptation.fit(vectors[support], labels, [vectors.shape[1]], vectors[:0])
    scores, logits = adaptation.answer(vectors[queries])
    return np.array(
        [np.mean(logits.argmax(1) == answers), auroc(scores, adaptation.answer(vectors[unknown])[0])]
    )
