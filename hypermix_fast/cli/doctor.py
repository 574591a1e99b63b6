"""What is installed, what would really run, and how to fix what is missing."""

import platform
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import NamedTuple

from hypermix_fast import __version__
from hypermix_fast.common.errors import HyperMixError

_PACKAGES = {
    "numpy": "everything",
    "pillow": "reading images",
    "torch": "training, export and saved models",
    "safetensors": "saved models",
    "timm": "timm:NAME backbones",
    "transformers": "hf:NAME backbones",
    "torchvision": "decoding JPEG files on a GPU",
    "onnx": "export",
    "onnxscript": "export",
    "rich": "progress bars",
    "matplotlib": "the figures of reproduce",
}
_ALWAYS_NEEDED = ("numpy", "pillow")
_RUNTIMES = ("onnxruntime-gpu", "onnxruntime")


class Finding(NamedTuple):
    """One line of the report. `fatal` marks what is broken, rather than absent or slow."""

    topic: str
    state: str
    fix: str = ""
    fatal: bool = False

    def __str__(self) -> str:
        return f"{self.topic:<16} {self.state}" + (f"\n{'':<16} fix: {self.fix}" if self.fix else "")


def examine(device: str = "auto") -> list[Finding]:
    """Run a small convolution in each engine that is installed, on the device that a command would choose."""
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    findings = [Finding("hypermix-fast", f"{__version__}, {python}")]
    for name, use in _PACKAGES.items():
        missing = Finding(
            name, f"not installed; needed for {use}", f"pip install {name}", name in _ALWAYS_NEEDED
        )
        findings.append(Finding(name, version) if (version := _version(name)) else missing)
    if _version("torch"):
        findings += _attempt("saved models", _torch, device, "pip install --force-reinstall torch")
    runtimes = {name: version for name in _RUNTIMES if (version := _version(name))}
    findings += [Finding(name, version) for name, version in runtimes.items()]
    reinstall = "pip uninstall onnxruntime onnxruntime-gpu, then pip install one of them"
    if len(runtimes) > 1:
        findings.append(
            Finding("exported models", "the two ONNX Runtimes overwrite each other's files", reinstall)
        )
    if runtimes:
        return findings + _attempt("exported models", _onnxruntime, device, reinstall)
    fix = "pip install onnxruntime-gpu, or onnxruntime for the CPU alone"
    return [
        *findings,
        Finding("exported models", "ONNX Runtime is not installed", fix, not _version("torch")),
    ]


def _torch(name: str) -> Iterator[Finding]:
    import torch

    from hypermix_fast.models.devices import pick_device, use_bf16
    from hypermix_fast.ops import softmax_max
    from hypermix_fast.ops.backend import triton_obstacle

    gpus = [f"cuda:{i} {torch.cuda.get_device_name(i)}" for i in range(torch.cuda.device_count())]
    cpu = f"cpu ({torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()})"
    fix = (
        f"if you have an NVIDIA GPU, install a driver for CUDA {torch.version.cuda}"
        if torch.version.cuda
        else "if you have an NVIDIA GPU, install a CUDA build of torch"
    )
    yield Finding("devices", ", ".join([cpu, *gpus]), "" if gpus else fix)
    yield Finding("triton", _version("triton") or "not installed; needed for the kernels on a GPU")
    device = pick_device(name)
    obstacle = triton_obstacle(device) if device.type == "cuda" else "the kernels need an NVIDIA GPU"
    _, best = softmax_max(
        torch.tensor([[0.0, 1.0]], device=device), backend="torch" if obstacle else "triton"
    )
    x = torch.full((1, 1, 1, 1), 3.0, device=device)
    if best.item() != 1 or torch.conv2d(x, x).item() != 9:
        raise RuntimeError("a test op gave the wrong answer")
    yield Finding(
        "saved models", f"torch on {device}; training in {'bf16' if use_bf16('auto', device) else 'fp32'}"
    )
    yield Finding(
        "ops back end",
        f"torch ({obstacle})" if obstacle else "triton",
        "" if not gpus or _version("triton") else "pip install triton",
    )


def _onnxruntime(name: str) -> Iterator[Finding]:
    from hypermix_fast.engines.onnx.runtime import Runtime

    # A runtime that has to leave CUDA gives the reason and the fix as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runtime = Runtime(name)
    if problem := runtime.try_convolution():
        raise RuntimeError(problem)
    fix = "; ".join(str(warning.message) for warning in caught)
    yield Finding("exported models", f"onnxruntime {runtime.provider}", fix)


def _attempt(topic: str, check: Callable[[str], Iterator[Finding]], device: str, fix: str) -> list[Finding]:
    findings: list[Finding] = []
    try:
        findings.extend(check(device))
    except HyperMixError as error:
        findings.append(Finding(topic, str(error), fatal=True))
    except Exception as error:  # A broken install can raise anything.
        findings.append(Finding(topic, f"cannot run: {type(error).__name__}: {error}", fix, fatal=True))
    return findings


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
