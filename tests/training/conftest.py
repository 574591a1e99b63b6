import pytest

from tests.training.worker import keep_last_state


@pytest.fixture(autouse=True)
def no_feature_cache(monkeypatch):
    monkeypatch.setenv("HYPERMIX_FAST_FEATURE_CACHE_MB", "0")


@pytest.fixture
def rising_validation(monkeypatch):
    keep_last_state(monkeypatch.setattr)
