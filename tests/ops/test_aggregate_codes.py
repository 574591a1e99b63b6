import pytest
import torch

from hypermix_fast.ops import aggregate_codes
from tests.ops.cases import BACKENDS, OPS, assert_matches

OP = OPS["aggregate_codes"]
pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def test_one_hot_labels_give_class_means(backend, device):
    codes, _ = OP.inputs(device, samples=6)
    labels = torch.eye(3, device=device).repeat_interleave(2, 0).expand(2, 6, 3)
    means = codes.unflatten(1, (3, 2)).mean(2)
    torch.testing.assert_close(aggregate_codes(codes, labels, backend=backend), means)


@pytest.mark.parametrize(
    "sizes",
    [{"samples": 25, "ways": 5, "width": 641}, {"samples": 9, "ways": 17, "width": 130}],
    ids=["paper", "blocks"],
)
def test_more_than_one_block(sizes, backend, device):
    OP.check(OP.inputs(device, episodes=1, **sizes), backend)


def test_1000_ways(backend, device):
    OP.check(OP.inputs(device, episodes=1, ways=1000), backend, wanted=None if device.type == "cuda" else ())


def test_a_class_with_no_weight_gets_zeros_and_passes_no_gradient(backend, device):
    codes, labels = OP.inputs(device)
    labels[0, :, 1] = 0
    (means,), (_, grad_labels) = OP.check([codes, labels], backend)
    assert not means[0, 1].any()
    assert not grad_labels[0, :, 1].any()


def test_a_tiny_weight_is_still_a_weight(backend, device):
    codes, labels = OP.inputs(device)
    OP.check([codes, labels * 1e-20], backend)


def test_sums_beyond_the_range_of_fp16(backend, device):
    codes = torch.full((1, 9, 2), 60_000.0, dtype=torch.float16, device=device)
    labels = torch.full((1, 9, 1), 30_000.0, dtype=torch.float16, device=device)
    assert aggregate_codes(codes, labels, backend=backend).tolist() == [[[60_000.0, 60_000.0]]]


def test_nan_labels_reach_their_class_alone(backend, device):
    codes, labels = OP.inputs(device)
    labels[1, 2, 0] = torch.nan
    spoiled = aggregate_codes(codes, labels, backend=backend).isnan().all(-1)
    assert spoiled.tolist() == [[False] * 3, [True, False, False]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("ways", [3, 33])
@pytest.mark.parametrize("filler", [torch.nan, torch.inf])
def test_what_a_padding_row_holds_changes_nothing(filler, ways, backend, device):
    codes, labels = OP.inputs(device, ways=ways)
    labels[0, 1] = labels[1, 3] = labels[1, :, 2] = 0
    real = labels.any(2)
    spoiled = codes.masked_fill(~real[..., None], filler)
    assert_matches(OP.run([spoiled, labels], backend, [0]), OP.expect([codes, labels], [0]))
    found, expected = OP.run([spoiled, labels], backend)[1][1], OP.check([codes, labels], backend)[1][1]
    assert found.isfinite().all()
    torch.testing.assert_close(found[real], expected[real])


def test_nan_in_a_real_row_reaches_its_classes(backend, device):
    codes, labels = OP.inputs(device)
    codes[1, 2, 5] = torch.nan
    spoiled = aggregate_codes(codes, labels, backend=backend).isnan()
    assert spoiled[1, :, 5].all() and spoiled.sum() == 3


def test_padding_in_a_large_support_set(backend, device):
    if backend == "triton" and device.type == "cpu":
        pytest.skip("too slow in the interpreter")
    codes, labels = OP.inputs(device, samples=300, width=641)
    OP.check([codes, labels], backend, [0])
    labels[1, 7] = 0
    expected = OP.expect([codes, labels], [0])
    codes[1, 7] = torch.nan
    assert_matches(OP.run([codes, labels], backend, [0]), expected)
