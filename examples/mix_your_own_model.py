"""ParamMix and OOE-Mix added to a ProtoNet of your own: `python mix_your_own_model.py DATA`."""

import sys

import numpy as np
import torch
from torch import nn

import hypermix_fast as hm

torch.manual_seed(0)
data, size = sys.argv[1], 16
network = nn.Sequential(
    *(nn.Conv2d(3, 16, 3, 2, 1), nn.GroupNorm(4, 16), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
)
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)

base = hm.open_split(data, "train")
images = torch.from_numpy(base.load_all(size)).permute(0, 3, 1, 2) / 255
sampler = hm.EpisodeSampler(base.labels, n_way=5, n_shot=2, n_query=2, n_unknown=10)
labels = torch.eye(5).repeat_interleave(2, 0).expand(2, -1, -1)
rng = np.random.default_rng(0)


def embed(x):
    return network(x.flatten(0, 1)).unflatten(0, x.shape[:2])


for _ in range(60):
    episodes = sampler.sample(2, rng)
    support, queries = images[episodes.support].flatten(1, 2), images[episodes.known].flatten(1, 2)

    support, soft_labels = hm.param_mix(support, labels)
    queries, targets = hm.ooe_mix(queries, labels, images[episodes.unknown])

    prototypes = hm.aggregate_codes(embed(support), soft_labels)
    logits = -torch.cdist(embed(queries), prototypes).square()
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

backbone = hm.Backbone(network, size, mean=(0, 0, 0), std=(1, 1, 1))
accuracy = hm.evaluate(backbone, data, head="protonet").accuracy.mean
print(f"accuracy {accuracy:.1f}")
