"""Pretrained backbones, accuracy against time: python -m bench.backbone_choice DATA NAME@PX...

Untrained cosine prototypes on the validation classes. The time is one thread's CPU time in the backbone.
"""

import argparse
import time

import numpy as np
import torch

import hypermix_fast as hm
from hypermix_fast.engines.engine import open_engine

PER_CLASS, EPISODES = 20, 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("backbones", nargs="+", metavar="NAME@PX")
    args = parser.parse_args()
    torch.set_num_threads(1)
    images = hm.open_split(args.data, "val")
    rows = np.flatnonzero(np.arange(len(images)) - np.searchsorted(images.labels, images.labels) < PER_CLASS)
    print("Backbone | Size | Accuracy | AUROC | ms a picture")
    for backbone in args.backbones:
        name, size = backbone.split("@")
        try:
            engine = open_engine(f"timm:{name}", device="cpu", image_size=int(size))
        except hm.InputError as error:
            print(error, flush=True)
            continue
        pixels = images.load(rows, engine.image_size)
        engine.embed(pixels[:8])
        start = time.process_time()
        features = engine.embed(pixels)
        each = 1000 * (time.process_time() - start) / len(rows)
        report = hm.evaluate_features(features, images.labels[rows], episodes=EPISODES, device="cpu")
        print(name, size, report.accuracy, report.auroc, f"{each:.1f}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
