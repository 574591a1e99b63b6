"""A backbone's graph for the CPU, with its 3x3 convolutions as Winograd's matrix products.

Maps are held as rows [pixels, B, C], with the pixels in the order in which the 4x4 output tiles come out. One
Gather then cuts a map into padded patches, and nothing is transposed from one convolution to the next.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, NodeProto

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.onnx.editing import Editor, attributes

# If 3x3 layers hold a smaller share of the work than this, the plain graph is as fast.
_MIN_SHARE = 0.6
# Layers with fewer pairs of input and output channels spend more on the transforms than they save.
MIN_CHANNEL_PAIRS = 2048


def _in_2d(rows: list[list[float]]) -> Floats:
    """The 2-D form of a 1-D transform, for flattened tiles."""
    return np.kron(rows, rows).astype(np.float32)


# F(4x4, 3x3) of Lavin and Gray (2016): a 4x4 output tile takes 36 multiplications a channel pair, not 144.
INPUT = _in_2d(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
FILTER = _in_2d(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
OUTPUT = _in_2d([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


class _Map(NamedTuple):
    channels: int
    height: int
    width: int

    @property
    def tiles(self) -> tuple[int, int]:
        return -(-self.height // 4), -(-self.width // 4)

    @property
    def rows(self) -> int:
        return 16 * prod(self.tiles)

    def pixels(self) -> tuple[Indices, Indices]:
        """The y and x of each row. Where 4 does not divide a side, the spare rows repeat its edge."""
        y, x = self.patches(4)
        return y.clip(max=self.height - 1), x.clip(max=self.width - 1)

    def patches(self, side: int) -> tuple[Indices, Indices]:
        """The y and x of a square at each tile's corner, flattened from [side, side, tiles]."""
        dy, dx, tile_y, tile_x = np.indices((side, side, *self.tiles)).reshape(4, -1)
        return 4 * tile_y + dy, 4 * tile_x + dx

    def row_of(self, y: Indices, x: Indices) -> Indices:
        """A pixel outside the map gets the row after the last."""
        inside = (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)
        row = np.ravel_multi_index((y % 4, x % 4, y // 4, x // 4), (4, 4, *self.tiles), "clip")
        return np.where(inside, row, self.rows)

    def in_reading_order(self) -> Indices:
        return self.row_of(*np.indices((self.height, self.width)).reshape(2, -1))


def with_winograd(model: ModelProto) -> ModelProto | None:
    """The same function, or None for a network that would gain little."""
    if not any(node.op_type == "Conv" for node in model.graph.node):
        return None
    rewriter = _Rewriter(onnx.shape_inference.infer_shapes(model))
    return rewriter.rewrite() if rewriter.share() >= _MIN_SHARE else None


class _Rewriter(Editor):
    def __init__(self, model: ModelProto) -> None:
        super().__init__(model, "winograd")
        self.maps = {name: _Map(*shape[1:]) for name, shape in self.shapes.items() if _is_map(shape)}
        self.rows: dict[str, str] = {}  # A map's name -> the name of its rows.

    def share(self) -> float:
        """How many of the multiplications lie in layers that Winograd speeds up."""
        total = gained = 0
        for node in self.model.graph.node:
            if node.op_type in ("Conv", "MatMul") and node.input[1] in self.constants:
                shape, weight = self.shapes.get(node.output[0], []), self.constants[node.input[1]].dims
                work = prod(weight) * prod(shape[2:] if node.op_type == "Conv" else shape[1:-1])
                total += work
                gained += work * (self._is_3x3(node) and prod(weight[:2]) >= MIN_CHANNEL_PAIRS)
        return gained / max(total, 1)

    def rewrite(self) -> ModelProto:
        """Every map is also converted back to [B, C, H, W]. `finish` drops the unused conversions."""
        for node in self.model.graph.node:
            result = node.output[0]
            if rows := self._in_rows(node):
                self.rows[result] = rows
                self._to_map(result)
            elif self._is_spatial_mean(node):
                self._mean(node)
            else:
                self.keep(node)
        return self.finish()

    def _in_rows(self, node: NodeProto) -> str | None:
        """The node's result as rows, or None if the node should stay as it is."""
        source = node.input[0] if node.input else ""
        if source not in self.maps or node.output[0] not in self.maps or len(node.output) > 1:
            return None
        if self._is_3x3(node):
            return self._conv_3x3(node)
        if node.op_type == "Add" and all(self.maps.get(name) == self.maps[source] for name in node.input):
            held = any(name in self.rows for name in node.input)
            return self.add("Add", *map(self._rows, node.input)) if held else None
        steps: dict[str, Callable[[NodeProto], str | None]] = {
            "Conv": self._conv_1x1,
            "MaxPool": self._pool,
            "AveragePool": self._pool,
            "Relu": self._activation,
            "LeakyRelu": self._activation,
        }
        return steps[node.op_type](node) if source in self.rows and node.op_type in steps else None

    def _is_3x3(self, node: NodeProto) -> bool:
        if node.op_type != "Conv" or node.input[0] not in self.maps or not self.has_fixed_weights(node):
            return False
        source, weight = self.maps[node.input[0]], self.constants[node.input[1]].dims
        return min(source[1:]) >= 4 and weight[1:] == [source.channels, 3, 3] and _is_plain(node, pads=1)

    def _conv_3x3(self, node: NodeProto) -> str:
        source, weight = self.maps[node.input[0]], self.array(node.input[1])
        y, x = source.patches(6)
        padded = self.add("Pad", self._reshape(self._rows(node.input[0]), source.rows, -1), [0, 0, 1, 0])
        patches = self._reshape(self.add("Gather", padded, source.row_of(y - 1, x - 1)), 36, -1)
        spectra = self._reshape(self.add("MatMul", INPUT, patches), 36, -1, source.channels)
        # ONNX Runtime works out this product as it loads, so the file holds 9 numbers a filter and not 36.
        filters = self.add("MatMul", FILTER, weight.transpose(2, 3, 1, 0).reshape(9, -1))
        products = self.add("MatMul", spectra, self._reshape(filters, 36, source.channels, -1))
        tiles = self.add("MatMul", OUTPUT, self._reshape(products, 36, -1))
        return self.add("Add", self._reshape(tiles, source.rows, -1, len(weight)), self.bias(node))

    def _conv_1x1(self, node: NodeProto) -> str | None:
        if not self.has_fixed_weights(node) or not _is_plain(node):
            return None
        source, weight, rows = self.maps[node.input[0]], self.array(node.input[1]), self.rows[node.input[0]]
        if weight.shape[1:] == (source.channels, 1, 1):
            flat = self._reshape(rows, -1, source.channels)
            product = self.add("Gemm", flat, weight[:, :, 0, 0].T, self.bias(node))
            return self._reshape(product, source.rows, -1, len(weight))
        if weight.shape == (source.channels, 1, 1, 1):
            return self.add("Add", self.add("Mul", rows, weight.ravel()), self.bias(node))
        return None

    def _activation(self, node: NodeProto) -> str:
        return self.add(node.op_type, self.rows[node.input[0]], **attributes(node))

    def _pool(self, node: NodeProto) -> str | None:
        if attributes(node)["kernel_shape"] != [2, 2] or not _is_plain(node, strides=2):
            return None
        source, (y, x) = self.maps[node.input[0]], self.maps[node.output[0]].pixels()
        rows = self.rows[node.input[0]]
        corners = [self.add("Gather", rows, source.row_of(2 * y + i, 2 * x + j)) for i, j in np.ndindex(2, 2)]
        if node.op_type == "MaxPool":
            return self.add("Max", *corners)
        return self.add("Mul", self.add("Sum", *corners), np.float32(0.25))

    def _is_spatial_mean(self, node: NodeProto) -> bool:
        if node.op_type != "ReduceMean" or node.input[0] not in self.rows or len(node.input) < 2:
            return False
        return self.has_fixed_weights(node) and sorted(self.array(node.input[1]) % 4) == [2, 3]

    def _mean(self, node: NodeProto) -> None:
        source = self.maps[node.input[0]]
        shares = np.zeros((1, source.rows), np.float32)
        shares[0, source.in_reading_order()] = 1 / (source.height * source.width)
        means = self.add("MatMul", shares, self._reshape(self.rows[node.input[0]], source.rows, -1))
        kept = [1, 1] * attributes(node).get("keepdims", 1)
        self.add("Reshape", means, [-1, source.channels, *kept], output=node.output[0])

    def _rows(self, name: str) -> str:
        if name not in self.rows:
            source = self.maps[name]
            y, x = source.pixels()
            flat = self._reshape(name, -1, source.height * source.width)
            rows = self.add("Gather", self.add("Transpose", flat, perm=[1, 0]), y * source.width + x)
            self.rows[name] = self._reshape(rows, source.rows, -1, source.channels)
        return self.rows[name]

    def _to_map(self, name: str) -> None:
        source = self.maps[name]
        rows = self.add("Gather", self._reshape(self.rows[name], source.rows, -1), source.in_reading_order())
        self.add("Reshape", self.add("Transpose", rows, perm=[1, 0]), [-1, *source], output=name)

    def _reshape(self, value: str, *shape: int) -> str:
        return self.add("Reshape", value, shape)


def _is_map(shape: list[int]) -> bool:
    """[B, C, H, W], with B alone left open."""
    return len(shape) == 4 and not shape[0] and all(shape[1:])


def _is_plain(node: NodeProto, pads: int = 0, strides: int = 1) -> bool:
    found = {"pads": [0] * 4, "strides": [1] * 2} | attributes(node)
    wanted = {"pads": [pads] * 4, "strides": [strides] * 2, "dilations": [1, 1], "auto_pad": b"NOTSET"}
    return all(found.get(name, value) == value for name, value in (wanted | {"ceil_mode": 0}).items())
