"""A meta-test on features with easyfsl's sampler and cosine prototypes, and scikit-learn's AUROC."""

import random
from unittest import mock

import torch
from easyfsl.datasets import FeaturesDataset
from easyfsl.methods import SimpleShot
from easyfsl.samplers import TaskSampler
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, Sampler

UNKNOWN = 10


class EasyFsl:
    def __init__(self, features, labels):
        self.features, self.labels = torch.from_numpy(features), labels.tolist()
        self.dataset = FeaturesDataset(self.labels, self.features, [str(c) for c in sorted(set(self.labels))])
        self.model = SimpleShot(feature_normalization=2).eval()

    def loader(self, episodes):
        # easyfsl 1.5 passes an argument that torch's Sampler no longer takes.
        with mock.patch.object(Sampler, "__init__", lambda self, data_source=None: None):
            sampler = TaskSampler(self.dataset, n_way=5, n_shot=5, n_query=2, n_tasks=episodes)
        return DataLoader(self.dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)

    def evaluate(self, loader):
        return [self.episode(*task, self.features[self.outside(classes)]) for *task, classes in loader]

    def outside(self, classes):
        chosen = set()
        while len(chosen) < UNKNOWN:
            if self.labels[index := random.randrange(len(self.labels))] not in classes:
                chosen.add(index)
        return list(chosen)

    @torch.no_grad()
    def episode(self, support, support_labels, known, known_labels, unknown):
        """(accuracy, AUROC)"""
        self.model.process_support_set(support, support_labels)
        scores, best = self.model(torch.cat([known, unknown])).max(1)
        accuracy = (best[: len(known)] == known_labels).float().mean().item()
        return accuracy, roc_auc_score([1] * len(known) + [0] * len(unknown), scores.numpy())
