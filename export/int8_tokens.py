"""int8 for a vision transformer: the patch tokens run in integers, and the class token stays in float32.

The class token is the answer. It varies so little between images that 8 bits would erase the differences,
and it is only one row of the work. Rounding errors in the patch tokens mostly average out in attention.
Both kinds are laid out as [tokens, B, D], so that attention can read its heads without a transpose.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto

from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.engines.onnx.editing import DOMAIN, Editor, attributes, watch
from hypermix_fast.export.attention import with_fused_attention
from hypermix_fast.export.rounding import grid, round_weights

Array = NDArray[Any]

_SWAP = [1, 0, 2]
_MIDDLE = 128
_GELU_MINIMUM = -0.17
_GROUPS = 4
# A neuron that was quiet during calibration may fire on other photos, and clipping it is very harmful.
# So every group has at least this share of its layer's range.
_LEAST_RANGE = 0.5


class _Tokens(NamedTuple):
    """The names of a value's leading tokens (the class token, and any registers) and of its patch tokens."""

    leading: str
    patches: str


class _Rounded(NamedTuple):
    """Patch tokens as uint8. Their channels, taken in this `order`, are `steps * (value - 128) + centre`."""

    value: str
    order: Array
    steps: Array
    centre: Array


@dataclass
class _Seen:
    """Each channel's range over the calibration images, and sums that give the mean and the covariance."""

    low: Any = np.inf
    high: Any = -np.inf
    count: int = 0
    total: Any = 0
    products: Any = 0
    rows: list[Array] = field(default_factory=list)  # A few of the tokens themselves.

    def add(self, rows: Array) -> None:
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        sample = np.ascontiguousarray(rows[::3])
        self.count += len(sample)
        self.total += sample.sum(0)
        self.products += sample.T @ sample
        self.rows.append(sample[::13].copy())


def tokens_to_int8(model: ModelProto, images: Pixels, advance: Callable[[int], None]) -> ModelProto | None:
    """Calibrate on these images [n, H, W, 3]. None if the model is no transformer with a class token."""
    if not any(node.op_type == "Softmax" for node in model.graph.node):
        return None
    rewriter = _Rewriter(with_fused_attention(model) or model)
    if not rewriter.seen:
        return None
    for name, values in watch(rewriter.model, list(rewriter.seen), images, advance):
        rewriter.seen[name].add(values[:, rewriter.leading(name) :].reshape(-1, values.shape[2]))
    return rewriter.rewrite()


class _Rewriter(Editor):
    def __init__(self, model: ModelProto) -> None:
        super().__init__(model, "tokens")
        layers = (node for node in model.graph.node if node.op_type in ("MatMul", "Attention"))
        sources = (node.input[0] for node in layers if self.has_fixed_weights(node))
        self.seen = {name: _Seen() for name in sources if self.leading(name)}
        self._apart: dict[str, _Tokens] = {}
        self._rounded: dict[str, _Rounded] = {}

    def leading(self, name: str) -> int:
        """How many of a value's tokens [B, T, D] come before a square of patches."""
        shape = self.shapes.get(name, [])
        return shape[1] - isqrt(shape[1]) ** 2 if len(shape) == 3 else 0

    def rewrite(self) -> ModelProto:
        """Every value is also joined again, for any other op. `finish` drops the joins that nothing reads."""
        for node in self.model.graph.node:
            result = node.output[0]
            if self.leading(result) and (tokens := self._in_parts(node)):
                self._apart[result] = tokens
                self.add("Transpose", self.add("Concat", *tokens, axis=0), perm=_SWAP, output=result)
            else:
                self.keep(node)
        return self.finish()

    def _in_parts(self, node: NodeProto) -> _Tokens | None:
        op, result, settings = node.op_type, node.output[0], attributes(node)
        if linear := self.linear(result):
            # A product that a bias follows is rewritten together with that bias.
            sums = (reader.output[0] for reader in self.readers[result] if reader.op_type == "Add")
            return None if any(map(self.linear, sums)) else self._linear(*linear)
        if op == "Attention":
            return self._attention(node)
        if source := self.gelu(result):
            return _Tokens(*(self.add("Gelu", part, domain=DOMAIN) for part in self._parts(source)))
        if self._norm(result):
            parts = self._parts(node.input[0])
            return _Tokens(*(self.add(op, part, *node.input[1:], **settings) for part in parts))
        if op in ("Add", "Mul") and all(self.shapes.get(name) == self.shapes[result] for name in node.input):
            return _Tokens(*(self.add(op, *pair) for pair in zip(*map(self._parts, node.input), strict=True)))
        return None

    def _norm(self, name: str) -> NodeProto | None:
        """The LayerNorm over channels, with a gain and a shift, that computes a value."""
        node = self.made_by(name, "LayerNormalization")
        plain = node and attributes(node).get("axis", -1) in (-1, 2) and self.has_fixed_weights(node)
        return node if node and plain and len([*filter(None, node.input)]) == 3 else None

    def _parts(self, name: str) -> _Tokens:
        if name not in self._apart:
            ends = (0, self.leading(name)), (self.leading(name), self.shapes[name][1])
            slices = [self.add("Slice", name, [start], [stop], [1]) for start, stop in ends]
            self._apart[name] = _Tokens(*(self.add("Transpose", part, perm=_SWAP) for part in slices))
        return self._apart[name]

    def _attention(self, node: NodeProto) -> _Tokens:
        """The two products stay in float32. In integers they save little time, and lose much accuracy."""
        weights, biases = (np.hsplit(self.array(name), 3) for name in node.input[1:])
        q, k, v = (self._linear(node.input[0], *layer) for layer in zip(weights, biases, strict=True))
        width, settings = len(biases[0]), attributes(node)
        by_head = [0, -1, width // settings["num_heads"]]
        keys, values = (self.add("Reshape", self.add("Concat", *part, axis=0), by_head) for part in (k, v))
        strided: dict[str, Any] = {"transBatchB": 1, "domain": DOMAIN}
        scaled: dict[str, Any] = strided | {"transBatchA": 1, "transB": 1, "alpha": settings["scale"]}

        def attend(queries: str) -> str:
            scores = self.add("FusedMatMul", self.add("Reshape", queries, by_head), keys, **scaled)
            mixed = self.add("FusedMatMul", self.add("Softmax", scores), values, **strided)
            return self.add("Reshape", self.add("Transpose", mixed, perm=_SWAP), [0, -1, width])

        return _Tokens(*map(attend, q))

    def _linear(self, source: str, weight: Array, bias: Array) -> _Tokens:
        # The class token's weights are stored in half precision, and widened once as the graph loads.
        wide = self.add("Cast", weight.astype(np.float16), to=TensorProto.FLOAT)
        leading = self.add("Add", self.add("MatMul", self._parts(source).leading, wide), bias)
        return _Tokens(leading, self._integer_linear(source, weight, bias))

    def _integer_linear(self, source: str, weight: Array, bias: Array) -> str:
        if source not in self._rounded:
            self._rounded[source] = self._round_gelu(source) or self._round(source, weight)
        (value, order, steps, centre), seen = self._rounded[source], self.seen[source]
        mean = seen.total / seen.count
        covariance = (seen.products / seen.count - np.outer(mean, mean))[np.ix_(order, order)]
        integers, scales = round_weights(weight[order] * steps[:, None], covariance / np.outer(steps, steps))
        # The bias cancels the mean error, from rounding the weights and from rounding the inputs.
        rows = (np.vstack(seen.rows)[:, order] - centre) / steps
        rounded_mean = (mean[order] - centre) / steps + (np.rint(rows) - rows).mean(0)
        bias = bias + mean @ weight - rounded_mean @ integers * scales
        constants = integers, np.float32(1), scales, np.uint8(_MIDDLE), "", bias.astype(np.float32)
        return self.add("MatMulIntegerToFloat", value, *constants, domain=DOMAIN)

    def _round(self, source: str, weight: Array) -> _Rounded:
        """Give each channel its own step, which shares the error between it and its weights (SmoothQuant)."""
        seen, norm = self.seen[source], self._norm(source)
        centre = (seen.low + seen.high) / 2 * bool(norm)
        reach = np.maximum(seen.high - centre, centre - seen.low).clip(1e-6)
        steps = np.sqrt(reach / np.linalg.norm(weight, axis=1).clip(1e-6))
        steps *= (reach / steps).max() / (_MIDDLE - 1)
        if norm:  # It can scale and shift the channels at no cost.
            gain, shift = map(self.array, norm.input[1:])
            inputs = self._parts(norm.input[0]).patches, gain / steps, (shift - centre) / steps
            value = self.add(norm.op_type, *inputs, **attributes(norm))
        else:
            value = self.add("Mul", self._parts(source).patches, 1 / steps)
        value = self.add("QuantizeLinear", value, np.float32(1), np.uint8(_MIDDLE))
        return _Rounded(value, np.arange(len(steps)), steps, centre)

    def _round_gelu(self, source: str) -> _Rounded | None:
        """Compute an MLP's hidden layer in groups of neurons with like ranges, each with its own step."""
        if not (linear := self.linear(self.gelu(source) or "")):
            return None
        (inner, weight, bias), high = linear, self.seen[source].high
        order, parts = np.argsort(high), []
        steps, centre = np.empty((2, len(high)), np.float32)
        for places in np.array_split(np.arange(len(high)), min(_GROUPS, len(high))):
            group = order[places]
            step, zero = grid(_GELU_MINIMUM, max(high[group].max(), _LEAST_RANGE * high.max()))
            value = self._integer_linear(inner, weight[:, group], bias[group])
            parts.append(self.add("QuantizeLinear", self.add("Gelu", value, domain=DOMAIN), step, zero))
            steps[places], centre[places] = step, step * (_MIDDLE - int(zero))
        return _Rounded(self.add("Concat", *parts, axis=2), order, steps, centre)
