"""A HyperMix model and our sampler in easyfsl's `evaluate`: `python with_easyfsl.py MODEL SPECS.json`."""

import sys

import torch
from easyfsl.datasets import EasySet
from easyfsl.methods import FewShotClassifier
from easyfsl.utils import evaluate
from torch.utils.data import DataLoader, default_collate

import hypermix_fast as hm

model, n_way, n_shot, n_query = hm.load(sys.argv[1]), 5, 5, 2


class EasyHyperMix(FewShotClassifier):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def process_support_set(self, support_images, support_labels):
        self.support = support_images[None], support_labels[None]

    def forward(self, query_images):
        return self.model(*self.support, query_images[None])[0]


def collate(items):
    """Our sampler lists an episode's support images class by class, then its queries."""
    images, labels = default_collate(items)
    support, queries = images.split([n_way * n_shot, n_way * n_query])
    ways = torch.arange(n_way)
    classes = labels[: n_way * n_shot : n_shot].tolist()
    return support, ways.repeat_interleave(n_shot), queries, ways.repeat_interleave(n_query), classes


# The model normalises for itself, so it takes uint8 pixels.
dataset = EasySet(
    sys.argv[2], transform=lambda image: torch.tensor(hm.read_image(image, model.backbone.image_size))
)
sampler = hm.EpisodeSampler(
    dataset.get_labels(), n_way=n_way, n_shot=n_shot, n_query=n_query, n_unknown=0, episodes=20
)
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)
accuracy = 100 * evaluate(EasyHyperMix(model), loader, device="cpu", use_tqdm=False)
print(f"accuracy {accuracy:.1f}")
