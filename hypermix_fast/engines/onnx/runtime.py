"""ONNX Runtime sessions on one device, run through IOBinding."""

import ctypes
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from hypermix_fast.common.errors import InputError, check_range
from hypermix_fast.common.machine import count_cores

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class Runtime:
    """A device, and the settings that its sessions share. "auto" is CUDA where that works."""

    def __init__(self, device: str = "auto", threads: int | None = None) -> None:
        match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(device))
        if not match:
            raise InputError(f"an exported model runs on auto, cpu, cuda or cuda:N, not {device!r}")
        self.threads = _default_threads() if threads is None else threads
        check_range("threads", self.threads, 1)
        self.index = int(match[1] or 0)
        self.optional = device == "auto"
        self.kind = "cpu"
        if match[0].startswith("cuda") or (self.optional and count_gpus()):
            self.kind = "cuda"
            if obstacle := cuda_obstacle(self.index):
                self._leave_cuda(obstacle)
            elif "torch" not in sys.modules or not sys.modules["torch"].version.cuda:
                # A CUDA build of torch has loaded the same libraries already.
                ort.preload_dlls()

    @property
    def provider(self) -> str:
        return CUDA if self.kind == "cuda" else CPU

    def open(self, model: Path | bytes, threads: int | None = None) -> "Graph":
        """Only the first graph may move "auto" to the CPU, so that all of them share a device."""
        session = None
        if self.kind == "cuda":
            try:
                session = self._session(model, threads)
            except InputError as error:
                self._leave_cuda(str(error))
        self.optional = False
        return Graph(session or self._session(model, threads), self.kind, self.index)

    def upload(self, array: NDArray[Any]) -> Any:
        """A value on the device, for any number of runs."""
        return ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array), self.kind, self.index)

    def _session(self, model: Path | bytes, threads: int | None) -> Any:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads or self.threads
        options.log_severity_level = 3
        # Each session has its own threads, which would go on spinning while the next one works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        cuda = [(CUDA, {"device_id": self.index, "use_tf32": 0})] if self.kind == "cuda" else []
        try:
            session = ort.InferenceSession(model, options, [*cuda, CPU], enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            name = model if isinstance(model, Path) else "the graph"
            raise InputError(f"ONNX Runtime {ort.__version__} cannot load {name}: {error}") from error
        if session.get_providers()[0] != self.provider:
            raise InputError(
                "its CUDA provider did not load: install the CUDA and cuDNN that it was built for"
            )
        return session

    def _leave_cuda(self, reason: str) -> None:
        if not self.optional:
            raise InputError(f"ONNX Runtime cannot use CUDA: {reason}")
        warnings.warn(f"ONNX Runtime runs on the CPU, though there is a GPU: {reason}", stacklevel=4)
        self.kind = "cpu"


class Graph:
    """A session. Each run has its own binding, so threads can share it."""

    def __init__(self, session: Any, kind: str, index: int) -> None:
        self.session, self.device = session, (kind, index)
        self.outputs = {output.name for output in session.get_outputs()}

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str], *, keep: bool = False) -> list[Any]:
        """Inputs are arrays or kept outputs. Outputs are arrays, or with `keep` stay on the device."""
        binding = self.session.io_binding()
        # A binding does not own the arrays, so this has to outlive the run.
        values = {k: np.ascontiguousarray(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        for name in outputs:
            binding.bind_output(name, *(self.device if keep else ("cpu", 0)))
        binding.synchronize_inputs()
        self.session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return list(binding.get_outputs() if keep else binding.copy_outputs_to_cpu())


def choose_runtime(device: str, precision: str, threads: int | None = None) -> Runtime:
    if precision == "int8" and str(device).startswith("cuda"):
        raise InputError("the CUDA provider has no int8 convolutions: use the CPU, or export in fp16")
    return Runtime("cpu" if (precision, device) == ("int8", "auto") else device, threads)


def count_gpus() -> int:
    """Ask the driver. ONNX Runtime lists its CUDA provider whether or not there is a GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def cuda_obstacle(index: int = 0) -> str | None:
    """Why the CUDA provider cannot run, as far as can be told without loading it."""
    if index >= (count := count_gpus()):
        return f"there is no GPU {index}, only {count}" if count else "there is no NVIDIA GPU, or no driver"
    if CUDA not in ort.get_available_providers():
        return "this build has no CUDA provider: uninstall onnxruntime, then install onnxruntime-gpu"
    return None


def _default_threads() -> int:
    """Left alone, ONNX Runtime counts the machine's cores, not those that this process may use."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal() and int(limit):
        return int(limit)
    return count_cores()
