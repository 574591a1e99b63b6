"""`train` with no backbone pretrains one first."""

from collections import Counter

import pytest

import hypermix_fast as hm
from hypermix_fast.data.sets.stores import Array
from tests import tiny

pytestmark = pytest.mark.usefixtures("rising_validation")

FIRST = {"widths": (4, 8), "epochs": 1, "batch_size": 30, "validations": 4}
SECOND = {"steps": 8, "device": "cpu"}
FILES = {"config.json", "model.safetensors", "metrics.jsonl"}


class Stop(Exception):
    pass


def run(out=None, **options):
    return hm.train(tiny.splits(), out=out, **{"pretraining": FIRST} | SECOND | options)


def test_it_equals_the_two_commands_and_decodes_each_image_once(monkeypatch):
    expected = hm.train(tiny.splits(), hm.pretrain(tiny.splits(), device="cpu", **FIRST), **SECOND)
    reads, read = Counter(), Array.read
    monkeypatch.setattr(
        Array, "read", lambda self, rows, size: (reads.update(rows), read(self, rows, size))[1]
    )
    model = run()
    tiny.assert_same_weights(model, expected)
    assert model.history["training_images"] == expected.history["training_images"]
    assert set(reads.values()) == {1} and len(reads) == (10 + 7) * 24


@pytest.mark.parametrize(("records", "first_step"), [(3, 4), (14, 3)], ids=["pretraining", "meta-training"])
def test_it_resumes_in_either_stage(records, first_step, tmp_path):
    def stop(record):
        seen.append(record)
        if len(seen) == records:
            raise Stop

    seen, resumed = [], []
    with pytest.raises(Stop):
        run(tmp_path, save_every=2, callback=stop)
    with pytest.raises(hm.InputError, match="unfinished run"):
        run(tmp_path)
    with pytest.raises(hm.InputError, match="cannot resume"):
        run(tmp_path, resume=True, pretraining=FIRST | {"epochs": 2})
    model = run(tmp_path, resume=True, callback=resumed.append)
    assert resumed[0]["step"] == first_step
    tiny.assert_same_weights(model, run())
    assert {path.name for path in tmp_path.iterdir()} == FILES
    tiny.assert_same_weights(run(tmp_path, resume=True, callback=pytest.fail), model)
