"""The processes of one run: a single one, or those that torchrun started."""

import itertools
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch import distributed as dist

from hypermix_fast.models.devices import DeviceName, pick_device, using

_GROUP_NUMBERS = itertools.count()


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader writes and prints."""
        return self.rank == 0

    def mean(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values / self.size

    def highest(self, value: int) -> int:
        if self.size == 1:
            return value
        shared = torch.tensor(value, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, 0)

    def wait(self) -> None:
        self.highest(0)


@contextmanager
def join_world(device_name: DeviceName) -> Iterator[World]:
    """Use the caller's process group, or make one for this run if torchrun started it."""
    device = pick_device(device_name)
    if device.type == "cuda" and device_name in ("auto", "cuda") and "LOCAL_RANK" in os.environ:
        device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
    ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    with using(device):
        if ours:
            from torch._C._distributed_c10d import PrefixStore
            from torch.distributed.rendezvous import rendezvous

            # torchrun's store outlives a group, and the next would read the old addresses and hang.
            store, rank, size = next(rendezvous("env://"))
            prefix = f"hypermix-fast/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_GROUP_NUMBERS)}"
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=PrefixStore(prefix, store), rank=rank, world_size=size)
        try:
            joined = dist.is_available() and dist.is_initialized()
            yield World(device, dist.get_rank(), dist.get_world_size()) if joined else World(device)
        finally:
            if ours:
                dist.destroy_process_group()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch for a while, and then give the caller's random state back."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Hold Ctrl-C and SIGTERM in the yielded list, and deliver the first on the way out.

    Only the main thread can catch signals. In others the list stays empty.
    """
    caught: list[int] = []
    main = threading.current_thread() is threading.main_thread()
    numbers = [
        n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) not in (signal.SIG_IGN, None)
    ]
    before = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers if main}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])
