"""The script that a careful user would write, with timm in fp32. Arguments: NAME SIZE SUPPORT QUERIES"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader

from bench.baselines.photos import Photos
from bench.photos.scripts.nearest_mean import label

_BATCH = 8


def main(name: str, size: str, *folders: str) -> None:
    model = timm.create_model(name, pretrained=True, num_classes=0, img_size=int(size)).eval()
    mean, std = (255 * torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))

    @torch.inference_mode()
    def embed(paths: list[Path]) -> np.ndarray:
        loader = DataLoader(Photos(paths, int(size), draft=True), _BATCH, num_workers=1)
        return torch.cat([model((images - mean) / std) for images in loader]).numpy()

    label(embed, *folders)


if __name__ == "__main__":
    main(*sys.argv[1:])
