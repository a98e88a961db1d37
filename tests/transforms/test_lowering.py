"""The transforms that close the offload gap, against the original on the real runtime."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from autotune.transforms.base import Settings
from autotune.transforms.graph.proved import declared_sizes, sizes
from autotune.transforms.lowering.split_operators import SPLITTABLE
from autotune.transforms.pipeline import Pipeline
from autotune.transforms.registry import FUSE, LOWER, PADDING, REWRITE, STAGED
from tests.nets import FLOAT, INT64, Net, Shape, tensor
from tests.transforms.graph_checks import (
    assert_normal_form,
    assert_same_outputs,
    normalized,
    operators,
    run,
    serialized,
)

MS = "com.microsoft"
nested_or_not = pytest.mark.parametrize("nested", [False, True], ids=["top", "nested"])


def finish(
    net: Net, shape: Shape, *results: str, nested: bool = False, opset: int = 18
) -> onnx.ModelProto:
    """Finish a net that reads "x", inside a branch if asked."""
    outputs = [onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in results]
    if nested:
        branch, net = net.graph([], outputs), Net("outer_")
        names = [f"y{i}" for i in range(len(results))]
        test = net.const(True, bool)
        net.nodes.append(
            onnx.helper.make_node("If", [test], names, then_branch=branch, else_branch=branch)
        )
        outputs = [onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in names]
    return net.model([tensor("x", shape)], outputs, opset, [MS])


def feeds(shape: Shape, scale: float = 1.0) -> list[dict[str, Any]]:
    shapes = [[size if isinstance(size, int) else free for size in shape] for free in (1, 3)]
    return [{"x": Net(seed=7).normal(*each, scale=scale)} for each in shapes]


def applied(
    name: str, original: onnx.ModelProto, given: Sequence[Any], settings: Settings | None = None
) -> ir.Model:
    """Apply a transform, and check the contract that all of them keep."""
    source = normalized(original)
    untouched, model, again = serialized(source), source.clone(), source.clone()
    outcome = STAGED[name](model, settings or {})
    assert outcome.sites and not outcome.declined
    assert STAGED[name](again, settings or {}) == outcome
    assert serialized(again) == serialized(model)
    assert serialized(source) == untouched
    if name in LOWER:
        assert set(outcome.sites) <= {node.name for node in source.graph.all_nodes()}
        assert_normal_form(original, model)
    assert_same_outputs(original, model, given)
    assert_declined(name, model, settings)
    return model


def assert_declined(
    name: str, model: ir.Model | onnx.ModelProto, settings: Settings | None = None
) -> None:
    model = model if isinstance(model, ir.Model) else normalized(model)
    before = serialized(model)
    outcome = STAGED[name](model, settings or {})
    assert outcome.declined and not outcome.sites
    assert serialized(model) == before


def several(net: Net, op_type: str, count: int, *inputs: str, **attrs: Any) -> list[str]:
    names = [f"{op_type}{len(net.nodes)}_{i}" for i in range(count)]
    net.nodes.append(onnx.helper.make_node(op_type, inputs, names, **attrs))
    return names


def test_the_pipeline_freezes_first_and_lowers_last(tmp_path: Path) -> None:
    assert list(STAGED) == ["freeze_shapes", *FUSE, *REWRITE, *PADDING, *LOWER, "native"]
    net = Net()
    original = finish(net, ["n", 6], *several(net, "Split", 2, "x", num_outputs=2))
    onnx.save(original, tmp_path / "model.onnx")
    pipeline = Pipeline(tmp_path / "model.onnx")
    assert pipeline.build({"split_to_slice": {}}, {})[1]["split_to_slice"].declined
    model, _ = pipeline.build({"split_to_slice": {}, "freeze_shapes": {"x": [3, 6]}}, {})
    assert "Split" not in operators(model)
    assert_same_outputs(original, model, feeds([3, 6]))


def test_freezing_folds_shape_arithmetic() -> None:
    net = Net()
    shape = net.op("Shape", "x")
    rows = net.op("ReduceProd", net.op("Slice", shape, net.ints(0), net.ints(2)))
    target = net.op("Concat", net.op("Max", rows, net.ints(1)), net.ints(-1), axis=0)
    net.op("Reshape", "x", target, out="y")
    net.op("Identity", shape, out="shape")
    net.op("Size", "x", out="size")
    outputs = [tensor("y", ["a", "b"]), tensor("shape", [3], INT64), tensor("size", [], INT64)]
    original = net.model([tensor("x", ["n", None, 4])], outputs)
    model = applied("freeze_shapes", original, feeds([2, 5, 4]), {"x": [2, 5, 4]})
    assert set(operators(model)) == {"Reshape", "Identity"}
    assert [(v.name, sizes(v)) for v in model.graph.outputs] == [
        ("y", [10, 4]),
        ("shape", [3]),
        ("size", []),
    ]
    onnx.checker.check_model(ir.to_proto(model), full_check=True)


def test_freezing_leaves_what_was_not_named_or_cannot_be_known() -> None:
    net = Net()
    net.op("Concat", "x", "x", axis=0, out="twice")
    net.op("NonZero", "x", out="found")
    inputs = [tensor("x", ["n", "m"]), tensor("unread", [None, 0]), tensor("other", ["k"])]
    outputs = [tensor("twice", ["n", "m"]), tensor("found", [2, "n"], INT64), inputs[0]]
    given = [
        feed | {"unread": net.normal(4, 0), "other": net.normal(2)} for feed in feeds([2, "m"])
    ]
    settings = {"x": [2, None], "unread": [4, 0], "other": []}
    model = applied("freeze_shapes", net.model(inputs, outputs), given, settings)
    assert list(map(sizes, model.graph.inputs)) == [[2, "m"], [4, 0], ["k"]]
    assert list(map(declared_sizes, model.graph.outputs)) == [[4, "m"], [2, "n"], [2, "m"]]


def test_freezing_passes_a_fused_operator_of_the_runtime() -> None:
    net = Net()
    product = net.op("FusedMatMul", "x", net.matrix(4, 6), domain=MS)
    net.op("Relu", product, out="y")
    original = net.model([tensor("x", ["n", 4])], [tensor("y", [None, 6])], 18, [MS])
    original.graph.value_info.append(tensor(product, ["n", 6]))
    model = applied("freeze_shapes", original, feeds([2, 4]), {"x": [2, 4]})
    assert sizes(model.graph.outputs[0]) == [2, 6]


@pytest.mark.parametrize("rows", [1, 3])
def test_freezing_takes_the_branch_that_the_sizes_decide(rows: int) -> None:
    net, one, many = Net(), Net("one_"), Net("many_")
    ends = one.op("Squeeze", "x", one.ints(0)), many.op("ReduceSum", "x", many.ints(0), keepdims=0)
    then, other = (n.graph([], [tensor(e, [4])]) for n, e in zip((one, many), ends, strict=True))
    test = net.op("Less", net.op("Shape", "x", end=1), net.ints(2))
    net.op("If", test, out="y", then_branch=then, else_branch=other)
    original = net.model([tensor("x", ["n", 4])], [tensor("y", [None])])
    model = applied("freeze_shapes", original, feeds([rows, 4]), {"x": [rows, 4]})
    assert "If" not in operators(model)
    assert [(v.name, sizes(v)) for v in model.graph.outputs] == [("y", [4])]


@pytest.mark.parametrize(
    ("shape", "message"),
    [([2, 5], "axis 1 of input 'x'"), ([2], "'x' has 2 axes")],
)
def test_freezing_refuses_a_shape_that_the_input_cannot_have(
    shape: list[int], message: str
) -> None:
    net = Net()
    model = normalized(finish(net, ["n", 4], net.op("Relu", "x")))
    with pytest.raises(ValueError, match=message):
        STAGED["freeze_shapes"](model, {"x": shape})


IMAGE: Shape = ["n", 4, 3, 8]
ROW, CHANNELS, AXES = (8,), (4,), [1, 3]
# Type, inputs after "x" (a tuple is a weight's shape, a list holds integers) and attributes.
SPLITS: list[tuple[str, list[Any], dict[str, Any]]] = [
    *[
        (name, [], {})
        for name in (
            "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "LogSoftmax", "Max", "Mish",
            "MeanVarianceNormalization", "Reciprocal", "ReduceL2", "Selu", "Shrink", "Softmax",
            "Softplus", "Softsign", "Swish", "ThresholdedRelu",
        )
    ],
    *[(name, ["x", ROW], {}) for name in ("Sum", "Mean", "Max", "Min")],
    *[
        (f"Reduce{name}", [AXES], {"keepdims": keep})
        for name in ("L1", "L2", "LogSum", "LogSumExp", "SumSquare")
        for keep in (0, 1)
    ],
    ("ReduceLogSumExp", [], {"keepdims": 0}),
    ("Attention", ["x", "x"], {"is_causal": 1}),
    ("Erf", [], {}),
    ("CastLike", [ROW], {}),
    ("Celu", [], {"alpha": 2.0}),
    ("Clip", ["", ()], {}),
    ("Gelu", [], {"approximate": "tanh"}),
    ("GreaterOrEqual", [ROW], {}),
    ("LessOrEqual", [ROW], {}),
    ("GatherND", [[[1, -1], [0, 2]]], {}),
    ("GatherND", [[[[0], [1]]]], {}),
    ("GroupNormalization", [CHANNELS, CHANNELS], {"num_groups": 2}),
    ("LayerNormalization", [ROW, ROW], {}),
    ("LayerNormalization", [(3, 8)], {"axis": 2, "epsilon": 0.1}),
    ("PRelu", [ROW], {}),
    ("RMSNormalization", [ROW], {}),
    ("RotaryEmbedding", [(2, 3, 4), (2, 3, 4)], {}),
    ("SimplifiedLayerNormalization", [ROW], {}),
    ("Einsum", ["x"], {"equation": "bhqd,bhkd->bhqk"}),
    ("Einsum", ["x"], {"equation": "bhqd,bgkd->kbghq"}),
    ("Einsum", ["x"], {"equation": "...d,...d->..."}),
    ("Einsum", [(5, 4)], {"equation": "bchw, oc -> bohw"}),
    ("Einsum", [(8, 5)], {"equation": "abcd,de"}),
    ("Gelu", [], {"domain": MS}),
    ("BiasGelu", [ROW], {"domain": MS}),
    ("FastGelu", [ROW], {"domain": MS}),
    ("QuickGelu", [], {"domain": MS}),
    ("FusedMatMul", ["x"], {"domain": MS, "transB": 1, "alpha": 0.5}),
    ("FusedMatMul", ["x"], {"domain": MS, "transA": 1, "transBatchA": 1, "transBatchB": 1}),
    ("FusedGemm", [(8, 5)], {"domain": MS, "activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedConv", [(4, 4, 1, 1), CHANNELS, "x"], {"domain": MS, "activation": "Relu"}),
    ("FusedConv", [(2, 4, 3, 3)], {"domain": MS, "activation": "Clip",
                                   "activation_params": [0.0, 6.0]}),
    ("SkipLayerNormalization", ["x", ROW, ROW, ROW], {"domain": MS}),
    ("SkipSimplifiedLayerNormalization", ["x", ROW, ROW], {"domain": MS}),
]  # fmt: skip
SHAPES: dict[str, Shape] = {
    "FusedGemm": ["n", 8],
    "GatherND": [2, 4, 3],
    "RotaryEmbedding": [2, 4, 3, 8],
    "SkipLayerNormalization": ["n", 3, 8],
    "SkipSimplifiedLayerNormalization": ["n", 3, 8],
}
OPSETS = {"Attention": 23, "Gelu": 20, "GroupNormalization": 21, "RMSNormalization": 23}
OPSETS |= {"RotaryEmbedding": 23, "Swish": 24}


def test_every_splittable_operator_has_a_case() -> None:
    assert {name for name, _, _ in SPLITS} == SPLITTABLE


@nested_or_not
@pytest.mark.parametrize(("name", "rest", "attrs"), SPLITS, ids=[case[0] for case in SPLITS])
def test_an_operator_is_split(
    name: str, rest: list[Any], attrs: dict[str, Any], nested: bool
) -> None:
    net, shape = Net(), SHAPES.get(name, IMAGE)
    inputs = [net.op("Abs", "x") if name == "ReduceLogSum" else "x"]
    for given in rest:
        if isinstance(given, tuple):
            inputs.append(net.const(net.normal(*given)))
        else:
            inputs.append(given if isinstance(given, str) else net.const(given, np.int64))
    result = net.op(name, *inputs, **attrs)
    if name.endswith("OrEqual"):
        result = net.op("Cast", result, to=FLOAT)
    original = finish(net, shape, result, nested=nested, opset=OPSETS.get(name, 18))
    wanted = ["*"] if nested else ["Hardmax", name]
    model = applied("split_operators", original, feeds(shape), {"operators": wanted})
    assert name not in operators(model) or name in ("Max", "Min")
    assert not any(node.domain for node in model.graph.all_nodes())


@pytest.mark.parametrize("name", ["Erf", "Softplus", "ReduceLogSumExp"])
def test_a_split_operator_does_not_overflow(name: str) -> None:
    net = Net()
    original = finish(net, IMAGE, net.op(name, "x"))
    applied("split_operators", original, feeds(IMAGE, scale=500), {"operators": [name]})


def test_other_outputs_of_a_split_operator_are_kept() -> None:
    net = Net()
    scale = net.const(net.normal(8))
    y, _, _, total = several(net, "SkipLayerNormalization", 4, "x", "x", scale, domain=MS)
    original = finish(net, ["n", 3, 8], total, *several(net, "LayerNormalization", 3, y, scale))
    applied("split_operators", original, feeds(["n", 3, 8]), {"operators": ["*"]})


def test_only_the_listed_operators_are_split() -> None:
    net = Net()
    original = finish(net, IMAGE, net.op("Hardmax", net.op("Mish", net.op("Softsign", "x"))))
    model = applied("split_operators", original, feeds(IMAGE), {"operators": ["Mish"]})
    assert {"Softsign", "Softplus", "Hardmax"} <= set(operators(model))
    for listed in ([], ["Hardmax"], ["Gelu"]):
        assert_declined("split_operators", original, {"operators": listed})


@pytest.mark.parametrize("equation", ["ii,ij->j", "ij,ij->", "ij,kl->ikl", "ij,ij->ij"])
def test_an_einsum_that_is_no_matmul_is_declined(equation: str) -> None:
    net = Net()
    original = finish(net, [3, 3], net.op("Einsum", "x", "x", equation=equation))
    assert_declined("split_operators", original, {"operators": ["*"]})


def shuffle(shape: list[int], order: list[int], free: bool, nested: bool) -> onnx.ModelProto:
    net = Net()
    moved = net.op("Transpose", net.op("Reshape", "x", net.ints(-1, *shape[1:])), perm=order)
    result = net.op("Relu", net.op("Reshape", moved, net.ints(1, -1)))
    return finish(net, ["n" if free else int(np.prod(shape))], result, nested=nested)


@pytest.mark.parametrize("seed", range(30))
def test_a_shuffle_is_done_in_four_axes(seed: int) -> None:
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 2, 3, 3], rng.integers(5, 9)).tolist()
    original = shuffle(shape, rng.permutation(len(shape)).tolist(), False, seed % 3 == 0)
    model = applied("lower_rank", original, feeds([int(np.prod(shape))]))
    assert all(len(sizes(node.outputs[0]) or []) <= 4 for node in model.graph.all_nodes())


def test_a_window_partition_takes_one_transpose() -> None:
    original = shuffle([2, 2, 3, 2, 3, 4], [0, 1, 3, 2, 4, 5], False, False)
    assert operators(applied("lower_rank", original, feeds([288]))).count("Transpose") == 1


def test_a_shuffle_of_low_rank_or_free_size_is_declined() -> None:
    assert_declined("lower_rank", shuffle([2, 3, 2, 3], [0, 2, 1, 3], False, False))
    assert_declined("lower_rank", shuffle([2, 3, 2, 3, 2], [0, 2, 1, 4, 3], True, False))


@nested_or_not
@pytest.mark.parametrize("even", [False, True])
def test_a_split_becomes_slices(even: bool, nested: bool) -> None:
    net = Net()
    if even:
        parts = several(net, "Split", 3, "x", axis=-1, num_outputs=3)
    else:
        parts = several(net, "Split", 4, "x", net.ints(1, 2, 0, 5), axis=3)
    original = finish(net, IMAGE, parts[0], net.op("Neg", parts[2]), parts[1], nested=nested)
    assert "Split" not in operators(applied("split_to_slice", original, feeds(IMAGE)))


def slices(spans: list[tuple[int, int]], shape: Shape, nested: bool = False) -> onnx.ModelProto:
    net = Net()
    parts = []
    for index, (start, end) in enumerate(spans):
        part = net.op("Slice", "x", net.ints(start), net.ints(end), net.ints((1, -1)[index % 2]))
        parts.append(net.op("Neg", part) if index % 2 else part)
    return finish(net, shape, *parts, nested=nested)


@nested_or_not
def test_slices_that_tile_an_axis_become_a_split(nested: bool) -> None:
    original = slices([(1, 4), (-3, 2**62), (0, 2), (2, -3), (0, 2)], ["n", 8], nested)
    found = operators(applied("slice_to_split", original, feeds(["n", 8])))
    assert found.count("Split") == found.count("Slice") == 1 + nested


def test_slices_that_do_not_tile_are_declined() -> None:
    for spans in ([(0, 3), (4, 8)], [(0, 5), (4, 8)], [(0, 4), (4, 7)], [(0, 8)]):
        assert_declined("slice_to_split", slices(spans, ["n", 8]))
    assert_declined("slice_to_split", slices([(0, 4), (4, 8)], [2, "n"]))


@nested_or_not
@pytest.mark.parametrize("form", ["nan", "self", "nan_to_num", "masked_row"])
def test_a_guard_is_dropped(form: str, nested: bool) -> None:
    net = Net()
    y, zero = net.op("Softmax", "x"), net.const(0)
    if form == "self":
        y = net.op("Where", net.op("Equal", y, y), y, zero)
    elif form == "masked_row":
        hidden = net.op("Cast", net.op("Equal", "x", net.const(-np.inf)), to=INT64)
        row = net.op("Cast", net.op("ReduceMin", hidden, net.ints(-1)), to=onnx.TensorProto.BOOL)
        y = net.op("Where", row, zero, y)
    else:
        y = net.op("Where", net.op("IsNaN", y), zero, y)
    if form == "nan_to_num":
        for side, fill in (("Greater", 3e38), ("Less", -3e38)):
            test = net.op("And", net.op("IsInf", y), net.op(side, y, zero))
            y = net.op("Where", test, net.const(fill), y)
    model = applied("drop_nan_guards", finish(net, IMAGE, y, nested=nested), feeds(IMAGE))
    assert set(operators(model)) <= {"Softmax", "Identity", "If"}


@pytest.mark.parametrize("miss", ["other", "swapped", "or", "broadcast"])
def test_a_where_that_is_no_guard_is_declined(miss: str) -> None:
    net = Net()
    zero, test = net.const(0), net.op("IsNaN", "x")
    inputs = {
        "other": (net.op("IsNaN", net.op("Log", "x")), zero, "x"),
        "swapped": (test, "x", zero),
        "or": (net.op("Or", test, net.op("Less", "x", zero)), zero, "x"),
        "broadcast": (test, net.const(np.zeros((2, 1, 4))), "x"),
    }
    assert_declined("drop_nan_guards", finish(net, ["n", 4], net.op("Where", *inputs[miss])))


def masked(net: Net, form: str, fill: str) -> str:
    hidden = np.arange(8) > 4
    # The test depends on "x", so that nothing is folded.
    test = net.op("And", net.const(hidden, bool), net.op("Less", "x", net.const(100)))
    if form == "where":
        return net.op("Where", test, fill, "x")
    if form == "product":
        return net.op("Add", "x", net.op("Mul", net.op("Cast", test, to=FLOAT), fill))
    if form == "table":
        return net.op("Add", net.const(np.where(hidden, -np.inf, net.normal(8))), "x")
    value = onnx.numpy_helper.from_array(np.float32([-1e9]))
    full = net.op("ConstantOfShape", net.op("Shape", "x"), value=value)
    return net.op("Add", "x", net.op("Trilu", full, net.const(1, np.int64)))


@nested_or_not
@pytest.mark.parametrize("form", ["where", "product", "table", "causal"])
def test_a_mask_is_clamped_and_its_other_readers_are_not(form: str, nested: bool) -> None:
    net = Net()
    fill = net.const(-3e38)
    results = net.op("Softmax", masked(net, form, fill)), net.op("Min", "x", fill)
    original = finish(net, IMAGE, *results, nested=nested)
    model = applied("clamp_masks", original, feeds(IMAGE), {"floor": -100})
    if not nested:
        (softmax,) = (node for node in model.graph if node.op_type == "Softmax")
        model.graph.outputs.append(softmax.inputs[0])
        assert -110 < run(serialized(model), feeds(IMAGE))[0][-1].min() < -90


def test_a_fill_that_is_mild_or_seen_elsewhere_is_declined() -> None:
    for fill, shown in ((-1e4, False), (-50.0, False), (-1e9, True)):
        net = Net()
        scores = masked(net, "where", net.const(fill))
        other = net.op("Neg", scores if shown else "x")
        assert_declined("clamp_masks", finish(net, IMAGE, net.op("Softmax", scores), other))
