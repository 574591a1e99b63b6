"""Your own detector in our evaluator: `python own_detector.py MODEL DATA`."""

import sys

import numpy as np

import hypermix_fast as hm


def nearest_neighbour(batch: hm.EpisodeBatch):
    """Minus each query's distance to its nearest support image: [E, Q], higher for more likely known."""
    support = batch.support_features  # [E, N, K, D]
    queries = batch.query_features  # [E, Q, D]
    return -np.linalg.norm(queries[:, :, None, None] - support[:, None], axis=-1).min(axis=(2, 3))


report = hm.evaluate(sys.argv[1], sys.argv[2], detector=nearest_neighbour)
print(report)
