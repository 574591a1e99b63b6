"""Finding classes that differ only by a flip or a rotation, such as left and right arrows, or 6 and 9.

Flipping images, or averaging in their mirror image's features, would make such classes the same.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from hypermix_fast.data import ImageSet, Resize
from hypermix_fast.training.holdout import spread_rows

MIRROR, ROTATION = "mirror", "rotation"

_IMAGES, _FEWEST, _MOST = 2048, 8, 64  # to look at: in all, and the bounds for each class
_CONFIRMATION = 4
_SIDE, _CELLS, _DIRECTIONS = 32, 4, 8
_CHUNK = 256
# A transform merges two classes if it divides their squared distance by _SHRINK, and leaves less than
# _OVERLAP. In these units, a class has a variance of about 5.
_SHRINK, _OVERLAP = 6, 0.15
# Among photos, some tall class always looks like a rotated wide one. A few such pairs do not hurt training.
_ROTATED_SHARE = 0.18


def merging_transforms(sets: Iterable[ImageSet | None], resize: Resize) -> list[str]:
    """Which of MIRROR and ROTATION turns some class into another, judged from a sample of each class."""
    given = [images for images in sets if images]
    per_class = min(_MOST, max(_FEWEST, _IMAGES // sum(len(images.classes) for images in given)))
    if not _search(given, resize, per_class):
        return []
    # Among many small samples some pair matches by accident, so a larger sample decides.
    return _search(given, resize, _CONFIRMATION * per_class)


def _search(given: list[ImageSet], resize: Resize, per_class: int) -> list[str]:
    classes: list[Tensor] = []
    for images in given:
        rows = spread_rows(images, per_class)
        chunks = (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))
        maps = torch.cat([_describe(torch.from_numpy(images.load(chunk, resize))) for chunk in chunks])
        classes += maps.split(torch.from_numpy(images.labels[rows]).bincount().tolist())
    classes = [maps for maps in classes if len(maps) >= 4]
    if len(classes) < 2:
        return []
    layout, overall = _Distances(classes, _layout), _Distances(classes, _layout_and_colour)
    # The more pairs there are, the further above noise a distance must be.
    apart: Tensor = layout(lambda maps: maps) - (2 + 2 * math.log(len(classes))) * layout.noise

    def merged(move: Callable[[Tensor], Tensor]) -> Tensor:
        """Whether each class is in a pair that the move makes the same."""
        left = overall(move) - overall.noise
        pairs: Tensor = (_SHRINK * left.maximum(layout(move)) < apart) & (left < _OVERLAP + overall.noise)
        return pairs.any(0) | pairs.any(1)

    rotated = merged(_rotated) | merged(lambda maps: _rotated(_rotated(maps)))
    found = {MIRROR: merged(_mirrored).any(), ROTATION: rotated.float().mean() > _ROTATED_SHARE}
    return [name for name, merges in found.items() if merges]


class _Distances:
    """Squared distances between class means, in units that give each of the `parts` the same variance.

    The bias of a small sample is removed, and `noise` is the standard deviation of what it leaves.
    """

    def __init__(self, classes: list[Tensor], parts: Callable[[Tensor], list[Tensor]]) -> None:
        self.parts, self.means = parts, torch.stack([maps.mean(0) for maps in classes])
        residuals = [maps - mean for maps, mean in zip(classes, self.means, strict=True)]
        self.scales = [p.square().sum(1).mean().sqrt().clamp_min(1e-2) for p in parts(torch.cat(residuals))]
        bias, noise = torch.stack([_uncertainty(self._vectors(each)) for each in residuals]).T
        self.bias, self.noise = bias + bias[:, None], noise + noise[:, None]

    def __call__(self, move: Callable[[Tensor], Tensor]) -> Tensor:
        """[classes, classes]: from each moved class to each class as it is."""
        squares = torch.cdist(self._vectors(move(self.means)), self._vectors(self.means)).square()
        return torch.clamp_min(squares - self.bias, 0)

    def _vectors(self, maps: Tensor) -> Tensor:
        return torch.cat([part / scale for part, scale in zip(self.parts(maps), self.scales, strict=True)], 1)


def _describe(pixels: Tensor) -> Tensor:
    """Images [n, S, S, 3] -> [n, 11, 4, 4]: in each cell, edges in 8 directions, then the colour."""
    x = pixels.permute(0, 3, 1, 2).float() / 255
    x = adaptive_avg_pool2d(x, max(_CELLS, min(_SIDE, x.shape[-1])))
    down, across = torch.gradient(x.mean(1, keepdim=True), dim=(2, 3))
    angles = torch.arange(_DIRECTIONS)[:, None, None] * (2 * math.pi / _DIRECTIONS)
    # An edge counts for the directions within 45 degrees of its own.
    edges = (across * angles.cos() + down * angles.sin() - math.sqrt(0.5) * across.hypot(down)).relu()
    edges = adaptive_avg_pool2d(edges, _CELLS)
    edges = edges / edges.mean((1, 2, 3), keepdim=True).clamp_min(1e-6)
    return torch.cat([edges, adaptive_avg_pool2d(x, _CELLS)], 1)


def _mirrored(maps: Tensor) -> Tensor:
    """The description of the mirror image."""
    return _redirected(maps.flip(3), _DIRECTIONS // 2 - torch.arange(_DIRECTIONS))


def _rotated(maps: Tensor) -> Tensor:
    """The description of the image rotated by 90 degrees."""
    return _redirected(maps.rot90(1, (2, 3)), torch.arange(_DIRECTIONS) + _DIRECTIONS // 4)


def _redirected(maps: Tensor, sources: Tensor) -> Tensor:
    return torch.cat([maps[:, sources % _DIRECTIONS], maps[:, _DIRECTIONS:]], 1)


def _layout(maps: Tensor) -> list[Tensor]:
    """What a flip or a rotation changes. The mean of the edges does not depend on where an object is."""
    edges, colours = maps[:, :_DIRECTIONS], maps[:, _DIRECTIONS:]
    return [edges.flatten(1), edges.mean((2, 3)), (colours - colours.mean((2, 3), keepdim=True)).flatten(1)]


def _layout_and_colour(maps: Tensor) -> list[Tensor]:
    colours = maps[:, _DIRECTIONS:]
    return [*_layout(maps), colours.mean((2, 3)), colours[..., 1:-1, 1:-1].mean((2, 3))]


def _uncertainty(residuals: Tensor) -> Tensor:
    """What sampling adds to a squared distance from this class's mean, and the standard deviation of that."""
    count, gram = len(residuals), residuals @ residuals.T
    between = (gram.square().sum() - gram.diagonal().square().sum()) / (count * (count - 1))
    return torch.stack([gram.trace() / (count - 1), (2 * between).sqrt().clamp_min(1e-2)]) / count
