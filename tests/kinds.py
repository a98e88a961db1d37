"""Relatives of the fault cases: other control flow, axes, ways of storing weights, outputs.

Each writes a model into a folder, and returns its path.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.nets import FLOAT, INT64, ROWS, WIDTH, Net, plain_mlp, rows, tensor
from tests.support import link, save

BOOL = TensorProto.BOOL
KINDS = {}


def kind(builder):
    KINDS[builder.__name__] = builder
    return builder


def outside(model, folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"location": "weights.bin", "convert_attribute": True} | settings
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, **settings)
    return folder / "model.onnx"


def loop_model():
    """A Loop whose body holds an If, with one weight read at all three depths."""
    net, body = Net(), Net("body_", 1)
    shared, branches = net.matrix(), {}
    for seed, name in enumerate(("then_branch", "else_branch"), 2):
        branch = Net(f"{name}_", seed)
        branches[name] = branch.graph([], [rows(branch.dense(branch.op("MatMul", "t", shared)))])
    body.op("Tanh", body.op("MatMul", "state", shared), out="t")
    body.op("If", body.op("Less", "i", body.const(1, np.int64)), out="next", **branches)
    body.op("Identity", "go", out="again")
    ports = [tensor("i", [], INT64), tensor("go", [], BOOL), rows("state")]
    graph = body.graph(ports, [tensor("again", [], BOOL), rows("next")])
    start = net.op("MatMul", "x", shared)
    net.op("Loop", net.const(3, np.int64), net.const(True, bool), start, out="y", body=graph)
    return net.model([rows("x")], [rows("y")])


@kind
def if_in_a_loop_with_a_shared_weight(folder):
    return save(loop_model(), folder)


@kind
def subgraphs_with_a_file_for_each_weight(folder):
    return outside(loop_model(), folder, all_tensors_to_one_file=False)


@kind
def scan(folder):
    net, body = Net(), Net("body_", 1)
    body.op("Tanh", body.op("Add", body.mlp("state"), "row"), out="next")
    body.op("Neg", "next", out="seen")
    vectors = [tensor(name, [WIDTH]) for name in ("state", "row", "next", "seen")]
    graph, start = body.graph(vectors[:2], vectors[2:]), net.const(np.zeros(WIDTH))
    net.nodes.append(
        helper.make_node("Scan", [start, "x"], ["last", "y"], body=graph, num_scan_inputs=1)
    )
    shape = ["steps", WIDTH]
    return save(
        net.model([tensor("x", shape)], [tensor("last", [WIDTH]), tensor("y", shape)]), folder
    )


@kind
def free_axes_written_every_way(folder):
    net = Net()
    axes = {"a": -1, "b": None, "c": "?", "d": "2*n + 1", "e": "batch-size", "f": "größe", "g": ""}
    net.mlp(net.op("Concat", *axes, axis=1), out="y")
    inputs = [tensor(name, [1, axis, WIDTH]) for name, axis in axes.items()]
    return save(net.model(inputs, [tensor("y", None)]), folder)


@kind
def tied_table_indexed_inside_a_function(folder):
    body, imports = Net("f_"), [helper.make_opsetid("", 17)]
    body.op("Gather", "table", body.op("Add", "at", body.op("Constant", value_int=2)), out="found")
    net = Net()
    table = net.const(net.normal(200, WIDTH))
    x = net.mlp(net.op("Look", table, "ids", domain="local"))
    net.op("MatMul", x, net.op("Transpose", table), out="y")
    model = net.model([tensor("ids", [512], INT64)], [tensor("y", [512, 200])], domains=["local"])
    look = helper.make_function("local", "Look", ["table", "at"], ["found"], body.nodes, imports)
    model.functions.append(look)
    return save(model, folder)


@kind
def constants_in_a_subfolder(folder):
    model = plain_mlp()
    for weight in model.graph.initializer:
        model.graph.node.insert(0, helper.make_node("Constant", [], [weight.name], value=weight))
    model.graph.ClearField("initializer")
    (folder / "poids é").mkdir(parents=True)
    return outside(model, folder, location="poids é/all.bin")


@kind
def sparse_weights(folder):
    model = plain_mlp()
    weight = model.graph.initializer.pop(0)
    at = np.arange(0, WIDTH * WIDTH, 3)
    values = numpy_helper.from_array(numpy_helper.to_array(weight).ravel()[at], weight.name)
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(at), weight.dims)
    model.graph.sparse_initializer.append(sparse)
    return save(model, folder)


@kind
def links_of_a_hubs_cache(folder):
    outside(plain_mlp(), folder / "blobs")
    (folder / "snapshot").mkdir()
    for name, blob in (("model.onnx", "1a"), ("weights.bin", "2b")):
        link(folder / "snapshot" / name, (folder / "blobs" / name).rename(folder / "blobs" / blob))
    (folder / "backup").hardlink_to(folder / "blobs" / "2b")
    return folder / "snapshot" / "model.onnx"


@kind
def link_to_a_model_with_its_weights(folder):
    link(folder / "latest.onnx", outside(plain_mlp(), folder / "v1"))
    return folder / "latest.onnx"


@kind
def outputs_of_every_kind(folder):
    net = Net()
    x = net.mlp("x")
    half = np.where(np.arange(WIDTH) % 2, -np.inf, 0)
    net.op("Add", x, net.const(half), out="masked")
    net.op("Add", x, net.const(np.where(half, np.nan, 0)), out="gaps")
    net.op("SplitToSequence", x, net.const(8, np.int64), out="pieces")
    net.op("Optional", x, out="perhaps")
    net.op("ReduceL2", x, out="scalar", keepdims=0)
    kinds = helper.make_optional_type_proto(helper.make_tensor_type_proto(FLOAT, [ROWS, WIDTH]))
    outputs = [rows("masked"), rows("gaps"), tensor("scalar", []), rows("x"), tensor("w1", [WIDTH])]
    outputs.append(helper.make_tensor_sequence_value_info("pieces", FLOAT, None))
    return save(
        net.model([rows("x")], [*outputs, helper.make_value_info("perhaps", kinds)]), folder
    )


@kind
def optional_input(folder):
    net = Net()
    net.mlp(net.op("OptionalGetElement", "x"), out="y")
    kinds = helper.make_optional_type_proto(helper.make_tensor_type_proto(FLOAT, [ROWS, WIDTH]))
    return save(net.model([helper.make_value_info("x", kinds)], [rows("y")]), folder)


@kind
def noise_of_every_kind(folder):
    net = Net()
    x = net.op("Add", net.mlp("x"), net.op("RandomUniform", shape=[ROWS, WIDTH], low=-1.0))
    kept = net.op("Bernoulli", net.op("Expand", net.const(0.9), net.op("Shape", x)))
    net.mlp(net.op("Add", net.op("Mul", x, kept), net.op("RandomNormalLike", x)), out="y")
    return save(net.model([rows("x")], [rows("y")]), folder)


@kind
def unsorted_nodes(folder):
    model = plain_mlp()
    model.graph.node.reverse()
    model.opset_import[0].domain = "ai.onnx"
    return save(model, folder)
