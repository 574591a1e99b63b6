"""Arguments that several commands take."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Data = Annotated[str, Argument(metavar="DATA", help="Class folders, a benchmark's files, or cifar-fs.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A saved or exported folder, timm:NAME or hf:NAME.")]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to write.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
ImageSize = Annotated[
    int | None, Option(metavar="PX", min=1, help="Resize to this side. Default: the model's.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Write into a folder that is not empty.")]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same result.")]
Ways = Annotated[int, Option(help="Classes in an episode.")]
Shots = Annotated[int, Option(help="Support images a class.")]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set, so that a preset decides the rest."""
    return {name: value for name, value in options.items() if value is not None}


def prepare_output(encoding: str | None = None) -> None:
    """A name that the terminal cannot show must not stop the command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
