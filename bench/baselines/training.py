"""The paper's two training steps in eager torch. Each loop is a generator, and `next` takes a step.

The usual loops are fp32 behind a DataLoader. The tuned ones keep the data on the device, augment in
batches, and use bf16, channels-last and a fused optimiser.
"""

import copy

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import DataLoader, RandomSampler

from bench.baselines.network import HyperNetwork, ResNet12
from bench.baselines.ops import augment_images
from bench.baselines.pillow import SHOTS, WAYS, EpisodePools, draw_mixes, hypermixed, pool_labels
from hypermix_fast.ops import draw_augmentation

_GPU_WORKERS = 8


class Pretraining(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.network = ResNet12(ours.network)
        self.classifier, self.rotation = copy.deepcopy(ours.classifier), copy.deepcopy(ours.rotation)

    def forward(self, images, labels):
        turned = torch.cat([images.rot90(turns, (2, 3)) for turns in range(4)])
        if images.is_contiguous(memory_format=torch.channels_last):
            turned = turned.contiguous(memory_format=torch.channels_last)
        logits = self.classifier(self.network(turned))
        turns = torch.eye(4, device=images.device).repeat_interleave(len(images), 0)
        rotation = binary_cross_entropy_with_logits(self.rotation(logits), turns)
        return cross_entropy(logits, labels.repeat(4)) + rotation

    def optimizer(self, **options):
        return torch.optim.SGD(self.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True, **options)

    def usual(self, dataset, batch_size, device):
        sampler, optimizer = RandomSampler(dataset, num_samples=10**7), self.optimizer()
        for images, labels in _loader(dataset, device, batch_size=batch_size, sampler=sampler):
            yield _update(optimizer, self(*_uploaded(device, images, labels)))

    def tuned(self, feed, batch_size, device):
        optimizer = self.to(memory_format=torch.channels_last).optimizer(fused=True)
        while True:
            index = torch.randint(len(feed.pixels), (batch_size,), device=device)
            images = feed.augment(index)
            with torch.autocast(device.type, torch.bfloat16, device.type == "cuda"):
                loss = self(images, feed.labels[index])
            yield _update(optimizer, loss)


class MetaTraining(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.model, self.labels = HyperNetwork(ours), pool_labels(ours.backbone.mean.device)

    def forward(self, pools, partners, lam):
        labels, support = hypermixed(self.labels.expand(len(pools), -1, -1), partners, lam), 2 * WAYS * SHOTS
        logits = self.model(hypermixed(pools, partners, lam), labels[:, :support])
        return cross_entropy(logits.flatten(0, 1), labels[:, support:].flatten(0, 1))

    def optimizer(self, **options):
        return torch.optim.SGD(self.model.mlp.parameters(), 1e-3, 0.9, **options)

    def usual(self, dataset, episodes, device):
        optimizer = self.optimizer()
        for images, _ in _loader(dataset, device, batch_sampler=EpisodePools(dataset.labels, episodes)):
            batch = _uploaded(device, images.unflatten(0, (episodes, -1)), *draw_mixes(episodes))
            losses = [self(*(part[episode, None] for part in batch)) for episode in range(episodes)]
            yield _update(optimizer, sum(losses) / episodes)

    def tuned(self, feed, episodes, device):
        optimizer = self.to(memory_format=torch.channels_last).optimizer(fused=True)
        for pools in EpisodePools(feed.labels.tolist(), episodes):
            index, *mixes = _uploaded(device, torch.tensor(pools), *draw_mixes(episodes))
            images = feed.augment(index).unflatten(0, (episodes, -1))
            with torch.autocast(device.type, torch.bfloat16, device.type == "cuda"):
                loss = self(images, *mixes)
            yield _update(optimizer, loss)


class DeviceFeed:
    """The whole data set on the backbone's device."""

    def __init__(self, pixels, labels, backbone):
        self.mean, self.std = backbone.mean, backbone.std
        self.pixels, self.labels = (torch.from_numpy(part).to(self.mean.device) for part in (pixels, labels))

    def augment(self, index):
        (params,) = _uploaded(index.device, draw_augmentation(len(index), 4, 0.4))
        return augment_images(self.pixels, index, params, self.mean, self.std)


def _loader(dataset, device, **options):
    """On the CPU, workers would only take cores from the network."""
    on_gpu = device.type == "cuda"
    return DataLoader(dataset, num_workers=_GPU_WORKERS * on_gpu, pin_memory=on_gpu, **options)


def _uploaded(device, *tensors):
    if device.type != "cuda":
        return tensors
    return [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]


def _update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()
