import pytest
import torch

from hypermix_fast.ops import softmax_max
from tests.ops.cases import BACKENDS, OPS

OP = OPS["softmax_max"]
pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.mark.parametrize("shape", [(5,), (70, 2), (2, 1, 3, 64), (3, 1000), (3, 2500)], ids=str)
def test_any_leading_axes_and_ways(shape, backend, device):
    OP.check([torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device) * 3], backend)


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_a_common_offset_costs_no_accuracy(offset, backend, device):
    OP.check([OP.inputs(device)[0] + offset], backend)


def test_ties_go_to_the_first_class_across_tiles(backend, device):
    logits = torch.zeros(3, 1500, device=device)
    logits[1, [7, 9, 1200]] = 5
    logits[2, [1100, 1400]] = 5
    (_, prediction), _ = OP.check([logits], backend)
    assert prediction.tolist() == [0, 7, 1100]


def test_logits_are_told_apart_where_their_probabilities_are_not(backend, device):
    assert softmax_max(torch.tensor([1e-9, 2e-9], device=device), backend=backend)[1] == 1


def test_a_whole_tile_of_absent_classes(backend, device):
    logits = torch.full((2, 1030), -torch.inf, device=device)
    logits[0, 1025:1027] = torch.tensor([1.0, 2.0])
    logits[1, 3] = -7.0
    OP.check([logits], backend)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_gives_nan_in_its_row_alone(value, backend, device):
    logits = torch.zeros(4, 1030, device=device)
    logits[0, 2] = logits[1, 1028] = logits[2, 5] = logits[2, 1026] = value
    top, prediction = softmax_max(logits, backend=backend)
    assert top.isnan().tolist() == [True, True, True, False]
    assert prediction.tolist() == [2, 1028, 5, 0]
