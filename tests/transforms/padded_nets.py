"""Small text models, with masks in the forms that exporters write, and masks to run them on."""

import numpy as np
import onnx

from tests.nets import FLOAT, INT64, Net, tensor

BOOL, INT32 = onnx.TensorProto.BOOL, onnx.TensorProto.INT32
LOWEST = -3.4e38
RUNTIME = "com.microsoft"
WIDTH, HEADS, POSITIONS = 12, 3, 40

MASKS = [
    np.array(mask)
    for mask in (
        [[1]],
        [[1, 1, 1]],
        *([[1] * count + [0] * (9 - count)] for count in (1, 2, 3)),
        [[1, 1, 0, 0, 0], [1, 0, 1, 0, 0]],
        [[0, 0, 1, 1, 0]],
        [[0, 0, 0]],
        [[1, 1, 0, 0], [0, 0, 0, 0]],
        [[1] * count + [0] * (POSITIONS - count) for count in (7, 1, 22)],
    )
]


def feeds(*masks, prefix=""):
    """Draw tokens for each mask, at its padded positions too."""
    rng = np.random.default_rng(0)
    return [
        {f"{prefix}ids": rng.integers(0, 50, np.shape(m)), f"{prefix}mask": np.array(m)}
        for m in masks
    ]


class Text(Net):
    """A model of the inputs `ids` and `mask`."""

    def scalar(self, value):
        return self.const(value, np.int64)

    def size(self, axis, of="ids"):
        return self.op("Gather", self.op("Shape", of), self.scalar(axis))

    def count(self, axis):
        return self.op("Range", self.scalar(0), self.size(axis), self.scalar(1))

    def embed(self, ids="ids", scale=1.0):
        return self.op("Gather", self.const(self.normal(50, WIDTH, scale=scale)), ids)

    def norm(self, x, scale=1.0):
        gain = self.const(scale + self.normal(WIDTH, scale=0.1))
        return self.op("LayerNormalization", x, gain, self.const(self.normal(WIDTH, scale=0.1)))

    def weight(self, mask="mask"):
        return self.op("Unsqueeze", self.op("Cast", mask, to=FLOAT), self.ints(2))

    def zeroed(self, x, mask="mask"):
        return self.op("Mul", x, self.weight(mask))

    def total(self, x):
        return self.op("ReduceSum", x, self.ints(1), keepdims=0)

    def mean(self, x, mask="mask"):
        count = self.op("Clip", self.total(self.weight(mask)), self.const(1e-9))
        return self.op("Div", self.total(self.zeroed(x, mask)), count)

    def pick(self, x, position=0):
        return self.op("Gather", x, self.scalar(position), axis=1)

    def keep(self, form):
        """The mask as booleans that broadcast over attention scores."""
        flags = self.op("Cast", "mask", to=BOOL)
        if form == "plain":
            return self.op("Unsqueeze", flags, self.ints(1, 2))
        rows = self.op("Unsqueeze", self.count(0), self.ints(1, 2, 3))
        columns = self.op("Unsqueeze", self.count(1), self.ints(0, 1, 2))
        if form == "causal":
            queries = self.op("Transpose", columns, perm=[0, 1, 3, 2])
            return self.op("And", self.op("LessOrEqual", columns, queries), self.keep("plain"))
        if form == "torchscript":
            at = self.op("Add", columns, self.op("Mul", rows, self.size(1, "mask")))
            picked = self.op("Gather", self.op("Flatten", flags, axis=2), at)
            return self.op("Reshape", picked, self.op("Shape", at))
        shape = self.op("Shape", self.op("Max", rows, columns))
        parts = (
            self.op("Unsqueeze", self.op("Expand", each, shape), self.ints(-1))
            for each in (rows, columns)
        )
        return self.op("GatherND", flags, self.op("Concat", *parts, axis=-1))

    def bias(self, low=LOWEST, form="product"):
        if form != "product":
            return self.op("Where", self.keep(form), self.const(0), self.const(low))
        gaps = self.op("Sub", self.const(1), self.op("Cast", "mask", to=FLOAT))
        return self.op("Mul", self.op("Unsqueeze", gaps, self.ints(1, 2)), self.const(low))

    def attention(self, x, bias, fill=None, nan_guard=False):
        """A layer that adds `bias` to its scores, or fills them where it is false."""
        sizes = self.op("Concat", self.op("Shape", "ids"), self.ints(HEADS, 4), axis=0)
        q, k, v = (
            self.op("Transpose", self.op("Reshape", self.dense(x, WIDTH, WIDTH), sizes), perm=perm)
            for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = self.op("Div", self.op("MatMul", q, k), self.const(2))
        if fill:
            scores = self.op("Where", bias, scores, self.const(fill))
        elif bias:
            scores = self.op("Add", scores, bias)
        weights = self.op("Softmax", scores, axis=-1)
        if nan_guard:
            weights = self.op("Where", self.op("IsNaN", weights), self.const(0), weights)
        mixed = self.op("Transpose", self.op("MatMul", weights, v), perm=[0, 2, 1, 3])
        return self.op("Add", x, self.op("Reshape", mixed, self.ints(0, 0, WIDTH)))

    def encoder(self, bias, scale=1.0, **options):
        x = self.embed()
        for _ in range(2):
            x = self.attention(self.norm(x, scale), bias, **options)
        return x

    def conv(self, x, pads):
        kernel = self.const(self.normal(WIDTH, WIDTH, 3))
        y = self.op("Conv", self.op("Transpose", x, perm=[0, 2, 1]), kernel, pads=pads)
        return self.op("Transpose", y, perm=[0, 2, 1])

    def recur(self, x, direction):
        weights = (self.const(self.normal(1, WIDTH, WIDTH, scale=0.4)) for _ in range(2))
        x = self.op("Transpose", x, perm=[1, 0, 2])
        y = self.op("RNN", x, *weights, hidden_size=WIDTH, direction=direction)
        return self.op("Transpose", self.op("Squeeze", y, self.ints(1)), perm=[1, 0, 2])

    def finish(self, y, inputs=("ids", "mask"), opset=18):
        self.op("Identity", y, out="y")
        declared = [tensor(name, ["n", "m"], INT64) for name in inputs]
        return self.model(declared, [tensor("y", None)], opset, domains=[RUNTIME])


def text_model(body, **options):
    """Build the model whose output `body` computes from a `Text`."""
    net = Text()
    return net.finish(body(net), **options)
