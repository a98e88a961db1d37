"""The contract of every kernel: each variant computes what the stock node does."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from autotune.model.case import Attribute, Case
from autotune.transforms.base import Kernel
from autotune.transforms.graph.normalize import normalize
from autotune.transforms.kernels.cases import OPERATORS, case_model, case_of
from autotune.transforms.kernels.layout import settle_layout
from autotune.transforms.kernels.registry import KERNELS

LIMIT = 1e-4
every_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def random_case(rng: np.random.Generator) -> Case:
    def pick(*choices: int, count: int) -> tuple[int, ...]:
        return tuple(rng.choice(choices, count).tolist())

    op_type = str(rng.choice(["Conv", "Conv", "ConvTranspose", "MatMul", "Gemm"]))
    batch, channels, filters = *pick(1, 1, 2, 3, count=1), *pick(1, 2, 3, 4, 6, 16, count=2)
    if op_type == "MatMul":
        rows = pick(1, 2, 5, 8, count=int(rng.integers(3)))
        return Case(op_type, (*rows, channels), (channels, filters))
    if op_type == "Gemm":
        flipped = int(rng.integers(2))
        matrix = (filters, channels) if flipped else (channels, filters)
        scales = (("alpha", 0.5), ("beta", 2.0), ("transB", flipped))
        return Case(op_type, (batch, channels), matrix, scales, rng.random() < 0.6)
    rank = int(rng.integers(1, 3))
    taps = pick(1, 2, 3, 3, 4, 5, 7, 11, 16, count=rank)
    attributes: dict[str, Attribute] = {}
    if rng.random() < 0.2:
        taps = (1,) * rank
    strides = dilations = (1,) * rank
    if rng.random() < 0.5:
        strides = attributes["strides"] = pick(1, 2, 2, 3, 4, count=rank)
    padding = rng.random()
    if padding < 0.25:
        attributes["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    elif padding < 0.8:
        attributes["pads"] = pick(0, 1, 1, 2, 5, count=2 * rank)
    if padding >= 0.25 and rng.random() < 0.4:
        dilations = attributes["dilations"] = pick(1, 2, 3, 6, count=rank)
    group = 2 if rng.random() < 0.1 else 1
    attributes["group"] = group
    sizes = [(k - 1) * d + int(rng.integers(1, 20)) for k, d in zip(taps, dilations, strict=True)]
    weight = (filters * group, channels, *taps)
    if op_type == "ConvTranspose":
        weight, sizes = (channels * group, filters, *taps), [n + 10 for n in sizes]
        attributes["output_padding"] = tuple(int(rng.integers(s)) for s in strides)
    shape = (batch, channels * group, *sizes)
    return Case(op_type, shape, weight, tuple(sorted(attributes.items())), rng.random() < 0.6)


def accepted(kernel: Kernel, count: int, seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    while count:
        case = random_case(rng)
        if not kernel.decline(case):
            count -= 1
            yield case


def channel_axis(case: Case) -> int:
    return len(case.input_shape) - 1 if case.op_type == "MatMul" else 1


def with_free_axes(case: Case, free: list[int]) -> ir.Model:
    model = case_model(case)
    sizes = [f"n{i}" if i in free else n for i, n in enumerate(case.input_shape)]
    model.graph.inputs[0].shape = ir.Shape(sizes)
    return model


def rewritten(model: ir.Model, kernel: Kernel, variant: str) -> bytes:
    model = ir.from_proto(ir.to_proto(model))
    normalize(model)
    for node in [node for node in model.graph.all_nodes() if node.op_type in OPERATORS]:
        kernel.replace(node, variant)
    settle_layout(model)
    return ir.to_proto(model).SerializeToString()


def session(model: bytes, *, optimize: bool) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options)


def check(
    model: ir.Model, kernel: Kernel, case: Case, shapes: list[tuple[int, ...]], **more: np.ndarray
) -> None:
    reference = session(ir.to_proto(model).SerializeToString(), optimize=False)
    rng = np.random.default_rng(0)
    feeds = [{"x": rng.standard_normal(shape, np.float32), **more} for shape in shapes]
    # Users may also pin a tile that the kernel would not have offered.
    pinned = {KERNELS["toom_cook"]: ["10", "1x3"], KERNELS["subpixel"]: ["2", "6"]}.get(kernel, [])
    for variant in (*kernel.variants(case), *pinned):
        candidate = session(rewritten(model, kernel, variant), optimize=True)
        for feed in feeds:
            where = f"{case.label}, variant {variant}, at {feed['x'].shape}"
            (expected,), (actual,) = reference.run(None, feed), candidate.run(None, feed)
            assert actual.shape == expected.shape, where
            assert np.linalg.norm(actual - expected) <= LIMIT * np.linalg.norm(expected), where


@every_kernel
def test_right_at_fixed_sizes(kernel: Kernel) -> None:
    for case in accepted(kernel, 25, seed=1):
        check(case_model(case), kernel, case, [case.input_shape])


@every_kernel
def test_right_at_every_size_of_free_axes(kernel: Kernel) -> None:
    rng = np.random.default_rng(2)
    for case in accepted(kernel, 25, seed=2):
        axes = range(len(case.input_shape))
        free = [i for i in axes if i != channel_axis(case) and rng.random() < 0.75]
        shapes = [
            tuple(n + more * (i in free) for i, n in enumerate(case.input_shape))
            for more in (0, 1, 2, 7)
        ]
        check(with_free_axes(case, free), kernel, case, shapes)


@every_kernel
def test_right_on_an_empty_batch(kernel: Kernel) -> None:
    for case in accepted(kernel, 6, seed=8):
        if len(case.input_shape) > 1 and case.op_type != "ConvTranspose":
            check(with_free_axes(case, [0]), kernel, case, [(0, *case.input_shape[1:])])


@every_kernel
def test_right_with_no_shape_at_all(kernel: Kernel) -> None:
    for case in accepted(kernel, 3, seed=3):
        model = case_model(case)
        model.graph.inputs[0].shape = None
        check(model, kernel, case, [case.input_shape])


@every_kernel
def test_right_from_an_old_opset(kernel: Kernel) -> None:
    for case in accepted(kernel, 3, seed=4):
        model = case_model(case)
        model.opset_imports[""] = 11 if case.op_type == "Gemm" else 9
        check(model, kernel, case, [case.input_shape])


@every_kernel
@pytest.mark.parametrize("condition", [True, False])
def test_right_inside_an_if(kernel: Kernel, condition: bool) -> None:
    (case,) = accepted(kernel, 1, seed=5)
    proto = ir.to_proto(case_model(case))
    branches = {}
    for name in ("then_branch", "else_branch"):
        node = onnx.NodeProto()
        node.CopyFrom(proto.graph.node[0])
        node.output[0] = name
        result = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        branches[name] = onnx.helper.make_graph([node], name, [], [result])
    proto.graph.node[0].CopyFrom(onnx.helper.make_node("If", ["c"], ["y"], **branches))
    proto.graph.input.append(onnx.helper.make_tensor_value_info("c", onnx.TensorProto.BOOL, []))
    check(ir.from_proto(proto), kernel, case, [case.input_shape], c=np.array(condition))


@every_kernel
def test_builds_valid_models_with_the_same_bytes(kernel: Kernel) -> None:
    for case in accepted(kernel, 3, seed=6):
        model = case_model(case)
        model.graph.outputs[0].shape = ir.Shape([None] * len(case.input_shape))
        first, second = (rewritten(model, kernel, kernel.variants(case)[0]) for _ in range(2))
        assert first == second
        onnx.checker.check_model(first, full_check=True)


@every_kernel
def test_ladder_grows_and_is_accepted(kernel: Kernel) -> None:
    ladder = kernel.ladder()
    sizes = [kernel.size(case) for case in ladder]
    assert sizes == sorted(set(sizes))
    assert all(not kernel.decline(case) and 1 <= len(kernel.variants(case)) <= 6 for case in ladder)
    check(case_model(ladder[0]), kernel, ladder[0], [ladder[0].input_shape])


@every_kernel
def test_declines_with_a_reason(kernel: Kernel) -> None:
    assert kernel.decline(Case("Conv", (1, 4, 8, 8, 8), (4, 4, 3, 3, 3)))
    assert kernel.decline(Case("MatMul", (2, 4, 4), (2, 4, 4)))


@pytest.mark.parametrize("variant", ["2", "3", "4", "5", "6", "7", "8", "10", "4x2", "1x6", "4c"])
@pytest.mark.parametrize("taps", [(3, 3), (7, 7), (1, 5), (31,)])
def test_any_tile_suits_any_filter(variant: str, taps: tuple[int, ...]) -> None:
    case = Case("Conv", (1, 8, *[40] * len(taps)), (8, 8, *taps), bias=True)
    feed = {"x": np.random.default_rng(0).random(case.input_shape, np.float32)}
    stock = ir.to_proto(case_model(case)).SerializeToString()
    (expected,) = session(stock, optimize=False).run(None, feed)
    tiled = rewritten(case_model(case), KERNELS["toom_cook"], variant)
    (actual,) = session(tiled, optimize=True).run(None, feed)
    assert np.linalg.norm(actual - expected) <= LIMIT * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("sizes", "dilation", "marker"),
    [((6, 7), 1, "Conv"), ((6, 7), 2, "Conv"), ((18, 21), 1, "Split"), ((60, 61), 2, "")],
)
def test_each_form_of_the_products(sizes: tuple[int, int], dilation: int, marker: str) -> None:
    attributes = (("dilations", (dilation, dilation)), ("pads", (1, 1, 1, 1)))
    case = Case("Conv", (2, 48, *sizes), (64, 48, 3, 3), attributes, bias=True)
    kernel = KERNELS["toom_cook"]
    built = onnx.load_from_string(rewritten(case_model(case), kernel, "4"))
    assert {node.op_type for node in built.graph.node} & {"Conv", "Split"} == {marker} - {""}
    check(with_free_axes(case, [0]), kernel, case, [case.input_shape, (0, 48, *sizes)])


def test_a_case_survives_its_model() -> None:
    rng = np.random.default_rng(7)
    for case in (random_case(rng) for _ in range(20)):
        (node,) = case_model(case).graph
        assert case_of(node, case.input_shape) == case
