"""Meta-training for the paper's rows, of which a run has dozens."""

import torch
from torch import Tensor

from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.meta import MetaObjective
from hypermix_fast.training.objective import Batch
from hypermix_fast.training.settings import TrainSettings


class PaperObjective(MetaObjective):
    """`MetaObjective` with a chosen number of validations, and with the head in bf16 where that is faster.

    On cached features the head is nearly all of a CPU's work. Its weights and the loss stay in float32.
    """

    def __init__(self, model: HyperMix, data: BaseData, settings: TrainSettings, validations: int) -> None:
        super().__init__(model, data, settings)
        self.validations = validations
        self.bf16 = data.precision == "bf16" and self.device.type == "cpu" and settings.mix_space == "feature"

    def forward(self, batch: Batch, phase: int) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, self.bf16):
            return super().forward(batch, phase)
