"""Whether two images are the same picture, by hashes that survive re-encoding and resizing.

A picture is reduced to a short pattern: its coarse cosine transform. Each bit of its hash is a
random projection of that pattern, counted in steps, modulo 2 (universal quantization). Close patterns share
most bits. Beyond about one step, half of the bits differ whatever the distance. So a hash holds no likeness
of its picture, and pictures that are merely similar do not crowd the search.

Saved models hold these hashes, so the constants that make them must never change.
"""

import base64
import hashlib
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.images.pixels import Pixels

Hashes = NDArray[np.uint8]  # [n, views, 32]. The first view is the picture as it is.
Rows = NDArray[np.int64]

_BYTES = 32
_STEP = 0.6
_FREQUENCIES, _COLOUR_FREQUENCIES = 12, 3
_COLOUR_WEIGHT = 0.2
_BRIGHTNESS_WEIGHT, _HUE_WEIGHT, _DARK = 0.005, 5.0, 60.0
_FLOOR = 6.0  # in grey levels. Without it, scaling to unit length would magnify the noise of a blank picture.
_TO_LUMA_AND_COLOUR = np.array([[0.299, 0.701, -0.299], [0.587, -0.587, -0.587], [0.114, -0.114, 0.886]])

# 52 of 256 bits differ at a distance of about 0.15. Re-encoding a photo moves its pattern by under 0.1, and
# different digits or steel surfaces are rarely within 0.2. The shots of a burst never line up exactly.
_COPY_BITS, _BURST_BITS = 52, 60
# The camera's movement between the shots of a burst, as shares of the side.
_SHIFTS, _ZOOMS = (0.0, -0.015, 0.015, -0.03, 0.03), (1.0, 1.025, 1.05)
_UNRELATED_BITS, _SAMPLED_PAIRS = 112, 512  # Unrelated pictures differ in 128 bits, give or take 8.
_SEARCHES = 64
_CHUNK_VALUES = 2**18


def hash_pictures(pixels: Pixels, *, bursts: bool = False) -> Hashes:
    """Hash square images [n, S, S, 3]. `bursts` adds shifted and zoomed views, so that bursts match."""
    down, across = (matrices if bursts else matrices[:1] for matrices in _views())
    views = len(down)
    hashes = np.empty((len(pixels), views, _BYTES), np.uint8)
    directions, offsets = _projection()
    step = max(1, _CHUNK_VALUES // (3 * pixels.shape[1] ** 2 + 8 * _BYTES * views))
    for start in range(0, len(pixels), step):
        spectra = down @ _spectra(pixels[start : start + step])[:, None] @ across.mT
        steps = _patterns(spectra) @ directions + offsets
        hashes[start : start + step] = np.packbits(np.floor(steps).astype(np.int16) & 1, axis=-1)
    return hashes


def group_copies(hashes: Hashes, labels: Rows | None = None) -> Rows:
    """For each row, the first row that shows the same picture. A chain of close shots is one group.

    Pass the rows' classes as `labels` where they are known: see `_tolerance`.
    """
    groups = np.arange(len(hashes))
    for rows, matches in _matches(hashes, hashes[:, 0], _tolerance(hashes, labels), groups):
        while (apart := groups[rows] != groups[matches]).any():
            first, second = groups[rows[apart]], groups[matches[apart]]
            groups[np.maximum(first, second)] = np.minimum(first, second)
            while (groups != groups[groups]).any():
                groups[:] = groups[groups]
    return groups


def find_among(hashes: Hashes, others: Hashes, labels: Rows | None = None) -> NDArray[np.bool_]:
    """Whether each picture of `hashes`, whose classes are `labels`, is among `others`."""
    found = np.zeros(len(hashes), bool)
    for rows, _ in _matches(hashes, others[:, 0], _tolerance(hashes, labels)):
        found[rows] = True
    return found


def has_fixed_camera(hashes: Hashes, labels: Rows) -> bool:
    """Whether even different classes look so alike that a match is no proof of a copy."""
    return _tolerance(hashes[:, :1], labels) < 0.75 * _COPY_BITS


def hashes_to_text(hashes: Hashes) -> str:
    """The plain views as one string, sorted and without repeats."""
    plain = np.ascontiguousarray(hashes[:, 0]).view(f"V{_BYTES}")
    return base64.b64encode(np.unique(plain).tobytes()).decode()


def hashes_from_text(text: str) -> Hashes:
    return np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, 1, _BYTES)


def _tolerance(hashes: Hashes, labels: Rows | None) -> float:
    """The most bits in which two hashes of one picture may differ.

    Under a fixed camera even pictures of different classes are close, so the tolerance shrinks with the
    distance of their nearer pairs, down to equal hashes alone.
    """
    most = _COPY_BITS if hashes.shape[1] == 1 else _BURST_BITS
    if labels is None or not len(labels):
        return most
    first, second = np.random.default_rng(0).integers(len(labels), size=(2, _SAMPLED_PAIRS))
    bits = np.bitwise_count(hashes[first, 0] ^ hashes[second, 0]).sum(1)[labels[first] != labels[second]]
    share = float(np.quantile(bits, 0.15)) / _UNRELATED_BITS if len(bits) else 1.0
    return most * min(share, 1.0) ** 3


def _matches(
    hashes: Hashes, targets: NDArray[np.uint8], most: float, groups: Rows | None = None
) -> Iterator[tuple[Rows, Rows]]:
    """Yield (rows of `hashes`, rows of `targets` [m, 32]) that match. Pairs within `groups` may be left out.

    Each search files the targets under a few of their bits, and compares a view with the one target that has
    the same bits there. So the cost is linear, and a close pair meets in at least one search.
    """
    if not len(hashes) or not len(targets):
        return
    probes = np.ascontiguousarray(hashes).reshape(-1, _BYTES)
    targets = np.ascontiguousarray(targets)
    # Equal hashes are matched directly, as the searches can miss a pair in a crowd of very similar pictures.
    both = np.concatenate([targets, hashes[:, 0]]).view(f"V{_BYTES}").ravel()
    _, first, inverse = np.unique(both, return_index=True, return_inverse=True)
    equal = first[inverse[len(targets) :]]
    yield np.flatnonzero(equal < len(targets)), equal[equal < len(targets)]
    bits = int(np.clip(len(targets).bit_length() + 1, 8, 24))
    probe_bytes, target_bytes = (np.ascontiguousarray(part.T) for part in (probes, targets))
    for search in range(_SEARCHES):
        places = (search + np.arange(3) * (1 + 4 * (search // _BYTES))) % _BYTES
        table = np.full(1 << bits, -1, np.int32)
        # The last target to be filed under a key wins it, so the order alternates.
        order = slice(None, None, 1 if search % 2 else -1)
        table[_keys(target_bytes, places, bits)[order]] = np.arange(len(targets))[order]
        candidates = table[_keys(probe_bytes, places, bits)]
        views = np.flatnonzero(candidates >= 0)
        if groups is not None:
            views = views[groups[views // hashes.shape[1]] != groups[candidates[views]]]
        matches = candidates[views].astype(np.int64)
        differing = probes.take(views, 0).view(np.uint64) ^ targets.take(matches, 0).view(np.uint64)
        close = sum(np.bitwise_count(differing).T.astype(np.int16)) <= most
        yield views[close] // hashes.shape[1], matches[close]


def _keys(columns: NDArray[np.uint8], places: Rows, bits: int) -> NDArray[np.int32]:
    low, middle, high = columns[places].astype(np.int32)
    keys: NDArray[np.int32] = (low | middle << 8 | high << 16) & ((1 << bits) - 1)
    return keys


def _spectra(pixels: Pixels) -> Floats:
    """[n, S, S, 3] -> the cosine transforms [n, 3, F, F] of luma and two colour differences."""
    count, size = pixels.shape[:2]
    down, across = _transforms(size)
    spectra = down @ pixels.reshape(count, size, -1).astype(np.float32) @ across
    return spectra.reshape(count, _FREQUENCIES, 3, _FREQUENCIES).swapaxes(1, 2)


def _patterns(spectra: Floats) -> Floats:
    """[..., 3, F, F] -> the detail at unit length, so that exposure matters little, and the mean colour."""
    # Finer detail counts for more, because smooth lighting is alike in many different pictures.
    frequency = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES), np.float32))
    luma = (spectra[..., 0, :, :] * np.sqrt(frequency / 4))[..., (frequency > 0) & (frequency < _FREQUENCIES)]
    colour = _COLOUR_WEIGHT * spectra[..., 1:, (frequency > 0) & (frequency < _COLOUR_FREQUENCIES)]
    detail = np.concatenate([luma, colour.reshape(*luma.shape[:-1], -1)], -1)
    contrast = np.sqrt(np.square(detail).sum(-1, keepdims=True) + _FLOOR**2)
    level, tint = spectra[..., :1, 0, 0], spectra[..., 1:, 0, 0]
    # The plainer a picture is, the more its brightness is what tells it from others.
    brightness = _BRIGHTNESS_WEIGHT * level * (1 + 4 * (_FLOOR / contrast) ** 4)
    return np.concatenate([detail / contrast, brightness, _HUE_WEIGHT * tint / (level + _DARK)], -1)


def _cosines(positions: Floats) -> Floats:
    """The basis [F, len(positions)] at positions in 0..1."""
    frequencies = np.arange(_FREQUENCIES)[:, None]
    return np.asarray(np.cos(np.pi * frequencies * positions) * np.where(frequencies, np.sqrt(2), 1))


def _centres(size: int) -> Floats:
    return (np.arange(size) + 0.5) / size


@lru_cache(8)
def _transforms(size: int) -> tuple[Floats, Floats]:
    """The matrices that transform an image's columns [F, S], and its rows with their colours [3S, 3F]."""
    down = _cosines(_centres(size)) / size
    down[size:] = 0  # A tiny image has no finer detail.
    across = np.einsum("fx,ck->xckf", down, _TO_LUMA_AND_COLOUR).reshape(3 * size, -1)
    return down.astype(np.float32), across.astype(np.float32)


@cache
def _views() -> tuple[Floats, Floats]:
    """Matrices [views, 1, F, F] that shift and zoom a cosine transform, down and across."""
    centres = _centres(64)
    # The edges count for less, because a small shift changes them most.
    window = np.sqrt(np.sin(np.pi * centres))
    window /= window.sum()
    basis = _cosines(centres)
    basis[1:] -= basis[1:] @ window[:, None]

    def moved(shift: float, zoom: float) -> Floats:
        return np.asarray(basis * window @ _cosines((centres - 0.5) / zoom + 0.5 + shift).T)

    views = [[moved(y, zoom), moved(x, zoom)] for zoom, y, x in product(_ZOOMS, _SHIFTS, _SHIFTS)]
    down, across = np.array(views, np.float32).swapaxes(0, 1)[:, :, None]
    return down, across


@cache
def _projection() -> tuple[Floats, Floats]:
    """Random directions in units of a step, and offsets. numpy's generators may change; SHAKE cannot."""
    width = _patterns(np.zeros((3, _FREQUENCIES, _FREQUENCIES), np.float32)).size
    noise = hashlib.shake_128(b"hypermix-fast").digest((width + 1) * 8 * _BYTES)
    uniform = (np.frombuffer(noise, np.uint8).astype(np.float32).reshape(width + 1, -1) - 127.5) / 128
    return uniform[1:] * np.float32(np.sqrt(3) / _STEP), uniform[0]
