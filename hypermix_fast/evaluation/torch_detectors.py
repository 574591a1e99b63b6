"""The parts of ODIN and DM that reach into the backbone."""

import numpy as np
import torch
from torch import Tensor

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.engines.torch_engine import TorchEngine
from hypermix_fast.evaluation.embedded import EpisodeBatch
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.ops import class_logits, score_logits


class StageEngine(TorchEngine):
    """An engine whose features hold every stage's spatial mean. The head reads only the last stages."""

    def __init__(self, engine: Engine) -> None:
        assert isinstance(engine, TorchEngine)
        super().__init__(
            engine.head,
            engine.backbone,
            engine.device,
            score=engine.default_score,
            precision=engine.asked_precision,
        )
        assert self.backbone
        self.history = engine.history
        self.stage_widths = self.backbone.stage_widths(None)

    def _features(self, backbone: Backbone, images: Tensor) -> Tensor:
        return torch.cat(backbone.stage_means(backbone.normalize(images)), -1)

    def encode(self, features: Floats) -> tuple[Tensor, Tensor]:
        return super().encode(features[:, -self.head.dim :])


@torch.inference_mode(False)
@torch.no_grad()
def odin_scores(batch: EpisodeBatch, temperature: float, epsilon: float) -> Floats:
    """The log-odds of each perturbed query's top class. `epsilon` is in pixels of range 0..1."""
    engine = batch.embedded.engine
    if not isinstance(engine, TorchEngine) or engine.backbone is None:
        raise InputError("ODIN needs the gradient of the backbone: use the saved model")
    backbone, head = engine.backbone, engine.head
    step = (255 * epsilon / backbone.std)[:, None, None]
    rows, episodes = batch.queries.ravel(), np.arange(len(batch.queries)).repeat(batch.queries.shape[1])

    def log_odds(x: Tensor, weights: Tensor) -> Tensor:
        logits = class_logits(head.queries(backbone.features(x))[:, None], weights)
        return score_logits(logits[:, 0] / temperature, "log_odds")[0]

    scores = []
    codes = batch.embedded.table[0][engine.tensor(batch.support).flatten(1)]
    classifiers = head.weights(codes, engine.hard_labels(*batch.support.shape))
    for start in range(0, len(rows), engine.batch_size):
        part = slice(start, start + engine.batch_size)
        x = backbone.normalize(engine.tensor(batch.embedded.pixels(rows[part]))).requires_grad_()
        weights = classifiers[engine.tensor(episodes[part])]
        # The log-odds rise with the log-probability, and their gradient survives a saturated softmax.
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(log_odds(x, weights).sum(), x)
        scores.append(log_odds(x + step * gradient.sign(), weights))
    return torch.cat(scores).view(batch.queries.shape).cpu().numpy()
