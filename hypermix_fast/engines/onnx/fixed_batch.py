"""A backbone on the GPU at one batch size, with buffers that are made once.

Each convolution of a session keeps cuDNN's plan for its last input shape only. So each batch size gets its
own session, and shorter batches are padded.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import cycle
from operator import call
from typing import Any, NamedTuple

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.machine import ahead
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.engines.agreement import TOLERANCE, feature_error
from hypermix_fast.engines.batching import gpu_batch_size
from hypermix_fast.engines.onnx.runtime import Graph

_SMALLER_BATCHES = (1, 16, 256)
# Up to this size, launching the kernels takes longer than running them.
_REPLAYED_BATCH = 16


class _Slot(NamedTuple):
    images: Any
    outputs: list[Any]
    binding: Any


class FixedBatch:
    """Runs a graph on batches of `shape`, under the runtime's lock, and joins the outputs in `widths`."""

    def __init__(self, graph: Graph, shape: tuple[int, ...], widths: dict[str, int], slots: int) -> None:
        """With two `slots`, which are sets of buffers, one batch is uploaded while another runs."""
        self._session, self._size, self._dim = graph.session, shape[0], sum(widths.values())
        self._slots = []
        for _ in range(slots):
            images = graph.runtime.upload(np.zeros(shape, np.uint8))
            outputs = [
                graph.runtime.upload(np.zeros((shape[0], width), np.float32)) for width in widths.values()
            ]
            binding = self._session.io_binding()
            binding.bind_ortvalue_input("images", images)
            for name, output in zip(widths, outputs, strict=True):
                binding.bind_ortvalue_output(name, output)
            self._slots.append(_Slot(images, outputs, binding))

    def warm_up(self) -> None:
        """The first run makes cuDNN's plans, or captures a CUDA graph. An upload beside it would break it."""
        self._session.run_with_iobinding(self._slots[0].binding)

    def embed(self, images: Pixels) -> Floats:
        features, starts = np.empty((len(images), self._dim), np.float32), range(0, len(images), self._size)
        uploads = (
            partial(self._upload, slot, images[start : start + self._size])
            for start, slot in zip(starts, cycle(self._slots))
        )
        overlap = len(starts) > 1 and len(self._slots) > 1
        for start, slot in zip(starts, ahead(uploads) if overlap else map(call, uploads), strict=True):
            self._session.run_with_iobinding(slot.binding)
            outputs = [output.numpy()[: len(images) - start] for output in slot.outputs]
            np.concatenate(outputs, 1, out=features[start : start + self._size])
        return features

    def _upload(self, slot: _Slot, batch: Pixels) -> _Slot:
        if missing := self._size - len(batch):
            batch = np.concatenate([batch, np.zeros((missing, *batch.shape[1:]), np.uint8)])
        slot.images.update_inplace(np.ascontiguousarray(batch))
        return slot


def batch_size_for(count: int, image_size: int) -> int:
    """The smallest of a few batch sizes that holds `count` images, or else the largest."""
    largest = gpu_batch_size(image_size)
    return min([largest, *(size for size in _SMALLER_BATCHES if size >= count)])


def open_fixed_batch(
    open_graph: Callable[..., Graph], size: int, widths: dict[str, int], first: Pixels
) -> Callable[[Pixels], Floats]:
    """An `embed` for batches of `size`. A small one replays a CUDA graph, if that is right on `first`."""
    shape = (size, *first.shape[1:])
    plain = FixedBatch(open_graph(batch=size), shape, widths, slots=2)
    plain.warm_up()
    if size > _REPLAYED_BATCH:
        return plain.embed
    with suppress(Exception):  # The provider refuses to capture a graph that has a node on the CPU.
        replayed = FixedBatch(open_graph(batch=size, capture=True), shape, widths, slots=1)
        thread = ThreadPoolExecutor(1)  # The provider keeps a capture for each thread, so one makes all runs.
        thread.submit(replayed.warm_up).result()

        def embed(images: Pixels) -> Floats:
            return thread.submit(replayed.embed, images).result()

        if feature_error(embed(first), plain.embed(first)) <= TOLERANCE:
            return embed
    return plain.embed
