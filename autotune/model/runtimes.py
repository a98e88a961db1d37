"""The oldest ONNX Runtime that loads a model, going by its versions and operators."""

from __future__ import annotations

import onnx_ir as ir

# Minor versions of ONNX Runtime 1, each with the highest opset or IR version that it takes. Those
# from 15 on were found by loading models, and the earlier ones are from its compatibility table.
_OPSETS = {
    "": {
        0: 11,
        3: 12,
        6: 13,
        8: 14,
        9: 15,
        11: 16,
        12: 17,
        14: 18,
        15: 19,
        17: 20,
        18: 21,
        21: 22,
        23: 23,
        24: 25,
        25: 26,
        32: 28,
    },
    "ai.onnx.ml": {0: 2, 11: 3, 17: 4, 18: 5},
}
_IR_VERSIONS = {0: 6, 3: 7, 10: 8, 15: 9, 18: 10, 23: 11, 24: 13, 32: 14}
# The first version that was seen to have the runtime's own operators on the CPU.
_OWN_OPERATORS = 16
_LATER_OPERATORS = {
    "MatMulNBits": 17,
    "WhisperBeamSearch": 17,
    "GroupQueryAttention": 18,
    "SparseAttention": 19,
    "GatherBlockQuantized": 20,
    "DecoderMaskedMultiHeadAttention": 20,
    "MoE": 23,
    "QMoE": 23,
    "CausalConvWithState": 26,
    "LinearAttention": 26,
}
_EIGHT_BIT_BLOCKS = 22
# The version of the C API that a native library asks for.
_NATIVE_DOMAIN, _NATIVE_KERNELS = "autotune.native", 24


def oldest_runtime(model: ir.Model) -> str:
    """Give a version such as "1.14", or "" for a model that is newer than the tables."""
    needs = [(_IR_VERSIONS, model.ir_version)]
    needs += [(_OPSETS[d], version) for d, version in model.opset_imports.items() if d in _OPSETS]
    minors = [min((m for m, most in table.items() if v <= most), default=-1) for table, v in needs]
    minors += [_NATIVE_KERNELS] * (_NATIVE_DOMAIN in model.opset_imports)
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            if node.domain == "com.microsoft":
                minors.append(_LATER_OPERATORS.get(node.op_type, _OWN_OPERATORS))
                minors += [_EIGHT_BIT_BLOCKS] * (node.attributes.get_int("bits", 0) == 8)
    return "" if -1 in minors else f"1.{max(minors)}"
