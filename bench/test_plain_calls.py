"""The ops as a plain training loop calls them. At the paper's sizes this is time on the host."""

import pytest

from bench.op_cases import DIFFERENTIATED, both_directions, checked_call, draw, side_of


@pytest.mark.on("gpu")
@pytest.mark.parametrize("side", ["ours", "eager"])
@both_directions
@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_a_plain_call(timer, machine, name, backward, side):
    call, _ = checked_call(name, side_of(name, side, machine), draw(name, 4, machine), backward)
    case = f"plain {name}" + ", with backward" * backward
    timer(case, side, call, seconds=0.2, op=name, backward=backward)
