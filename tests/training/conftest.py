import pytest

from tests.training.worker import keep_last_state


@pytest.fixture
def rising_validation(monkeypatch):
    keep_last_state(monkeypatch.setattr)
