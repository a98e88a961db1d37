"""Every kernel, by name. Where several could take a node unmeasured, the first does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from autotune.model.case import Case
from autotune.transforms import from_plugins
from autotune.transforms.base import Kernel
from autotune.transforms.graph.batch import leads_with_batch
from autotune.transforms.kernels import (
    conv_2d,
    im2col,
    matmul_conv,
    pointwise_matmul,
    shift_add,
    strassen,
    subpixel,
    toom_cook,
)
from autotune.transforms.kernels.cases import case_of

KERNELS: dict[str, Kernel] = {
    "shift_add": shift_add,
    "toom_cook": toom_cook,
    "subpixel": subpixel,
    "strassen": strassen,
    "pointwise_matmul": pointwise_matmul,
    "conv_2d": conv_2d,
    "im2col": im2col,
    "matmul_conv": matmul_conv,
    **from_plugins.KERNELS,
}
# The operators that a kernel replaces, where its ladder does not show them all.
_OPERATORS = {"strassen": ("MatMul", "Conv"), "matmul_conv": ("MatMul", "Gemm")}
# These mix rows that the operator keeps apart, though never along its input's first axis.
_MIXING_ROWS = ("strassen",)


def declined(name: str, model: ir.Model, node: ir.Node, case: Case) -> str:
    """Say why a kernel cannot replace this node of the model, or return "" if it can."""
    if reason := KERNELS[name].decline(case):
        return reason
    x = node.inputs[0]
    if name in _MIXING_ROWS and not (x and leads_with_batch(model, x)):
        return "its rows may be of different samples, which must not change each other"
    return ""


def none_fits(name: str, model: ir.Model, reasons: Mapping[str, str]) -> str:
    """Give the commonest reason among the nodes of the kernel's own operators.

    `reasons` has the result of `declined` for each node that ran and could be a case.
    """
    operators = _OPERATORS.get(name) or (KERNELS[name].ladder()[0].op_type,)
    own = [
        node for node in model.graph.all_nodes() if node.op_type in operators and not node.domain
    ]
    if not own:
        return f"no node fits: the model has no {' or '.join(operators)}"
    counts = Counter(reasons[str(node.name)] for node in own if node.name in reasons)
    if counts:
        return f"no node fits: {counts.most_common(1)[0][0]}"
    if any(case_of(node, ()) for node in own):
        return f"no node fits: no {' or '.join(operators)} was seen to run"
    return f"no node fits: no {' or '.join(operators)} has constant float32 weights"
