"""What ONNX Runtime's CUDA provider needs: a driver, its libraries, and one thread at a time."""

import ctypes
import io
import os
import sys
import threading
from contextlib import AbstractContextManager, redirect_stdout
from functools import cache
from typing import Any

import onnxruntime as ort

from hypermix_fast.common.errors import HyperMixError
from hypermix_fast.engines.protocol import FORKED_CUDA

CUDA = "CUDAExecutionProvider"

# cuDNN's planning and CUDA graphs both capture a stream. Meanwhile, another thread that allocates memory or
# opens a session fails. So all of this process's sessions take turns.
_LOCK = threading.RLock()
_first_user: int | None = None


def gpu_lock() -> AbstractContextManager[Any]:
    """The lock to hold around any use of the provider."""
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise HyperMixError(FORKED_CUDA)
    return _LOCK


def provider_options(index: int, *, tf32: bool, capture: bool) -> dict[str, Any]:
    """`tf32=False` also keeps fp16 convolutions off the tensor cores. `capture` makes a CUDA graph."""
    options = {"use_tf32": int(tf32), "prefer_nhwc": 1, "cudnn_conv_algo_search": "HEURISTIC"}
    if capture:
        options["enable_cuda_graph"] = 1
    if index:  # Any device_id, even the default 0, makes the default logger warn that it found no plug-in.
        options["device_id"] = index
        ort.set_default_logger_severity(3)
    return options


@cache
def load_libraries() -> None:
    """Load CUDA and cuDNN from their pip packages, unless torch has loaded the same major version."""
    torch = sys.modules.get("torch")
    loaded = (torch and torch.version.cuda) or ""
    if loaded.split(".")[0] != ort.cuda_version.split(".")[0]:
        # It reports missing libraries on stdout, among our results. The session's error names them again.
        with redirect_stdout(io.StringIO()):
            ort.preload_dlls()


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
