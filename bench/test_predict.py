"""Labelling JPEG photos with DINOv2-S, once the model is loaded and fitted. An item is a photo."""

from functools import partial

import numpy as np
import pytest

import hypermix_fast as hm

pytest.importorskip("torchvision")
from bench.baselines.photos import NearestMean

_CHECKED = 64
_LOGIT_SCALE = 10  # the cosine head's


@pytest.mark.on("gpu")
@pytest.mark.parametrize("side", ["ours", "timm"])
def test_predict(timer, machine, assets, side):
    backbone, support, folder = assets.dinov2().backbone, assets.photos / "support", assets.photos / "queries"
    paths = sorted(folder.iterdir())
    if side == "ours":
        classifier = hm.FewShotClassifier(assets.saved("dinov2"), device=str(machine.device)).fit(support)
        # The default adapts to the support set. Unadapted, its engine must give the reference's answers.
        found = hm.FewShotClassifier(classifier).fit(support, adapt=False).predict(folder)
        best, cosines = [each.best for each in found], [each.score / _LOGIT_SCALE for each in found]
        run = partial(classifier.predict, folder)
        assert len(run()) == len(paths)
    else:
        peer = NearestMean(backbone, support, machine.device, tuned=True)
        run = partial(peer.predict, peer.loader(paths, workers=machine.size(16, 1)))
        best, cosines = run()

    assert len(best) == len(paths)
    rows = np.linspace(0, len(paths) - 1, _CHECKED).astype(int)
    reference = NearestMean(backbone, support, machine.device, tuned=False)
    expected = reference.cosines(reference.loader([paths[row] for row in rows])).cpu().numpy()
    # Decoders differ by a few grey levels, so a near tie between two classes may go either way.
    tolerance = 0.01 * np.ptp(expected)
    chosen = expected[np.arange(_CHECKED), [reference.classes.index(best[row]) for row in rows]]
    np.testing.assert_allclose(chosen, expected.max(1), atol=tolerance)
    np.testing.assert_allclose(np.array(cosines)[rows], expected.max(1), atol=tolerance)
    kilobytes = round(np.mean([path.stat().st_size for path in paths]) / 1e3)
    timer.slow("photos", side, run, rounds=3, items=len(paths), images=1, kilobytes=kilobytes)
