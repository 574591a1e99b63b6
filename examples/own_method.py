"""Your own few-shot method in our evaluator: `python own_method.py MODEL DATA`."""

import sys

import numpy as np

import hypermix_fast as hm


def ridge_regression(support, labels, queries):
    """One episode: support features [S, D], their labels [S] and query features [Q, D] -> logits [Q, N]."""
    support, queries = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (support, queries))
    targets = np.eye(labels.max() + 1)[labels]
    return queries @ support.T @ np.linalg.solve(support @ support.T + 0.1 * np.eye(len(support)), targets)


report = hm.evaluate(sys.argv[1], sys.argv[2], method=ridge_regression, detector="top_logit")
print(report)
