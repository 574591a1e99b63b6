"""The parts of a page of pictures, in one HTML file with no scripts. Every user's name in it stays text."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from hypermix_fast.common.errors import InputError, printable
from hypermix_fast.common.files import StrPath, atomic, check_writable
from hypermix_fast.common.outputs import has_mark
from hypermix_fast.data.images.batches import read_batch
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.data.images.resizing import Resize

CLASS_IMAGES = 2000  # shared among the classes, so that the file stays under about 12 MB
_SIDE = 112

# How every page starts, so that we can tell our own from a user's.
_START = (
    '<html lang="en"><meta charset="utf-8"><title>{}</title>\n'
    '<meta name="viewport" content="width=device-width"><style>'
)
_STYLE = """
:root { color-scheme: light dark; font: 14px/1.35 system-ui, sans-serif;
  --good: #2a7de1; --bad: #e0612b; --line: #8884 }
body { margin: 1.5rem auto; padding: 0 1.5rem; max-width: 1220px }
h1 { margin: 0 0 .5rem; font-size: 1.5rem }
h2 { margin: 1.5rem 0 .4rem; font-size: 1.1rem }
h2, p, figcaption, li { overflow-wrap: anywhere }
p { margin: .2rem 0 .5rem }
small { display: block; opacity: .75 }
nav { display: grid; grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)); column-gap: 2rem;
  margin: .8rem 0; max-height: 22rem; overflow-y: auto }
nav a { display: flex; gap: .6rem; padding: .15rem 0; border-bottom: 1px solid var(--line);
  color: inherit; text-decoration: none; font-variant-numeric: tabular-nums }
nav a:hover { background: var(--line) }
nav bdi { flex: 1; color: var(--good); overflow-wrap: anywhere }
.pictures { display: flex; flex-wrap: wrap; gap: .6rem }
figure { margin: 0; width: 112px; font-size: 12px }
figure small { overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
img { display: block; box-sizing: border-box; width: 112px; height: 112px; border-radius: 4px }
.support img { border: 3px solid var(--good) }
.wrong img { border: 3px solid var(--bad) }
"""


class Card(NamedTuple):
    """A picture with its caption. `kind` is "support" or "wrong" for a coloured frame."""

    path: str
    label: str
    remark: str
    kind: str = "query"


def document(title: str, parts: Iterable[str], style: str = "") -> str:
    start = f"<!doctype html>\n{_START.format(title)}{_STYLE}{style}</style><h1>{title}</h1>"
    return "\n".join([start, *filter(None, parts), "</html>\n"])


def check_page_path(path: StrPath) -> None:
    """Refuse a place that cannot be written, and a file that is not an earlier page of ours."""
    path = Path(path)
    check_writable(path.parent)
    ours = has_mark(path, _START.format("(Predictions|Measurement)").replace("\n", r"\r?\n").encode())
    if path.is_dir() or (path.exists() and path.stat().st_size and not ours):
        raise InputError(
            f"{path} exists and is not a contact sheet or report: move it, or choose another name"
        )


def write_page(path: StrPath, page: str) -> None:
    check_page_path(path)
    with atomic(path) as scratch:
        scratch.write_text(page, encoding="utf-8")


def class_index(entries: Iterable[tuple[str, str, str]]) -> str:
    """Entries are (the anchor of a section, a class name, its count)."""
    links = (f'<a href="#{anchor}"><bdi>{text(name)}</bdi>{count}</a>' for anchor, name, count in entries)
    return f"<nav>{''.join(links)}</nav>"


def section(title: str, count: int, shown: int, body: str, anchor: str = "") -> str:
    """A heading with the full `count`, over a `body` that holds `shown` of them."""
    cut = f"<p>The first {shown:,} are shown.</p>" if shown < count else ""
    place = f' id="{anchor}"' if anchor else ""
    return f"<h2{place}><bdi>{text(title)}</bdi> ({count:,})</h2>{cut}{body}"


def pictures(cards: Sequence[Card], resize: Resize) -> str:
    """Thumbnails, fitted to a square as the model sees them. Only a file that still exists gets one."""
    pixels, failures = read_batch([card.path for card in cards], Resize(_SIDE, resize.rule))
    missing = {failure.position for failure in failures}
    figures = (
        f'<figure class="{kind}" title="{text(path)}">{"" if row in missing else _image(pixels[row])}'
        f"<figcaption><b>{text(label)}</b><br>{text(remark)}<small>{text(Path(path).name)}</small>"
        "</figcaption></figure>"
        for row, (path, label, remark, kind) in enumerate(cards)
    )
    return f'<div class="pictures">{"".join(figures)}</div>'


def text(name: str) -> str:
    return html.escape(printable(name))


def _image(pixels: Pixels) -> str:
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=75)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'
