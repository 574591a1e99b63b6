import pytest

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
