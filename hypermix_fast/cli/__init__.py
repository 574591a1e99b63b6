"""The command line: argument parsing and printing. Commands import what they need when they run."""

import atexit
import ctypes
import gc
import os
import re
import signal
import sys
from pathlib import Path

import typer

from hypermix_fast.cli import evaluation, export, prediction, training
from hypermix_fast.common.errors import HyperMixError, printable

app = typer.Typer(
    help='Few-shot image classification that can also answer "none of these".',
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    prediction.fit,
    prediction.measure,
    prediction.predict,
    export.export,
    training.demo,
    training.pretrain,
    training.train,
    evaluation.evaluate,
    evaluation.compare,
    evaluation.reproduce,
    prediction.doctor,
):
    app.command()(command)


def main() -> None:
    # Exiting through Python lets a half-finished write clean up after itself.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    keep_freed_memory()
    collect_garbage_rarely()
    if sys.stderr is None:  # print() would send progress to stdout, among the results.
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    try:
        app(prog_name="hypermix-fast")
    except ModuleNotFoundError as error:
        sys.exit(f"error: this needs {error.name}, which is not installed")
    except (HyperMixError, OSError, MemoryError, RuntimeError) as error:
        # torch reports a full memory as a RuntimeError. Any other is a bug, and keeps its traceback.
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        lines = (str(error) or "out of memory").split("\n")
        sys.exit("error: " + "\n".join(map(printable, lines)))


def collect_garbage_rarely() -> None:
    """Importing torch makes a million objects, which the collector would scan again and again."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # This skips the scans at exit.


def keep_freed_memory() -> None:
    """Stop glibc from handing big buffers back at every step, only to fault them in again at the next."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_max = -1, -4
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_max, 0)
