import json
import re
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn import metrics

from hypermix_fast import FewShotClassifier, InputError
from hypermix_fast.data import Resize
from hypermix_fast.data.images.identity import hashes_to_text
from hypermix_fast.prediction.measurement import Measurement, Share
from hypermix_fast.prediction.measuring import match_classes, measure
from hypermix_fast.prediction.report import report_html
from tests.prediction.pages import Page, run


@pytest.fixture
def labelled(tmp_path, write):
    for colour, count in {"red": 5, "green": 4, "other": 3}.items():
        write(tmp_path / "labelled" / colour, colour, count, seed=1)
    write(tmp_path / "labelled" / "red", "blue", 1, seed=1)
    return tmp_path / "labelled"


def random_measurement(ways, count, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.integers(-1, ways, count)
    best = np.where((rng.random(count) < 0.7) & (truth >= 0), truth, rng.integers(ways, size=count))
    scores = (rng.normal(size=count) + (truth >= 0)).round(1)
    return Measurement(
        [f"c{i}" for i in range(ways)], [f"{i}.png" for i in range(count)], truth, best, scores, 0.5
    )


@pytest.mark.parametrize(("hits", "total"), [(0, 1), (1, 1), (0, 20), (7, 20), (20, 20), (930, 1000)])
def test_intervals_are_wilsons(hits, total):
    expected = binomtest(hits, total).proportion_ci(method="wilson")
    assert Share(hits, total).interval == pytest.approx(tuple(expected), abs=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_the_figures_match_scikit_learn(seed):
    result = random_measurement(6, 300, seed)
    known = result.truth >= 0
    truth, best, kept = result.truth[known], result.best[known], result.scores >= 0.5
    assert result.accuracy.value == pytest.approx(metrics.accuracy_score(truth, best))
    assert result.known_rejected.value == pytest.approx(1 - metrics.recall_score(known, kept))
    assert result.unknown_caught.value == pytest.approx(metrics.recall_score(~known, ~kept))
    assert result.auroc == pytest.approx(metrics.roc_auc_score(known, result.scores))
    values = [share.value for share in result.class_accuracy.values()]
    assert values == pytest.approx(metrics.recall_score(truth, best, average=None))
    matrix = metrics.confusion_matrix(truth, best)
    assert {*result.confused} == {
        (f"c{i}", f"c{j}", n) for (i, j), n in np.ndenumerate(matrix) if n and i != j
    }

    table = report_html(result, Resize(8)).split("<tbody>")[1].split("</table>")[0]
    cells = [[int(n or 0) for n in re.findall(r"<td[^>]*>(\d*)", row)] for row in table.split("<tr>")[1:]]
    answers = np.where(kept, result.best, -1)
    assert cells == metrics.confusion_matrix(result.truth, answers, labels=[*range(6), -1]).tolist()


def test_the_reports_thresholds_do_what_it_says():
    result = random_measurement(6, 300)
    table = report_html(result, Resize(8)).split('class="keeps">')[1].split("</table>")[0]
    columns = list(zip(*(row.split("<td>")[1:] for row in table.split("<tr>")[1:]), strict=True))
    assert len(columns) == 6
    for threshold, kept, caught in columns:
        below = result.scores < float(threshold)
        assert (kept, caught) == (
            f"{np.mean(~below[result.truth >= 0]):.0%}",
            f"{below[result.truth < 0].mean():.0%}",
        )


def test_the_report_stays_small_with_many_classes():
    page = Page(report_html(random_measurement(200, 6000), Resize(8)))
    tags = [tag for tag, _ in page.tags]
    assert tags.count("td") < 600
    assert tags.count("figure") < 2100
    assert sorted(page.values("href")) == sorted(f"#{anchor}" for anchor in page.values("id"))
    assert len(page.values("href")) == 201


def test_measure_agrees_with_predict(classifier, labelled):
    result = measure(classifier, labelled)
    answers = {answer.path: answer for answer in classifier.predict(labelled)}
    assert [result.classes[best] for best in result.best] == [answers[name].best for name in result.names]
    assert result.scores == pytest.approx([answers[name].score for name in result.names], abs=1e-3)
    assert (result.accuracy, result.unknown_caught) == ((9, 10), (3, 3))
    assert result.confused == [("red", "blue", 1)]
    assert result.remarks == ["Folders counted as unknown: other.", "Classes with no photos here: blue."]


def test_only_new_pictures_are_judged_and_each_once(model, support, labelled, write, tmp_path):
    negatives, known = write(tmp_path / "no", "other", 2, seed=2), write(tmp_path / "yes", "red", 3, seed=2)
    classifier = FewShotClassifier(model).fit(support, unknown=negatives)
    classifier.calibrate(known)
    classifier.save(tmp_path / "saved")
    before = measure(tmp_path / "saved", labelled)
    Image.open(support / "red" / "red0.png").resize((64, 64), Image.BICUBIC).save(
        labelled / "red" / "a.jpg", quality=98
    )
    shutil.copy(negatives[0], labelled / "other" / "b.png")
    shutil.copy(known[0], labelled / "red" / "c.png")
    shutil.copytree(labelled / "other", labelled / "other again")
    after = measure(tmp_path / "saved", labelled)
    assert (after.names, after.shares) == (before.names, before.shares)
    assert list(after.left_out.values()) == [1, 3, 3]
    with pytest.raises(InputError, match="without the 15 that the classifier learned from"):
        measure(classifier, support)


def test_the_models_training_images_are_left_out(classifier, labelled):
    hashes = classifier.embed_examples(labelled / "green").hashes
    classifier.engine.history["training_images"] = hashes_to_text(hashes)
    assert measure(classifier, labelled).left_out == {"that the model trained on": 4}


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("pink lady", "Pink Lady"),
        (" Pink_Lady ", "Pink Lady"),
        ("PinkLady", "Pink Lady"),
        (unicodedata.normalize("NFD", "Crème"), "crème"),
        ("monday/pink-lady/shelf", "Pink Lady"),
        ("fruit/Lime", "fruit/lime"),
        ("fruit/lemon", None),
        ("a", None),
        ("-1", None),
    ],
)
def test_a_folder_is_matched_to_its_class_and_that_is_said(folder, expected):
    classes = ["Pink Lady", "crème", "fruit/lime", "A", "1"]
    (number,), remarks = match_classes([folder], classes)
    assert number == (classes.index(expected) if expected else -1)
    assert folder in remarks[0]


def test_doubtful_folder_names_are_pointed_out():
    assert "Rename these if they are misspelt: 'bolts' for 'bolt'." in match_classes(["bolts"], ["bolt"])[1]
    with pytest.raises(InputError, match="could mean the class 'bolt' or 'nut'"):
        match_classes(["nut/bolt"], ["bolt", "nut"])


@pytest.mark.parametrize("folder", ["", "green", "other"])
def test_the_command_takes_any_mix_of_known_and_unknown(classifier, labelled, tmp_path, folder):
    classifier.save(tmp_path / "saved")
    command = "measure", tmp_path / "saved", labelled / folder, "--report", tmp_path / "report.html"
    expected = measure(classifier, labelled / folder)
    assert (
        json.loads(run(*command, "--json").stdout, parse_constant=pytest.fail)["accuracy"]["hits"]
        == expected.accuracy.hits
    )
    assert run(*command).stdout == f"{expected}\n"
    assert "nan" not in Page((tmp_path / "report.html").read_text()).text
    assert f"100.0% ({expected.known_rejected.total or 3} of" in run(*command, "--threshold", 1e6).stdout


def test_names_stay_text_in_the_report(classifier, support, labelled, tmp_path):
    name = '"><script>x\x1b'
    classifier.remove_class("blue").add(support / "blue", name)
    result = measure(classifier, labelled, report=tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert "script" not in {tag for tag, _ in page.tags}
    assert r'taken for "><script>x\x1b' in page.text + str(result)
    assert "\x1b" not in page.text + str(result)
    assert str(labelled / "red" / "blue0.png") in page.values("title")
