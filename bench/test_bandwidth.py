import pytest
import torch


@pytest.mark.on("gpu")
def test_bandwidth(timer, machine):
    """The memory bandwidth that large ops get a share of. `copy_` is no measure: it reaches about 80%."""
    source = torch.randn(machine.size(2**28, 2**10), device=machine.device)
    target = torch.empty_like(source)
    assert torch.neg(source, out=target).equal(-source)
    timer.op("bandwidth", "elementwise", lambda: torch.neg(source, out=target), bytes=2 * source.nbytes)
