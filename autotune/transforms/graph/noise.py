"""Holding a random model's noise fixed, so that two forms of it can be compared.

Each random node reads its values from a seeded table instead: value i of its output is entry
i mod n. Unlike a `seed` attribute, that gives the same noise on every run and every provider.
Such a model is only checked. What is timed and shipped keeps its random nodes.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from autotune.model.facts import DRAWS
from autotune.native.layer import DOMAIN
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.normalize import prune

# A prime, so that the noise does not repeat along any axis.
_ENTRIES = 16381
# The opsets that brought Range, reshaping to an empty axis, and CastLike.
_MIN_OPSET, _ALLOW_ZERO_OPSET, _CAST_LIKE_OPSET = 11, 14, 15


def hold_noise(model: ir.Model) -> int:
    """Replace the random nodes that can be replaced, and count them."""
    opset = model.opset_imports.get("", 0)
    if opset < _MIN_OPSET:
        return 0
    if model.functions:
        # Native kernels draw nothing, and without their functions they would go unchecked.
        InlinePass(lambda function: function.domain != DOMAIN)(model)
    if random_nodes(model):
        model.graph.sort()
        prune(model)
    nodes = random_nodes(model)
    for node in nodes:
        emit = Emitter(node, "noise")
        noise = _noise(emit, node, opset)
        if node.op_type == "Bernoulli":
            noise = emit.op("Less", noise, emit.op("Cast", node.inputs[0], to=ir.DataType.FLOAT))
        like = node.inputs[0] if node.inputs else None
        dtype = node.attributes.get_int("dtype") or (like.dtype if like else ir.DataType.FLOAT)
        if dtype is None and opset >= _CAST_LIKE_OPSET:
            emit.replace(emit.op("CastLike", noise, like))
        else:
            emit.replace(emit.op("Cast", noise, to=int(dtype or ir.DataType.FLOAT)))
    return len(nodes)


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """List the random nodes whose noise can be held fixed."""
    return [node for node in model.graph.all_nodes() if node.op_type in DRAWS and not node.domain]


def _noise(emit: Emitter, node: ir.Node, opset: int) -> ir.Value:
    rng, given = np.random.default_rng(0), node.attributes.get_float
    if "Normal" in node.op_type:
        table = rng.normal(given("mean", 0.0), given("scale", 1.0), _ENTRIES)
    else:
        table = rng.uniform(given("low", 0.0), given("high", 1.0), _ENTRIES)
    if node.inputs:
        shape = emit.op("Shape", node.inputs[0])
    else:
        shape = emit.ints(*node.attributes["shape"].as_ints())
    zero, one, entries = (emit.const(number, np.int64) for number in (0, 1, _ENTRIES))
    count = emit.op("Size", emit.op("ConstantOfShape", shape))
    places = emit.op("Mod", emit.op("Range", zero, count, one), entries)
    empty: dict[str, Any] = {"allowzero": 1} if opset >= _ALLOW_ZERO_OPSET else {}
    return emit.op("Reshape", emit.op("Gather", emit.const(table), places), shape, **empty)
