"""The paper's model in plain torch modules, with the weights of one of ours."""

import copy

import torch
from torch import nn
from torch.nn.functional import avg_pool2d, leaky_relu

from bench.baselines.ops import aggregate_codes, class_logits


class Block(nn.Module):
    def __init__(self, inputs, outputs, pools):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.conv3, self.bn3 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))
        self.pools = pools

    def forward(self, x):
        y = leaky_relu(self.bn1(self.conv1(x)), 0.1, inplace=True)
        y = leaky_relu(self.bn2(self.conv2(y)), 0.1, inplace=True)
        y = self.bn3(self.conv3(y))
        y += self.downsample(x)
        y = leaky_relu(y, 0.1, inplace=True)
        return avg_pool2d(y, 2) if self.pools else y


class ResNet12(nn.Module):
    def __init__(self, ours):
        super().__init__()
        widths = [3, *ours.widths]
        self.blocks = nn.Sequential(*(Block(widths[i], widths[i + 1], i < 3) for i in range(4)))
        self.load_state_dict(ours.state_dict())
        self.to(next(ours.parameters()).device)

    def forward(self, x):
        return self.blocks(x).mean((2, 3))


class HyperNetwork(nn.Module):
    """A frozen backbone, and the MLP that writes a classifier."""

    def __init__(self, ours):
        super().__init__()
        self.network = ResNet12(ours.backbone.network).eval().requires_grad_(False)
        self.mlp = copy.deepcopy(ours.head.hypernetwork)

    def forward(self, images, labels):
        """images [E, S + Q, 3, H, W], support labels [E, S, N] -> logits [E, Q, N]."""
        features = self.network(images.flatten(0, 1)).float().unflatten(0, images.shape[:2])
        support, queries = features[:, : labels.shape[1]], features[:, labels.shape[1] :]
        with torch.autocast(images.device.type, enabled=False):
            return class_logits(queries, aggregate_codes(self.mlp(support), labels))
