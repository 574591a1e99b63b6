import pytest
import torch

from bench.op_cases import both_machines, every_side, every_size, time_op


@both_machines
@every_side
@every_size
def test_score_episodes(timer, episodes, side):
    time_op(timer, "score_episodes", episodes, side)


@pytest.mark.on("gpu")
@every_side
def test_100_000_episodes(timer, side):
    time_op(timer, "score_episodes", 100_000, side)


@pytest.mark.on("gpu")
def test_a_copy(timer, machine):
    """The bandwidth that large ops are a share of."""
    source = torch.randn(machine.size(2**28, 2**10), device=machine.device)
    target = torch.empty_like(source)
    assert target.copy_(source).equal(source)
    timer.op("copy", "eager", lambda: target.copy_(source), bytes=2 * source.nbytes)
