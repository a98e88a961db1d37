"""ConvInteger as a float Conv on the same integers, since the runtime's integer kernel is slower.

    Cast(ConvInteger(x, w, x0, w0))  =  Conv(Cast(x) - x0, w - w0)

Padding is the zero point on the left and zero on the right. Sums below 2^24 are exact in float,
and the Cast rounds larger ones too.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import (
    attributes_of,
    constant,
    is_weight,
    kind,
    made_by,
    operand,
    optional,
)
from autotune.transforms.graph.sweep import substitute, sweeping

_FLOAT = int(ir.DataType.FLOAT)


@sweeping("float", "no ConvInteger with constant weights is cast to float")
def float_convolutions(cast: ir.Node, emit: Emitter) -> bool:
    """Replace a ConvInteger and the Cast after it."""
    if kind(cast) != "Cast" or cast.attributes.get_int("to") != _FLOAT:
        return False
    conv = made_by(operand(cast), "ConvInteger")
    if conv is None or not all(x is None or is_weight(x) for x in conv.inputs[1::2]):
        return False
    weight = np.asarray(constant(conv.inputs[1]), np.float32)
    if (zero := constant(optional(conv, 3))) is not None:
        weight = weight - zero.reshape(-1, *[1] * (weight.ndim - 1))
    x = emit.op("Cast", conv.inputs[0], to=_FLOAT)
    if (shift := optional(conv, 2)) is not None:
        x = emit.op("Sub", x, emit.op("Cast", shift, to=_FLOAT))
    substitute(cast.outputs[0], emit.op("Conv", x, emit.const(weight), **attributes_of(conv)))
    return True
