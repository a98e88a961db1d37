"""Candidates of one model share their weights on disk."""

import numpy as np
import onnx_ir as ir

from autotune.model.weight_store import save_shared
from tests.nets import Net, tensor
from tests.support import reference_session


def layers(seed):
    net = Net()
    shared, own = net.matrix(128, 128), np.random.default_rng(seed).random((128, 64), np.float32)
    net.op("MatMul", net.op("MatMul", "x", shared), net.const(own), out="y")
    return net.model([tensor("x", [2, 128])], [tensor("y", [2, 64])])


def test_a_second_build_writes_only_its_graph_and_its_new_weight(tmp_path):
    first = save_shared(ir.from_proto(layers(0)), tmp_path / "first.onnx")
    written = {path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    second = save_shared(ir.from_proto(layers(1)), tmp_path / "second.onnx")

    (new,) = set(second.weights) - set(first.weights)
    now = {path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert {name for name, _ in now.items() - written.items()} == {"second.onnx", new}
    assert first.sha256 != second.sha256
    assert second.size > 4 * 128 * 192 > 50 * second.path.stat().st_size

    feed = {"x": np.ones((2, 128), np.float32)}
    inline = reference_session(layers(1).SerializeToString())
    np.testing.assert_array_equal(
        reference_session(second.path).run(None, feed), inline.run(None, feed)
    )
