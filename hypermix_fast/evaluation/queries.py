"""Every query of a test, with its answer."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.files import StrPath, new_text_file
from hypermix_fast.common.text import csv_line


@dataclass(frozen=True, eq=False)
class Queries:
    """Arrays [episodes, queries]. In each episode, the known queries come first.

    Args:
        image: The image's name. For features, it is the row of `features` or of `unknown_features`.
        label: The image's class. It is None for a row of `unknown_features`.
        known: Whether the query belongs to one of the episode's classes.
        prediction: The episode's class with the top logit. No threshold is applied.
        score: The detector's score, which is higher for more likely known.
        mixed_with: The other image in a mixed outlier, and None for other queries.
    """

    image: NDArray[Any] = field(repr=False)
    label: NDArray[Any] = field(repr=False)
    known: NDArray[np.bool_] = field(repr=False)
    prediction: NDArray[Any] = field(repr=False)
    score: Floats = field(repr=False)
    mixed_with: NDArray[Any] = field(repr=False)

    def save(self, path: StrPath) -> None:
        """Write a CSV file with one row a query, and the number of its episode in the first column.

        Args:
            path: A new file.
        """
        columns = vars(self) | {"known": self.known.astype(np.int8)}
        with new_text_file(path) as file:
            print("episode", *columns, sep=",", file=file)
            for episode, rows in enumerate(zip(*columns.values(), strict=True)):
                for cells in zip(*(row.tolist() for row in rows), strict=True):
                    print(csv_line([episode, *cells]), file=file)
