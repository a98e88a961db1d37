"""Random chains of layers and moves, which join into sequences."""

from autotune.transforms.native.stage import join
from tests.native.layers import HERE, lowered

END = 2**63 - 1


def joined(proto, **settings):
    model, outcome = lowered(proto, **settings)
    return model, join(model, outcome, HERE | settings | {"join": True})


def _ints(net, *values):
    return net.const(values, "int64")


def _product(net, x, depth=24):
    return net.op("MatMul", x, net.const(net.rng.standard_normal((depth, 24)) / depth**0.5))


def _slices(net, x):
    axis, cut = net.pick(0, 1, 2, -1), net.pick(0, 1, 2, -1, -30, 30)
    ends = (cut, END), (-END - 1, cut)
    parts = [net.op("Slice", x, *(_ints(net, n) for n in (*each, axis))) for each in ends]
    return net.op("Concat", *parts, axis=axis)


def _split(net, x):
    sizes = net.pick([_ints(net, 7, 0, 17)], [])
    names = [f"part{len(net.nodes)}_{index}" for index in range(3)]
    net.op("Split", x, *sizes, axis=-1, **({} if sizes else {"num_outputs": 3}))
    net.nodes[-1].output[:] = names
    return net.op("Concat", *names[::-1], axis=2)


def _gather(net, x):
    axis = net.between(0, 2)
    picked = net.op("Gather", x, net.const(net.pick(0, -1), "int64"), axis=axis)
    return net.op("Sub", x, net.op("Unsqueeze", picked, _ints(net, axis - 3)))


def _heads(net, x):
    heads = net.op("Reshape", x, _ints(net, 0, -1, 4, 6))
    turned = net.op("Transpose", heads, perm=net.pick([1, 0, 2, 3], [0, 1, 2, 3]))
    return net.op("Reshape", turned, _ints(net, 0, 0, 24))


def _unit_axis(net, x):
    wider = net.op("Abs", net.op("Unsqueeze", x, _ints(net, 1)))
    return net.op("Squeeze", wider, _ints(net, -3))


def _residual(net, x):
    return net.op("Add", net.op("Softmax", _product(net, x)), x)


def chain(net):
    """Each part keeps the rows' 24 columns, and some read their input twice."""
    x = _product(net, net.input(net.axis(1, 2), net.axis(), 24))
    for _ in range(net.between(2, 4)):
        x = net.pick(_slices, _split, _gather, _heads, _unit_axis, _residual)(net, x)
    return _product(net, x)


def separable(net):
    """A depthwise layer that is large enough to be fused, and the pointwise one after it."""
    channels, kernel, stride = net.pick(16, 40, 72), net.pick(3, 5), net.between(1, 2)
    x = net.input(net.axis(1, 1), channels, net.axis(62 * stride, 9), net.axis(67 * stride, 9))
    window = {"strides": [stride] * 2, "pads": [kernel // 2] * 4}
    weights = net.random(channels, 1, kernel, kernel), net.random(channels)
    y = net.op("Conv", x, *weights, group=channels, **window)
    if stride == 1 and net.between(0, 1):
        y = net.op("Add", y, x)
    return net.op("Conv", net.op("Relu", y), net.random(net.pick(8, 40), channels, 1, 1))
