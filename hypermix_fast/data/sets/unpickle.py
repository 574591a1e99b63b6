"""Reading a pickle of plain data and arrays, without running anything that it names.

The file cannot even call numpy's own constructors, which can be made to allocate without bound or to read
raw pointers. Stand-ins take their arguments, and build each array from bytes that the file holds.
"""

import mmap
import pickle
import re
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.errors import InputError

MAX_PICKLE_BYTES = 16 * 2**30


def check_not_web_page(path: Path) -> None:
    with path.open("rb") as stream:
        if stream.read(256).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
            raise InputError(f"{path} is a web page, not the data set: download the file itself again")


def load_pickle(path: Path) -> dict[Any, Any]:
    """Load a pickled dict. Its keys, and those of the dicts in it, come back as text and not bytes."""
    check_not_web_page(path)
    if path.stat().st_size > MAX_PICKLE_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_PICKLE_BYTES // 2**30} GiB for a pickle")
    try:
        # A memory map never reads past the file's end, so a false length in the pickle costs no memory.
        with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            content = _Unpickler(data, encoding="latin1").load()
        if not isinstance(content, dict):
            raise InputError(f"it holds a {type(content).__name__}, not a dict of images and labels")
        return {_text(key): _plain(value) for key, value in content.items()}
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except MemoryError as error:
        raise InputError(f"cannot read {path}: there is not enough memory") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path} is cut short, damaged or not a pickle ({error!r})") from error


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[biufSUO][0-9]{1,4}", code):
            raise InputError(f"arrays of type {code!r} are not allowed")
        self.value = np.dtype("O" if code[0] == "O" else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array:
    def __init__(self, *empty: object) -> None:
        self.value: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.value = data if dtype.value == "O" else _from_buffer(data, dtype, shape, "CF"[fortran])


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> NDArray[Any]:
    array = np.frombuffer(_encode(data) if isinstance(data, str) else data, dtype.value)
    return array.reshape(shape, order=order) if axes is None else array.reshape(shape).transpose(axes)


def _encode(text: str = "", encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


def _scalar(dtype: _Dtype, data: Any) -> Any:
    return _from_buffer(data, dtype, (), "C").item() if len(data) else ""


def _mapping(items: Any = None) -> dict[Any, Any]:
    return dict(items) if isinstance(items, list) else {}


def _range(*bounds: int) -> range:
    if len(span := range(*bounds)) > 10**7:
        raise InputError(f"a range of {len(span):,} numbers is not allowed")
    return span


_ALLOWED: dict[str, Any] = {
    "numpy.ndarray": None,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _encode,
    "collections.OrderedDict": _mapping,
    "collections.defaultdict": _mapping,
    "builtins.bytes": _encode,
    "builtins.range": _range,
    "builtins.xrange": _range,
    "builtins.list": None,
}


class _Unpickler(pickle._Unpickler):
    """The Python unpickler, because the C one allocates whatever a memo index asks for."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def find_class(self, module: str, name: str) -> Any:
        known = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if f"{known}.{name}" not in _ALLOWED:
            raise InputError(f"it names {module}.{name}, and only plain data and numpy arrays are allowed")
        stand_in = _ALLOWED[f"{known}.{name}"]
        # A fresh wrapper, since a pickle can set attributes on whatever it is given.
        return lambda *arguments: stand_in(*arguments)

    def _load_bytearray(self: Any) -> None:
        self.append(self.read(int.from_bytes(self.read(8), "little")))

    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray


def _text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _plain(value: Any) -> Any:
    """Swap stand-ins for their arrays, in the value and one level down."""
    value = _built(value)
    if isinstance(value, dict):
        return {_text(key): _built(item) for key, item in value.items()}
    return [_built(item) for item in value] if isinstance(value, list | tuple) else value


def _built(value: Any) -> Any:
    return value.value if isinstance(value, _Array) else _text(value)
