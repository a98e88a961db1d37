"""A rewrite, `unroll`, and the functions of a kernel that splits a MatMul's columns in two."""

import numpy as np

from autotune.plugins.graph import Case, Emitter, constant, kind, operand, scalar, sweep


def unroll(model, settings):
    """Pow(x, n) becomes products, which are many times faster."""

    def step(node, emit):
        power = scalar(node.inputs[1]) if kind(node) == "Pow" else None
        if power not in range(4, settings["most"] + 1) or constant(node.inputs[1]).ndim:
            return False
        product = x = operand(node)
        for _ in range(int(power) - 1):
            product = emit.op("Mul", product, x)
        emit.replace(product)
        return True

    return sweep(model, "unroll", step, "no Pow has a small whole exponent")


def decline(case):
    fits = case.op_type == "MatMul" and len(case.weight_shape) == 2 and case.weight_shape[1] > 1
    return "" if fits else "not a MatMul with two columns"


def size(case):
    return case.weight_shape[1]


def variants(case):
    return ("columns",)


def ladder():
    return [Case("MatMul", (8, n), (n, n)) for n in (16, 32)]


def replace(node, variant):
    emit = Emitter(node, "halves")
    halves = np.array_split(constant(node.inputs[1]), 2, axis=1)
    products = [emit.op("MatMul", operand(node), emit.const(half)) for half in halves]
    emit.replace(emit.op("Concat", *products, axis=-1))
