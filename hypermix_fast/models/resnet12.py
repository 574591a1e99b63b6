"""ResNet-12, as the paper has it and in two other layouts."""

from collections.abc import Sequence
from typing import Literal, get_args

from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, leaky_relu, max_pool2d

from hypermix_fast.common.errors import check_choice
from hypermix_fast.models.winograd import Conv3x3

Pooling = Literal["average", "max", "early"]


class ResNet12(nn.Module):
    """Four residual blocks of three 3x3 convolutions: normalised images [B, 3, H, W] -> [B, widths[-1]].

    `pooling` is "average" after the first three blocks (the paper), "max" after all four (RFS, SKD and
    FEAT), or "early": a max pool right after the first convolution of the first three, at half the cost.
    """

    def __init__(self, widths: Sequence[int] = (64, 160, 320, 640), pooling: Pooling = "average") -> None:
        super().__init__()
        check_choice("pooling", pooling, get_args(Pooling))
        self.widths, self.pooling = list(widths), pooling
        last = len(self.widths) - 1
        self.blocks = nn.ModuleList(
            _Block(inputs, outputs, pooling if index < last or pooling == "max" else None)
            for index, (inputs, outputs) in enumerate(zip([3, *self.widths], self.widths, strict=False))
        )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x.mean((2, 3))

    def stages(self, x: Tensor) -> list[Tensor]:
        """The spatial mean of each block's output. The last is what `forward` returns."""
        means = []
        for block in self.blocks:
            x = block(x)
            means.append(x.mean((2, 3)))
        return means


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, pooling: Pooling | None) -> None:
        super().__init__()
        self.pooling = pooling
        self.conv1, self.bn1 = Conv3x3(inputs, outputs), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = Conv3x3(outputs, outputs), nn.BatchNorm2d(outputs)
        self.conv3, self.bn3 = Conv3x3(outputs, outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(x)
        if self.pooling == "early":
            x, y = avg_pool2d(x, 2), max_pool2d(y, 2)
        y = self.conv2(_activate(self.bn1(y)))
        y = self.conv3(_activate(self.bn2(y)))
        y = _activate(self.bn3(y).add_(self.downsample(x)))
        if self.pooling == "average":
            return avg_pool2d(y, 2)
        return max_pool2d(y, 2) if self.pooling == "max" else y


def _activate(x: Tensor) -> Tensor:
    return leaky_relu(x, 0.1, inplace=True)
