import hashlib
import http.server
import shutil
import struct
import threading

import numpy as np
import pytest

from hypermix_fast.common.errors import HyperMixError
from hypermix_fast.data import open_split, open_training
from hypermix_fast.data.sets import cifar

NAMES = sorted(" ".join(cifar.SPLITS.values()).split())
# [class, image, height, width, channel]. The first two of a class are in the train file.
PIXELS = np.random.default_rng(0).integers(0, 256, (100, 3, 32, 32, 3), np.uint8)


def python_2(value):
    """The opcodes that Python 2 and its numpy wrote, with all text and pixels as 8-bit strings."""
    if isinstance(value, str):
        return python_2(value.encode())
    if isinstance(value, bytes):
        return b"T" + struct.pack("<I", len(value)) + value
    if isinstance(value, int):
        return b"J" + struct.pack("<i", value)
    if isinstance(value, list):
        return b"](" + b"".join(map(python_2, value)) + b"e"
    if isinstance(value, dict):
        return b"}(" + b"".join(python_2(key) + python_2(item) for key, item in value.items()) + b"u"
    start = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\x01b\x87R(K\x01("
    dtype = b"tcnumpy\ndtype\nU\x02u1K\0K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb\x89"
    return start + b"".join(map(python_2, value.shape)) + dtype + python_2(value.tobytes()) + b"tb"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    root = tmp_path_factory.mktemp("cifar")
    (root / "cifar-100-python").mkdir()
    rows = PIXELS[::-1].transpose(1, 0, 4, 2, 3).reshape(300, 3072)
    labels = list(range(99, -1, -1))
    files = {
        "meta": {"fine_label_names": NAMES},
        "train": {"data": rows[:200], "fine_labels": labels * 2},
        "test": {"data": rows[200:], "fine_labels": labels},
    }
    for name, content in files.items():
        (root / "cifar-100-python" / name).write_bytes(b"\x80\x02" + python_2(content) + b".")
    return root / shutil.make_archive(root / "cifar-100-python", "gztar", root, "cifar-100-python")


@pytest.fixture(autouse=True)
def server(archive, tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests += 1
            self.send_response(self.server.status)
            self.send_header("Content-Length", str(len(self.server.body)))
            self.end_headers()
            self.wfile.write(self.server.body)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as local:
        local.requests, local.status, local.body = 0, 200, archive.read_bytes()
        monkeypatch.setattr(cifar, "URL", f"http://127.0.0.1:{local.server_port}/cifar.tar.gz")
        monkeypatch.setattr(cifar, "MD5", hashlib.md5(local.body).hexdigest())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=local.serve_forever, args=(0.01,)).start()
        yield local
        local.shutdown()


def test_the_split_has_64_16_and_20_different_classes():
    assert [len(names.split()) for names in cifar.SPLITS.values()] == [64, 16, 20]
    assert len(set(NAMES)) == 100


@pytest.mark.parametrize("form", ["archive", "folder"])
def test_train_and_test_are_merged_and_split_by_class(archive, form):
    path = archive if form == "archive" else archive.with_name("cifar-100-python")
    for images, first in zip(
        (*open_training(path), open_split(path)), ("apple", "beaver", "baby"), strict=True
    ):
        expected = PIXELS[[NAMES.index(name) for name in images.classes]].reshape(-1, 32, 32, 3)
        assert images.classes[0] == first and np.array_equal(images.load_all(32), expected)


def test_the_download_happens_once_unless_the_copy_is_damaged(server, cache):
    assert len(open_split("cifar-fs")) == 60 and len(open_split("cifar-fs", "val")) == 48
    assert server.requests == 1
    (cache / "downloads/cifar-100-python.tar.gz").write_bytes(b"damaged")
    assert len(open_split("cifar-fs")) == 60 and server.requests == 2


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [(200, b"other", "checksum"), (200, b"<html>", "web page"), (404, b"", "404")],
)
def test_a_bad_download_leaves_nothing(server, cache, status, body, message):
    server.status, server.body = status, body
    with pytest.raises(HyperMixError, match=f"cannot download .*{message}"):
        open_split("cifar-fs")
    assert not list((cache / "downloads").iterdir())


def test_a_download_has_a_size_limit(monkeypatch):
    monkeypatch.setattr(cifar, "_MAX_MEGABYTES", 0)
    with pytest.raises(HyperMixError, match="past the limit"):
        open_split("cifar-fs")


def test_a_local_folder_of_that_name_comes_first(server, save):
    save("cifar-fs/test/fox/1.png")
    assert open_split("cifar-fs").classes == ["fox"] and server.requests == 0
