"""The part of a graph that has to stay as it is."""

import numpy as np
import onnx
import onnxruntime as ort

from autotune.model.census import census
from autotune.model.load import save as save_built
from autotune.model.structure import check_structure
from autotune.transforms.pipeline import KEEP, Pipeline
from tests.nets import Net, tensor
from tests.support import save


def test_the_first_part_is_neither_folded_nor_rewritten_nor_quantized(tmp_path):
    net = Net()
    shared, scale = net.matrix(), net.op("Sqrt", net.const(3))
    x = net.op("Mul", net.op("MatMul", "x", shared), scale)
    net.op("Sin", net.op("Mul", x, net.const(1e6)), out="phase")
    first = [(node.name, node.op_type) for node in net.nodes]
    x = net.op("Mul", net.op("MatMul", "phase", shared), scale)
    net.op("Mul", net.op("MatMul", net.op("Relu", x), net.matrix()), scale, out="y")
    outputs = [tensor(name, ["n", 128]) for name in ("y", "phase")]
    path = save(net.model([tensor("x", ["n", 128])], outputs), tmp_path)
    quantize = {"mode": "dynamic", "smoothing": False, "outliers": 0, "steering": False}
    transforms = {KEEP: {first[-1][0]: True}, "fold_affine": {}, "quantize": quantize}
    model, outcomes = Pipeline(path).build(transforms, {})
    check_structure(model, census(path))
    built = save_built(model, tmp_path / "built.onnx").path

    assert outcomes["fold_affine"].sites and len(outcomes["quantize"].sites) == 2
    assert set(first) <= {(node.name, node.op_type) for node in onnx.load(built).graph.node}
    feed = {"x": net.normal(5, 128)}
    (y, phase), (actual, same) = (ort.InferenceSession(p).run(None, feed) for p in (path, built))
    np.testing.assert_array_equal(same, phase)
    assert 0 < np.linalg.norm(actual - y) < 0.05 * np.linalg.norm(y)
