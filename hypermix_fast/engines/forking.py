"""Running torch in a forked process."""

import os

import torch

_IMPORTED_IN = os.getpid()


def survive_fork() -> None:
    """In a forked process, use one thread, as a DataLoader's workers do.

    OpenMP's threads are not copied by a fork, and torch would wait for them for ever.
    """
    if os.getpid() != _IMPORTED_IN:
        torch.set_num_threads(1)
