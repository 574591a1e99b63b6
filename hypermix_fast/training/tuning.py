"""Two choices for a trained default head: how much of its hypernetwork to keep, and its base correction.

A hypernetwork that is trained to the end fits the base classes too closely, and a share of its output often
does better on new ones. It also does part of the correction's work, so the two are chosen together.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product

import torch

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.models.correction import BaseCorrection
from hypermix_fast.models.heads import ResidualHead
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.training.validation import Validation

STRENGTHS = 0.0, 0.25, 0.5, 0.75, 1.0
WEIGHTS = 0.0, 0.15, 0.3, 0.45, 0.6
_NOISE = 0.1  # in points. A choice must gain more than this in all, and lose less in each figure.


@torch.no_grad()
def tune(
    model: HyperMix,
    base: tuple[Floats, Indices],
    validation: Validation | None,
    val_features: Floats | None,
    strengths: Sequence[float],
    weights: Sequence[float],
) -> dict[str, float]:
    """Give the head the pair that gains most over the first of each. Returns it, with its validation figures.

    `base` is the features and labels of training images.
    """
    head, (features, labels) = model.head, base
    assert isinstance(head, ResidualHead)
    known, new = (
        head.whitened(torch.from_numpy(rows).to(head.mean))
        for rows in (features, features if val_features is None else val_features)
    )
    last_layer = {parameter: parameter.clone() for parameter in head.hypernetwork[-1].parameters()}

    @cache
    def fitted(strength: float) -> BaseCorrection:
        """Nearness is measured after the hypernetwork, so that it counts only what that has left."""
        return BaseCorrection.fit(head.changed(known)[0], torch.from_numpy(labels), head.changed(new)[0])

    def use(strength: float, weight: float) -> dict[str, float]:
        for parameter, trained in last_layer.items():
            parameter.copy_(strength * trained)
        head.correction = fitted(strength) if weight else None
        if head.correction:
            head.correction.weight.fill_(weight)
        return validation(model, val_features) if validation else {}

    first, *others = product(strengths, weights)
    plain = use(*first)
    gains = {pair: [figure - plain[name] for name, figure in use(*pair).items()] for pair in others}
    sound = {pair: sum(gain) for pair, gain in gains.items() if sum(gain) > _NOISE > -min(gain)}
    # A correction must also beat the best head without one by more than noise.
    strength, weight = max(sound, key=lambda pair: sound[pair] - _NOISE * bool(pair[1]), default=first)
    return {"strength": strength, "base_correction": weight, **use(strength, weight)}
