"""Random layers of every kind with free axes, random schedules, and running them."""

import sys
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

from autotune.measure.host import instruction_sets
from autotune.model.calibration import Centering
from autotune.native.compiler import write_library
from autotune.native.machine import Machine
from autotune.native.schedule import FORMATS, Schedule, transforms_of
from autotune.plugins.contracts.graphs import normalized, serialized
from autotune.transforms.native.stage import native

MACHINE = Machine.best(sys.platform, instruction_sets())
needs_kernels = pytest.mark.skipif(MACHINE is None, reason="no native kernels for this processor")
HERE = {"system": MACHINE.system, "instructions": MACHINE.instructions} if MACHINE else {}


@dataclass
class Net:
    """Layers side by side, each with inputs of its own. `sizes` draws each input's shape."""

    rng: np.random.Generator
    nodes: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    inputs: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)
    least: dict = field(default_factory=dict)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def axis(self, least=1, spread=9):
        """Make a free axis."""
        name = f"n{len(self.least)}"
        self.least[name] = least, least + spread
        return name

    def input(self, *shape):
        self.inputs[name := f"x{len(self.inputs)}"] = shape
        return name

    def const(self, value, dtype=np.float32):
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def random(self, *shape):
        return self.const(self.rng.standard_normal(shape))

    def matrix(self, *shape):
        """Draw weights, which half of the time are bfloat16 numbers."""
        values = self.rng.standard_normal(shape)
        return self.const(as_bfloat16(values) if self.between(0, 1) else values)

    def op(self, kind, *inputs, **attributes):
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def proto(self):
        floats = TensorProto.FLOAT
        inputs = [helper.make_tensor_value_info(n, floats, s) for n, s in self.inputs.items()]
        outputs = [helper.make_tensor_value_info(name, floats, None) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "layers", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def feed(self):
        sizes = {name: self.between(*span) for name, span in self.least.items()}
        shapes = {n: [sizes.get(axis, axis) for axis in s] for n, s in self.inputs.items()}
        return {
            n: self.rng.standard_normal(shape).astype(np.float32) for n, shape in shapes.items()
        }


def as_bfloat16(values):
    return (np.asarray(values, np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def _width(net):
    return net.pick(1, 3, 8, 16, 17, 24, 40, 70, 150)


def _image(net, channels, spans):
    spread = {1: 60, 2: 12, 3: 4}[len(spans)]
    return net.input(net.axis(1, 2), channels, *(net.axis(span, spread) for span in spans))


def _window(net, count, *, plain=False, dilates=True):
    kernel = [net.pick(1, 2, 3, 3, 5 if count < 3 else 2) for _ in range(count)]
    strides = [1 if plain else net.between(1, min(k, 3)) for k in kernel]
    if net.between(0, 4) == 0:
        return (
            kernel,
            kernel,
            {"strides": strides, "auto_pad": net.pick("SAME_UPPER", "SAME_LOWER")},
        )
    dilations = [net.pick(1, 1, 2, 3) if dilates else 1 for _ in kernel]
    pads = [net.between(0, k - 1) for k in kernel * 2]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    return kernel, spans, {"strides": strides, "dilations": dilations, "pads": pads}


def _followed(net, y, *channels):
    """Add what may be fused: a bias or a gate of this shape, and an activation."""
    if net.between(0, 1):
        y = net.op(net.pick("Add", "Mul"), y, net.random(*channels))
    return net.op(net.pick("Relu", "LeakyRelu", "Gelu", "Identity", "Abs"), y)


def matmul(net):
    depth, columns = _width(net) * net.pick(1, 4), _width(net)
    if net.between(0, 2):
        x = net.input(*(net.axis(1, net.pick(0, 3, 12)) for _ in range(net.between(0, 2))), depth)
        tied = net.between(0, 3) == 0
        w = net.op("Transpose", net.matrix(columns, depth)) if tied else net.matrix(depth, columns)
        return _followed(net, net.op("MatMul", x, w), columns)
    turned, x = net.between(0, 1), net.input(net.axis(1, 30), depth)
    w = net.matrix(*(depth, columns)[:: -1 if turned else 1])
    bias = net.random(*net.pick((columns,), (1, columns), (1,)))
    return net.op(
        "Gemm", x, w, bias, transB=turned, alpha=net.pick(1.0, 0.5), beta=net.pick(1.0, 2.0)
    )


def conv(net, *, plain=False):
    count, groups = net.between(1, 3 - plain), 1 if plain else net.pick(1, 1, 2, 3)
    channels, filters = (max(_width(net) // count, 16 * plain, 1) * groups for _ in range(2))
    kernel, spans, attributes = _window(net, count, plain=plain)
    given = [net.random(filters, channels // groups, *kernel), net.random(filters)]
    x = _image(net, channels, spans)
    y = net.op("Conv", x, *given[: net.between(1, 2)], group=groups, **attributes)
    return _followed(net, y, filters, *[1] * count)


def toom_cook(net):
    return conv(net, plain=True)


def strided_toom_cook(net):
    count, channels, filters = net.between(1, 3), net.pick(3, 4, 17), net.between(16, 40)
    kernel = [1, net.pick(1, 3, 6), net.between(5, 9)][-count:]
    given = {"strides": [1, net.pick(1, 2), net.pick(2, 3)][-count:]} | net.pick(
        {"pads": [net.between(0, k // 2) for k in kernel * 2]}, {"auto_pad": "SAME_UPPER"}
    )
    w = net.random(filters, channels, *kernel)
    y = net.op("Conv", _image(net, channels, kernel), w, net.random(filters), **given)
    return _followed(net, y, filters, *[1] * count)


def depthwise(net):
    count, channels = net.between(1, 3), _width(net) + 1
    kernel, spans, attributes = _window(net, count)
    x, w = _image(net, channels, spans), net.random(channels, 1, *kernel)
    y = net.op("Conv", x, w, net.random(channels), group=channels, **attributes)
    return _followed(net, y, channels, *[1] * count)


def sliding_depthwise(net):
    count, channels = net.between(1, 3), net.between(16, 50)
    kernel = [*(net.pick(1, 2, 3) for _ in range(count - 1)), net.pick(3, 5, 7)]
    given = {
        "strides": [net.pick(1, 2) for _ in kernel],
        "pads": [net.between(0, k - 1) for k in kernel * 2],
    }
    sizes = [*(net.axis(k, 3) for k in kernel[:-1]), net.axis(kernel[-1] + 4, 24)]
    x, w = net.input(net.axis(1, 1), channels, *sizes), net.random(channels, 1, *kernel)
    y = net.op("Conv", x, w, net.random(channels), group=channels, **given)
    return _followed(net, y, channels, *[1] * count)


def conv_transpose(net):
    count, groups = net.between(1, 3), net.pick(1, 1, 2)
    channels, filters = (max(_width(net) // count, 1) for _ in range(2))
    kernel = [net.between(1, 4) for _ in range(count)]
    strides = [net.between(1, k) for k in kernel]
    pads, extra = (
        [net.between(0, k // 2) for k in kernel * 2],
        [net.between(0, s - 1) for s in strides],
    )
    x, w = (
        _image(net, channels * groups, [2] * count),
        net.random(channels * groups, filters, *kernel),
    )
    given = {"strides": strides, "pads": pads, "output_padding": extra, "group": groups}
    y = net.op("ConvTranspose", x, w, net.random(filters * groups), **given)
    return _followed(net, y, filters * groups, *[1] * count)


def _between_convs(net, spans, middle):
    """Pools and their like become native only where the layout is channels last anyway."""
    channels, ones = _width(net), [1] * len(spans)
    x = net.op("Conv", _image(net, 2, spans), net.random(channels, 2, *ones))
    return net.op("Conv", middle(x), net.random(3, channels, *ones))


def pool(net):
    kernel, spans, attributes = _window(net, net.between(1, 3), dilates=False)
    kind, ceil = net.pick("MaxPool", "AveragePool"), "pads" in attributes and net.between(0, 1)
    attributes |= {"kernel_shape": kernel, "ceil_mode": int(ceil)}
    if kind == "AveragePool" and not ceil:
        attributes["count_include_pad"] = net.between(0, 1)
    return _between_convs(net, spans, lambda x: net.op(kind, x, **attributes))


def upsample(net):
    scales = [1, 1, *(net.between(1, 3) for _ in range(net.between(1, 3)))]
    modes = net.pick({}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"})
    spans = [1] * (len(scales) - 2)
    return _between_convs(net, spans, lambda x: net.op("Resize", x, "", net.const(scales), **modes))


def reduction(net):
    count = net.between(1, 3)
    kind = net.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "GlobalAveragePool")
    axes = [] if "Global" in kind else [net.const(range(2, count + 2), np.int64)]
    return _between_convs(net, [1] * count, lambda x: net.op(kind, x, *axes))


def rows(net):
    width = _width(net) + 2
    x = net.input(*(net.axis() for _ in range(net.between(1, 2))), width)
    kind = net.pick(
        "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "Softmax"
    )
    count = {"Softmax": 0, "LayerNormalization": net.between(1, 2)}.get(kind, 1)
    return _followed(net, net.op(kind, x, *(net.random(width) for _ in range(count))), width)


def attention(net):
    shared, features = net.between(1, 3), net.pick(4, 8, 20, 64)
    batch, queries, keys = (
        net.axis(1, 1),
        net.axis(1, net.pick(2, 40)),
        net.axis(1, net.pick(9, 200)),
    )
    form = net.pick("rows", "heads", "multi_head")
    heads = shared * (1 if form == "multi_head" else net.between(1, 2))
    sizes = (queries, heads), (keys, shared), (keys, shared)
    shapes = [(n, s, features) if form == "heads" else (s, n * features) for s, n in sizes]
    given = [net.input(batch, *shape) for shape in shapes]
    mask = []
    if net.between(0, 2):
        noise = net.input(net.pick(1, batch), net.pick(1, heads), queries, keys)
        mask = [net.op("Where", net.op("Less", noise, net.const(-0.5)), net.const(-3e38), noise)]
    if form == "multi_head":
        given += ["", "", *mask] * bool(mask)
        return net.op("MultiHeadAttention", *given, domain="com.microsoft", num_heads=heads)
    counts = {"q_num_heads": heads, "kv_num_heads": shared} if form == "rows" else {}
    return net.op("Attention", *given, *mask, **counts)


def transpose(net):
    if not net.between(0, 2):  # An image, whose few channels are interleaved.
        channels = net.between(2, 4)
        image = net.input(net.axis(1, 2), channels, net.axis(3, 50), net.axis(3, 50))
        return net.op("Conv", image, net.random(16, channels, 1, 1))
    shape = [net.axis(1, 2), *(net.pick(net.axis(8, 20), 9, 32) for _ in range(net.between(2, 3)))]
    split = net.between(2, len(shape) - 1)
    perm = [0, *range(split, len(shape)), *range(1, split)]
    if net.between(0, 1):  # An axis of size 1 may go anywhere.
        perm.insert(net.between(1, len(perm) - 1), len(shape))
        shape.append(1)
    return net.op("Softmax", net.op("Transpose", net.input(*shape), perm=perm))


UNARY = (
    *("Abs", "Ceil", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"),
    *("Mish", "Neg", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
)


def elementwise(net):
    """Its operands broadcast in every way, and some axes that are free may turn out to be 1."""
    shape = [net.pick(net.axis(1, 4), 3, 19) for _ in range(net.between(1, 4))]
    y = net.op(net.pick(*UNARY), net.input(*shape))
    for _ in range(net.between(1, 4)):
        own = [
            net.pick(axis, axis, 1, net.axis(1, 0)) for axis in shape[net.between(0, len(shape)) :]
        ]
        pair = [y, net.pick(net.input(*own), net.const(0.7))][:: net.pick(1, -1)]
        y = net.op(net.pick("Add", "Sub", "Mul", "Max", "Min"), *pair)
    return net.op("Clip", y, net.const(-3), net.pick("", net.const(9)))


def broadcast_result(net):
    """The product has one row, which the operand after it repeats."""
    y = net.op("MatMul", net.input(net.axis(1, 0), 20), net.random(20, 11))
    return net.op("Add", y, net.input(net.axis(2), 11))


FAMILIES = {
    matmul: "matmul",
    conv: "conv",
    toom_cook: "conv",
    strided_toom_cook: "conv",
    depthwise: "depthwise",
    sliding_depthwise: "depthwise",
    conv_transpose: "conv_transpose",
    pool: "max_pool",
    upsample: "upsample",
    reduction: "reduce_mean",
    rows: "layer_norm",
    attention: "attention",
    transpose: "transpose",
    elementwise: "elementwise",
    broadcast_result: "matmul",
}


def random_net(families, count, seed):
    net = Net(np.random.default_rng(seed))
    net.outputs += [family(net) for family in families for _ in range(count)]
    return net


def random_schedule(net, layer, widest, formats=FORMATS):
    schedule = Schedule(
        format=net.pick(*formats),
        transform=net.pick(0, *transforms_of(layer) * 2),
        vectors=net.between(1, widest),
        rows=net.pick(1, 5, 24, 96),
        block=net.pick(16, 32, 128, 512),
        prefetch=net.pick(0, 512),
        parts=net.between(1, 3),
        paired=net.between(0, 1),
    )
    narrow = schedule.format in ("w8", "w4", "int8")
    return replace(
        schedule,
        transform=0
        if narrow or (schedule.format != "float" and schedule.transform > 10)
        else schedule.transform,
    ).fitted(layer)


def random_centering(rng, layer):
    """Any centering must leave the product as it is. Some blocks of this have no direction."""
    if not layer.can_center or rng.random() < 0.4:
        return None
    direction = rng.standard_normal(layer.channels) * (np.arange(layer.channels) >= 16)
    factors = rng.uniform(0.7, 1.4, layer.channels) * rng.choice([0.1, 1, 10])
    return Centering(tuple(factors.tolist()), tuple(direction.tolist()))


def tolerance(layer, schedule):
    """Some times the usual error, which is for long rows of normally distributed numbers."""
    return 2e-5 + 12 * replace(schedule, block=128).error(replace(layer, channels=0))


def lowered(proto, **settings):
    model = normalized(proto)
    return model, native(model, HERE | settings)


def session(model, library=None, threads=1, *, optimize=True):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if library:
        options.register_custom_ops_library(str(library))
    data = model.SerializeToString() if isinstance(model, onnx.ModelProto) else serialized(model)
    return ort.InferenceSession(data, options)


def native_session(proto, folder, threads=1, **settings):
    model, outcome = lowered(proto, **settings)
    return session(model, write_library(outcome.source, outcome.machine, folder), threads)


def error(got, wanted):
    assert got.shape == wanted.shape
    return np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), np.sqrt(wanted.size), 1)
