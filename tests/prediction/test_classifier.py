import copy
import io
import pickle
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.preprocessing import normalize
from torch.utils.data import TensorDataset

import hypermix_fast as hm
from hypermix_fast import FewShotClassifier, InputError
from hypermix_fast.data import ImageSet
from hypermix_fast.models.heads import Head
from tests import tiny


@pytest.fixture
def queries(pictures):
    return np.concatenate([pictures(colour, 2, seed=1) for colour in ("red", "green", "blue", "other")])


def scores(classifier, images):
    return np.array([prediction.score for prediction in classifier.predict(images)])


def test_labels_its_classes_and_rejects_the_rest(classifier, queries):
    labels = [prediction.label for prediction in classifier.predict(queries)]
    assert labels == ["red", "red", "green", "green", "blue", "blue", None, None]


def test_unadapted_scores_are_cosines_to_the_class_means(classifier, queries):
    classifier.set_threshold(adapt=False)

    def unit(x):
        return x / np.linalg.norm(x.astype(np.float64), axis=-1, keepdims=True)

    means = np.stack([unit(classifier.features)[classifier.labels == label].mean(0) for label in range(3)])
    cosines = unit(classifier.engine.embed(queries)) @ unit(means).T
    np.testing.assert_allclose(scores(classifier, queries), 10 * cosines.max(1), rtol=1e-5)


@pytest.mark.parametrize("head", ["residual", "mlp", "protonet", "finetune"])
def test_an_image_gets_the_same_answer_alone_as_in_any_batch(make_model, head, support, queries, pictures):
    classifier = FewShotClassifier(make_model(head).train()).fit(support)
    alone = [classifier.predict(image)[0] for image in queries]
    crowd = classifier.predict(np.concatenate([pictures("other", 60), queries]))[60:]
    for batch in (crowd, classifier.predict(queries[::-1])[::-1]):
        assert [answer[:3] for answer in batch] == [answer[:3] for answer in alone]
        np.testing.assert_allclose([a.score for a in batch], [a.score for a in alone], rtol=1e-4, atol=1e-4)


def test_every_kind_of_image_gives_the_same_result(model, pictures, queries):
    pixels, labels = np.concatenate([pictures("red", 3), pictures("blue", 4)]), ["007"] * 3 + ["=é"] * 4
    expected = FewShotClassifier(model).fit(pixels, labels).predict(queries)
    assert expected[0].best == "007"
    for convert in (
        lambda x: [Image.fromarray(image) for image in x],
        lambda x: (Image.fromarray(image) for image in x),
        lambda x: torch.from_numpy(x).permute(0, 3, 1, 2) / 255,
    ):
        assert FewShotClassifier(model).fit(convert(pixels), labels).predict(convert(queries)) == expected


@pytest.mark.parametrize("score", ["msp", "log_odds"])
def test_one_class_never_uses_a_softmax(make_model, score, pictures, queries):
    classifier = FewShotClassifier(make_model(score=score)).fit(pictures("red", 8), "red", keep=0.999)
    assert classifier.score == "top_logit"
    assert [answer.label for answer in classifier.predict(queries)] == ["red"] * 2 + [None] * 6
    classifier.set_threshold(123).add(pictures("blue", 1), "blue")
    assert (classifier.score, classifier.threshold_source) == ("log_odds", "support")


def test_changes_embed_only_new_images_and_equal_a_fresh_fit(
    classifier, model, support, write, queries, monkeypatch
):
    embedded, embed = [], classifier.engine.embed
    monkeypatch.setattr(
        classifier.engine,
        "embed",
        lambda x, *rest, **more: embedded.append(len(x)) or embed(x, *rest, **more),
    )
    (extra,) = write(support / "red", "other", 1, seed=5)
    classifier.add(extra, "red").add(write(support / "yellow", "other", 1), ["yellow"])
    classifier.remove_class("green").remove_example(support / "blue" / "blue0.png").remove_example(0)
    assert embedded == [1, 1]
    shutil.rmtree(support / "green")
    for name in ("blue0.png", "blue1.png"):
        (support / "blue" / name).unlink()
    fresh = FewShotClassifier(model).fit(support, keep=0.999)
    assert classifier.classes == fresh.classes == ["blue", "red", "yellow"]
    assert sorted(classifier.names) == sorted(fresh.names)
    np.testing.assert_allclose(scores(classifier, queries), scores(fresh, queries), rtol=1e-5)
    assert classifier.threshold == pytest.approx(fresh.threshold, abs=0.1)


def test_a_given_threshold_outlives_changes(classifier):
    assert classifier.set_threshold(1.5).remove_class("red").threshold == 1.5


def test_a_change_that_fails_changes_nothing(model, pictures):
    classifier = FewShotClassifier(model).fit(pictures("red", 3), "red")
    before = classifier.threshold, classifier.names
    for change, message in {
        lambda: classifier.remove_example(0): "too small to set a threshold",
        lambda: classifier.remove_example(3): "between 0 and 2",
        lambda: classifier.remove_example("nowhere.png"): "not in the support set",
        lambda: classifier.remove_class("red"): "no support image",
        lambda: classifier.remove_class("blue"): "no class named",
        lambda: classifier.add(["nowhere.png"], "blue"): "nowhere.png",
        lambda: classifier.add(pictures("red", 2)): "give the images' labels",
        lambda: classifier.add(pictures("red", 2), ["a"]): "2 images but 1 labels",
        lambda: classifier.set_threshold(keep=90): "keep is a share",
        lambda: classifier.set_threshold(float("nan")): "NaN",
        lambda: FewShotClassifier(model).predict([]): "call fit first",
    }.items():
        with pytest.raises(InputError, match=message):
            change()
        assert (classifier.threshold, classifier.names) == before


def test_bad_images_are_named_and_the_rest_answered(classifier, support, queries):
    images = [queries[0], "missing.png", support / "green", np.full((8, 8), np.nan)]
    failures = []
    answers = list(classifier.stream(images, on_error=failures.append))
    assert [answer.best for answer in answers] == ["red"] + ["green"] * 4
    assert [failure.position for failure in failures] == [1, 6]
    with pytest.raises(InputError, match=r"(?s)missing\.png.*image 6"):
        classifier.predict(images)


def test_a_stream_holds_only_a_few_batches(classifier, queries):
    alive, most = weakref.WeakValueDictionary(), 0

    def source():
        for number in range(600):
            alive[number] = image = queries[0].copy()
            yield image

    for _ in classifier.stream(source()):
        most = max(most, len(alive))
    assert 0 < most <= 3 * 64


def test_suspects_are_the_mislabelled_images(classifier, model, support, write):
    assert not [suspect for suspect in classifier.suspects() if suspect.resembles]
    (stray,) = write(support / "red", "blue", 1, seed=3)
    first = FewShotClassifier(model).fit(support).suspects()[0]
    assert (first.name, first.label, first.resembles) == (str(stray), "red", "blue")


def test_one_class_has_suspects_too(model, pictures):
    images = np.concatenate([pictures("red", 12), pictures("green", 1)])
    assert FewShotClassifier(model).fit(images, "red").suspects()[0] == (12, "red/12", "red", None)


def test_calibration_separates_the_examples(classifier, support, pictures):
    classifier.set_threshold(adapt=False)
    known, unknown = pictures("red", 19, seed=2), pictures("other", 5)
    result = classifier.calibrate(known, unknown)
    assert (result.kept, result.rejected, classifier.threshold_source) == (1, 1, "calibrated")
    middle = (scores(classifier, known).min() + scores(classifier, unknown).max()) / 2
    assert classifier.threshold == pytest.approx(middle)
    classifier.calibrate(known, keep=0.8)
    assert classifier.threshold == pytest.approx(np.sort(scores(classifier, known))[3])
    assert classifier.set_threshold(keep=1).calibrate(known).kept < 1
    with pytest.raises(InputError, match="swapped"):
        classifier.calibrate(unknown, known)
    with pytest.raises(InputError, match="is in the support set"):
        classifier.calibrate(support)


def test_a_saved_classifier_opens_without_its_model_or_images(make_model, support, queries, tmp_path):
    classifier = FewShotClassifier(make_model("residual"), image_size=24).fit(support)
    classifier.add(queries[6], "\udcff=\n日本").save(tmp_path / "saved")
    shutil.rmtree(support)
    loaded = FewShotClassifier.load((tmp_path / "saved").rename(tmp_path / "moved"))
    assert loaded.predict(queries) == classifier.predict(queries)
    for name in ("classes", "names", "threshold", "threshold_source", "score"):
        assert getattr(loaded, name) == getattr(classifier, name)
    with pytest.raises(InputError, match="not empty"):
        loaded.save(tmp_path / "moved")
    loaded.remove_class("red").save(tmp_path / "moved", overwrite=True)
    assert "red" not in FewShotClassifier.load(tmp_path / "moved").classes


def test_loading_refuses_another_model_and_a_damaged_file(classifier, make_model, tmp_path):
    classifier.set_threshold(adapt=False).save(saved := tmp_path / "saved")
    assert FewShotClassifier.load(saved, make_model()).classes == classifier.classes
    for other in (make_model(seed=1), make_model("residual")):
        with pytest.raises(InputError, match="different model"):
            FewShotClassifier.load(saved, other)
    with pytest.raises(InputError, match="scores by top_logit"):
        FewShotClassifier.load(saved, make_model(score="msp"))
    file = saved / "classifier.npz"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated or damaged"):
        FewShotClassifier.load(saved)
    with pytest.raises(InputError, match="not a saved classifier"):
        FewShotClassifier.load(tmp_path / "support")


_WITHOUT_TORCH = """
import shutil, sys
sys.modules.update(dict.fromkeys(["torch", "safetensors", "rich", "onnx", "typer"]))
from hypermix_fast import FewShotClassifier
exported, support, saved = sys.argv[1:]
FewShotClassifier(exported, device="cpu").fit(support, keep=0.999).save(saved)
shutil.rmtree(exported)
classifier = FewShotClassifier.load(saved, device="cpu")
print(classifier.threshold, *(prediction.score for prediction in classifier.predict(support)))
"""


def test_an_exported_model_needs_no_torch(classifier, model, support, tmp_path):
    hm.export_onnx(model, tmp_path / "onnx", device="cpu")
    command = [sys.executable, "-c", _WITHOUT_TORCH, tmp_path / "onnx", support, tmp_path / "saved"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(hm.__file__).parents[1])
    assert done.returncode == 0, done.stderr
    expected = [classifier.threshold, *scores(classifier, support)]
    np.testing.assert_allclose(np.array(done.stdout.split(), float), expected, rtol=1e-3)
    assert FewShotClassifier.load(tmp_path / "saved", model).classes == classifier.classes

    # A folder holds one answer: the graphs go when a torch model's classifier replaces them.
    classifier.save(tmp_path / "saved", overwrite=True)
    assert not list((tmp_path / "saved").glob("*.onnx"))


def test_a_head_that_would_accept_everything_refuses_one_class():
    images = tiny.splits()["test"].load(range(5), tiny.SIZE)
    with pytest.raises(InputError, match="at least two"):
        FewShotClassifier(tiny.model("finetune")).fit(images, "only")


def test_changes_from_many_threads_are_all_kept(model, pictures, queries):
    classifier = FewShotClassifier(model).fit(pictures("red", 4), "red")
    together = threading.Barrier(8)

    def work(number):
        together.wait()
        if number < 6:
            classifier.add(pictures("blue", 3, seed=number), f"blue {number}")
        elif number == 6:
            classifier.set_threshold(-5)
        return classifier.predict(queries[0])[0].best

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(work, range(8))) == {"red"}
    assert (len(classifier.classes), len(classifier.names), classifier.threshold) == (7, 22, -5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_answers_alike_and_changes_apart(classifier, queries, duplicate):
    other = duplicate(classifier)
    assert other.predict(queries) == classifier.predict(queries)
    assert other.remove_class("red").classes == ["blue", "green"]
    assert classifier.classes == ["blue", "green", "red"]


def test_bytes_and_datasets_are_read_and_features_refused(classifier, model, support, pictures, queries):
    data = (path := support / "red" / "red0.png").read_bytes()
    for source in (data, io.BytesIO(data), [data]):
        assert [answer[1:] for answer in classifier.predict(source)] == [classifier.predict(path)[0][1:]]
    pixels, labels = np.concatenate([pictures("red", 3), pictures("blue", 3)]), np.arange(2).repeat(3)
    dataset = TensorDataset(torch.from_numpy(pixels), torch.from_numpy(labels))
    fitted = FewShotClassifier(model).fit(dataset)
    assert fitted.predict(dataset) == FewShotClassifier(model).fit(pixels, labels).predict(pixels)
    more = pictures("red", 6, seed=7)
    kinds = more, ImageSet.from_arrays(more, labels), (more, labels), TensorDataset(torch.from_numpy(more))
    assert len({fitted.calibrate(known) for known in kinds}) == 1
    with pytest.raises(InputError, match="features"):
        classifier.predict(np.random.default_rng(0).random((5, 384), np.float32))
    for bad in (["a", "b", float("nan")] * 2, [0, 1, np.nan] * 2, float("nan")):
        with pytest.raises(InputError, match=r"(?i)nan"):
            FewShotClassifier(model).fit(pixels, bad, keep=1)


class Medians(Head):
    """A class's weights are the median of its images' unit features."""

    default_score = "top_logit"

    def forward(self, features):
        unit = torch.nn.functional.normalize(features, dim=-1)
        return torch.nn.functional.pad(unit, (0, 1)), unit

    def weights(self, codes, labels, backend="auto"):
        return codes[:, :, None].where(labels[..., None] > 0, torch.nan).nanmedian(1).values


def test_a_head_of_your_own_is_used_saved_and_loaded(make_model, pictures, queries, tmp_path):
    backbone = make_model().backbone
    model = hm.HyperMix(backbone, Medians(backbone.widths))
    images = np.concatenate([pictures("red", 5), pictures("blue", 5)])
    classifier = FewShotClassifier(model).fit(images, [0] * 5 + [1] * 5)
    own, asked = (normalize(x) for x in (classifier.features, classifier.engine.embed(queries)))
    expected = (asked @ np.median(own.reshape(2, 5, -1), axis=1).T).max(1)
    np.testing.assert_allclose(scores(classifier, queries), expected, rtol=1e-5)
    classifier.save(tmp_path)
    for source in (model, hm.load(tmp_path, head=Medians(backbone.widths))):
        assert FewShotClassifier.load(tmp_path, source).predict(queries) == classifier.predict(queries)
    with pytest.raises(InputError, match="Medians"):
        FewShotClassifier.load(tmp_path)


def test_damage_anywhere_in_the_file_is_refused_or_harmless(classifier, queries, tmp_path):
    classifier.save(saved := tmp_path / "saved")
    expected, whole, refused = classifier.predict(queries), (saved / "classifier.npz").read_bytes(), 0
    for start in [*range(0, len(whole), 997), *range(len(whole) - 500, len(whole), 7)]:
        (saved / "classifier.npz").write_bytes(whole[:start] + bytes([whole[start] ^ 9]) + whole[start + 1 :])
        try:
            assert FewShotClassifier.load(saved, classifier.engine).predict(queries) == expected
        except InputError:
            refused += 1
    assert refused > 50


def test_a_saved_classifier_does_not_name_the_home_folder(classifier, support, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    classifier.save(tmp_path / "saved")
    assert tmp_path.name.encode() not in (tmp_path / "saved" / "classifier.npz").read_bytes()
    loaded = FewShotClassifier.load(tmp_path / "saved")
    assert loaded.names == classifier.names
    assert len(loaded.remove_example(support / "red" / "red0.png").names) == 14


def test_saving_over_the_models_own_folder_leaves_one_answer(make_model, support, queries, tmp_path):
    make_model().save(folder := tmp_path / "model")
    (folder / "notes.txt").write_text("mine")
    classifier = FewShotClassifier(folder).fit(support)
    classifier.save(folder, overwrite=True)
    assert FewShotClassifier.load(folder).predict(queries) == classifier.predict(queries)
    assert (folder / "notes.txt").read_text() == "mine"
