"""ONNX Runtime sessions on one device, run through IOBinding."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from hypermix_fast.common.errors import InputError, check_range
from hypermix_fast.common.machine import count_cores
from hypermix_fast.engines.onnx import cuda

CPU = "CPUExecutionProvider"

# The smallest model that needs cuDNN: y = Conv(x, w), each [1, 1, 1, 1]. Building it needs the onnx package.
_CONVOLUTION = bytes.fromhex(
    "08083a6b0a0f0a01780a01771201792204436f6e761201675a1b0a017812160a14080112100a0208010a0208010a0208010a0208"
    "015a1b0a017712160a14080112100a0208010a0208010a0208010a020801621b0a017912160a14080112100a0208010a0208010a"
    "0208010a02080142040a001012"
)
_INSTALL = 'install the CUDA and cuDNN that it was built for, with pip install "onnxruntime-gpu[cuda,cudnn]"'


class Runtime:
    """A device, and the settings that its sessions share. "auto" is CUDA where a convolution runs on it."""

    def __init__(self, device: str = "auto", threads: int | None = None) -> None:
        match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(device))
        if not match:
            raise InputError(f"an exported model runs on auto, cpu, cuda or cuda:N, not {device!r}")
        self.threads = _default_threads() if threads is None else threads
        check_range("threads", self.threads, 1)
        self.index = int(match[1] or 0)
        self.kind = (
            "cuda" if match[0].startswith("cuda") or (device == "auto" and cuda.count_gpus()) else "cpu"
        )
        if self.kind == "cuda" and (obstacle := cuda.cuda_obstacle(self.index) or self.try_convolution()):
            if device != "auto":
                raise InputError(f"ONNX Runtime cannot use CUDA: {obstacle}")
            warnings.warn(f"ONNX Runtime runs on the CPU, though there is a GPU: {obstacle}", stacklevel=4)
            self.kind = "cpu"

    @property
    def provider(self) -> str:
        return cuda.CUDA if self.kind == "cuda" else CPU

    @property
    def device(self) -> str:
        return f"cuda:{self.index}" if self.kind == "cuda" else "cpu"

    def lock(self) -> AbstractContextManager[Any]:
        """Hold this while using the device. Threads take turns on a GPU, and work side by side on a CPU."""
        return cuda.gpu_lock() if self.kind == "cuda" else nullcontext()

    def try_convolution(self) -> str | None:
        """Why a convolution fails, if it does. Opening a session is no test, as cuDNN loads later."""
        x = np.full((1, 1, 1, 1), 3, np.float32)
        try:
            (y,) = self.open(_CONVOLUTION, threads=1, tf32=True).run({"x": x, "w": x}, ["y"])
        except Exception as error:  # ONNX Runtime's errors share no base class.
            return f"{str(error).strip()}: {_INSTALL}" if self.kind == "cuda" else str(error)
        return None if y.item() == 9 else "a test convolution gave the wrong answer"

    def open(
        self,
        model: Path | bytes,
        *,
        threads: int | None = None,
        batch: int | None = None,
        tf32: bool = False,
        capture: bool = False,
    ) -> "Graph":
        """`batch` fixes the axis B, so that all arithmetic on shapes is done once, as the graph loads."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1 if self.kind == "cuda" else threads or self.threads
        options.log_severity_level = 4  # Errors are raised anyway, and some are expected.
        # Each session has its own threads, which would go on spinning while the next one works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if batch:
            options.add_free_dimension_override_by_name("B", batch)
        providers: list[Any] = [CPU]
        with self.lock():
            if self.kind == "cuda":
                cuda.load_libraries()
                providers.insert(
                    0, (cuda.CUDA, cuda.provider_options(self.index, tf32=tf32, capture=capture))
                )
            try:
                session = ort.InferenceSession(model, options, providers, enable_fallback=False)
            except Exception as error:
                name = model if isinstance(model, Path) else "the graph"
                raise InputError(f"ONNX Runtime {ort.__version__} cannot load {name}: {error}") from error
        if session.get_providers()[0] != self.provider:
            raise InputError("the CUDA provider did not load")
        return Graph(session, self)

    def upload(self, array: NDArray[Any]) -> Any:
        """A value on the device, for any number of runs."""
        with self.lock():
            return ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array), self.kind, self.index)


class Graph:
    """A session. Each run has its own binding, so threads can share it."""

    def __init__(self, session: Any, runtime: Runtime) -> None:
        self.session, self.runtime = session, runtime
        self.outputs = {output.name for output in session.get_outputs()}

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str], *, keep: bool = False) -> list[Any]:
        """Inputs are arrays or kept outputs. Outputs are arrays, or with `keep` stay on the device."""
        # A binding does not own the arrays, so this has to outlive the run.
        values = {k: np.ascontiguousarray(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
        place = (self.runtime.kind, self.runtime.index) if keep else ("cpu", 0)
        # Uploads and runs each wait for their own stream. synchronize_inputs() would wait for all streams.
        with self.runtime.lock():
            binding = self.session.io_binding()
            for name, value in values.items():
                if isinstance(value, np.ndarray):
                    binding.bind_cpu_input(name, value)
                else:
                    binding.bind_ortvalue_input(name, value)
            for name in outputs:
                binding.bind_output(name, *place)
            self.session.run_with_iobinding(binding)
            return list(binding.get_outputs() if keep else binding.copy_outputs_to_cpu())


def choose_runtime(device: str, precision: str, threads: int | None = None) -> Runtime:
    if precision == "int8" and str(device).startswith("cuda"):
        raise InputError("the CUDA provider has no int8 convolutions: use the CPU, or export in fp16")
    return Runtime("cpu" if (precision, device) == ("int8", "auto") else device, threads)


def _default_threads() -> int:
    """Left alone, ONNX Runtime counts the machine's cores, not those that this process may use."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal() and int(limit):
        return int(limit)
    return count_cores()
