"""Our kernels keep the published contract, and Toom-Cook is right in each of its forms."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from autotune.model.case import Case
from autotune.plugins.contracts import KernelContract
from autotune.plugins.contracts.graphs import session
from autotune.plugins.contracts.kernel import LIMIT, random_case, rewritten, with_free_axes
from autotune.transforms.base import Kernel
from autotune.transforms.kernels.cases import case_model, case_of
from autotune.transforms.kernels.registry import KERNELS


@pytest.mark.parametrize("name", KERNELS)
class TestKernels(KernelContract):
    def pinned_variants(self, name: str) -> list[str]:
        return {"toom_cook": ["10", "1x3"], "subpixel": ["2", "6"]}.get(name, [])


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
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
    TestKernels().check(
        with_free_axes(case, [0]), "toom_cook", case, [case.input_shape, (0, 48, *sizes)]
    )


def test_a_case_survives_its_model() -> None:
    rng = np.random.default_rng(7)
    for case in (random_case(rng) for _ in range(20)):
        (node,) = case_model(case).graph
        assert case_of(node, case.input_shape) == case
