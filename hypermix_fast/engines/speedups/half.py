"""A copy of a backbone with half-precision weights."""

from contextlib import nullcontext, suppress

import torch
from torch import nn

from hypermix_fast.data import synthetic_images
from hypermix_fast.data.images.resizing import CROP_RULE
from hypermix_fast.engines.agreement import TOLERANCE, feature_error
from hypermix_fast.engines.speedups.cpu_bf16 import CpuKernels
from hypermix_fast.engines.speedups.folding import fold_batch_norms
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.copies import eval_view
from hypermix_fast.models.devices import use_bf16

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_TOLERANCES = {"fp16": TOLERANCE, "bf16": 5 * TOLERANCE}  # bf16 keeps three bits fewer.
_BF16_SIZE = 96


def auto_precision(device: torch.device, backbone: Backbone | None) -> str:
    """The precision that "auto" tries: fp16 on a GPU with tensor cores, and bf16 on a CPU that has it.

    bf16 is ten times coarser, so it is kept for where time goes: pretrained networks on large images. Models
    saved in format 1, which are those with its resize rule, keep their fp32 answers.
    """
    if device.type == "cuda":
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    if backbone is None or network_kind(backbone) not in ("timm", "hf") or backbone.resize.rule == CROP_RULE:
        return "fp32"
    return "bf16" if backbone.image_size >= _BF16_SIZE and use_bf16("auto", device) else "fp32"


def network_kind(backbone: Backbone) -> str:
    """Where a network's code is from: "timm", "hf", "resnet12", or "custom" for a user's own."""
    description = backbone.adapter.describe(backbone.network)
    return "custom" if "adapter" in description else str(description["kind"])


@torch.no_grad()
def half_copy(backbone: Backbone, precision: str) -> Backbone | None:
    """The copy, or None if it fails or gives other features. `backbone` is in eval mode.

    It is tried on a fixed image, so the choice depends on the model alone and never on a query.
    """
    size, device = backbone.image_size, backbone.mean.device
    images = torch.tensor(synthetic_images(1, 1, size).load_all(size), device=device)
    wanted = backbone(images).float().cpu().numpy()
    with suppress(Exception):  # A user's network may make float32 tensors of its own, or need float32 ops.
        half = eval_view(backbone)
        fold_batch_norms(half, images)
        for part in half.modules():
            if not isinstance(part, nn.modules.batchnorm._BatchNorm):  # Their statistics need float32.
                for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
                    if tensor.is_floating_point():
                        tensor.data = tensor.to(DTYPES[precision])
        with CpuKernels(half) if device.type == "cpu" else nullcontext():
            got = half(images).float().cpu().numpy()
        if feature_error(got, wanted) <= _TOLERANCES[precision]:
            return half
    return None
