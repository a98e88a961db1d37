"""Inputs made to break what single transforms assume, and the words for what remains."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from autotune.builder.child.build_jobs import survey_kernels
from autotune.model.facts import ModelFile
from autotune.space.caveats import caveats
from autotune.space.recipe import Recipe
from autotune.transforms.kernels.registry import KERNELS
from autotune.transforms.pipeline import replace_sites
from autotune.transforms.registry import STAGED, TRANSFORMS
from tests.nets import FLOAT, INT64, WIDTH, Net, Shape, tensor
from tests.transforms.graph_checks import (
    assert_same_outputs,
    normalized,
    operators,
    run,
    serialized,
)
from tests.transforms.test_fuse import EVERY_FUSION, bert_layer

PAGE = Path(__file__).parents[2] / "docs" / "assumptions.md"


def finish(net: Net, shape: Shape, y: str, dtype: int = FLOAT) -> onnx.ModelProto:
    return net.model([tensor("x", shape, dtype)], [tensor(y, None)], 18)


def applied(name: str, original: onnx.ModelProto, **settings: Any) -> ir.Model:
    model = normalized(original)
    assert STAGED[name](model, settings).sites
    return model


def rows_of_the_page() -> dict[str, str]:
    """Give the last cells of each transform's rows."""
    found: dict[str, str] = {}
    names: list[str] = []
    for first, last in re.findall(r"^\|(.*?)\|.*\|(.*)\|$", PAGE.read_text("utf-8"), re.MULTILINE):
        names = re.findall(r"`(\w+)`", first) if first.strip() else names
        for name in names:
            found[name] = found.get(name, "") + last
    return found


def test_every_transform_and_kernel_has_a_row() -> None:
    assert set(rows_of_the_page()) == {*TRANSFORMS, *KERNELS}


def test_the_page_and_the_report_have_the_same_caveats() -> None:
    recipe = Recipe(transforms={"transformer": {"attention": True}})
    for name, how in rows_of_the_page().items():
        if "padded-sequences" not in how:
            assert bool(caveats(recipe, {name: 1})) == ("caveat" in how), name
        assert not caveats(recipe, {name: 0})


@pytest.mark.parametrize(
    ("mode", "words"),
    [("static_qdq", "clipped"), ("dynamic", "each other's rounding"), ("float16", "65504")],
)
def test_each_mode_of_quantization_has_its_caveat(mode: str, words: str) -> None:
    recipe = Recipe(transforms={"quantize": {"mode": mode}})
    assert words in caveats(recipe, {"quantize": 3})[0]


@pytest.mark.parametrize("batch", ["n", None, 3])
@pytest.mark.parametrize("rows", [(5,), ("m",), (3, "m"), (4,)])
def test_strassen_keeps_samples_apart(batch: Any, rows: tuple[Any, ...]) -> None:
    net = Net()
    original = finish(net, [batch, *rows, 6], net.op("MatMul", "x", net.matrix(6, 4)))
    x = net.normal(3, *(7 if size == "m" else size for size in rows), 6)
    model = normalized(original)
    assert replace_sites(model, {"MatMul_0": ("strassen", "1", x.shape)})["strassen"].sites
    assert_same_outputs(original, model, [{"x": x}])
    spoiled = np.stack([x[0], x[1] * np.nan, x[2]])
    (clean,), (mixed,) = run(serialized(model), [{"x": x}, {"x": spoiled}])
    np.testing.assert_array_equal(mixed[::2], clean[::2])


@pytest.mark.parametrize("form", ["rows", "flattened", "sequence first"])
def test_strassen_declines_rows_of_different_samples(form: str) -> None:
    net = Net()
    x, shape = {
        "rows": lambda: (net.op("ReduceMean", "x", net.ints(1), keepdims=0), (4, 6)),
        "flattened": lambda: (net.op("Reshape", "x", net.ints(1, -1, 6)), (1, 20, 6)),
        "sequence first": lambda: (net.op("Transpose", "x", perm=[1, 0, 2]), (5, 4, 6)),
    }[form]()
    model = normalized(finish(net, ["n", "m", 6], net.op("MatMul", x, net.matrix(6, 4))))
    assert not replace_sites(model, {"MatMul_1": ("strassen", "1", shape)})["strassen"].sites


@pytest.mark.parametrize("axis", [1, 2])
def test_a_fused_norm_is_as_the_original_at_a_large_mean(axis: int) -> None:
    net = Net()
    centred = net.op("Sub", "x", net.op("ReduceMean", "x", net.ints(axis)))
    variance = net.op("ReduceMean", net.op("Mul", centred, centred), net.ints(axis))
    unit = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, net.const(1e-5))))
    original = finish(net, ["n", 64, 64], net.op("Add", unit, net.const(0.5)))
    model = applied("fuse_norm", original)
    assert "Sqrt" not in operators(model)
    assert_same_outputs(original, model, [{"x": net.normal(2, 64, 64) + 1e5}], 1e-5, optimize=True)


def test_a_large_offset_is_taken_off_before_the_product() -> None:
    net = Net()
    x = net.op("Mul", net.op("Sub", "x", net.const(1e5)), net.const(0.5))
    original = finish(net, ["n", WIDTH], net.op("Gemm", x, net.matrix()))
    model = applied("fold_affine", original)
    assert operators(model) == ["Sub", "Gemm"]
    assert_same_outputs(original, model, [{"x": net.normal(2, WIDTH) + 1e5}])


@pytest.mark.parametrize("activation", ["Relu", "Abs"])
def test_a_maximum_over_nothing_stays_minus_infinity(activation: str) -> None:
    net = Net()
    original = finish(net, [2, "m"], net.op("ReduceMax", net.op(activation, "x"), net.ints(1)))
    feeds = [{"x": net.normal(2, m)} for m in (0, 3)]
    got = run(serialized(applied("pool_first", original)), feeds)
    np.testing.assert_equal(got, run(original.SerializeToString(), feeds))


def test_a_pushed_slice_may_select_nothing() -> None:
    net = Net()
    heads = net.op("Reshape", net.dense("x", 4, 6), net.ints(0, 0, -1, 2))
    y = net.op("MatMul", heads, net.matrix(2, 2))
    original = finish(net, ["n", "m", 4], net.op("Slice", y, *map(net.ints, (2, 4, 1))))
    feeds = [{"x": net.normal(2, m, 4)} for m in (1, 3, 6)]
    assert_same_outputs(original, applied("push_slice", original), feeds)


@pytest.mark.parametrize("hot", ["OneHot", "Equal"])
def test_a_lookup_takes_any_index(hot: str) -> None:
    net = Net()
    if hot == "OneHot":
        rows = net.op("OneHot", "x", net.const(4, np.int64), net.const([0, 1]))
    else:
        same = net.op("Equal", net.op("Unsqueeze", "x", net.ints(-1)), net.ints(0, 1, 2, 3))
        rows = net.op("Cast", same, to=FLOAT)
    original = finish(net, ["n"], net.op("MatMul", rows, net.matrix(4, 3)), INT64)
    far = [sign * (2**bits + 1) for sign in (1, -1) for bits in (31, 32, 40, 62)]
    feeds = [{"x": np.array(ids, np.int64)} for ids in ([*range(-6, 6), *far * 4], [])]
    assert_same_outputs(original, applied("one_hot_gather", original), feeds)


def test_onnxscript_keeps_a_tiny_term() -> None:
    net = Net()
    x = net.op("Add", net.op("Cast", "x", to=FLOAT), net.const(1e-9))
    original = finish(net, ["n"], net.op("Log", x))
    model = applied("onnxscript", original)
    assert operators(model) == ["Add", "Log"]
    assert_same_outputs(original, model, [{"x": np.float32([0, 1])}])


def test_fused_attention_takes_one_mask_for_all_samples() -> None:
    original = bert_layer()
    feed = {"x": Net().normal(3, 4, WIDTH), "mask": np.array([[1, 1, 0, 1]])}
    assert_same_outputs(original, applied("transformer", original, **EVERY_FUSION), [feed])


def test_an_einsum_that_may_broadcast_its_summed_axis_stays() -> None:
    net = Net()
    net.op("Einsum", "x", "z", equation="ik,kj->ij", out="y")
    inputs = [tensor("x", [2, "k"]), tensor("z", ["k", 3])]
    model = normalized(net.model(inputs, [tensor("y", [2, 3])], 18))
    assert STAGED["split_operators"](model, {"operators": ["Einsum"]}).declined


def test_a_split_normalization_is_stable_at_a_large_mean() -> None:
    net = Net()
    original = finish(net, ["n", 4, 3, 8], net.op("MeanVarianceNormalization", "x"))
    model = applied("split_operators", original, operators=["*"])
    assert_same_outputs(original, model, [{"x": net.normal(2, 4, 3, 8) + 1000}], limit=1e-3)


def test_an_empty_operand_of_a_concat_may_have_any_shape() -> None:
    net = Net()
    joined = net.op("Concat", "past", "x", axis=1)
    net.op("Neg", net.op("Expand", net.const([1]), net.op("Shape", "past", end=1)), out="before")
    rows = net.op("Expand", net.const([1]), net.op("Shape", joined, end=1))
    net.op("Neg", net.op("Cast", rows, to=FLOAT), out="after")
    inputs = [tensor("past", ["a", "p"]), tensor("x", ["b", "m"])]
    original = net.model(inputs, [tensor("before", None), tensor("after", None)], 18)
    feed = {"past": net.normal(1, 0), "x": net.normal(3, 2)}
    assert_same_outputs(original, applied("simplify", original), [feed])


def test_a_kernel_with_no_site_gives_the_reason_of_its_own_operator(tmp_path: Path) -> None:
    net = Net()
    x = net.conv("x", 4, 4, group=4)
    for _ in range(3):
        x = net.op("MatMul", x, net.matrix(5, 5))
    onnx.save(finish(net, [1, 4, 5, 5], x), tmp_path / "model.onnx")
    shapes = {node.name: (1, 4, 5, 5) for node in net.nodes}
    findings = survey_kernels(ModelFile.read(tmp_path / "model.onnx", ()), shapes).findings
    assert "the channels are in groups" in repr(findings["toom_cook"])
    assert "the model has no ConvTranspose" in repr(findings["subpixel"])
    assert "a side of the weight is odd" in repr(findings["strassen"])


def test_onnxscript_flattens_an_empty_batch() -> None:
    net = Net()
    original = finish(net, ["n", 2, 3], net.op("Neg", net.op("Flatten", "x")))
    feeds = [{"x": net.normal(n, 2, 3)} for n in (0, 2)]
    assert_same_outputs(original, applied("onnxscript", original), feeds)
