"""Hand-written GELU becomes the runtime's one-pass kernel, however it was spelled.

    exact:  x / 2 * (1 + erf(x / sqrt(2)))
    tanh:   x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))

The spellings that PyTorch exports are left alone, because the runtime fuses those itself.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph import polynomial
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN, kind, made_by, operand, rank, scalar
from autotune.transforms.graph.polynomial import ARITHMETIC, Polynomial, nearby
from autotune.transforms.graph.sweep import substitute, sweep

_SLOPE = math.sqrt(2 / math.pi)
_ARGUMENTS = {"Erf": {"x": math.sqrt(0.5)}, "Tanh": {"x": _SLOPE, "xxx": _SLOPE * 0.044715}}
_DEPTH = 8


@dataclass(frozen=True)
class Gelu:
    """A GELU from `x` to `result`."""

    x: ir.Value
    result: ir.Value
    tanh: bool


def fuse_gelu(model: ir.Model, settings: Settings, /) -> Outcome:
    """Fuse every hand-written GELU that the runtime would miss."""

    def step(node: ir.Node, emit: Emitter) -> bool:
        found = match_gelu(node)
        if found is None or _runtime_fuses(node, found):
            return False
        substitute(found.result, emit_gelu(model, emit, found.x, tanh=found.tanh))
        return True

    return sweep(model, "gelu", step, "no hand-written GELU that the runtime does not fuse itself")


def match_gelu(node: ir.Node) -> Gelu | None:
    """Find the GELU around an Erf or Tanh node."""
    if kind(node) not in _ARGUMENTS or operand(node).dtype != ir.DataType.FLOAT:
        return None
    for x in nearby(operand(node), ARITHMETIC, up=True, limit=_DEPTH):
        if polynomial.equal(_expand(operand(node), {x: "x"}), _ARGUMENTS[node.op_type]):
            leaves = {x: "x", node.outputs[0]: "f"}
            for result in nearby(node.outputs[0], ARITHMETIC, up=False, limit=_DEPTH):
                if polynomial.equal(_expand(result, leaves), {"x": 0.5, "fx": 0.5}):
                    return Gelu(x, result, tanh=node.op_type == "Tanh")
    return None


def emit_gelu(model: ir.Model, emit: Emitter, x: ir.Value, *, tanh: bool) -> ir.Value:
    """Add the standard operator where the opset has it, or else the runtime's own."""
    if model.opset_imports[""] >= 20:
        return emit.op("Gelu", x, approximate="tanh" if tanh else "none")
    model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
    return emit.op("FastGelu" if tanh else "Gelu", x, domain=RUNTIME_DOMAIN)


def _expand(value: ir.Value, leaves: dict[ir.Value, str], depth: int = _DEPTH) -> Polynomial | None:
    if value in leaves:
        return {leaves[value]: 1.0}
    if (number := scalar(value)) is not None:
        # A constant with more axes than x would add them to the result.
        return {"": number} if rank(value) <= max(0, *map(rank, leaves)) else None
    node = value.producer()
    if node is None or not depth:
        return None
    return polynomial.combine(node, lambda inner: _expand(inner, leaves, depth - 1))


def _runtime_fuses(node: ir.Node, found: Gelu) -> bool:
    last = made_by(found.result, "Mul")
    if last is None or found.x in last.inputs:
        return False
    if found.tanh:
        return any(kind(reader) == "Pow" for reader in found.x.consumers())
    return made_by(operand(node), "Div") is not None
