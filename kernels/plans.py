"""Each launcher's work is done once for each layout of its arguments, and then only the pointers change.

A launcher is a generator of `Launch`es. It is called on meta tensors with the real ones' shapes, strides and
dtypes, so it may take views and allocate scratch buffers, but not read values. The first run goes through
Triton's dispatch, which compiles. Later runs skip that, as it takes longer than most of our kernels.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, wraps
from typing import Any

import torch
import triton
from torch import Tensor, UntypedStorage

from hypermix_fast.kernels.launch import Batch, Launch

MAX_PLANS = 1024
_ALIGNMENT = 16  # bytes; Triton compiles another kernel for a pointer that is not a multiple of this


def planned(launcher: Callable[..., Iterable[Launch]]) -> Callable[..., None]:
    """Turn a launcher into a function that runs its kernels. Its first argument must be a tensor."""

    @wraps(launcher)
    def run(*args: Any) -> None:
        tensors, pointers, layout = [], [], []
        for arg in args:
            if isinstance(arg, Tensor):
                pointer = arg.data_ptr()
                tensors.append(arg)
                pointers.append(pointer)
                layout.append((arg.shape, arg.stride(), arg.dtype, pointer % _ALIGNMENT))
            else:
                layout.append(arg)
        steps, scratch = plan(launcher, args[0].device, *layout)
        for size, dtype in scratch:
            tensors.append(args[0].new_empty(size, dtype=dtype))
            pointers.append(tensors[-1].data_ptr())
        for step in steps:
            step.start(tensors, pointers)

    return run


# A kernel argument that points into a tensor: its place among the kernel's arguments, the tensor's place
# among the launcher's tensors and scratch buffers, the offset in bytes, and any other fields of its `Batch`.
# It is a plain tuple, which unpacks faster than a named one.
_Slot = tuple[int, int, int, tuple[Any, ...] | None]


class _Step:
    """One launch of a plan. It holds no real tensor."""

    def __init__(self, launch: Launch, slots: list[_Slot], device: torch.device) -> None:
        self.launch, self.slots, self.device = launch, slots, device
        self.start = self._dispatch

    def _dispatch(self, tensors: Sequence[Tensor], pointers: Sequence[int]) -> None:
        kernel, programs, template, settings = self.launch
        args = list(template)
        for place, source, _, rest in self.slots:
            view, real = _tensor_of(args[place]), tensors[source]
            data = real.as_strided(view.shape, view.stride(), real.storage_offset() + view.storage_offset())
            args[place] = data if rest is None else Batch(data, *rest)
        with torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            compiled = kernel[(programs,)](*args, **settings)
            if compiled is not None:  # the interpreter compiles nothing
                self.start = self._bind(compiled)

    def _bind(self, compiled: Any) -> Callable[..., None]:
        """The call that ends Triton's `JITFunction.run`, with all but the pointers and stream filled in."""
        kernel, programs, given, settings = self.launch
        template = [*given, *(settings[name] for name in kernel.arg_names[len(given) :])]
        slots, run, driver = self.slots, compiled.run, triton.runtime.driver.active
        current_device, current_stream = driver.get_current_device, driver.get_current_stream
        device = current_device()

        def start(tensors: Sequence[Tensor], pointers: Sequence[int]) -> None:
            if current_device() != device:
                with torch.cuda.device(device):
                    return start(tensors, pointers)
            args = template.copy()
            for place, source, offset, rest in slots:
                pointer = pointers[source] + offset
                args[place] = pointer if rest is None else (pointer, *rest)
            stream = current_stream(device)
            # The three Nones are for the hooks of Triton's own profiler.
            run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *args)

        return start


@lru_cache(maxsize=MAX_PLANS)
def plan(
    launcher: Callable[..., Iterable[Launch]], device: torch.device, *layout: Any
) -> tuple[list[_Step], list[tuple[int, torch.dtype]]]:
    """A launcher's steps, and the size and dtype of each of its scratch buffers."""
    args = [
        torch.empty_strided(part[0], part[1], dtype=part[2], device="meta") if type(part) is tuple else part
        for part in layout
    ]
    sources: list[UntypedStorage] = [arg.untyped_storage() for arg in args if isinstance(arg, Tensor)]
    steps, scratch = [], []
    for launch in launcher(*args):
        slots: list[_Slot] = []
        for place, arg in enumerate(launch.args):
            if isinstance(arg, Tensor | Batch):
                view = _tensor_of(arg)
                storage = view.untyped_storage()
                if storage not in sources:
                    sources.append(storage)
                    scratch.append((storage.nbytes() // view.itemsize, view.dtype))
                rest = arg[1:] if isinstance(arg, Batch) else None
                slots.append(
                    (place, sources.index(storage), int(view.storage_offset()) * view.itemsize, rest)
                )
        if launch.programs:
            steps.append(_Step(launch, slots, device))
    return steps, scratch


def _tensor_of(arg: Any) -> Tensor:
    tensor: Tensor = arg.data if isinstance(arg, Batch) else arg
    return tensor
