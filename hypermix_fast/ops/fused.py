"""What the ops' kernel paths share. The ops allocate their results, and launchers only write into them."""

from collections.abc import Callable
from functools import cache
from importlib import import_module

import torch
from torch import Tensor


def launcher(name: str, arguments: str) -> Callable[..., None]:
    """The function "module.function" of `hypermix_fast.kernels`, imported when it is first called.

    `arguments` is its torch schema; it returns nothing, and writes into the tensors marked with "!".
    torch.compile sees one opaque op. Eager calls skip the dispatcher, which costs more than a kernel.
    """
    module, function = name.split(".")
    resolve = cache(lambda: getattr(import_module(f"hypermix_fast.kernels.{module}"), function))

    def direct(*args: object) -> None:
        resolve()(*args)

    written = [argument.split()[-1] for argument in arguments.split(",") if "!" in argument]
    opaque = torch.library.custom_op(
        f"hypermix_fast::{module}_{function}", direct, mutates_args=written, schema=f"({arguments}) -> ()"
    )

    def call(*args: object) -> None:
        (opaque if torch.compiler.is_compiling() else resolve())(*args)

    return call


def score_buffers(like: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Buffers for (score, prediction)."""
    # torch parses `size=` twice as fast as a positional shape, and at few-shot sizes that shows.
    return like.new_empty(size=shape, dtype=torch.float32), like.new_empty(size=shape, dtype=torch.int64)
