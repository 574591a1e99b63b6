"""Objects that are made at their first use, and that belong to one process."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")


class Sessions:
    """Threads share what it holds. A pickled copy starts empty, and so does a forked one.

    A fork copies a session without its threads. The child must neither run it nor close it, so the parent's
    entries stay here untouched.
    """

    def __init__(self) -> None:
        self._by_process: dict[int, tuple[threading.RLock, dict[Hashable, Any]]] = {}

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        lock, made = self._by_process.setdefault(os.getpid(), (threading.RLock(), {}))
        with lock:
            if key not in made:
                made[key] = make()
            value: Value = made[key]
            return value

    def __reduce__(self) -> tuple[Any, ...]:
        return Sessions, ()
