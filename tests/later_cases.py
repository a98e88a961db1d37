"""Small models that pass on their feeds and can still go wrong later, or get an untrue verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from tests.cases import Feed
from tests.nets import FLOAT, INT64, Net, image, tensor

FEED_COUNT = 36
FEED_SEED = 100


@dataclass
class Case:
    """A model, the feeds to tune on, and inputs unlike them that come `later`."""

    model: onnx.ModelProto
    feeds: list[Feed]
    later: list[Feed] = field(default_factory=list)


def draw(make):
    source = Net(seed=FEED_SEED)
    return [make(source, index) for index in range(FEED_COUNT)]


def noise(*shape):
    return draw(lambda source, _: {"x": source.normal(*shape)})


def texts(source: Net, lengths: Sequence[int], prefix: str = "", padded: int = 128) -> Feed:
    """Draw a batch of token ids with its mask."""
    mask = (np.arange(padded) < np.array(lengths)[:, None]).astype(np.int64)
    return {f"{prefix}ids": source.rng.integers(1, 1000, mask.shape) * mask, f"{prefix}mask": mask}


def masked(net: Net, x: str, mask: str) -> tuple[str, str]:
    """Zero the padded rows; also return the mask as it was multiplied in."""
    weight = net.op("Unsqueeze", net.op("Cast", mask, to=FLOAT), net.ints(2))
    return net.op("Mul", x, weight), weight


def encoder(net: Net, prefix: str = "", out: str = "") -> str:
    """Add a lookup, four dense layers and a mean over the real tokens."""
    x = net.op("Gather", net.const(net.normal(1000, 128)), f"{prefix}ids")
    for _ in range(2):
        x = net.op("Relu", net.op("MatMul", x, net.matrix(128, 512)))
        x = net.op("MatMul", x, net.matrix(512, 128))
    sums = (
        net.op("ReduceSum", v, net.ints(1), keepdims=0) for v in masked(net, x, f"{prefix}mask")
    )
    return net.op("Div", *sums, out=out)


def text_inputs(*prefixes: str) -> list[onnx.ValueInfoProto]:
    """Declare ids and a mask for each text, all with the same axis names."""
    names = (prefix + name for prefix in prefixes for name in ("ids", "mask"))
    return [tensor(name, ["batch", "sequence"], INT64) for name in names]


def slow_features(net: Net, x: str) -> str:
    """Add a Conv, a hand-written GELU and a global maximum, so that some recipe wins."""
    x = net.op("Conv", x, net.const(net.normal(32, 3, 3, 3, scale=0.2)), strides=[2, 2])
    cubic = net.op("Mul", net.op("Mul", net.op("Mul", x, x), x), net.const(0.044715))
    gate = net.op("Tanh", net.op("Mul", net.op("Add", x, cubic), net.const(0.7978845608)))
    x = net.op("Mul", net.op("Mul", x, net.const(0.5)), net.op("Add", gate, net.const(1)))
    return net.op("Flatten", net.op("GlobalMaxPool", x))


def two_towers() -> Case:
    """A query and a document share an axis name; in the feeds the document is the longer.
    Right: equal outputs when the query is."""
    net = Net()
    both = net.op("Mul", encoder(net, "q_"), encoder(net, "d_"))
    net.op("MatMul", both, net.matrix(128, 3), out="logits")
    model = net.model(text_inputs("q_", "d_"), [tensor("logits", ["batch", 3])], opset=18)

    def pair(source: Net, query: int, document: int) -> Feed:
        return texts(source, [query], "q_") | texts(source, [document], "d_")

    feeds = draw(lambda source, _: pair(source, *source.rng.integers([4, 20], [16, 60])))
    return Case(model, feeds, later=[pair(net, 12, 8), pair(net, 30, 25)])


def same_axis_name() -> Case:
    """Height and width were exported under one name, and the feeds are square.
    Right: equal boxes on an image that is not."""
    net = Net()
    box = net.op("MatMul", slow_features(net, "x"), net.const(net.normal(32, 4, scale=0.05)))
    shape = net.op("Shape", "x")
    height, width = (
        net.op("Unsqueeze", net.op("Gather", shape, net.const(k, np.int64)), net.ints(0))
        for k in (2, 3)
    )
    scale = net.op("Cast", net.op("Concat", width, height, width, height, axis=0), to=FLOAT)
    net.op("Mul", net.op("Sigmoid", box), scale, out="box")
    inputs, outputs = [tensor("x", ["batch", 3, "size", "size"])], [tensor("box", ["batch", 4])]
    later = [{"x": net.normal(1, 3, 96, 160)}]
    return Case(net.model(inputs, outputs, opset=18), noise(1, 3, 128, 128), later=later)


def shrinking_resize() -> Case:
    """Opset 10 resizes any image to 128 x 128 by nearest neighbours; the feeds are smaller.
    Right: equal outputs on larger images."""
    net = Net()
    sides = net.op("Slice", net.op("Shape", "x"), net.ints(2), net.ints(4))
    scales = net.op("Div", net.const([128, 128]), net.op("Cast", sides, to=FLOAT))
    x = net.op("Resize", "x", net.op("Concat", net.const([1, 1]), scales, axis=0), mode="nearest")
    net.op("MatMul", slow_features(net, x), net.matrix(32, 10), out="logits")
    inputs, outputs = [tensor("x", [1, 3, "height", "width"])], [tensor("logits", [1, 10])]
    later = [{"x": net.normal(1, 3, *size)} for size in ((200, 200), (480, 640))]
    return Case(net.model(inputs, outputs, opset=10), noise(1, 3, 64, 64), later=later)


def nan_pixel() -> Case:
    """One pixel of a raster is later NaN, or the fill value 1e20.
    Right: the other outputs are unchanged, or the report says that a tile spreads such values."""
    net = Net()
    net.conv("x", 128, 128, out="y")
    later = [{"x": net.normal(1, 128, 48, 48)} for _ in range(2)]
    for feed, value in zip(later, (np.nan, 1e20), strict=True):
        feed["x"][0, :, 21, 21] = value
    model = net.model([image("x", 128, 48)], [image("y", 128, 48)])
    return Case(model, noise(1, 128, 48, 48), later=later)


def skewed_padding() -> Case:
    """One shape; three texts in four are short, and the fourth fills all 256 positions.
    Right: the gain in total time over the feeds, about 2.8x."""
    net = Net()
    encoder(net, out="y")
    model = net.model(text_inputs(""), [tensor("y", ["batch", 128])], opset=18)
    feeds = draw(lambda s, i: texts(s, [s.rng.integers(6, 20) if i % 4 else 256], padded=256))
    return Case(model, feeds)


def early_exit(other: bool = False) -> Case:
    """A heavy stage runs for one feed in eight. The other model halves the light stage and
    doubles the heavy one, for the same outputs.
    Right: `validate` calls the other model slower, about 0.6x."""
    net, heavy, light = Net(), Net("heavy_", seed=1), Net("light_")
    small, wide = net.matrix(32, 128), net.matrix(32, 512)
    square, last = net.matrix(512, 512), net.matrix(512, 128)
    firsts, seconds = [], []
    # The tiny offsets keep the runtime from merging the copies.
    for copy in range(1 if other else 2):
        x = net.op("MatMul", net.op("Add", "x", net.const((copy + 1) * 1e-12)), small)
        firsts.append(net.op("ReduceMax", net.op("Tanh", x), axes=[0]))
    for copy in range(2 if other else 1):
        x = heavy.op("MatMul", heavy.op("Add", "x", heavy.const((copy + 1) * 1e-12)), wide)
        for _ in range(3):
            x = heavy.op("Tanh", heavy.op("MatMul", x, square))
        seconds.append(heavy.op("MatMul", heavy.op("ReduceMean", x, axes=[0]), last))
    easy = light.op("Identity", net.op("Mean", *firsts))
    net.op(
        "If",
        net.op("Greater", net.op("ReduceMean", "x", keepdims=0), net.const(0.25)),
        out="y",
        then_branch=heavy.graph([], [tensor(heavy.op("Mean", *seconds), [1, 128])]),
        else_branch=light.graph([], [tensor(easy, [1, 128])]),
    )
    feeds = draw(lambda source, i: {"x": source.normal(512, 32) + np.float32(0.5 * (i % 8 == 0))})
    return Case(net.model([tensor("x", [512, 32])], [tensor("y", [1, 128])]), feeds)


def sensitive_phase() -> Case:
    """As in a vocoder, a predicted pitch is summed into a phase, which amplifies rounding: one
    unit in the last place of an input moves the output by far more than `strict` allows.
    Right: `improved` or `tie`, with the sensitive node named, and the layers after it tuned."""
    net = Net()
    x = net.op("Conv", "x", net.const(net.normal(1, 64, 3, scale=0.1)), pads=[1, 1])
    x = net.op("BatchNormalization", x, *(net.const([v]) for v in (1.3, 0.2, 0.1, 0.7)))
    phase = net.op(
        "CumSum", net.op("Mul", net.op("Exp", x), net.const(3000)), net.const(2, np.int64)
    )
    x = net.op("Sin", net.op("Mul", phase, net.const(np.arange(1, 129).reshape(1, -1, 1))))
    for _ in range(3):
        kernel = net.const(net.normal(128, 128, 7, scale=0.04))
        x = net.op("Relu", net.op("Conv", x, kernel, pads=[3, 3]))
    net.op("Identity", x, out="y")
    model = net.model([tensor("x", [1, 64, 400])], [tensor("y", [1, 128, 400])])
    return Case(model, noise(1, 64, 400))


def streaming_state() -> Case:
    """One step of an LSTM with a long memory; h and c feed back, and c keeps growing.
    The feeds are recorded along one stream of the original.
    Right: at `close`, y is within 5% over 500 steps on the champion's own states, or the
    result says that fed-back states were not checked."""
    net = Net()
    width = 512
    x = net.op("Relu", net.dense("x", 80, width))
    gates = net.op("MatMul", net.op("Concat", x, "h", axis=1), net.matrix(2 * width, 4 * width))
    bias = net.normal(4, width, scale=0.1)
    bias[1] = np.log(net.rng.uniform(1, 500, width))  # memories of up to 500 steps
    gates = net.op("Add", gates, net.const(bias.ravel()))
    net.nodes.append(helper.make_node("Split", [gates], ["enter", "keep", "new", "show"], axis=1))
    kept = net.op("Mul", net.op("Sigmoid", "keep"), "c")
    added = net.op("Mul", net.op("Sigmoid", "enter"), net.op("Tanh", "new"))
    net.op("Add", kept, added, out="c_out")
    net.op("Mul", net.op("Sigmoid", "show"), net.op("Tanh", "c_out"), out="h_out")
    net.dense("h_out", width, 128, out="y")
    inputs = [tensor("x", [1, 80]), tensor("h", [1, width]), tensor("c", [1, width])]
    outputs = [tensor("y", [1, 128]), tensor("h_out", [1, width]), tensor("c_out", [1, width])]
    model = net.model(inputs, outputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    source, feeds = Net(seed=FEED_SEED), []
    h = c = np.zeros((1, width), np.float32)
    for _ in range(FEED_COUNT * 14):
        feeds.append({"x": source.normal(1, 80), "h": h, "c": c})
        _, h, c = session.run(None, feeds[-1])
    return Case(model, feeds[::14])
