"""Cosine prototypes in a space that is fitted to one support set.

The space shrinks the directions in which photos of one class differ, such as pose and lighting. It is plain
numpy, and an exported classifier computes the same formula. The constants were chosen on validation classes
of products, birds and objects.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices

SCALE = 50.0  # A score is SCALE * (1 + cosine): far above unadapted scores, so no threshold suits both.
RIVALS, RIVAL_WEIGHT = 4, 0.25  # An image that is near the next classes too is less surely known.
MARGIN = 0.2  # A negative lowers the score once its cosine comes this near to the best class's.

_BETWEEN = 0.25  # This share of a class's offset from the other classes is treated as noise too.
_RIDGE = 0.5  # added to the scatter of the noise, in units of one photo's variance
_TRAINED_RIDGE = 2.0  # A trained head has whitened its vectors already.
_DOUBT = 4  # The early features get half of their weight when there are this many more photos than classes.
_FEW_ROWS = 64
TINY = 1e-8


@dataclass(frozen=True, eq=False)
class Adaptation:
    """The arrays that define an adapted score. An input row is `widths` parts side by side, d values in all.

    Args:
        widths: The size of the head's query vector, and then that of the early features if there are any.
        centre: [d], subtracted once each part has unit length.
        scale: [d], which multiplies the result.
        basis: [r, d]. The whitening matrix is the identity minus `basis.T @ basis`.
        prototypes: [N, d], the direction of each class's whitened mean.
        negatives: [m, d], the direction of each whitened negative. m may be 0.
        bias: [N], added to each class's cosine. It is zero unless a trained head gives one.
    """

    widths: tuple[int, ...]
    centre: Floats
    scale: Floats
    basis: Floats
    prototypes: Floats
    negatives: Floats
    bias: Floats

    @staticmethod
    def fit(
        rows: Floats, labels: Indices, widths: Sequence[int], negatives: Floats, bias: Floats | None = None
    ) -> "Adaptation":
        """Fit rows [n, d] whose labels use every class number. Negatives [m, d] do not shape the space.

        `bias` is given for a trained head.
        """
        parts = _unit_parts(rows, widths)
        centre, scale = _balance(parts, labels)
        joined = (np.hstack(parts) - centre) * scale
        means = _class_means(joined, labels)
        basis = _whitening_basis(joined, means, labels, _RIDGE if bias is None else _TRAINED_RIDGE)
        bias = np.zeros_like(means[:, 0]) if bias is None else bias
        fitted = Adaptation(tuple(widths), centre, scale, basis, _direction(means, basis), negatives, bias)
        return replace(fitted, negatives=fitted.directions(negatives))

    def directions(self, rows: Floats) -> Floats:
        """Rows [q, d] -> unit vectors [q, d] in the adapted space."""
        return _direction((np.hstack(_unit_parts(rows, self.widths)) - self.centre) * self.scale, self.basis)

    def answer(
        self, rows: Floats, shifts: Floats | float = 0.0, *, are_negatives: bool = False
    ) -> tuple[Floats, Floats]:
        """Rows [q, d] -> (scores [q], logits [q, N]). A negative is scored without itself.

        `shifts` [q] are a base correction's, and are added to the best cosine.
        """
        directions = self.directions(rows)
        cosines, against = (
            _times(directions, self.prototypes.T) + self.bias,
            _times(directions, self.negatives.T),
        )
        if are_negatives:
            against[np.arange(len(rows)), against.argmax(1)] = -np.inf
        top = largest(cosines, 1 + RIVALS)
        rivals = top[:, 1:].sum(1) / max(1, top.shape[1] - 1)
        doubt = np.maximum(against.max(1, initial=-np.inf) - top[:, 0] + MARGIN, 0)
        return SCALE * (1 + top[:, 0] + shifts - RIVAL_WEIGHT * rivals - doubt), SCALE * cosines


def largest(values: Floats, count: int) -> Floats:
    """Up to `count` of the largest values in each row, the largest first."""
    count = min(count, values.shape[1])
    return np.sort(np.partition(values, -count, axis=1)[:, -count:], axis=1)[:, ::-1]


def unit(rows: Floats) -> Floats:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), TINY))


def _unit_parts(rows: Floats, widths: Sequence[int]) -> list[Floats]:
    return [unit(part) for part in np.split(rows, np.cumsum(widths)[:-1], axis=1)]


def _direction(joined: Floats, basis: Floats) -> Floats:
    return unit(joined - _times(_times(joined, basis.T), basis))


def _times(rows: Floats, matrix: Floats) -> Floats:
    """A batch of queries avoids BLAS, whose threads keep spinning while the backbone needs the cores."""
    return np.asarray(np.einsum("ij,jk->ik", rows, matrix) if len(rows) <= _FEW_ROWS else rows @ matrix)


def _class_means(rows: Floats, labels: Indices) -> Floats:
    sizes = np.bincount(labels)
    sums = np.add.reduceat(rows[np.argsort(labels, kind="stable")], np.cumsum(sizes) - sizes)
    return np.asarray(sums / sizes[:, None].astype(rows.dtype))


def _balance(parts: list[Floats], labels: Indices) -> tuple[Floats, Floats]:
    """The centre and scale [d] that weight the early features by how well they tell these classes apart."""
    main, *extras = parts
    centres, scales = [np.zeros_like(main[0])], [1.0]
    for part in extras:
        (main_noise, main_share), (noise, share) = _spread(main, labels), _spread(part, labels)
        spare = len(labels) - labels.max() - 1
        weight = share and spare / (spare + _DOUBT) * share / max(main_share, share)
        centres.append(part.mean(0))
        scales.append(weight * np.sqrt(main_noise / noise))
    return np.concatenate(centres), np.repeat(scales, [part.shape[1] for part in parts]).astype(np.float32)


def _spread(rows: Floats, labels: Indices) -> tuple[float, float]:
    """The variance within classes, and the share of all variance that the class explains."""
    count, ways = len(rows), int(labels.max()) + 1
    if ways in (1, count):
        return 1.0, 0.0
    means = _class_means(rows, labels)[labels]
    within = float(np.square(rows - means).sum()) / (count - ways) + TINY
    among = float(np.square(means - rows.mean(0)).sum()) / (ways - 1)
    between = max(among - within, 0.0) * ways / count
    return within, between / (between + within)


def _whitening_basis(rows: Floats, means: Floats, labels: Indices, ridge: float) -> Floats:
    """B such that I - B.T @ B is (I + scatter / ridge) ** -0.5, from the smaller of the two Gram matrices."""
    noise = rows - means[labels] + _BETWEEN * (means[labels] - rows.mean(0))
    freedom = max(len(rows) - len(means) + _BETWEEN**2 * (len(means) - 1), TINY)
    noise /= float(np.sqrt(ridge * np.square(noise).sum() / freedom + TINY))
    wide = len(rows) < rows.shape[1]
    values, vectors = np.linalg.eigh(noise @ noise.T if wide else noise.T @ noise)
    values = values.clip(0)
    axes, root = vectors.T @ noise if wide else (vectors * np.sqrt(values)).T, np.sqrt(1 + values)
    # This is sqrt((1 - 1 / root) / values), in a form that does not divide by zero.
    return np.asarray(axes / np.sqrt(root * (1 + root))[:, None])
