"""Small models that arrive quantized or already optimized, with the right result for each."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from tests.cases import Case
from tests.nets import Net, image, tensor

MICROSOFT = "com.microsoft"
FEED_COUNT = 16


def draw(make):
    source = Net(seed=100)
    return [make(source, index) for index in range(FEED_COUNT)]


def noise(*shape):
    return draw(lambda source, _: {"x": source.normal(*shape)})


def int4_decoder() -> Case:
    """A decoding step in GroupQueryAttention and MatMulNBits with no accuracy_level.
    Right: accepted, and at `close` its products run at accuracy level 4."""
    net, width, head, past = Net(), 128, 32, 8

    def project(x: str, n: int = width, out: str = "") -> str:
        codes = net.rng.integers(1, 16, (2, n, width // 32, 16))
        packed = net.const(codes[0] + 16 * codes[1], np.uint8)
        scales = net.const(net.rng.uniform(0.15, 0.25, n * width // 32) * width**-0.5)
        sizes = {"K": width, "N": n, "bits": 4, "block_size": 32}
        return net.op("MatMulNBits", x, packed, scales, out=out, domain=MICROSOFT, **sizes)

    x = net.op("SimplifiedLayerNormalization", "x", net.const(np.ones(width)), axis=-1)
    qkv, caches = (project(x, n) for n in (width, head, head)), ("key", "value")
    state = [*(f"past_{name}" for name in caches), "seqlens_k", "total_length"]
    heads = {"num_heads": width // head, "kv_num_heads": 1}
    x = net.op("GroupQueryAttention", *qkv, *state, domain=MICROSOFT, **heads)
    net.nodes[-1].output.extend(f"present_{name}" for name in caches)
    project(net.op("Add", "x", project(x)), out="y")
    inputs = [tensor("x", [1, "new", width])]
    inputs += [tensor(f"past_{name}", [1, 1, "past", head]) for name in caches]
    inputs += [tensor("seqlens_k", [1], TensorProto.INT32)]
    inputs += [tensor("total_length", [], TensorProto.INT32)]
    outputs = [tensor("y", [1, "new", width])]
    outputs += [tensor(f"present_{name}", [1, 1, "total", head]) for name in caches]
    lengths = {"seqlens_k": np.int32([past]), "total_length": np.array(past + 1, np.int32)}
    feeds = draw(
        lambda source, _: {
            "x": source.normal(1, 1, width),
            **{f"past_{name}": source.normal(1, 1, past, head) for name in caches},
            **lengths,
        }
    )
    return Case(net.model(inputs, outputs, domains=[MICROSOFT]), feeds)


def dequantized_weights() -> Case:
    """Int8 weights behind DequantizeLinear, which a float Conv and Gemm read on every run.
    Right: the first recipe expands them once."""
    net = Net()

    def weight(*shape: int) -> str:
        stored = net.const(net.rng.integers(-127, 128, shape), np.int8)
        scale = net.const(net.rng.uniform(1e-3, 2e-3, shape[0]))
        zero = net.const(np.zeros(shape[0]), np.int8)
        return net.op("DequantizeLinear", stored, scale, zero, axis=0)

    x = net.op("Relu", net.op("Conv", "x", weight(16, 16, 3, 3), pads=[1] * 4))
    net.op("Gemm", net.op("Flatten", x), weight(32, 256), out="y", transB=1)
    return Case(net.model([image("x", 16, 4)], [tensor("y", [1, 32])]), noise(1, 16, 4, 4))


def merged_decoder() -> Case:
    """An If whose branches share outer weights, and one annotation of the wrong rank.
    Right: at `close`, within 5% on both branches, with each weight stored once."""
    net, width = Net(seed=1), 128
    key, query, up, down = (net.matrix(width, width) for _ in range(4))
    branches = {}
    for name in ("then_branch", "else_branch"):
        branch = Net(f"{name}_")
        keys = branch.op("MatMul", "x", key)
        if name == "then_branch":
            keys = branch.op("Concat", "past", keys, axis=1)
        scores = branch.op("Transpose", keys, perm=[0, 2, 1])
        scores = branch.op("MatMul", branch.op("MatMul", "x", query), scores)
        scale = branch.op("Sqrt", branch.const([1 / width]))
        scores = branch.op("Softmax", branch.op("Mul", scores, scale), axis=-1)
        x = branch.op("Add", "x", branch.op("MatMul", scores, keys))
        inner = branch.op("MatMul", branch.op("Relu", branch.op("MatMul", x, up)), down)
        results = [tensor(branch.op("Add", x, inner), [1, "new", width])]
        branches[name] = branch.graph([], [*results, tensor(keys, [1, "total", width])])
        branches[name].value_info.append(tensor(scale, []))
    net.nodes.append(helper.make_node("If", ["use_cache"], ["y", "present"], "If", **branches))
    inputs = [tensor("x", [1, "new", width]), tensor("past", [1, "old", width])]
    inputs += [tensor("use_cache", [1], TensorProto.BOOL)]
    outputs = [tensor("y", [1, "new", width]), tensor("present", [1, "total", width])]
    feeds = draw(
        lambda source, index: {
            "x": source.normal(1, 1 if index % 2 else 16, width),
            "past": source.normal(1, 16 + index if index % 2 else 0, width),
            "use_cache": np.array([index % 2 > 0]),
        }
    )
    return Case(net.model(inputs, outputs), feeds)


def runtime_only_norm() -> Case:
    """Float layers at opset 17 around an operator that ONNX's version converter does not know.
    Right: at `close` they are quantized, as they are at opset 18."""
    net, shape = Net(), [1, 4, 128]
    x = net.op("SimplifiedLayerNormalization", "x", net.const(np.ones(128)), axis=-1)
    net.op("Add", "x", net.mlp(x), out="y")
    return Case(net.model([tensor("x", shape)], [tensor("y", shape)]), noise(*shape))
