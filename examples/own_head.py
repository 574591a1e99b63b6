"""Train, save and evaluate a head of your own: `python own_head.py BACKBONE DATA OUT`."""

import sys

from torch import nn
from torch.nn.functional import normalize, pad

import hypermix_fast as hm


class ProjectionHead(hm.Head):
    """Cosine prototypes, after a learned linear map that starts as the identity."""

    default_score = "top_logit"
    unit_weights = True  # Scale each class's mean code to unit length.
    averages_codes = True  # The class weights are plain means, so the fused kernels may compute them.

    def __init__(self, widths):
        super().__init__(widths)
        self.projection = nn.Linear(self.dim, self.dim, bias=False)
        nn.init.eye_(self.projection.weight)

    def forward(self, features):
        unit = normalize(self.projection(features), dim=-1)
        # A support image's code is its weights and then a bias. A query's vector meets those weights.
        return pad(unit, (0, 1)), 10 * unit


backbone, data, out = sys.argv[1:]
trained = hm.train(data, backbone, out, head=ProjectionHead, steps=40, learning_rate=1e-3)
model = hm.load(out, head=ProjectionHead)  # The folder holds weights, never code.
report = hm.evaluate(model, data)
print(report)
