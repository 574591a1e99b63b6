"""The figures that need every query's answer, so that they are computed only on request."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.data.episodes import Episodes, Indices
from hypermix_fast.evaluation.acceptance import Acceptance
from hypermix_fast.evaluation.metrics import aupr, oscr
from hypermix_fast.evaluation.queries import Queries
from hypermix_fast.evaluation.scoring import Metrics


def detailed(metrics: Metrics, names: NDArray[Any], labels: Indices, classes: NDArray[Any]) -> dict[str, Any]:
    """The fields of a `Report` with details. Row i of the episodes is `names[i]`, of `classes[labels[i]]`."""
    blocks, scores, best = zip(*metrics.answers, strict=True)
    episodes = Episodes(*map(np.concatenate, zip(*(block.parts() for block in blocks), strict=True)))
    score, rows, count = np.concatenate(scores), episodes.queries, len(episodes.targets)
    # A class's support may be noisy, so its known queries say which class it is.
    predicted = np.take_along_axis(labels[episodes.known[:, :, 0]], np.concatenate(best), 1)
    truth, mixed_with = labels[rows], np.full(rows.shape, None)
    mixed_with[:, count : count + episodes.partner.shape[1]] = names[episodes.partner]
    is_known = np.broadcast_to(np.arange(rows.shape[1]) < count, rows.shape)

    pairs, counts = np.unique((truth * len(classes) + predicted)[:, :count], return_counts=True)
    pair_names = zip(*(classes[part].tolist() for part in np.divmod(pairs, len(classes))), strict=True)
    fields: dict[str, Any] = {
        "queries": Queries(names[rows], classes[truth], is_known, classes[predicted], score, mixed_with),
        "confusions": dict(zip(pair_names, counts.tolist(), strict=True)),
    }
    known, unknown = np.split(score.astype(np.float64), [count], axis=1)
    if unknown.size:
        acceptance = Acceptance(len(score), narrow=False, tpr=0.95)
        acceptance.add(known, unknown)
        result = acceptance.result()
        assert result
        fields["fpr95"] = result[1]
        fields["per_episode"] = metrics.per_episode | {
            "aupr": aupr(known, unknown),
            "aupr_out": aupr(-unknown, -known),
            "oscr": oscr(known, unknown, (truth == predicted)[:, :count]),
            "fpr95": result[0],
        }
    return fields
