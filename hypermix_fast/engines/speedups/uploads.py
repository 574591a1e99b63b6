"""Sending batches to a GPU while it works on earlier ones."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_SMALLEST_BATCH = 8


def new_stream(device: torch.device) -> Any:
    """A stream whose work overlaps with that of the current one. On a CPU it does nothing."""
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def upload_batches(images: Tensor, size: int, device: torch.device, stream: Any) -> Iterator[Tensor]:
    """Yield `images` on `device` in batches of `size`, copied on `stream`. The host does not wait for them.

    The last batch is padded with zeros to a power of two, because cuDNN plans anew for each shape.
    """
    streams, on_gpu = torch.get_device_module(device), device.type == "cuda"
    for part in images.split(size):
        rows = min(size, 1 << (max(len(part), _SMALLEST_BATCH) - 1).bit_length())
        # torch reuses pinned memory, once the copy that reads it has finished.
        staged = torch.empty((rows, *part.shape[1:]), dtype=part.dtype, device="cpu", pin_memory=on_gpu)
        staged[: len(part)], staged[len(part) :] = part, 0
        with streams.stream(stream):
            batch = staged.to(device, non_blocking=True)
        working = streams.current_stream(device)
        working.wait_stream(stream)
        if on_gpu:  # Otherwise the next upload could reuse this memory while the batch is being read.
            batch.record_stream(working)
        yield batch
