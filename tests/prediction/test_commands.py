import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from hypermix_fast import InputError, export_onnx
from hypermix_fast.cli import doctor, prediction
from hypermix_fast.common.errors import printable
from hypermix_fast.data import Failure
from hypermix_fast.prediction import contact_sheet
from hypermix_fast.prediction.classifier import Prediction
from hypermix_fast.prediction.contact_sheet import ContactSheet
from hypermix_fast.prediction.text import csv_lines, table_lines
from tests.prediction.pages import Page, run

CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.fixture
def new(tmp_path, write):
    write(tmp_path / "new" / "deep", "other", 1, seed=1)
    write(tmp_path / "new", "red", 1, seed=1)
    (tmp_path / "new" / "README.txt").write_text("not an image")
    return tmp_path / "new"


@pytest.fixture
def predict(model, support):
    return lambda *args: run("predict", model, "--support", support, *args)


def test_the_three_formats_agree(predict, new, classifier):
    expected = classifier.predict(new)
    assert [answer.label for answer in expected] == ["red", None]
    lines = predict(new, "--json", "--keep", 0.999).stdout.splitlines()
    assert [json.loads(line) for line in lines] == [answer._asdict() for answer in expected]
    rows = list(csv.reader(io.StringIO(predict(new, "--csv", "--keep", 0.999).stdout)))
    assert rows == [["path", "label", "best", "score"], *([p, x or "", b, str(s)] for p, x, b, s in expected)]
    table = [line.split() for line in predict(new, "--keep", 0.999).stdout.splitlines()[1:]]
    assert table == [[x or "(unknown)", b, f"{s:.3f}", p] for p, x, b, s in expected]


def test_top_gives_the_same_probabilities_in_every_format(predict, new, classifier):
    probabilities = classifier.predict_proba(new)
    names = [[classifier.classes[i] for i in np.argsort(-row)[:2]] for row in probabilities]
    shares = -np.sort(-probabilities)[:, :2]
    tops = [json.loads(line)["top"] for line in predict(new, "--json", "--top", 2).stdout.splitlines()]
    assert [[entry["class"] for entry in top] for top in tops] == names
    np.testing.assert_allclose([[entry["probability"] for entry in top] for top in tops], shares, atol=1e-5)
    rows = list(csv.DictReader(io.StringIO(predict(new, "--csv", "--top", 99).stdout)))
    assert list(rows[0])[4:] == [f"{field}_{n}" for n in (1, 2, 3) for field in ("class", "probability")]
    assert [[row["class_1"], row["class_2"]] for row in rows] == names
    assert predict(new, "--top", 1).stdout.splitlines()[1].split()[3:5] == [
        f"{shares[0, 0]:.0%}",
        names[0][0],
    ]


def test_unknown_examples_need_no_known_ones(predict, new, write, tmp_path):
    write(tmp_path / "no", "other", 3, seed=2)
    plain, taught = (
        json.loads(predict(new, "--json", *options).stdout.splitlines()[1])["score"]
        for options in ((), ("--unknown", tmp_path / "no"))
    )
    assert taught < plain


def test_a_given_threshold_keeps_the_unadapted_score(predict, new):
    def scores(*options):
        return [json.loads(line)["score"] for line in predict(new, "--json", *options).stdout.splitlines()]

    assert scores("--threshold", 5) == scores("--no-adapt") != scores()
    assert scores("--threshold", 5, "--adapt") == scores() == scores("--no-cache")


def test_an_export_or_its_single_file_needs_no_support(model, support, new, tmp_path):
    export_onnx(model, tmp_path / "onnx", support=support, keep=0.999)
    file = shutil.copy(tmp_path / "onnx" / "classifier.onnx", tmp_path / "copy.onnx")
    whole, single = (
        [json.loads(line) for line in run("predict", source, new, "--json", "--top", 2).stdout.splitlines()]
        for source in (tmp_path / "onnx", file)
    )
    assert [row["label"] for row in whole] == [row["label"] for row in single] == ["red", None]
    for first, second in zip(whole, single, strict=True):
        assert first["score"] == pytest.approx(second["score"], abs=1e-2)
        assert first["top"][0] == pytest.approx(second["top"][0], abs=1e-3)
    assert run("predict", file, new, "--threshold", 1e6).stdout.count("(unknown)") == 2
    assert "--keep cannot change" in str(run("predict", file, new, "--keep", 0.5).exception)
    assert "holds no classifier" in str(run("predict", tmp_path / "onnx" / "backbone.onnx", new).exception)
    assert "does not record which photos" in str(run("measure", file, new).exception)

    update = "fit", "--out", tmp_path / "onnx", "--update", "--remove", "green", "--remove", "red/red0.png"
    assert "Classes: 2. Photos: 10." in run(*update).stderr
    (tmp_path / "onnx" / "classifier.npz").unlink()  # as in a format-1 export
    (new / "cut.png").write_bytes(b"no")
    result = run("predict", tmp_path / "onnx", new, "--report", tmp_path / "sheet.html")
    assert "1 of 3 images" in str(result.exception)
    assert "(unknown)1blue0red1" in Page((tmp_path / "sheet.html").read_text()).text


def test_the_sheet_starts_with_a_linked_count_for_each_class(classifier, new):
    sheet = ContactSheet(classifier)
    for answer in classifier.predict(new):
        sheet.add(answer)
    page = Page(sheet.html())
    assert page.text.index("(unknown)1blue0green0red1") < page.text.index("Closest calls")
    assert sorted(page.values("href")) == sorted(f"#{anchor}" for anchor in page.values("id"))


def test_a_bad_image_is_named_and_the_rest_are_answered(predict, new, tmp_path):
    (new / "cut.png").write_bytes((new / "red0.png").read_bytes()[:200])
    result = predict(new, "--json", "--report", tmp_path / "sheet.html")
    assert result.exit_code == 1
    assert "1 of 3 images" in str(result.exception)
    assert f"cannot read {new / 'cut.png'}" in result.stderr
    assert len(result.stdout.splitlines()) == 2
    assert "cut.png" in (tmp_path / "sheet.html").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such names")
def test_names_stay_text(predict, support, new, tmp_path):
    name, file = '=1+1 <img src=x>"é日本\x1b[2J\u202e', os.fsdecode(b'\xff"><b>\n\r.png')
    (support / "red").rename(support / name)
    (new / "red0.png").rename(new / file)
    first = json.loads(predict(new, "--json").stdout.splitlines()[0])
    assert (first["path"], first["best"]) == (str(new / file), name)

    table, sheet = predict(new, "--report", tmp_path / "a.html").stdout, predict(new, "--csv").stdout
    html = (tmp_path / "a.html").read_text()
    shown = r'=1+1 <img src=x>"é日本\x1b[2J\u202e'
    for output in (table, sheet):
        assert len(output.splitlines()) == 3
    assert not CONTROLS.search(table + sheet + html)
    assert shown in table
    assert list(csv.reader(io.StringIO(sheet)))[1][::2] == [rf'{new}/\udcff"><b>\n\r.png', f"'{shown}"]
    page = Page(html)
    assert shown in page.text
    assert rf'{new}/\udcff"><b>\n\r.png' in page.values("title")
    assert {source[:22] for source in page.values("src")} == {"data:image/jpeg;base64"}

    (support / name / "bad.png").write_text("no")
    assert f"{name}/bad.png" in str(predict(new).exception)


@pytest.mark.parametrize("name", ["=A1", "+1", "-1", "@x", " =A1"])
def test_no_csv_cell_is_a_formula(name):
    assert list(csv.reader(csv_lines([(Prediction(name, name, name, -1.5), [(name, 1.0)])], 1)))[1] == [
        f"'{name}"
    ] * 3 + ["-1.5", f"'{name}", "1.0"]


def test_ordinary_names_are_untouched_and_line_up():
    for name in ("007", "crème brûlée", "日本\u3000語", "a\\b", "👩\u200d🔬"):
        assert printable(name) == name
    lines = list(
        table_lines([(Prediction("p", name, name, 1.0), []) for name in ("日本", "abcd")], ["日本", "abcd"])
    )
    assert lines[1].replace("日本", "abcd") == lines[2]


def test_the_sheet_stays_bounded_and_starts_at_the_closest_call(classifier, monkeypatch):
    monkeypatch.setattr(contact_sheet, "CLASS_IMAGES", 2)
    sheet = ContactSheet(classifier.set_threshold(0.25))
    for i in range(-50_000, 50_000):
        sheet.add(Prediction(f"{i}.png", "red" if i > 0 else None, "red", i))
        sheet.add(Failure(i, "bad.png", "damaged"))
    html = sheet.html()
    page = Page(html)
    assert page.values("title")[:4] == ["0.png", "1.png", "-1.png", "2.png"]
    for text in ("Class red (49,999)", "Unknown (50,001)", "Not readable (100,000)", "the 1 classes"):
        assert text in page.text
    assert len(html) < 50_000


def test_the_sheet_points_out_a_mislabelled_image(classifier, write, tmp_path):
    classifier.add(write(tmp_path / "stray", "blue", 1, seed=4), "red")
    assert "looks like blue" in ContactSheet(classifier).html()


def test_calibration_works_with_one_image_a_class(model, write, tmp_path):
    write(tmp_path / "one", "red", 1)
    write(tmp_path / "yes", "red", 3, seed=1)
    write(tmp_path / "no", "other", 3)
    command = "predict", model, "--support", tmp_path / "one", tmp_path / "yes", tmp_path / "no", "--json"
    assert "too small to set a threshold" in str(run(*command).exception)
    result = run(*command, "--known", tmp_path / "yes", "--unknown", tmp_path / "no")
    assert [json.loads(line)["label"] for line in result.stdout.splitlines()] == ["one"] * 3 + [None] * 3
    assert "keeps 100% of the known examples and rejects 100%" in result.stderr


def test_a_saved_classifier_needs_no_support(classifier, new, tmp_path):
    classifier.save(tmp_path / "saved")
    for options, labels in {(): ["red", None], ("--threshold", 11): [None, None]}.items():
        lines = run("predict", tmp_path / "saved", new, "--json", *options).stdout.splitlines()
        assert [json.loads(line)["label"] for line in lines] == labels


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "pass --support"),
        (["nowhere"], "nowhere does not exist"),
        (["--support", "nowhere"], "nowhere does not exist"),
        (["--known", "nowhere"], "nowhere does not exist"),
        (["--json", "--csv"], "choose one"),
        (["--keep", "90"], "keep is a share"),
        (["--keep", "0.8", "--threshold", "1"], "cannot go with"),
        (["--unknown", "nowhere"], "nowhere does not exist"),
        (["--report", "photo.jpg"], "ends in .html"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(new, options, message):
    error = run("predict", "no-model", new, *options).exception
    assert isinstance(error, InputError)
    assert message in str(error)


def test_queries_inside_the_support_are_refused(model, support, write):
    write(support / "new-photos", "red", 3, seed=1)
    for queries in (support / "new-photos", support / "red" / "red0.png", support):
        assert "is part of the support set" in str(
            run("predict", model, "--support", support, queries).exception
        )


def test_files_that_are_left_out_are_named(predict, new):
    (new / "a.dng").write_bytes(b"II*\0" + bytes(100))
    (new / "no-suffix").write_bytes((new / "red0.png").read_bytes())
    result = predict(new, "--json")
    assert (result.exit_code, len(result.stdout.splitlines())) == (1, 3)
    assert "a.dng" in result.stderr


@pytest.mark.parametrize(
    ("options", "origin"), [((), "estimated from the support"), (("--threshold", 1), "given")]
)
def test_the_origin_of_the_threshold_is_printed_once(predict, new, options, origin):
    (line,) = (line for line in predict(new, *options).stderr.splitlines() if line.startswith("Threshold"))
    assert origin in line


def test_a_report_replaces_only_an_earlier_report(predict, new, tmp_path):
    assert [predict(new, "--report", tmp_path / "sheet.html").exit_code for _ in range(2)] == [0, 0]
    (page := tmp_path / "index.html").write_text("<!doctype html><title>Predictions</title>")
    assert "is not a contact sheet" in str(predict(new, "--report", page).exception)
    assert page.read_text() == "<!doctype html><title>Predictions</title>"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe in another way")
def test_the_report_is_written_though_nothing_reads_the_output(model, support, new, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-um", "hypermix_fast", "predict", model, "--support", support, new]
    done = subprocess.run([*command, "--report", tmp_path / "sheet.html"], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 0
    assert "Images: 2." in (tmp_path / "sheet.html").read_text()


def test_a_closed_output_needs_a_report(model, support, new, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    with pytest.raises(InputError, match="standard output is closed"):
        prediction.predict(str(model), [new], support)
    prediction.predict(str(model), [new], support, report=tmp_path / "sheet.html")
    assert "Images: 2." in (tmp_path / "sheet.html").read_text()


def test_doctor_reports_what_runs():
    result = run("doctor", "--device", "cpu")
    assert result.exit_code == 0
    for line in ("saved models +torch on cpu", "ops back end +torch", "exported models +onnxruntime CPU"):
        assert re.search(line, result.stdout)
    absent = run("doctor", "--device", "cuda:99")
    assert absent.exit_code == 1
    assert "cannot use CUDA" in absent.stdout


def test_doctor_says_how_to_fix_an_install(monkeypatch):
    monkeypatch.setattr(doctor, "_version", lambda name: None if name in ("torch", "timm") else "1.0")
    monkeypatch.setitem(sys.modules, "hypermix_fast.engines.onnx.runtime", None)
    result = run("doctor")
    assert result.exit_code == 1
    for text in ("fix: pip install timm", "overwrite each other", "cannot run: ModuleNotFoundError"):
        assert text in result.stdout
