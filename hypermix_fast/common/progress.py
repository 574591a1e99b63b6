"""Progress and time left, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_LOG_SECONDS = 10.0


@contextmanager
def track(title: str, total: int, show: bool) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`. A terminal gets a bar, and a log gets a line now and then."""
    if not show:
        yield lambda count: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(title), total=total)
            yield lambda count: bar.advance(task, count)
    else:
        yield _LogLines(title, total).advance


def note(text: str, show: bool) -> None:
    if show:
        print(text, file=sys.stderr, flush=True)


class _LogLines:
    """Time left comes from the pace since the last line. The first line gives none: compiling slows it."""

    def __init__(self, title: str, total: int) -> None:
        self.title, self.total, self.done = title, total, 0
        self.last, self.done_before = time.monotonic(), 0

    def advance(self, count: int) -> None:
        self.done += count
        now = time.monotonic()
        if self.done > self.done_before and now - self.last >= _LOG_SECONDS:
            pace = (now - self.last) / (self.done - self.done_before)
            left = f", {timedelta(seconds=round(pace * (self.total - self.done)))} left"
            note(f"{self.title}: {self.done:,} of {self.total:,}{left if self.done_before else ''}", True)
            self.last, self.done_before = now, self.done
