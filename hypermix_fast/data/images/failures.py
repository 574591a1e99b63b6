"""How an image that cannot be read is reported."""

from collections.abc import Iterable
from typing import NamedTuple

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images.reading import ImageSource, describe

_LISTED = 20


class Failure(NamedTuple):
    """An image that could not be read.

    Args:
        position: Its place among the images given, counting from 0.
        source: The path or object that was given.
        reason: Why it could not be read.
    """

    position: int
    source: ImageSource
    reason: str

    @property
    def name(self) -> str:
        """The image's path, or "image 3" if it has none."""
        return describe(self.source, f"image {self.position}")

    @property
    def message(self) -> str:
        """One line that gives the name and the reason."""
        return f"cannot read {self.name}: {self.reason}"


def raise_failures(failures: Iterable[Failure]) -> None:
    """Raise one InputError that lists the failures, if there are any."""
    failed = list(failures)
    if len(failed) == 1:
        raise InputError(failed[0].message)
    if failed:
        lines = [f"{failure.name}: {failure.reason}" for failure in failed[:_LISTED]]
        if len(failed) > _LISTED:
            lines.append(f"and {len(failed) - _LISTED:,} more")
        raise InputError("\n  ".join([f"cannot read {len(failed):,} images:", *lines]))
