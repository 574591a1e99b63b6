"""A faster convolution for the 2x2 maps that pretraining on half-size images produces, on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# With fewer images or channels, rearranging the filters costs more than it saves.
_MIN_IMAGES, _MIN_CHANNEL_PAIRS = 128, 2048
# The filter tap that joins each of the four output pixels to each of the four input pixels.
_TAPS = [4, 5, 7, 8, 3, 4, 6, 7, 1, 2, 4, 5, 0, 1, 3, 4]
_PLAIN = (None, (1, 1), (1, 1), (1, 1), 1)  # nn.Conv2d's bias, stride, padding, dilation and groups


class DenseSmallMaps(TorchFunctionMode):
    """While active, a padded 3x3 convolution of 2x2 maps is one matrix product.

    A direct convolution spends 20 of its 36 multiplications on padding. This leaves the network itself plain.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv2d and tuple(args[2:]) == _PLAIN and _pays(*args[:2]):
            return _dense(*args[:2])
        return func(*args, **(kwargs or {}))


def _pays(x: Tensor, weight: Tensor) -> bool:
    large = len(x) >= _MIN_IMAGES and weight.shape[:2].numel() >= _MIN_CHANNEL_PAIRS
    return large and x.shape[2:] == (2, 2) and weight.shape[2:] == (3, 3)


def _dense(x: Tensor, weight: Tensor) -> Tensor:
    taps = weight.to(x.dtype).permute(0, 2, 3, 1).flatten(1, 2).index_select(1, torch.tensor(_TAPS))
    y = x.permute(0, 2, 3, 1).flatten(1) @ taps.view(4 * len(weight), -1).T
    return y.view(len(x), -1, 2, 2).contiguous(memory_format=torch.channels_last)
