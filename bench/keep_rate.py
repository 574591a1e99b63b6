"""How many known images the default threshold keeps: python -m bench.keep_rate MODEL DATA|digits

DATA is CIFAR-FS in any layout, and all of its classes are used. Each case draws support sets at random, and
counts how many other images of the same classes pass.
"""

import argparse

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet, open_split
from hypermix_fast.engines.embedding import embed_images
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.prediction.support import Support
from hypermix_fast.prediction.threshold import estimate_threshold

PER_CLASS, QUERIES = 30, 10
WAYS = (1, 2, 5, 10, 50)
# The classes of a support set take a row's sizes in turn.
SHOTS = ((3,), (5,), (10,), (20,), (3, 20, 5, 10), (1, 8, 2, 20, 3), (1,), (2,))


def class_features(engine: Engine, data: str) -> Floats:
    """[classes, PER_CLASS, D], from the last images of each class."""
    if data == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        sets = [ImageSet.from_arrays(digits.images / 16, digits.target)]
    else:
        sets = [open_split(data, split) for split in ("train", "val", "test")]
    last = [np.bincount(images.labels).cumsum()[:, None] - np.arange(PER_CLASS) - 1 for images in sets]
    features = [embed_images(engine, images, rows.ravel()) for images, rows in zip(sets, last, strict=True)]
    return np.concatenate(features).reshape(-1, PER_CLASS, features[0].shape[1])


def kept_share(engine: Engine, features: Floats, sizes: list[int], keep: float, seed: int) -> float:
    """One support set's share, or NaN if it can get no threshold."""
    rng = np.random.default_rng([seed, *sizes])
    classes = [rng.permutation(features[label]) for label in rng.permutation(len(features))[: len(sizes)]]
    shots = np.concatenate([images[:size] for images, size in zip(classes, sizes, strict=True)])
    support = Support(engine, shots, np.repeat(np.arange(len(sizes)), sizes))
    try:
        threshold = estimate_threshold(support, keep).value
    except InputError:
        return np.nan
    scores, _ = support.score_features(
        np.concatenate([images[-QUERIES:] for images in classes]), support.score
    )
    return float(np.mean(scores >= threshold))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--keep", type=float, default=0.9)
    args = parser.parse_args()
    engine = open_engine(args.model, image_size=args.image_size)
    features = class_features(engine, args.data)
    columns = [ways for ways in WAYS if ways <= len(features)]
    print("Percent kept: the mean ± its standard error (the standard deviation between support sets)")
    print("Shots", *(f"{ways} ways" for ways in columns), sep=" | ")
    for shots in SHOTS:
        cells = []
        for ways in columns:
            sizes = np.resize(shots, ways).tolist()
            draws = int(np.clip(2400 // sum(sizes), 10, 400))
            kept = 100 * np.array([kept_share(engine, features, sizes, args.keep, i) for i in range(draws)])
            cells.append(f"{kept.mean():.1f} ± {kept.std() / draws**0.5:.1f} ({kept.std():.0f})")
        print("/".join(map(str, shots)), *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
