"""MatMul with a constant weight by one step of Strassen's algorithm, in Winograd's form.

Cut into 2x2 blocks, the product takes seven half-size products instead of eight:

    S1 = A21 + A22   S2 = S1 - A11   S3 = A11 - A21   S4 = A12 - S2
    T1 = B12 - B11   T2 = B22 - T1   T3 = B22 - B12   T4 = B21 - T2
    U1 = A11 B11     U2 = U1 + S2 T2     U3 = U2 + S3 T3     P = S1 T1
    C11 = U1 + A12 B21    C12 = U2 + P + S4 B22    C21 = U3 + A22 T4    C22 = U3 + P

The sums of B are constants. The halves of A are its even and odd rows, so one Split cuts the
blocks and one Concat joins them. A 1x1 Conv is the same product, channels last.

The two rows of a pair change each other's rounding and share a NaN, so both are of one sample.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autotune.model.case import Case
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.indices import Ints, vector
from autotune.transforms.graph.nodes import fixed_shape, operand
from autotune.transforms.graph.proved import sizes
from autotune.transforms.kernels import convolution


def decline(case: Case) -> str:
    """Say why the case is not a product with a matrix that can be halved."""
    if case.op_type == "Conv":
        if reason := convolution.decline_dense(case):
            return reason
        if not all(axis.is_pointwise for axis in convolution.case_axes(case)):
            return "not a plain 1x1 Conv"
    elif case.op_type != "MatMul" or len(case.weight_shape) != 2 or len(case.input_shape) < 2:
        return "not a product of rows and a matrix"
    elif math.prod(case.input_shape[1:-1]) < 2:
        return "each row is a sample of its own, and must not change another"
    return "a side of the weight is odd" if any(n % 2 for n in case.weight_shape[:2]) else ""


def size(case: Case) -> int:
    """Give the least of the product's three sides."""
    depth = case.weight_shape[case.op_type == "Conv"]
    return min(math.prod(case.input_shape) // depth, *case.weight_shape[:2])


def variants(case: Case) -> Sequence[str]:
    """There is one form."""
    return ("1",)


def ladder() -> Sequence[Case]:
    """List square products of growing size."""
    return [Case("MatMul", (1, n, n), (n, n)) for n in (128, 256, 384, 512, 640, 768, 1024)]


def replace(node: ir.Node, variant: str) -> None:
    """Replace a MatMul or a 1x1 Conv."""
    emit = Emitter(node, "strassen")
    if node.op_type == "MatMul":
        emit.replace(_multiply(emit, operand(node), array(node.inputs[1]), None))
        return
    weight, bias, axes = convolution.operands(node)
    x = convolution.channels_last(emit, len(axes)).value
    y = _multiply(emit, x, weight.reshape(weight.shape[:2]).T, bias)
    emit.replace(convolution.channels_first(emit, y, len(axes)))


def _multiply(emit: Emitter, x: ir.Value, weight: Array, bias: Array | None) -> ir.Value:
    depth, width = weight.shape
    leading = emit.op("Shape", x, end=-1)
    if _pairs_lie_within_samples(emit.anchor):
        shape = fixed_shape(emit.anchor.inputs[0])
        rows = emit.op("ReduceProd", leading) if shape is None else math.prod(shape) // depth
        c = _multiply_all(emit, x, Ints(emit, rows), weight)
    else:
        c = _multiply_by_sample(emit, x, weight)
    y = emit.op("Reshape", c, emit.op("Concat", leading, emit.ints(width), axis=0), allowzero=1)
    return emit.plus(y, bias)


def _pairs_lie_within_samples(node: ir.Node) -> bool:
    """Tell whether there is one sample, or each has an even number of rows."""
    shape = sizes(node.inputs[0]) or [None]
    rows = shape[2:] if node.op_type == "Conv" else shape[1:-1]
    return shape[0] == 1 or any(isinstance(size, int) and size % 2 == 0 for size in rows)


def _multiply_by_sample(emit: Emitter, x: ir.Value, weight: Array) -> ir.Value:
    """Pad each sample to an even number of rows."""
    depth, width = weight.shape
    batch = Ints(emit, emit.op("Shape", x, end=1))
    rows = Ints(emit, emit.op("ReduceProd", emit.op("Shape", x, start=1, end=-1)))
    even = rows.ceil_div(2) * 2
    a = emit.op("Reshape", x, vector(emit, batch, rows, depth), allowzero=1)
    a = emit.op("Pad", a, vector(emit, 0, 0, 0, 0, even - rows, 0))
    c = _seven_products(emit, emit.reshape(a, -1, 2 * depth), weight)
    c = emit.op("Reshape", c, vector(emit, batch, even, width), allowzero=1)
    return emit.op("Slice", c, emit.ints(0), rows.value, emit.ints(1))


def _multiply_all(emit: Emitter, x: ir.Value, rows: Ints, weight: Array) -> ir.Value:
    depth, width = weight.shape
    a = emit.reshape(x, -1, depth)
    odd = rows - rows // 2 * 2
    if not odd.equals(0):
        a = emit.op("Pad", a, vector(emit, 0, 0, odd, 0))
    c = _seven_products(emit, emit.reshape(a, -1, 2 * depth), weight)
    c = emit.reshape(c, -1, width)
    if not odd.equals(0):
        c = emit.op("Slice", c, emit.ints(0), rows.value)
    return c


def _seven_products(emit: Emitter, pairs: ir.Value, weight: Array) -> ir.Value:
    """Multiply rows that lie side by side in pairs, and give the results in pairs."""
    a11, a12, a21, a22 = emit.multi("Split", 4, pairs, axis=1, num_outputs=4)
    (b11, b12), (b21, b22) = (np.hsplit(half, 2) for half in np.vsplit(weight.astype(float), 2))
    t1 = b12 - b11
    t2 = b22 - t1

    def product(left: ir.Value, right: Array, *plus: ir.Value) -> ir.Value:
        return emit.op("Gemm", left, emit.const(right), *plus)

    s1 = emit.op("Add", a21, a22)
    s2 = emit.op("Sub", s1, a11)
    u1 = product(a11, b11)
    u2 = product(s2, t2, u1)
    u3 = product(emit.op("Sub", a11, a21), b22 - b12, u2)
    p = product(s1, t1)
    c12 = product(emit.op("Sub", a12, s2), b22, emit.op("Add", u2, p))
    blocks = product(a12, b21, u1), c12, product(a22, b21 - t2, u3), emit.op("Add", u3, p)
    return emit.op("Concat", *blocks, axis=1)
