"""A copy of a backbone with half-precision weights."""

import copy
from contextlib import suppress

import torch
from torch import nn

from hypermix_fast.data import synthetic_images
from hypermix_fast.engines.agreement import TOLERANCE, feature_error
from hypermix_fast.engines.speedups.folding import fold_batch_norms
from hypermix_fast.models.backbone import Backbone

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_TOLERANCES = {"fp16": TOLERANCE, "bf16": 5 * TOLERANCE}  # bf16 keeps three bits fewer.


def auto_precision(device: torch.device) -> str:
    """The precision that "auto" tries: fp16 on a GPU with tensor cores, and fp32 elsewhere."""
    return "fp16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"


@torch.no_grad()
def half_copy(backbone: Backbone, precision: str) -> Backbone | None:
    """The copy, or None if it fails or gives other features. `backbone` is in eval mode.

    It is tried on fixed images, so the choice depends on the model alone and never on a query.
    """
    size, device = backbone.image_size, backbone.mean.device
    images = torch.tensor(synthetic_images(2, 1, size).load_all(size), device=device)
    wanted = backbone(images).float().cpu().numpy()
    with suppress(Exception):  # A user's network may make float32 tensors of its own, or need float32 ops.
        half = copy.deepcopy(backbone)
        fold_batch_norms(half, images)
        for part in half.modules():
            if not isinstance(part, nn.modules.batchnorm._BatchNorm):  # Their statistics need float32.
                for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
                    if tensor.is_floating_point():
                        tensor.data = tensor.to(DTYPES[precision])
        if feature_error(half(images).float().cpu().numpy(), wanted) <= _TOLERANCES[precision]:
            return half
    return None
