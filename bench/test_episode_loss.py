import pytest

from bench.op_cases import both_directions, every_side, every_size, time_op


@pytest.mark.on("gpu")
@every_side
@both_directions
@every_size
def test_episode_loss(timer, episodes, backward, side):
    time_op(timer, "episode_loss", episodes, side, backward)
