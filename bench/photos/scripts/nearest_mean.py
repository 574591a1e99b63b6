"""What the two baseline scripts share. Their last arguments are two folders of class folders."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np


def label(embed: Callable[[list[Path]], np.ndarray], support: str, queries: str) -> None:
    """Print each query's nearest class mean by cosine, as JSON Lines."""
    examples, paths = (sorted(Path(folder).glob("*/*")) for folder in (support, queries))
    features = embed(examples + paths)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    classes, labels = np.unique([path.parent.name for path in examples], return_inverse=True)
    means = np.eye(len(classes))[labels].T @ features[: len(examples)]
    cosines = features[len(examples) :] @ means.T / np.linalg.norm(means, axis=1)
    for path, row in zip(paths, cosines, strict=True):
        print(json.dumps({"path": str(path), "best": classes[row.argmax()], "score": row.max()}))
