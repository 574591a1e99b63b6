"""Kernels run on the GPU where there is one, and in Triton's interpreter elsewhere."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A kernel's error surfaces at the next sync. Syncing here blames the test that launched it."""
    try:
        return (yield)
    finally:
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            item.session.shouldstop = (
                "this test left CUDA unusable, so later ones would fail too. "
                "`python -m bench.report --only tests` goes on in a new process"
            )
            raise


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYPERMIX_FAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
