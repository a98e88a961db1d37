"""Hand-written normalization becomes the runtime's fused kernel, however it was spelled.

    layer:  (x - E[x]) / sqrt(V + epsilon) * gain + shift,  V = E[(x - E[x])^2] = E[x^2] - E[x]^2
    RMS:    x / sqrt(E[x^2] + epsilon) * gain

The kernels work on the last axis, so another axis is transposed there and back; the runtime
cancels such a Transpose against its neighbour where it can. The spelling that PyTorch exports
over the last axis is left alone, because the runtime fuses that itself.

Where the graph squares x - E[x], that difference stays and only the rest is fused, as an RMS
normalization of it. At a large mean, the rounding of E[x] shows in every output, and the kernel
would round it differently.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph import polynomial
from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.nodes import (
    constant,
    kind,
    made_by,
    only_reader,
    operand,
    per_channel,
    rank,
    reduced_axes,
    scalar,
)
from autotune.transforms.graph.polynomial import ARITHMETIC, Polynomial, nearby
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import substitute, sweeping

_REDUCTIONS = ("ReduceMean", "ReduceSum")
_VIEWS = ("Expand", "Reshape", "Unsqueeze")
_BETWEEN = (*ARITHMETIC, *_REDUCTIONS, *_VIEWS, "Max", "Relu", "Reciprocal")
# Factors: x, its mean m, its mean square q, the inverse deviation r and the gain g.
_VARIANCE = {"q": 1.0, "mm": -1.0}
_MOMENTS = {0: "", 1: "m", 2: "q"}
_REACH = 24


@sweeping("norm", "no hand-written normalization that the runtime does not fuse itself")
def fuse_norm(root: ir.Node, emit: Emitter) -> bool:
    """Fuse every hand-written layer or RMS normalization that the runtime would miss."""
    norm, above = _recognized(root)
    return bool(norm and not norm.runtime_fuses() and norm.replace(emit, norm.difference(above)))


@sweeping("norm", "no normalization that the runtime fuses itself")
def fuse_as_the_runtime(root: ir.Node, emit: Emitter) -> bool:
    """Fuse the others, before a later stage makes them unrecognizable to the runtime."""
    norm, _ = _recognized(root)
    return bool(norm and norm.runtime_fuses() and norm.replace(emit, None))


def _recognized(root: ir.Node) -> tuple[_Norm | None, list[ir.Value]]:
    """Find the normalization around a square root, and the values that the root depends on."""
    if kind(root) != "Sqrt" or operand(root).dtype != ir.DataType.FLOAT:
        return None, []
    above = list(nearby(operand(root), _BETWEEN, up=True, limit=_REACH))
    reductions = [node for value in above if (node := made_by(value, *_REDUCTIONS))]
    axes = reduced_axes(reductions[0]) if reductions else None
    if axes is None or len(axes) != 1:
        return None, []
    # The farthest candidate comes first: x - E[x] would match too, as the input of an RMS norm.
    for x in reversed(above):
        shape = sizes(x) or []
        if len(shape) == rank(reductions[0].inputs[0]) and isinstance(shape[axes[0]], int):
            norm = _Norm(x, axes[0], root)
            if norm.match():
                return norm, above
    return None, []


class _Norm:
    """A guess that `root` is the square root in a normalization of `x` over `axis`."""

    def __init__(self, x: ir.Value, axis: int, root: ir.Node) -> None:
        self.x, self.axis, self.root = x, axis, root
        self.shape = sizes(x) or []
        self.width = int(self.shape[axis] or 0)
        self.gain: ir.Value | None = None
        self.result = x
        self.epsilon, self.centred = 0.0, False

    def match(self) -> bool:
        spread = self._expand(operand(self.root))
        if spread is None:
            return False
        self.epsilon = spread.pop("", 0.0)
        self.centred = polynomial.equal(spread, _VARIANCE)
        if self.epsilon < 0 or not (self.centred or polynomial.equal(spread, {"q": 1.0})):
            return False
        below = (*ARITHMETIC, *_VIEWS, "Reciprocal")
        best = None
        for value in nearby(self.root.outputs[0], below, up=False, limit=_REACH // 2):
            self.gain = None
            found, g = self._expand(value), "g" if self.gain else ""
            wanted = {f"{g}rx": 1.0, f"{g}mr": -1.0 if self.centred else 0.0}
            if polynomial.equal(found, wanted) and rank(value) == len(self.shape):
                best = value, self.gain
        if best is not None:
            self.result, self.gain = best
        return best is not None

    def runtime_fuses(self) -> bool:
        total = made_by(operand(self.root), "Add")
        mean = total and made_by(operand(total), "ReduceMean")
        square = mean and made_by(operand(mean), "Pow")
        divides = kind(only_reader(self.root.outputs[0])) == "Div"
        return bool(square) and divides and self.gain is not None and self._is_last()

    def difference(self, values: list[ir.Value]) -> ir.Value | None:
        """Find x - E[x] among the values that the variance is computed from."""
        gain = self.gain
        found = [v for v in values if polynomial.equal(self._expand(v), {"x": 1.0, "m": -1.0})]
        self.gain = gain
        return next((v for v in found if self.centred and rank(v) == len(self.shape)), None)

    def replace(self, emit: Emitter, difference: ir.Value | None) -> bool:
        if difference is not None:
            self.x, self.centred = difference, False
        gain, shift = self._per_position(self.gain), None
        result, reader = self.result, only_reader(self.result)
        if self.centred and reader is not None and kind(reader) == "Add":
            shift = self._per_position(reader.inputs[reader.inputs[0] is result])
            result = result if shift is None else reader.outputs[0]
        substitute(result, self._fused(gain, shift, emit))
        return True

    def _fused(self, gain: Array | None, shift: Array | None, emit: Emitter) -> ir.Value:
        weights = [emit.const(np.ones(self.width) if gain is None else gain)]
        weights += [] if shift is None else [emit.const(shift)]
        order = list(range(len(self.shape)))
        order[self.axis], order[-1] = order[-1], order[self.axis]
        y = self.x if self._is_last() else emit.transpose(self.x, *order)
        name = "LayerNormalization" if self.centred else "SimplifiedLayerNormalization"
        y = emit.op(name, y, *weights, axis=-1, epsilon=float(self.epsilon))
        return y if self._is_last() else emit.transpose(y, *order)

    def _is_last(self) -> bool:
        return self.axis == len(self.shape) - 1

    def _per_position(self, value: ir.Value | None) -> Array | None:
        """Read a constant that varies along the normalized axis only."""
        return per_channel(value, len(self.shape), self.axis, self.width)

    def _expand(self, value: ir.Value, depth: int = _REACH) -> Polynomial | None:
        if value is self.x:
            return {"x": 1.0}
        if (number := scalar(value)) is not None:
            return {"": number}
        if self.gain in (None, value) and self._per_position(value) is not None:
            self.gain = value
            return {"g": 1.0}
        node = value.producer()
        if node is None or not depth or kind(node) not in _BETWEEN:
            return None
        if node.op_type not in (*_REDUCTIONS, *_VIEWS):
            # A statistic that has lost its axis would broadcast along the wrong one.
            ranks = {rank(v) for v in node.inputs if constant(v) is None} | {rank(value)}
            gains = self.gain is None and any(
                scalar(v) is None and constant(v) is not None for v in node.inputs
            )
            if len(ranks) > 1 or (gains and rank(value) != len(self.shape)):
                return None
        return self._expand_node(node, lambda inner: self._expand(inner, depth - 1))

    def _expand_node(self, node: ir.Node, expand: polynomial.Expand) -> Polynomial | None:
        if node.op_type in ("Reciprocal", "Div") and node.inputs[-1] is self.root.outputs[0]:
            above = expand(operand(node)) if node.op_type == "Div" else {"": 1.0}
            return above and polynomial.times(above, {"r": 1.0})
        if node.op_type in ARITHMETIC:
            return polynomial.combine(node, expand)
        if node.op_type in ("Max", "Relu"):
            # Clamping a variance at zero only guards against rounding.
            rest = [v for v in node.inputs if v is not None and scalar(v) != 0]
            inner = expand(rest[0]) if len(rest) == 1 else None
            return inner if polynomial.equal(inner, _VARIANCE) else None
        inner = expand(operand(node))
        if inner is None or node.op_type == "Reciprocal":
            return None
        if node.op_type in _REDUCTIONS:
            return self._reduce(node, inner)
        kept = [1 if i == self.axis else size for i, size in enumerate(self.shape)]
        statistic = not any("x" in term or "g" in term for term in inner)
        aligned = sizes(node.outputs[0]) == kept and None not in kept
        moves = node.op_type == "Expand" and rank(node.inputs[0]) != len(kept)
        return inner if statistic and aligned and not moves else None

    def _reduce(self, node: ir.Node, inner: Polynomial) -> Polynomial | None:
        whole = rank(node.inputs[0]) == len(self.shape) and any("x" in term for term in inner)
        if not whole or reduced_axes(node) != [self.axis]:
            return None
        mean: Polynomial = {}
        for term, factor in inner.items():
            if term.count("x") not in _MOMENTS or "g" in term:
                return None
            key = "".join(sorted(term.replace("x", "") + _MOMENTS[term.count("x")]))
            mean[key] = mean.get(key, 0) + factor
        return polynomial.times(mean, {"": self.width if node.op_type == "ReduceSum" else 1})
