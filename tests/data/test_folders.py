from pathlib import Path

import numpy as np
import pytest

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import find_images, open_classes, open_split, read_image


def found(root, *paths):
    return [path.relative_to(root).as_posix() for path in find_images(paths or root)]


def test_litter_is_neither_an_image_nor_a_class(tmp_path, save):
    for name in ("cat/a.JPG", "dog/b.jpeg", "__MACOSX/cat/a.jpg", "cat/.ipynb_checkpoints/a-checkpoint.png"):
        save(name)
    for folder in (tmp_path, tmp_path / "cat"):
        for name in (".DS_Store", "._a.jpg", "Thumbs.db", "README.md", "desktop.ini"):
            (folder / name).write_text("litter")
    assert found(tmp_path) == ["cat/a.JPG", "dog/b.jpeg"]
    for images in (open_classes(tmp_path), open_split(tmp_path)):
        assert (images.classes, len(images)) == (["cat", "dog"], 2)


def test_class_names_come_back_as_typed(tmp_path, save):
    names = ["007", "7", "10", "=SUM(A1)", "[red]", "crème brûlée", "two words", "猫"]
    for name in reversed(names):
        save(f"{name}/{name}.png")
    images = open_classes(tmp_path)
    assert images.classes == names
    assert images.names(range(len(names))) == [f"{name}/{name}.png" for name in names]
    assert images.load_all(8).shape == (len(names), 8, 8, 3)


def test_nested_classes_of_unequal_sizes_and_shapes(tmp_path, noise, save):
    names = [
        "greek/alpha/1.png",
        "greek/alpha/2.jpg",
        "greek/alpha/10.bmp",
        "greek/beta/1.webp",
        "latin/1.tif",
    ]
    paths = [save(name, noise(9 + 7 * number, 30, 3)) for number, name in enumerate(names)]
    images = open_split(tmp_path)
    assert images.classes == ["greek/alpha", "greek/beta", "latin"]
    assert images.labels.tolist() == [0, 0, 0, 1, 2]
    assert np.array_equal(images.load_all(12), [read_image(path, 12) for path in paths])
    assert images.native_size == 23


def test_a_support_class_named_like_a_split_is_only_a_class(tmp_path, save):
    for name in ("train/steam/a.png", "test/a.png", "bus/a.png"):
        save(name)
    assert open_classes(tmp_path).classes == ["bus", "test", "train/steam"]


def test_one_folder_of_images_is_one_class(tmp_path, save, monkeypatch):
    save("bolt/a.png")
    monkeypatch.chdir(tmp_path / "bolt")
    images = open_classes(".")
    monkeypatch.chdir(tmp_path)
    assert (images.classes, images.names([0]), len(images.load_all(8))) == (["bolt"], ["a.png"], 1)


def test_an_image_with_no_class_is_named(tmp_path, save):
    save("cat/a.png"), save("stray.png")
    with pytest.raises(InputError, match=r"stray\.png lies beside the class folders"):
        open_classes(tmp_path)


@pytest.mark.parametrize("opener", [open_classes, open_split, find_images])
def test_missing_and_empty_folders_are_named(tmp_path, opener):
    with pytest.raises(InputError, match="nowhere does not exist"):
        opener(tmp_path / "nowhere")
    with pytest.raises(InputError, match="holds no images"):
        opener(tmp_path)


def test_bad_images_are_named_and_never_dropped(tmp_path, save, link):
    save("cat/a.png")
    (tmp_path / "cat/b.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    link(tmp_path / "cat/c.jpg", "nowhere")
    images = open_classes(tmp_path)
    assert len(images) == 3 and images.load([0], 8).shape == (1, 8, 8, 3) and images.native_size == 8
    with pytest.raises(InputError, match=r"(?s)b\.HEIC: HEIC.*c\.jpg: it is a broken link"):
        images.load_all(8)


def test_files_and_folders_keep_the_order_given(tmp_path, save):
    for name in ("z.png", "d/sub/1.png", "d/10.png", "d/9.png"):
        save(name)
    odd = save("no-suffix", format="PNG")
    expected = ["z.png", "d/9.png", "d/10.png", "d/sub/1.png", "no-suffix"]
    assert found(tmp_path, tmp_path / "z.png", str(tmp_path / "d"), odd) == expected


def test_links_are_followed_but_loops_are_not(tmp_path, save, link):
    save("photos/cat/a.png"), save("elsewhere/b.png")
    links = {"photos/dog": "../elsewhere", "elsewhere/back": "../photos", "photos/cat/up": "../.."}
    for name, target in {**links, "photos/self": "self", "photos/alias": "cat"}.items():
        link(tmp_path / name, target)
    assert found(tmp_path / "photos") == ["cat/a.png", "dog/b.png"]
    assert open_split(tmp_path / "photos").classes == ["cat", "dog"]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM"])
def test_images_are_found_by_content(tmp_path, save, kind):
    names = ["a", "b.png&w=800", "c.2024.01", "d.download"]
    for name in names:
        save(f"cat/{name}", format=kind)
    for name, text in {"notes": "BMW parts", "P1": "P1 is the first batch", "e.mov": "video"}.items():
        (tmp_path / "cat" / name).write_text(text)
    save("cat/a.jpg.bak", format="JPEG"), save("cat/MVI_1.THM", format="JPEG")
    assert found(tmp_path) == [f"cat/{name}" for name in names]
    assert len(open_classes(tmp_path).load_all(8)) == 4


def test_listing_an_ordinary_folder_opens_no_file(tmp_path, save, monkeypatch):
    save("cat/a.jpg").with_suffix(".json").write_text("{}")
    monkeypatch.setattr(Path, "open", None)
    assert len(open_classes(tmp_path)) == 1


def test_a_photo_that_cannot_be_read_is_listed_unless_its_jpeg_is_there(tmp_path, save):
    save("IMG_1.JPG")
    for name in ("IMG_1.CR2", "IMG_2.CR2", "a.dng", "b.png%3Fw=800"):
        (tmp_path / name).write_text("not readable")
    assert found(tmp_path) == ["IMG_1.JPG", "IMG_2.CR2", "a.dng", "b.png%3Fw=800"]
    with pytest.raises(InputError, match=r"(?s)3 images.*a\.dng: it is camera raw"):
        open_classes(tmp_path).load_all(8)


@pytest.mark.parametrize("file", ["dog/a.dng", "dog/a.mp4", "dog/scans/a.pdf"])
def test_a_class_with_no_readable_image_is_an_error(tmp_path, save, file):
    save("cat/a.png")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("not readable")
    with pytest.raises(InputError, match=rf"dog.* holds files such as {Path(file).name}, but no image"):
        open_split(tmp_path)


@pytest.mark.parametrize(("image", "broken"), [("cat", "dog"), ("cat", "002.dog"), ("test/cat", "val")])
def test_a_class_or_split_that_is_a_broken_link_is_an_error(tmp_path, save, link, image, broken):
    save(f"{image}/a.png")
    link(tmp_path / broken, "unplugged")
    with pytest.raises(InputError, match=f"{broken} is a broken link to unplugged"):
        open_split(tmp_path)


def test_a_folder_with_no_pictures_at_all_is_named_and_is_no_class(tmp_path, save):
    save("cat/a.png")
    for name in ("cat/videos", "empty", "notes/old"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "cat/videos/a.mp4").touch(), (tmp_path / "notes/old/a.xml").touch()
    with pytest.warns(UserWarning, match="not classes: 'empty', 'notes'$"):
        assert open_classes(tmp_path).classes == ["cat"]
