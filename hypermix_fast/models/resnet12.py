"""ResNet-12, as the paper has it and in two other layouts."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Literal, get_args

from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, leaky_relu, max_pool2d

from hypermix_fast.common.errors import InputError, check_choice
from hypermix_fast.models.adapter import Adapter

Pooling = Literal["average", "max", "early"]


class ResNet12(nn.Module):
    """Four residual blocks of three 3x3 convolutions: normalised images [B, 3, H, W] -> [B, widths[-1]].

    Args:
        widths: The number of channels in each block.
        pooling: "average" pools after the first three blocks, as the paper does. "max" pools after all four,
            as RFS, SKD and FEAT do. "early" max-pools right after the first convolution of the first three
            blocks, which halves the cost.
    """

    def __init__(self, widths: Sequence[int] = (64, 160, 320, 640), pooling: Pooling = "average") -> None:
        super().__init__()
        check_choice("pooling", pooling, get_args(Pooling))
        self.widths, self.pooling = _checked_widths(widths), pooling
        last = len(self.widths) - 1
        self.blocks = nn.ModuleList(
            _Block(inputs, outputs, pooling if index < last or pooling == "max" else None)
            for index, (inputs, outputs) in enumerate(zip([3, *self.widths], self.widths, strict=False))
        )

    def forward(self, x: Tensor) -> Tensor:
        """The spatial mean of the last block's output.

        Args:
            x: Normalised images [B, 3, H, W].
        """
        for block in self.blocks:
            x = block(x)
        return x.mean((2, 3))

    def stages(self, x: Tensor) -> list[Tensor]:
        """The spatial mean of each block's output. The last is what `forward` returns.

        Args:
            x: Normalised images [B, 3, H, W].
        """
        means = []
        for block in self.blocks:
            x = block(x)
            means.append(x.mean((2, 3)))
        return means


class ResNet12Adapter(Adapter):
    channels_last = capturable = any_size = scale_free = True

    def stages(self, network: Any, x: Tensor) -> list[Tensor]:
        means: list[Tensor] = network.stages(x)
        return means

    def transfer_stages(self, network: Any) -> int:
        return min(2, len(network.widths))

    def describe(self, network: Any) -> dict[str, Any]:
        if type(network) is not ResNet12:
            return Adapter().describe(network)
        return {"kind": "resnet12", "widths": network.widths, "pooling": network.pooling}

    def build(self, description: dict[str, Any], image_size: int) -> nn.Module:
        return ResNet12(description["widths"], description["pooling"])


def adapter_for(network: nn.Module, ignore_forward: bool = False) -> Adapter:
    """The adapter for a module that came without one.

    `ResNet12.stages` does not go through `forward`, so it is used only if `forward` is unchanged.
    """
    if not isinstance(network, ResNet12):
        return Adapter()
    hooked = network._forward_hooks or network._forward_pre_hooks
    unchanged = getattr(network.forward, "__func__", None) is ResNet12.forward and not hooked
    return ResNet12Adapter() if unchanged or ignore_forward else Adapter()


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, pooling: Pooling | None) -> None:
        super().__init__()
        self.pooling = pooling
        self.conv1, self.bn1 = _conv3x3(inputs, outputs), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv3x3(outputs, outputs), nn.BatchNorm2d(outputs)
        self.conv3, self.bn3 = _conv3x3(outputs, outputs), nn.BatchNorm2d(outputs)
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


def _checked_widths(widths: Any) -> list[int]:
    values = list(widths) if isinstance(widths, Iterable) else []
    if not values or not all(isinstance(width, Integral) and int(width) > 0 for width in values):
        raise InputError(
            f"widths must be a list of whole numbers above 0, one for each block, not {widths!r}"
        )
    return [int(width) for width in values]


def _conv3x3(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)


def _activate(x: Tensor) -> Tensor:
    return leaky_relu(x, 0.1, inplace=True)
