import gzip
import io
import shutil
import struct
import tarfile
import zipfile

import pytest

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import open_split
from hypermix_fast.data.sets import archives


def pack(tmp_path, kind):
    return tmp_path / shutil.make_archive(tmp_path / "packed", kind, tmp_path, "photos")


def test_an_archive_is_unpacked_once_and_again_when_it_changes(tmp_path, save, cache, monkeypatch):
    save("photos/猫/a.png")
    assert open_split(path := pack(tmp_path, "zip")).classes == ["猫"]
    with monkeypatch.context() as patch:
        patch.setattr(archives, "_extract", None)
        assert open_split(path).load_all(8).shape == (1, 8, 8, 3)
    save("photos/dog/a.png")
    assert open_split(pack(tmp_path, "zip")).classes == ["dog", "猫"]
    assert len(list((cache / "archives").iterdir())) == 1


def test_names_in_a_zip_from_a_mac(tmp_path, save):
    save("photos/cafXX/a.png")
    path = pack(tmp_path, "zip")
    path.write_bytes(path.read_bytes().replace(b"cafXX", "café".encode()))
    assert open_split(path).classes == ["café"]


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_a_truncated_archive_is_never_half_read(tmp_path, save, cache, kind):
    for name in "abc":
        save(f"photos/{name}/1.png")
    path = pack(tmp_path, kind)
    data = path.read_bytes()
    for length in range(0, len(data.rstrip(b"\0")) - 4, 768 if kind == "tar" else 256):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="cut short"):
            open_split(path)
    assert not list((cache / "archives").iterdir())


@pytest.mark.parametrize("name", ["../../escaped.png", "..\\..\\escaped.png", "{cache}/escaped.png"])
def test_entries_stay_inside(tmp_path, cache, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name.format(cache=cache), "x")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(name.format(cache=cache)), io.BytesIO())
    for path in ("a.zip", "a.tar"):
        with pytest.raises(InputError, match="points outside"):
            open_split(tmp_path / path)
    assert not list(cache.rglob("*escaped*"))


def test_links_are_refused(tmp_path, save, link):
    link(save("photos/a/1.png").with_name("2.png"), "1.png")
    with pytest.raises(InputError, match=r"2\.png' is a link"):
        open_split(pack(tmp_path, "tar"))


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_the_limit_on_entries(tmp_path, save, monkeypatch, kind):
    save("photos/a/1.png")
    monkeypatch.setattr(archives, "MAX_ENTRIES", 2)
    with pytest.raises(InputError, match="limit of 2 entries"):
        open_split(pack(tmp_path, kind))


def test_the_size_limit_is_a_quick_refusal(tmp_path, under_memory_cap):
    zeros = gzip.compress(bytes(2**20)) * 2048  # Gzip members join up, so this is 2 GiB.
    for name, kind in (("file", tarfile.REGTYPE), ("header", tarfile.GNUTYPE_LONGNAME)):
        entry = tarfile.TarInfo("a/1.png")
        entry.size, entry.type = 2**31, kind
        (tmp_path / f"{name}.tgz").write_bytes(gzip.compress(entry.tobuf(tarfile.GNU_FORMAT)) + zeros)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/1.png", "x")
    data = bytearray((tmp_path / "a.zip").read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\x01\x02") + 24, 2**31)
    (tmp_path / "a.zip").write_bytes(data)
    lines = under_memory_cap("data", *(tmp_path / name for name in ("file.tgz", "header.tgz", "a.zip")))
    assert ["past the limit of" in line for line in lines] == [True] * 3
