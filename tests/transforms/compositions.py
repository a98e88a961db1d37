"""Random models: a trunk of layers on [n, m, WIDTH], with the rewrites' patterns as its heads.

They have what exporters leave behind: one name for unrelated axes, stale declared shapes, old
opsets, and inner values that are also outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from tests.nets import FLOAT, INT64, Net, tensor
from tests.transforms.patterns import PATTERNS, affines, attention, away_from_zero, gelu, pick

WIDTH = 8
_LISTS = {"ReduceSum": "axes", "Split": "split", "Squeeze": "axes", "Unsqueeze": "axes"}


class VersionedNet(Net):
    """Takes operators as opset 17 has them, and writes them as an older one does."""

    def __init__(self, seed: int, opset: int) -> None:
        super().__init__(seed=seed)
        self.opset = opset
        # What the patterns' "x" stands for.
        self.source = "x"

    def op(self, op_type: str, *inputs: str, out: str = "", **attrs: Any) -> str:
        inputs = tuple(self.source if name == "x" else name for name in inputs)
        if op_type == "LayerNormalization" and self.opset < 17:
            return self.norm(*inputs, axes=[1, 2] if attrs.get("axis") == 1 else [-1])
        if op_type == "HardSwish" and self.opset < 14:
            op_type = "Softsign"
        if op_type in _LISTS and self.opset < 13 and len(inputs) == 2:
            given = next(w for w in self.weights if w.name == inputs[1])
            inputs, attrs[_LISTS[op_type]] = inputs[:1], numpy_helper.to_array(given).tolist()
        return super().op(op_type, *inputs, out=out, **attrs)

    def norm(self, x: str, gain: str, *shift: str, axes: list[int]) -> str:
        centred = self.op("Sub", x, self.op("ReduceMean", x, axes=axes))
        variance = self.op("ReduceMean", self.op("Pow", centred, self.const(2)), axes=axes)
        root = self.op("Sqrt", self.op("Add", variance, self.const(1e-5)))
        y = self.op("Mul", self.op("Div", centred, root), gain)
        return self.op("Add", y, *shift) if shift else y


def size(net: Net, x: str, axis: int) -> str:
    return net.op("Slice", net.op("Shape", x), net.ints(axis), net.ints(axis + 1))


def convolved(net: Net, x: str) -> str:
    """Convolve along m, in one or two dimensions, and give rows of WIDTH again."""
    rank, op_type = pick(net, 1, 2), pick(net, "Conv", "Conv", "ConvTranspose")
    x, channels = net.op("Transpose", x, perm=[0, 2, 1]), WIDTH
    if rank == 2:
        x = net.op("Transpose", net.op("Reshape", x, net.ints(0, 4, 2, -1)), perm=[0, 1, 3, 2])
        channels = 4
    taps, dilation = pick(net, 1, 1, 2, 3, 5), pick(net, 1, 1, 2) if op_type == "Conv" else 1
    reach, filters = (taps - 1) * dilation, pick(net, channels, 2)
    front = pick(net, 0, reach // 2, reach)
    attributes: dict[str, Any] = {"dilations": [dilation, 1][:rank]}
    if op_type == "Conv" and dilation == 1 and pick(net, 0, 1):
        attributes["auto_pad"] = pick(net, "SAME_UPPER", "SAME_LOWER")
    else:
        attributes["pads"] = [*[front, 0][:rank], *[reach - front, 0][:rank]]
    ends = (filters, channels) if op_type == "Conv" else (channels, filters)
    weight = net.const(net.normal(*ends, *[taps, 1][:rank], scale=(taps * channels) ** -0.5))
    y = net.op(
        op_type, x, weight, *[net.const(net.normal(filters))] * pick(net, 0, 1), **attributes
    )
    y = net.op(pick(net, "Relu", "Tanh"), y)
    y = net.op("Transpose", y, perm=[0, *range(2, rank + 2), 1])
    return net.dense(net.op("Reshape", y, net.ints(0, 0, filters * rank)), filters * rank, WIDTH)


def masked_attention(net: Net, x: str) -> str:
    """A layer of BERT, whose mask may have one row for all samples."""

    def norm(y: str) -> str:
        return net.op("LayerNormalization", y, *(away_from_zero(net, WIDTH) for _ in range(2)))

    def project(perm: list[int]) -> str:
        heads = net.op("Reshape", net.dense(x, WIDTH, WIDTH), net.ints(0, 0, 2, 4))
        return net.op("Transpose", heads, perm=perm)

    mask = net.op("Unsqueeze", net.op("Unsqueeze", "mask", net.ints(1)), net.ints(2))
    mask = net.op("Sub", net.const(1), net.op("Cast", mask, to=FLOAT))
    mask = net.op("Mul", mask, net.const(-3e38))
    x = norm(net.op("Add", x, "other"))
    scores = net.op(
        "Div", net.op("MatMul", project([0, 2, 1, 3]), project([0, 2, 3, 1])), net.const(2)
    )
    weights = net.op("Softmax", net.op("Add", scores, mask), axis=3)
    if pick(net, 0, 0, 1):
        weights = net.op("Where", net.op("IsNaN", weights), net.const(0), weights)
    mixed = net.op("Transpose", net.op("MatMul", weights, project([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    mixed = net.op("Reshape", mixed, net.ints(0, 0, WIDTH))
    return norm(net.op("Add", net.dense(mixed, WIDTH, WIDTH), x))


def halves(net: Net, x: str) -> str:
    if pick(net, 0, 1):
        parts = [net.op("Split", x, net.ints(3, 5), axis=2), f"rest{len(net.nodes)}"]
        net.nodes[-1].output.append(parts[1])
    else:
        parts = [net.op("Slice", x, *map(net.ints, span), net.ints(2)) for span in ((0, 3), (3, 9))]
    return net.op("Concat", net.op("Neg", parts[1]), parts[0], axis=2)


def sequence_first(net: Net, x: str) -> str:
    rows = net.dense(net.op("Transpose", x, perm=[1, 0, 2]), WIDTH, WIDTH)
    return net.op("Transpose", rows, perm=[1, 0, 2])


def shaped_by_other(net: Net, x: str) -> str:
    """Use the sizes of another input, which its names say are those of `x`."""
    x = net.op("Expand", x, net.op("Shape", "other"))
    ratio = (net.op("Cast", size(net, pick(net, "other", x), i), to=FLOAT) for i in (0, 1))
    return net.op("Add", x, net.op("Tanh", net.op("Div", *ratio)))


def shuffled_weights(net: Net, x: str) -> str:
    cube = net.op("Reshape", "weights", net.ints(2, 2, 2, 2, 4))
    matrix = net.op("Reshape", net.op("Transpose", cube, perm=[1, 0, 3, 2, 4]), net.ints(8, 8))
    if getattr(net, "opset", 17) >= 12:
        return net.op("Einsum", x, matrix, equation="nmk,kj->nmj")
    return net.op("MatMul", x, matrix)


def logarithm(net: Net, x: str) -> str:
    zeros = net.op("Floor", net.op("Sigmoid", net.op("Tanh", x)))
    return net.op(
        "Add", x, net.op("Tanh", net.op("Div", zeros, net.op("Add", zeros, net.const(1e-9))))
    )


LAYERS: list[Callable[[Net, str], str]] = [
    convolved,
    convolved,
    convolved,
    masked_attention,
    masked_attention,
    halves,
    sequence_first,
    shaped_by_other,
    shuffled_weights,
    logarithm,
    lambda net, x: affines(net, net.dense(x, WIDTH, WIDTH), (WIDTH,), ("Add", "Mul", "Div")),
    lambda net, x: gelu(net, x, pick(net, False, True)),
    lambda net, x: net.op("Add", x, attention(net, x, x, 2, WIDTH)),
    lambda net, x: net.op("Softmax", x, axis=pick(net, 1, 2, -1)),
    lambda net, x: net.op("Add", x, "other"),
    lambda net, x: net.op("Slice", x, net.ints(pick(net, 1, 2)), net.ints(9), net.ints(1)),
]


def head(net: VersionedNet, name: str, trunk: str, hit: bool) -> str:
    """Add a pattern, and before it the nodes that give the trunk the shape that it reads."""
    start, net.source = len(net.nodes), f"head{len(net.nodes)}"
    made = PATTERNS[name](net, hit)
    pattern, source = net.nodes[start:], net.source
    del net.nodes[start:]
    net.prefix = f"{source}_"
    fixed = [n for n in made.shape if isinstance(n, int)]
    if made.dtype == INT64:
        # Whole numbers that rounding in the trunk cannot move.
        ids = net.op("Mod", "ids", net.const(made.span[1] - made.span[0], np.int64))
        x = net.op("Slice", ids, net.ints(0), net.ints(fixed[0]), net.ints(1))
        x = net.op("Add", x, net.const(made.span[0], np.int64))
    else:
        x = net.op("MatMul", trunk, net.matrix(WIDTH, math.prod(fixed)))
        x = net.op("Reshape", x, net.ints(0, 0, *fixed))
        order = [1 if n == "m" else 0 if n == "n" else -1 for n in made.shape]
        if 1 in order:
            rest = iter(range(2, len(order)))
            x = net.op("Transpose", x, perm=[i if i >= 0 else next(rest) for i in order])
        else:
            x = net.op("ReduceMean", x, axes=[1], keepdims=0)
    net.op("Identity", x, out=source)
    net.prefix = f"after_{source}_"
    net.nodes += pattern
    return made.result


def composition(seed: int) -> onnx.ModelProto:
    net = VersionedNet(seed, opset=(17, 13, 17, 11)[seed % 4])
    x, inner = "data", []
    # A few seeds in a row have every layer and every pattern between them.
    layers = [LAYERS[(2 * seed + i) % len(LAYERS)] for i in (0, 1)]
    layers += [pick(net, *LAYERS) for _ in range(pick(net, 0, 1, 2))]
    for index in net.rng.permutation(len(layers)):
        x = layers[index](net, x)
    inner += [node.output[0] for node in net.nodes if node.op_type in ("Add", "MatMul", "Conv")]
    names = list(PATTERNS)
    results = [head(net, names[seed % len(names)], x, hit=True)]
    results.append(head(net, pick(net, *names), x, hit=pick(net, False, True)))
    if seed >= len(names) and pick(net, 0, 1):
        # With no other reader, a Slice of the trunk can move up through it.
        start, end = pick(net, (0, 1), (2, 4))
        results = [
            net.op("Slice", x, net.ints(start), net.ints(end), net.ints(1)),
            *results[: seed % 3],
        ]
    if inner and pick(net, 0, 1):
        results.append(pick(net, *inner))
    n, m = pick(net, ("n", "m"), ("size", "size"), ("n", "m"), (None, None))
    inputs = [
        tensor("data", [n, m, WIDTH]),
        tensor("other", [n, m, WIDTH]),
        tensor("mask", [n, m], INT64),
        tensor("ids", [n, 8], INT64),
        tensor("weights", [WIDTH * WIDTH]),
    ]
    net.weights.append(numpy_helper.from_array(net.normal(WIDTH * WIDTH, scale=0.3), "weights"))
    model = net.model(inputs, [tensor(name, None) for name in dict.fromkeys(results)], net.opset)
    if x not in results:
        model.graph.value_info.append(tensor(x, pick(net, [n, m, WIDTH], [m, n, WIDTH])))
    return model
