"""The cores that this process may use, and work that runs ahead on them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Result = TypeVar("Result")


def count_cores() -> int:
    """The cores that this process may run on, which can be fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ahead(jobs: Iterable[Callable[[], Result]], threads: int = 1) -> Iterator[Result]:
    """Yield each job's result in order, while `threads` other threads work on the next ones."""
    from concurrent.futures import Future, ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as workers:
        running: deque[Future[Result]] = deque()
        for job in jobs:
            running.append(workers.submit(job))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
