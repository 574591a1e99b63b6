import collections
import os
import pickle
import struct

import numpy as np
import pytest

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.sets.unpickle import load_pickle


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def dumps_as_numpy_1(content, protocol):
    data = pickle.dumps(content, protocol).replace(b"cnumpy._core.", b"cnumpy.core.")
    if protocol < 4:
        return data
    # Frames are optional, and dropping the one frame leaves only each name's own length to put right.
    data = data[:2] + data[11:]
    for module in (b"multiarray", b"numeric"):
        new, old = b"numpy._core." + module, b"numpy.core." + module
        data = data.replace(bytes([len(new)]) + new, bytes([len(old)]) + old)
    return data


@pytest.mark.parametrize("dumps", [pickle.dumps, dumps_as_numpy_1])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_and_arrays_come_back(tmp_path, noise, protocol, dumps):
    arrays = {
        "plain": noise(2, 3, 4),
        "fortran": np.asfortranarray(noise(2, 3, 4)),
        "transposed": noise(2, 3, 4).transpose(1, 2, 0),
        "strided": noise(4, 4)[::2],
        "big-endian": np.arange(3, dtype=">i4"),
        "empty": np.zeros((0, 2)),
        "text": np.array(["猫", "dog"]),
        "objects": np.array(["cat", "dog"], object),
    }
    table = collections.OrderedDict({np.str_("a"): np.int64(3), b"b": range(2)})
    (tmp_path / "a.pkl").write_bytes(dumps({**arrays, b"table": table}, protocol))
    content = load_pickle(tmp_path / "a.pkl")
    assert content["table"] == {"a": 3, "b": range(2)}
    for name, array in arrays.items():
        assert np.array_equal(content[name], array), name


def test_a_pickle_runs_no_code(tmp_path):
    made = tmp_path / "made"
    calls = [Call(os.mkdir, str(made)), Call(open, str(made), "w"), Call(np.savetxt, str(made), [1])]
    for call in [*calls, np.array([calls[0]], object)]:
        (tmp_path / "a.pkl").write_bytes(pickle.dumps({"data": call}))
        with pytest.raises(InputError, match="only plain data and numpy arrays are allowed"):
            load_pickle(tmp_path / "a.pkl")
    assert not made.exists()


def test_a_truncated_pickle_is_named(tmp_path, noise):
    for protocol in (2, 5):
        data = pickle.dumps({"data": noise(4, 4)}, protocol)
        for length in range(0, len(data), 9):
            (tmp_path / "a.pkl").write_bytes(data[:length])
            with pytest.raises(InputError, match=r"a\.pkl"):
                load_pickle(tmp_path / "a.pkl")


def test_false_sizes_cost_no_memory(tmp_path, under_memory_cap):
    pickles = [
        pickle.dumps({"data": Call(np.ndarray, (2**33,), "u1")}),
        b"\x80\x05" + pickle.BYTEARRAY8 + struct.pack("<Q", 2**33),
        b"\x80\x05" + pickle.BINBYTES8 + struct.pack("<Q", 2**33),
        b"\x80\x05N" + pickle.LONG_BINPUT + struct.pack("<I", 2**31),
    ]
    paths = [tmp_path / f"{number}.pkl" for number in range(len(pickles))]
    for path, data in zip(paths, pickles, strict=True):
        path.write_bytes(data)
    assert ["damaged" in line for line in under_memory_cap("data", *paths)] == [True] * len(paths)
