"""How many known images the default threshold keeps: python -m bench.keep_rate MODEL DATA|digits

DATA is labelled images in any layout. If it has splits, the test split is used. Each case draws support sets
at random, and counts how many other images of the same classes reach the threshold.
"""

import argparse

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet, open_split
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.prediction.examples import Examples, embed_examples
from hypermix_fast.prediction.state import Lesson, State

PER_CLASS, QUERIES = 30, 10
WAYS = (1, 2, 5, 10, 50)
# The classes of a support set take a row's sizes in turn.
SHOTS = ((3,), (5,), (20,), (1, 8, 2, 20, 3), (1,), (2,))


def open_images(data: str) -> ImageSet:
    """The last `PER_CLASS` images of each class that has that many."""
    if data == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = ImageSet.from_arrays(digits.images / 16, digits.target)
    else:
        images = open_split(data)
    sizes = np.bincount(images.labels)
    return images.select((sizes.cumsum()[sizes >= PER_CLASS, None] - np.arange(PER_CLASS) - 1).ravel())


def kept_share(engine: Engine, pool: Examples, sizes: list[int], keep: float, seed: int) -> float:
    """One support set's share, or NaN if it is refused a threshold."""
    rng = np.random.default_rng([seed, *sizes])
    rows = rng.permutation(np.arange(len(pool.labels)).reshape(-1, PER_CLASS))[: len(sizes)]
    rows = rng.permuted(rows, axis=1)
    shots = rows[np.arange(PER_CLASS) < np.array(sizes)[:, None]]
    try:
        examples = pool.without(np.setdiff1d(np.arange(len(pool.labels)), shots))
        state = State.fit(engine, Lesson(examples, None, keep, None), None)
    except InputError:
        return np.nan
    scores, _ = state.support.answer(pool.features[rows[:, -QUERIES:].ravel()])
    return float(np.mean(scores >= state.threshold.value))


def describe(shares: np.ndarray) -> str:
    kept, refused = 100 * shares[~np.isnan(shares)], np.isnan(shares).mean()
    if not len(kept):
        return "refused"
    text = f"{kept.mean():.1f} ± {kept.std() / len(kept) ** 0.5:.1f} ({kept.std():.0f})"
    return f"{text}, {refused:.0%} refused" if refused else text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--keep", type=float, default=0.9)
    args = parser.parse_args()
    engine = open_engine(args.model, image_size=args.image_size)
    pool = embed_examples(engine, open_images(args.data), progress=False)
    columns = [ways for ways in WAYS if ways <= len(pool.classes)]
    print("Percent kept: the mean ± its standard error (the standard deviation between support sets)")
    print("Shots", *(f"{ways} ways" for ways in columns), sep=" | ")
    for shots in SHOTS:
        cells = []
        for ways in columns:
            sizes = np.resize(shots, ways).tolist()
            seeds = range(int(np.clip(1200 // sum(sizes), 10, 100)))
            cells.append(describe(np.array([kept_share(engine, pool, sizes, args.keep, i) for i in seeds])))
        print("/".join(map(str, shots)), *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
