"""3x3 convolutions by Winograd's F(4x4, 3x3), for float32 on the CPU.

A 4x4 output tile takes 36 multiplications a channel pair instead of 144 (Lavin and Gray, 2016), and every
step is a matrix product. The result differs from the direct sum by a few parts in a million.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

# Narrower layers spend more on the transforms than they save, and so do a handful of tiles.
MIN_CHANNEL_PAIRS = 2048
_MIN_TILES = 32
# A chunk of this many tiles stays in the cache between its steps.
_CHUNK_TILES = 256
# Only AMD's CPUs have SSE4a. There torch's convolutions use AVX-512 and its matrix products are half as fast.
_PAYS = not all(torch.cpu.get_capabilities().get(flag) for flag in ("sse4a", "avx512_f"))


def _squared(rows: list[list[float]]) -> Tensor:
    """The 2-D form of a 1-D transform, for flattened tiles."""
    matrix = torch.tensor(rows, dtype=torch.float64, device="cpu")
    return torch.kron(matrix, matrix).float()


with torch.inference_mode(False):
    INPUT = _squared(
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ]
    )
    FILTER = _squared(
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ]
    )
    OUTPUT = _squared([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
    # A 4x4 map is one tile whose border is all padding.
    _LONE_INPUT = INPUT.view(36, 6, 6)[:, 1:5, 1:5].reshape(36, 16)
    # The filter tap that joins each output pixel of a 2x2 map to each input pixel.
    _DENSE_TAPS = torch.tensor([4, 5, 7, 8, 3, 4, 6, 7, 1, 2, 4, 5, 0, 1, 3, 4], device="cpu")


class Conv3x3(nn.Conv2d):
    """A padded 3x3 convolution without bias, which takes the Winograd path where that is faster."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or torch._C._is_tracing() or not x.is_cpu:
            return super().forward(x)
        height, width = x.shape[-2:]
        if (
            self.in_channels * self.out_channels < MIN_CHANNEL_PAIRS
            or len(x) * height * width < 16 * _MIN_TILES
        ):
            return super().forward(x)
        if (height, width) == (2, 2):
            return dense_conv(x, self.weight.to(x.dtype))
        # Fewer bits could not bear the transforms' rounding.
        full = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if _PAYS and full and min(height, width) >= 4:
            return winograd_conv(x, self.weight)
        return super().forward(x)


def dense_conv(x: Tensor, weight: Tensor) -> Tensor:
    """For 2x2 maps, where every pixel sees every other: one matrix product, none of it on padding."""
    taps = weight.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, _DENSE_TAPS)
    y = x.permute(0, 2, 3, 1).flatten(1) @ taps.view(4 * len(weight), -1).T
    return y.view(len(x), -1, 2, 2).contiguous(memory_format=torch.channels_last)


def winograd_conv(x: Tensor, weight: Tensor) -> Tensor:
    """x [B, C, H, W], weight [O, C, 3, 3] -> [B, O, H, W], channels last: conv2d with a padding of 1."""
    height, width = x.shape[-2:]
    filters = (FILTER @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, *weight.shape[:2])
    maps = x.permute(0, 2, 3, 1)
    ragged = height % 4 or width % 4
    if ragged:
        maps = pad(maps, (0, 0, 0, -width % 4, 0, -height % 4))
    result: Tensor = _Winograd.apply(maps, filters)
    if ragged:
        result = result[:, :height, :width].contiguous()
    return result.permute(0, 3, 1, 2)


class _Winograd(torch.autograd.Function):
    """maps [B, H, W, C] with sides that 4 divides, transformed filters [36, O, C] -> [B, H, W, O]."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, filters: Tensor) -> Tensor:
        batch, height, width, _ = maps.shape
        result = maps.new_empty(batch, height, width, filters.shape[1])
        ctx.chunk = max(1, 16 * _CHUNK_TILES // (height * width))
        kept = []
        for source, target in zip(maps.split(ctx.chunk), result.split(ctx.chunk), strict=True):
            spectra = _to_spectra(source)
            tiles = _tiles(target)
            tiles.copy_(_convolve(spectra, filters).view(tiles.shape))
            if ctx.needs_input_grad[1]:
                kept.append(spectra)
        ctx.save_for_backward(maps, filters, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        maps, filters, *kept = ctx.saved_tensors
        if torch.is_grad_enabled():
            # A second derivative is wanted, so autograd must see the steps.
            _, pull_back = torch.func.vjp(lambda x, w: _convolve(_to_spectra(x), w), maps, filters)[:2]
            return pull_back(_tiles(grad).reshape(16, -1))  # type: ignore[no-any-return]
        grad_maps = grad.new_empty(maps.shape) if ctx.needs_input_grad[0] else None
        grad_filters = torch.zeros_like(filters) if ctx.needs_input_grad[1] else None
        for index, part in enumerate(grad.split(ctx.chunk)):
            spectra = (OUTPUT.T @ _tiles(part).reshape(16, -1)).view(36, -1, part.shape[-1])
            if grad_filters is not None:
                grad_filters.baddbmm_(spectra.mT, kept[index])
            if grad_maps is not None:
                start = index * ctx.chunk
                _from_spectra(torch.bmm(spectra, filters), grad_maps[start : start + len(part)])
        return grad_maps, grad_filters


def _convolve(spectra: Tensor, filters: Tensor) -> Tensor:
    """[36, tiles, C], [36, O, C] -> the 16 outputs of each tile and channel, [16, tiles * O]."""
    return torch.mm(OUTPUT, torch.bmm(spectra, filters.mT).view(36, -1))


def _tiles(maps: Tensor) -> Tensor:
    """View [B, H, W, C] as [4, 4, B, H/4, W/4, C]."""
    tiles: Tensor = maps.unflatten(2, (-1, 4)).unflatten(1, (-1, 4))
    return tiles.permute(2, 4, 0, 1, 3, 5)


def _to_spectra(maps: Tensor) -> Tensor:
    """[B, H, W, C] -> [36, tiles, C], from overlapping 6x6 patches."""
    if maps.shape[1:3] == (4, 4):
        spectra = _LONE_INPUT @ _tiles(maps).reshape(16, -1)
    else:
        patches = pad(maps, (0, 0, 1, 1, 1, 1)).unfold(1, 6, 4).unfold(2, 6, 4)
        spectra = INPUT @ patches.permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
    return spectra.view(36, -1, maps.shape[-1])


def _from_spectra(spectra: Tensor, maps: Tensor) -> None:
    """Write the transpose of `_to_spectra` into `maps`: overlapping patches add up."""
    batch, height, width, channels = maps.shape
    tiles = _tiles(maps)
    if (height, width) == (4, 4):
        tiles.copy_((_LONE_INPUT.T @ spectra.view(36, -1)).view(tiles.shape))
        return
    patches = (INPUT.T @ spectra.view(36, -1)).view(6, 6, *tiles.shape[2:])
    padded = maps.new_zeros(batch, height + 4, width + 4, channels)
    total = _tiles(padded)
    total[:, :, :, :-1, :-1] = patches[:4, :4]
    total[:2, :, :, 1:, :-1] += patches[4:, :4]
    total[:, :2, :, :-1, 1:] += patches[:4, 4:]
    total[:2, :2, :, 1:, 1:] += patches[4:, 4:]
    maps.copy_(padded[:, 1 : height + 1, 1 : width + 1])
