"""The field's input pipeline: torchvision's transforms on Pillow images, one at a time."""

import random

import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.transforms import functional

WAYS, SHOTS, QUERIES, OUTLIERS = 5, 5, 2, 10


class Augmented(Dataset):
    """Images that are already decoded, as CIFAR's data sets hold them."""

    def __init__(self, pixels, labels, normalisation):
        self.images, self.labels = [Image.fromarray(image) for image in pixels], labels.tolist()
        self.finish = transforms.Compose([transforms.ToTensor(), transforms.Normalize(**normalisation)])
        crop = transforms.RandomCrop(pixels.shape[1], padding=4)
        jitter = transforms.ColorJitter(0.4, 0.4, 0.4)
        self.transform = transforms.Compose([crop, jitter, transforms.RandomHorizontalFlip(), self.finish])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), self.labels[index]

    def replayed(self, index, params):
        """The same transforms with chosen parameters, to check values."""
        down, right, flip, _, brightness, contrast, saturation = params
        image = self.images[index]
        image = functional.crop(functional.pad(image, 4), 4 + int(down), 4 + int(right), *image.size)
        image = functional.adjust_contrast(functional.adjust_brightness(image, brightness), contrast)
        image = functional.adjust_saturation(image, saturation)
        return self.finish(functional.hflip(image) if flip else image)


class EpisodePools:
    """A batch sampler of whole episodes: each one's support, queries and outliers."""

    def __init__(self, labels, episodes):
        self.episodes, self.members = episodes, {}
        for index, label in enumerate(labels):
            self.members.setdefault(label, []).append(index)

    def __iter__(self):
        while True:
            yield [index for _ in range(self.episodes) for index in self.pool()]

    def pool(self):
        classes = random.sample(list(self.members), len(self.members))
        inside = [random.sample(self.members[label], SHOTS + QUERIES) for label in classes[:WAYS]]
        outliers = [
            random.choice(self.members[label]) for label in random.choices(classes[WAYS:], k=OUTLIERS)
        ]
        support = [index for own in inside for index in own[:SHOTS]]
        return support + [index for own in inside for index in own[SHOTS:]] + outliers


def pool_labels(device):
    one_hot = torch.eye(WAYS)
    parts = one_hot.repeat_interleave(SHOTS, 0), one_hot.repeat_interleave(QUERIES, 0)
    return torch.cat([*parts, torch.full((OUTLIERS, WAYS), 1 / WAYS)]).to(device)


def draw_mixes(episodes):
    """ParamMix's partners and lambdas [E, 25], then OOE-Mix's [E, 10], side by side."""
    support, queries = WAYS * SHOTS, WAYS * QUERIES
    partners = torch.randint(support, (episodes, support)), torch.randint(OUTLIERS, (episodes, queries))
    lams = [
        torch.distributions.Beta(*beta).sample(part.shape)
        for beta, part in zip([(2.0, 5.0), (20.0, 20.0)], partners, strict=True)
    ]
    return torch.cat([partners[0], partners[1] + support + queries], 1), torch.cat(lams, 1)


def hypermixed(pool, partners, lam):
    """pool [E, 45, ...] -> [E, 70, ...]: the support set, its mixes, the queries and theirs."""
    own, lam = pool[:, : lam.shape[1]], lam.view(*lam.shape, *[1] * (pool.ndim - 2))
    mixes = lam * own + (1 - lam) * pool[torch.arange(len(pool), device=pool.device)[:, None], partners]
    support = WAYS * SHOTS
    return torch.cat([own[:, :support], mixes[:, :support], own[:, support:], mixes[:, support:]], 1)


def mixes_of(batch):
    """What `draw_mixes` would have drawn, to get one of our batches."""
    support, queries = WAYS * SHOTS, WAYS * QUERIES
    plans = (batch[key].split([support, support, queries, queries], 1) for key in ("second", "lam"))
    return [torch.cat(parts[1::2], 1) for parts in plans]
