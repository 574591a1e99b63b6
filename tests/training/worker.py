"""Small runs for the tests to stop, kill and share: `python -m tests.training.worker JOB OUT [FAULT]`."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

import hypermix_fast as hm
from hypermix_fast.training.image_objective import ImageObjective
from hypermix_fast.training.meta import MetaObjective
from tests import tiny

ROOT = Path(__file__).parents[2]
EPISODES = {"n_way": 3, "n_shot": 2, "n_query": 2, "episodes_per_step": 2, "steps": 8}
JOBS = {
    "pretrain": (
        hm.pretrain,
        tiny.backbone,
        {"epochs": 1, "batch_size": 30, "turned_share": 0.5, "validations": 4},
    ),
    "dropout": (
        hm.pretrain,
        lambda: tiny.seeded(tiny.Conv2),
        {"preset": "paper", "epochs": 1, "batch_size": 30},
    ),
    "linear": (
        hm.pretrain,
        lambda: tiny.seeded(lambda: torch.nn.Conv2d(3, 8, 3)),
        {"preset": "paper", "epochs": 1},
    ),
    "student": (
        hm.pretrain,
        lambda: tiny.seeded(lambda: torch.nn.Conv2d(3, 8, 3)),
        {
            "teachers": [tiny.backbone(), tiny.seeded(tiny.Conv2)],
            "epochs": 1,
            "batch_size": 30,
            "cutout": 0.3,
            "validations": 8,
        },
    ),
    "record": (
        hm.pretrain,
        lambda: tiny.seeded(lambda: torch.nn.Conv2d(3, 8, 3)),
        {"preset": "record", "epochs": 1, "batch_size": 30, "validations": 1},
    ),
    "features": (hm.train, tiny.backbone, EPISODES),
    "finetune": (
        hm.train,
        tiny.backbone,
        EPISODES | {"finetune": True, "preset": "paper", "learning_rate": 0.05},
    ),
}


def run(job, out=None, data=None, **options):
    command, backbone, settings = JOBS[job]
    options = {"backbone": backbone(), "device": "cpu", "precision": "fp32"} | settings | options
    return command(data or tiny.splits(), out=out, **options)


def keep_last_state(patch=setattr):
    """Make each validation better than the one before, so that a run returns its last weights."""
    for objective in (MetaObjective, ImageObjective):
        patch(objective, "validate", lambda self: dict.fromkeys(("accuracy", "auroc"), time.time()))


def fault_at_write(number, fault):
    """Strike just before the process's nth rename, which is when a file is about to appear."""
    replace, count = Path.replace, iter(range(1, 1000))

    def faulty(path, target):
        if next(count) == number:
            fault()
        return replace(path, target)

    Path.replace = faulty


def fill_disk():
    import resource  # Windows has none.

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


if __name__ == "__main__":
    keep_last_state()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    # Each fault gets a fork, because importing torch costs more than all the runs.
    for job, out, fault, write in (argument.split(",") for argument in sys.argv[1:]):
        if fault == "shared":
            run(job, out, callback=lambda record: print("rank", os.environ["RANK"], flush=True))
        elif child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        else:
            kill = lambda: os.kill(os.getpid(), getattr(signal, fault))  # noqa: B023, E731
            fault_at_write(int(write), fill_disk if fault == "full" else kill)
            try:
                run(job, out, save_every=3)
            except KeyboardInterrupt:
                # Python would die of SIGINT too, but 3.11 forgets to if an exit handler calls eval, as
                # torch's does when tabulate is installed.
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                signal.raise_signal(signal.SIGINT)
            os._exit(0)
