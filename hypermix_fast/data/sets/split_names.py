"""The names that splits go by, and folders that only look like splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from hypermix_fast.common.errors import InputError

PLAIN_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_WORDS = {**PLAIN_NAMES, "base": "train", "novel": "test", "eval": "eval", "evaluation": "eval"}
_FILLER = "(?:meta|data|dataset|set|split|images?|imgs?|class(?:es)?|[-_. ])*"
_SPELLING = re.compile(f"{_FILLER}({'|'.join(_WORDS)}|(?<=images_)background){_FILLER}")
_TOKENS = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OTHER_PARTS = {"seen", "unseen", "support", "query", "queries", "gallery", "trn", "tst", "dev", "holdout"}
_NUMBERED_PART = re.compile(r"(fold|split|part|batch|shard)[-_ ]?\d+", re.IGNORECASE)


def split_of(name: str) -> str | None:
    """The split that a name spells: train, val, test, or eval, which can mean either of the last two."""
    match = _SPELLING.fullmatch(name.lower())
    return _WORDS.get(match[1], "train") if match else None  # Omniglot trains on images_background.


def meaning_of_eval(splits: Iterable[str | None]) -> str:
    """The split called eval is for validation if there is a test split, and is the test split otherwise."""
    return "val" if "test" in splits else "test"


def by_split(candidates: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """Pick the train, val and test paths among (name, path) pairs."""
    spelled = defaultdict(list)
    for name, path in candidates:
        if split := split_of(name):
            spelled[split].append((name.lower() in PLAIN_NAMES, path))
    # Alone, a name such as "base" may well mean something else.
    if len(spelled) == 1 and not any(plain for paths in spelled.values() for plain, _ in paths):
        return {}
    if evaluation := spelled.pop("eval", None):
        spelled.setdefault(meaning_of_eval(spelled), evaluation)
    found = {}
    for split, paths in spelled.items():
        found[split], *more = [path for plain, path in paths if plain] or [path for _, path in paths]
        if more:
            raise InputError(f"both {found[split]} and {more[0]} are the {split} split: keep one")
    return found


def check_no_split_names(root: Path, classes: Sequence[str], advice: str) -> None:
    """Refuse nested classes if folders above them, or all the folders of one class, are named as splits."""
    children: dict[str, dict[str, bool]] = defaultdict(dict)
    for name in classes:
        parts = name.split("/")
        for depth, part in enumerate(parts):
            nested = children["/".join(parts[:depth])]
            nested[part] = nested.get(part, False) or depth + 1 < len(parts)
    for parent, nested in children.items():
        hints = {name: hint for name in nested if (parent or nested[name]) and (hint := _hint(name))}
        # Among folders of images, "train" and "test tube" are ordinary classes.
        if not (parent and len(hints) == len(nested)):
            hints = {name: hint for name, hint in hints.items() if nested[name]}
        if len(set(hints.values())) > 1:
            raise _look_like_splits(root / parent, list(hints), "of their names", advice)


def check_no_repeated_classes(root: Path, classes: Sequence[str], advice: str) -> None:
    """Refuse nested classes if a few top folders hold mostly the same class names."""
    # Each alphabet of Omniglot has a character01, so names that differ only in a number say nothing.
    pairs = [name.split("/", 1) for name in classes if "/" in name]
    counts = Counter(inner for _, inner in pairs)
    shared = [inner for inner, count in counts.items() if count > 1]
    tops = list(dict.fromkeys(top for top, inner in pairs if counts[inner] > 1))
    words = {inner if re.search(r"\d{5}", inner) else re.sub(r"\d+", "", inner) for inner in shared}
    # Many folders that share a few names, such as bolt/good and nut/good, are nested classes.
    if shared and len(words) >= len(tops) and 2 * len(shared) >= len(counts):
        raise _look_like_splits(root, tops, f"they repeat classes such as {shared[0]!r}", advice)


def _hint(name: str) -> str | None:
    """The split that a part of a name suggests, as in seg_train, Test2017 or fold_3."""
    if name.lower() in _OTHER_PARTS:
        return name.lower()
    if numbered := _NUMBERED_PART.search(name):
        return numbered[0]
    return next(filter(None, map(split_of, _TOKENS.findall(name))), None)


def _look_like_splits(parent: Path, names: list[str], reason: str, advice: str) -> InputError:
    return InputError(
        f"the folders {names[0]!r} and {names[1]!r} in {parent} look like splits, because {reason}. "
        f"{advice}. If they really are different classes, pass hypermix_fast.data.open_classes(folder)"
    )
