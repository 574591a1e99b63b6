"""CSV lists, as people and spreadsheets save them."""

import numpy as np
import pytest

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet, each_image, open_split

ROWS = "a.png,café\nb.png,jalapeño\nc.png,café\n"
PLAIN = f"filename,label\n{ROWS}"
EXPECTED = {"a.png": "café", "b.png": "jalapeño", "c.png": "café"}


@pytest.fixture
def read(tmp_path, save):
    """read(text) gives each file's class."""
    for name in EXPECTED:
        save(f"images/{name}")

    def classes(text, encoding="utf-8", name="list.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        images = open_split(tmp_path / name)
        pairs = zip(images.names(range(len(images))), images.labels, strict=True)
        return {name.removeprefix("images/"): images.classes[label] for name, label in pairs}

    return classes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, end):
    assert read(PLAIN.replace("\n", end), encoding) == EXPECTED


@pytest.mark.parametrize("name", ["men’s", "M8 × 20", "Größe", "maçã", "é", "Ø8"])  # noqa: RUF001
def test_a_short_western_list(read, name):
    assert read(f"filename,label\na.png,{name}", "cp1252") == {"a.png": name}


@pytest.mark.parametrize(("name", "encoding"), [("кошка", "cp1251"), ("苹果", "gbk"), ("りんご", "cp932")])
def test_another_script_is_read_as_unicode_and_otherwise_refused(read, name, encoding):
    text = f"filename,label\na.png,{name}"
    assert read(text) == read(text, "utf-16") == {"a.png": name}
    with pytest.raises(InputError, match="save it as UTF-8"):
        read(text, encoding)


@pytest.mark.parametrize(
    "text",
    [
        f"sep=,\n{PLAIN}",
        f"sep=;\n{PLAIN.replace(',', ';')}",
        f'Photos of March,\n"Exported 3 May, 2026"\nFile,list.csv\n,\n{PLAIN}',
        f"File Name,Class Name\n{ROWS}",
        f"Image Name , Class Name\n{ROWS}",
        f"path,category\n{ROWS}",
        ROWS,
        f"{PLAIN}# checked\n{PLAIN}",
        PLAIN.replace("b.png", "images\\b.png"),
        PLAIN.replace("b.png", "b"),
        PLAIN.replace(",", ', "').replace("\n", '" \n'),
        PLAIN.replace("a.png,café", "a.png,\ufeffcafé\0"),
        PLAIN.replace("label", "label,note").replace("jalapeño", 'jalapeño,"two\nlines"'),
    ],
)
def test_layouts_of_a_table(read, text):
    assert read(text) == EXPECTED


def test_a_class_name_may_look_like_a_path(read):
    assert read("filename,label\na.png,/m/01g317\nb.png,..") == {"a.png": "/m/01g317", "b.png": ".."}


def test_unicode_text_from_excel_with_absolute_paths(read, tmp_path):
    text = PLAIN.replace(",", "\t").replace("b.png", str(tmp_path / "images" / "b.png"))
    assert read(text, "utf-16", "list.txt") == EXPECTED


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('a.png,x\nb.png,"y\nc.png,z\n', "line 3 .* opens a quote"),
        ('a.png,x\nb.png,"y', "line 3 .* opens a quote"),
        ('a.png,"x\nb.png,y\nc.png,"z', "line 2 .* opens a quote"),
        ('a.png,x,"5 wide\nb.png,y,\nc.png,z,7"', "line 2 .* opens a quote"),
        pytest.param('a.png,"x\n' + "b.png,y\n" * 20_000, "line 2 .* opens a quote", id="long"),
        ("a.png,nut, hex,new", "line 2 .* more cells than there are columns"),
        ("a.png,Bed\nb.png,bed", "'Bed' and 'bed'"),
        ("a.png,hex nut\nb.png,hex\xa0nut", "differ only by case or spaces"),
        ("a.png,x\nb.png,#N/A", "line 3 .*'#N/A' is a missing value"),
    ],
)
def test_a_doubtful_row_is_named(read, rows, message):
    with pytest.raises(InputError, match=message):
        read(f"filename,label,note\n{rows}")


def test_a_list_of_queries_keeps_its_order_and_its_missing_files(read, tmp_path):
    (tmp_path / "new.csv").write_text("filename\nc.png\ngone.png\na.png")
    names = ("c.png", "gone.png", "a.png")
    assert list(each_image(tmp_path / "new.csv")) == [tmp_path / "images" / name for name in names]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["bed", float("nan"), "cat"], "label 1 is nan"),
        (np.array(["bed", "cat", np.nan], object), "label 2 is nan"),
        (np.array(["bed", np.nan, "cat"]), "label 1 is 'nan'"),
        (["bed", None, None], "label 1 is None.*2 have none"),
        ([0, 1, np.float32("nan")], "label 2 is nan"),
        (["bed", "", "cat"], "label 1 is ''"),
        (["bed", "Bed", "cat"], "'Bed' and 'bed'"),
        (["bed", "bed ", "cat"], "'bed' and 'bed '"),
    ],
)
def test_doubtful_labels_in_memory_are_named(noise, labels, message):
    with pytest.raises(InputError, match=message):
        ImageSet.from_arrays(noise(3, 8, 8), labels)


def test_letters_and_the_word_none_are_classes(noise):
    assert ImageSet.from_arrays(noise(3, 8, 8), ["a", "A", "None"]).classes == ["A", "None", "a"]
