"""Triton is only installed on Linux. Elsewhere, the formulas are tested and the kernels skipped."""

from importlib.util import find_spec

import pytest

from hypermix_fast.ops import backend

if find_spec("triton") is None:
    collect_ignore = [f"test_{name}.py" for name in ("backend", "compiled", "rules", "tiles")]

    @pytest.fixture(autouse=True)
    def skip_kernels(monkeypatch):
        monkeypatch.setattr(backend, "triton_obstacle", lambda device: pytest.skip("needs Triton"))
