"""`torch.compile` for jobs that are long enough to repay it."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from hypermix_fast.engines.agreement import TOLERANCE, feature_error
from hypermix_fast.engines.batching import LARGE_IMAGES

Run = Callable[[Tensor], Tensor]

# On an H100, compiling took 10 s and saved 15 us an image for DINOv2-S at 224 px, which is even after 650,000
# images. For ResNet-12 at 32 px it took 6 s and saved 2.4 us, which is even after 2.4 million.
_LARGE_JOB, _SMALL_JOB = 1_000_000, 3_000_000


class CompiledWhenLong:
    """Runs `run`, and compiles it for full batches once enough images have come or been announced."""

    def __init__(self, run: Run, image_size: int, batch_size: int) -> None:
        self._run, self._batch_size = run, batch_size
        self._remaining = _LARGE_JOB if image_size >= LARGE_IMAGES else _SMALL_JOB
        self._full: Run | None = None

    def expect(self, count: int) -> None:
        """Announce a job, so that a long one is compiled from its start."""
        if count >= self._remaining:
            self._remaining = 0

    def __call__(self, batch: Tensor) -> Tensor:
        self._remaining -= len(batch)
        if len(batch) < self._batch_size or self._remaining > 0:
            return self._run(batch)
        if self._full is None:
            self._full = self._compiled(batch)
        return self._full(batch)

    def _compiled(self, batch: Tensor) -> Run:
        with suppress(Exception):  # There may be no compiler. The plain path is only slower.
            compiled: Run = torch.compile(self._run, dynamic=False)
            got, wanted = (run(batch).float().cpu().numpy() for run in (compiled, self._run))
            if feature_error(got, wanted) <= TOLERANCE:
                return compiled
        return self._run
