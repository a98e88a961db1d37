"""The rewrites of models that arrive quantized compute what the original does."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from autotune.space.catalog import read_catalog
from autotune.targets.target import Target
from autotune.transforms.quantization.stage import quantize
from autotune.transforms.registry import STAGED
from tests import quantized_cases
from tests.nets import ROWS, WIDTH, Net, image, rows, tensor
from tests.quantized_cases import MICROSOFT, noise
from tests.transforms.graph_checks import (
    assert_normal_form,
    assert_same_outputs,
    normalized,
    operators,
    serialized,
)


def applied(name: str, proto: onnx.ModelProto, feeds: list, limit: float = 1e-5) -> ir.Model:
    model = normalized(proto)
    assert STAGED[name](model, {}).sites
    assert_normal_form(proto, model)
    assert_same_outputs(proto, model, feeds[:2], limit)
    return model


def declines(name: str, proto: onnx.ModelProto) -> bool:
    return bool(STAGED[name](normalized(proto), {}).declined)


def stored(net: Net, *shape: int) -> str:
    values = net.const(net.rng.integers(-20, 20, shape), np.int8)
    return net.op("DequantizeLinear", values, net.const(0.01), net.const(0, np.int8))


def signed(net: Net, x: str, out: str = "") -> str:
    grid = net.const(0.05), net.const(-3, np.int8)
    return net.op("DequantizeLinear", net.op("QuantizeLinear", x, *grid), *grid, out=out)


def in_blocks(net: Net) -> str:
    """Four-bit weights as tools write MatMulNBits in standard operators."""
    values = net.const(net.rng.integers(0, 16, (WIDTH, 4, 32)), ir.DataType.UINT4.numpy())
    scales = net.const(net.rng.uniform(0.01, 0.02, (WIDTH, 4, 1)))
    weight = net.op("DequantizeLinear", values, scales, axis=2, block_size=32)
    return net.op("Transpose", net.op("Reshape", weight, net.ints(WIDTH, WIDTH)), perm=[1, 0])


def product(weight) -> onnx.ModelProto:
    net = Net()
    net.op("MatMul", "x", weight(net), out="y")
    proto = net.model([rows("x")], [rows("y")], 21)
    proto.ir_version = 10
    return proto


def residual(snap) -> onnx.ModelProto:
    net = Net()
    x = snap(net, "x")
    y = snap(net, net.op("Conv", x, stored(net, 8, 8, 3, 3), pads=[1] * 4))
    snap(net, net.op("Add", x, y), out="y")
    return net.model([image("x", 8, 6)], [image("y", 8, 6)])


def as_run(model: bytes, folder, config: dict[str, str] | None = None) -> list[onnx.NodeProto]:
    """List the nodes that a session really runs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    onnxruntime.InferenceSession(model, options)
    return list(onnx.load(options.optimized_model_filepath).graph.node)


def test_weights_are_expanded_by_channel_in_blocks_and_behind_fake_quantization() -> None:
    def faked(net: Net) -> str:
        return net.op(
            "Reshape", signed(net, net.const(net.normal(WIDTH**2) * 4)), net.ints(WIDTH, -1)
        )

    case, feeds = quantized_cases.dequantized_weights(), noise(ROWS, WIDTH)
    for pair in ((case.model, case.feeds), (product(in_blocks), feeds), (product(faked), feeds)):
        assert not any("uantize" in name for name in operators(applied("expand_weights", *pair)))


def test_weights_that_the_runtime_fuses_are_not_expanded_at_first() -> None:
    assert declines("expand_weights", residual(signed))
    proto = product(lambda net: stored(net, WIDTH, WIDTH))
    assert declines("expand_weights", proto)
    assert operators(applied("float_products", proto, noise(ROWS, WIDTH))) == ["MatMul"]


def test_a_weight_that_can_be_fed_is_not_expanded() -> None:
    proto = quantized_cases.dequantized_weights().model
    scales = [w for w in proto.graph.initializer if w.data_type == onnx.TensorProto.FLOAT]
    proto.graph.input.extend(tensor(w.name, w.dims) for w in scales)
    assert declines("expand_weights", proto)


@pytest.mark.parametrize(("bits", "zero"), [(4, ""), (4, "packed"), (4, "float"), (8, "packed")])
def test_a_packed_product_returns_to_float(bits: int, zero: str) -> None:
    net, k, n, blocks = Net(), 80, 24, 3
    inputs = [net.const(net.rng.integers(0, 256, (n, blocks, 4 * bits)), np.uint8)]
    inputs += [net.const(net.rng.uniform(0.1, 1, (n, blocks)))]
    packed = net.rng.integers(0, 256, (n, -(-blocks * bits // 8)))
    zeros = {"packed": (packed, np.uint8), "float": (net.normal(n, blocks) + 8,)}
    inputs += [net.const(*zeros[zero]) if zero else "", "", net.const(net.normal(n))]
    sizes = {"K": k, "N": n, "bits": bits, "block_size": 32}
    net.op("MatMulNBits", "x", *inputs, out="y", domain=MICROSOFT, **sizes)
    proto = net.model([tensor("x", ["n", k])], [tensor("y", ["n", n])], domains=[MICROSOFT])
    assert operators(applied("float_products", proto, noise(3, k)))[:2] == ["MatMul", "Add"]


@pytest.mark.parametrize("weight_type", ["int8", "uint8"])
def test_an_integer_convolution_returns_to_float_with_the_same_bits(weight_type: str) -> None:
    net = Net()
    net.cnn("x", out="y")
    model = normalized(net.model([image("x", 3, 8)], [image("y", 32, 8)]))
    quantize(model, {"mode": "dynamic", "min_size": 0, "weight_type": weight_type})
    result = applied("float_convolutions", ir.to_proto(model), noise(1, 3, 8, 8), 0)
    assert operators(result).count("Conv") == 2 and "ConvInteger" not in operators(result)


def test_signed_activations_with_several_readers_reach_the_integer_kernels(tmp_path) -> None:
    feeds = [{"x": 4 * feed["x"]} for feed in noise(1, 8, 6, 6)]
    model = applied("unsigned_activations", residual(signed), feeds, 0)
    assert "QLinearConv" in [node.op_type for node in as_run(serialized(model), tmp_path)]
    assert declines("unsigned_activations", ir.to_proto(model))


def test_the_float_layers_of_a_quantized_model_can_be_quantized() -> None:
    net = Net()
    net.op("MatMul", net.op("MatMul", "x", stored(net, WIDTH, WIDTH)), net.matrix(), out="y")
    proto = net.model([rows("x")], [rows("y")])
    model = normalized(proto)
    assert len(quantize(model, {"mode": "dynamic"}).sites) == 1
    assert_same_outputs(proto, model, noise(ROWS, WIDTH), 0.05)


def rounded_between_floats() -> onnx.ModelProto:
    net = Net()
    net.op("Erf", net.snap(net.op("Tanh", "x"), 0.01, 128), out="y")
    return net.model([rows("x")], [rows("y")])


@pytest.mark.parametrize(
    ("name", "proto"),
    [
        ("matmulnbits_block_size", product(lambda net: stored(net, WIDTH, WIDTH))),
        ("matmulnbits_fusion", product(in_blocks)),
        ("disable_qdq_fusion", quantized_cases.dequantized_weights().model),
        ("qdq_cleanup", rounded_between_floats()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_for_quantized_models_changes_what_runs(name: str, proto, tmp_path) -> None:
    knob = next(knob for knob in read_catalog("cpu", ()).knobs if knob.name == name)
    config = Target.named("cpu", {}, 1).plan([knob.setting(knob.choices[-1])]).config
    before, after = (
        [
            (n.op_type, sorted(map(str, n.attribute)))
            for n in as_run(proto.SerializeToString(), tmp_path, c)
        ]
        for c in ({}, config)
    )
    assert before != after
