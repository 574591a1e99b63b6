"""Choosing a torch device, and the number type that is fast on it."""

import torch

from hypermix_fast.common.errors import InputError

DeviceName = str | torch.device


def pick_device(name: DeviceName = "auto") -> torch.device:
    """For "auto", CUDA if it is available, else the CPU. Any other device is used only when named."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"device {str(name)!r} is not available: {str(error).splitlines()[0]}") from error
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def using(device: torch.device) -> torch.cuda.device:
    """A context in which new streams and graphs belong to `device`, if it is a GPU."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def use_bf16(precision: str, device: torch.device) -> bool:
    """Under "auto", whether the hardware multiplies bfloat16 itself. Emulating it is slower than float32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
