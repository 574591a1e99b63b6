"""CIFAR-FS: the CIFAR-100 of Krizhevsky, Nair and Hinton (2009), split by Bertinetto et al. (2019)."""

import hashlib
from pathlib import Path

import numpy as np

from hypermix_fast.common.errors import HyperMixError, InputError
from hypermix_fast.common.files import atomic
from hypermix_fast.common.progress import note, track
from hypermix_fast.data.sets.cache import cache_folder
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.unpickle import check_not_web_page, load_pickle

URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
MD5 = "eb9058c3a382ffc7106e4002c42a8d85"
FILES = {"train", "test", "meta"}
SPLITS = {
    "train": """
        apple aquarium_fish bear bee bottle bowl boy bridge bus can castle caterpillar chair clock cloud
        cockroach couch cup dinosaur dolphin elephant forest girl hamster house kangaroo keyboard lawn_mower
        lion lizard lobster mountain mouse mushroom oak_tree orange orchid palm_tree pear pine_tree plate
        porcupine possum rabbit raccoon ray road seal shrew skunk skyscraper snake spider squirrel streetcar
        sunflower tank tiger train trout tulip turtle willow_tree wolf
    """,
    "val": """
        beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter sea
        shark television tractor
    """,
    "test": """
        baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail sweet_pepper
        table telephone wardrobe whale woman worm
    """,
}

_MAX_MEGABYTES = 256
_TIMEOUT_SECONDS = 60


def read_cifar100(folder: Path) -> ImageSet:
    """All 100 classes, each with its training images and then its test images."""
    meta, *parts = (load_pickle(folder / name) for name in ("meta", "train", "test"))
    try:
        images = np.concatenate([part["data"] for part in parts]).reshape(-1, 3, 32, 32)
        labels = np.concatenate([part["fine_labels"] for part in parts])
        return ImageSet.from_arrays(images, labels, meta["fine_label_names"]).by_name()
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"{folder} is not CIFAR-100 in its Python form ({error!r})") from error


def select_split(images: ImageSet, split: str) -> ImageSet:
    names = SPLITS[split].split()
    if missing := [name for name in names if name not in images.classes]:
        raise InputError(f"this copy of CIFAR-100 has no images of {', '.join(missing)}")
    return images.select(np.flatnonzero(np.isin(images.classes, names)[images.labels]))


def download() -> Path:
    """Fetch the archive into the cache, unless a good copy is there."""
    from http.client import HTTPException

    path = cache_folder("downloads") / "cifar-100-python.tar.gz"
    if path.is_file() and _md5(path) == MD5:
        return path
    note(f"Downloading {URL} to {path}", True)
    try:
        with atomic(path) as partial:
            _fetch(partial)
            check_not_web_page(partial)
            if (found := _md5(partial)) != MD5:
                raise InputError(f"its MD5 checksum is {found}, not {MD5}")
    except (OSError, HTTPException, InputError) as error:
        raise HyperMixError(
            f"cannot download {URL}: {error}. Try again, or fetch it yourself and pass its path"
        ) from error
    return path


def _fetch(path: Path) -> None:
    from urllib.request import urlopen

    with (
        urlopen(URL, timeout=_TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        track("Downloading, MiB", -(-(response.length or 0) // 2**20), bool(response.length)) as advance,
    ):
        while block := response.read(2**20):
            file.write(block)
            advance(1)
            if file.tell() > _MAX_MEGABYTES * 2**20:
                raise InputError(f"it is past the limit of {_MAX_MEGABYTES} MiB")


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
