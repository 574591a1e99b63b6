"""Adding the base correction to a trained default head, with the weight that is best on validation."""

import torch

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.models.correction import BaseCorrection
from hypermix_fast.models.heads import ResidualHead
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.training.validation import Validation

_WEIGHTS = 0.15, 0.3, 0.45, 0.6
_NOISE = 0.1  # in points. A weight must gain more than this in all, and lose less in each figure.


@torch.no_grad()
def add_correction(
    model: HyperMix,
    base: tuple[Floats, Indices],
    validation: Validation | None,
    val_features: Floats | None,
    weight: float | None,
) -> dict[str, float]:
    """`base` is the features and labels of training images. Returns the weight, and its validation figures.

    With no `weight`, validation chooses one, which may be 0.
    """
    head, (features, labels) = model.head, base
    assert isinstance(head, ResidualHead)
    known, new = (
        head.whitened(torch.from_numpy(rows).to(head.mean))
        for rows in (features, features if val_features is None else val_features)
    )
    correction = BaseCorrection.fit(known, torch.from_numpy(labels), new, 0.0)

    def use(weight: float) -> dict[str, float]:
        correction.weight.fill_(weight)
        head.correction = correction if weight else None
        return validation(model, val_features) if validation else {}

    if weight is None:
        without = use(0.0)
        gains = {each: [figure - without[name] for name, figure in use(each).items()] for each in _WEIGHTS}
        sound = {each: sum(gain) for each, gain in gains.items() if sum(gain) > _NOISE > -min(gain)}
        weight = max(sound, key=sound.__getitem__, default=0.0)
    return {"weight": weight, **use(weight)}
