"""Rounding activations and weights to 8 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Without VNNI, a CPU adds the products of two neighbouring inputs in 16 bits. An input is at most 255, so
# the sum cannot saturate while the two weights add up to no more than this.
PAIR_LIMIT = 128
_DAMPING = 0.01
_BLOCK = 64


def grid(low: float, high: float) -> tuple[np.float32, np.uint8]:
    """The step and the zero point of 256 values that cover a range and hold 0."""
    low, high = min(low, 0), max(high, 0)
    step = max((high - low) / 255, 1e-12)
    return np.float32(step), np.uint8(round(-low / step))


def round_weights(weight: NDArray[Any], covariance: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """A linear layer's weights [K, N] as int8, and a scale for each output.

    Rows are rounded in order. Each makes up for the errors of earlier ones, as far as the `covariance`
    [K, K] of the inputs lets it (GPTQ; Frantar et al., 2023).
    """
    pairs = np.pad(weight, [(0, len(weight) % 2), (0, 0)]).reshape(-1, 2, weight.shape[1])
    largest = np.maximum(np.abs(pairs).max((0, 1)), np.abs(pairs.sum(1)).max(0))
    scales = (largest / (PAIR_LIMIT - 1)).clip(1e-20).astype(np.float32)
    exact = weight / scales

    damped = covariance + (_DAMPING * covariance.diagonal().mean() + 1) * np.eye(len(weight))
    factor = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    carried = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
    rounded, errors = np.zeros((2, *weight.shape), np.float32)
    for start in range(0, len(weight), _BLOCK):
        block = slice(start, start + _BLOCK)
        for row, wanted in enumerate(exact[block] + carried[block, :start] @ errors[:start], start):
            first = rounded[row - 1] * (row % 2)
            nearest = np.rint(wanted + carried[row, start:row] @ errors[start:row])
            rounded[row] = nearest.clip(-PAIR_LIMIT - first, PAIR_LIMIT - first).clip(-127, 127)
            errors[row] = exact[row] - rounded[row]
    return rounded.astype(np.int8), scales
