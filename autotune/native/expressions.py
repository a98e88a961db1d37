"""Elementwise operators as C. Only numbers from a model reach the text."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

_HARD = "at_most(at_least({0} * {alpha} + {beta}, 0.f), 1.f)"
_EXPM1 = "expm1_of_negative(at_most({0}, 0.f))"
# Each with the defaults of its attributes.
_TEMPLATES: dict[str, tuple[str, dict[str, float]]] = {
    "Abs": ("absolute({0})", {}),
    "Ceil": ("__builtin_elementwise_ceil({0})", {}),
    "Div": ("{0} / {1}", {}),
    "Elu": (f"choose({{0}} < 0, {{alpha}} * {_EXPM1}, {{0}})", {"alpha": 1.0}),
    "Erf": ("error_function({0})", {}),
    "Exp": ("exponential({0})", {}),
    "FastGelu": ("gelu_by_tanh({0})", {}),
    "Floor": ("__builtin_elementwise_floor({0})", {}),
    "Gelu": ("gelu({0})", {}),
    "HardSigmoid": (_HARD, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": (f"{{0}} * {_HARD}", {"alpha": 1 / 6, "beta": 0.5}),
    "LeakyRelu": ("choose({0} < 0, {0} * {alpha}, {0})", {"alpha": 0.01}),
    "Mish": ("{0} * hyperbolic_tangent(softplus({0}))", {}),
    "Neg": ("-{0}", {}),
    "PRelu": ("choose({0} < 0, {0} * {1}, {0})", {}),
    "QuickGelu": ("{0} * sigmoid({0} * {alpha})", {"alpha": 1.702}),
    "Reciprocal": ("1 / {0}", {}),
    "Relu": ("at_least({0}, 0.f)", {}),
    "Selu": (
        f"{{gamma}} * choose({{0}} < 0, {{alpha}} * {_EXPM1}, {{0}})",
        {"alpha": 1.67326319, "gamma": 1.05070102},
    ),
    "Sigmoid": ("sigmoid({0})", {}),
    "Softplus": ("softplus({0})", {}),
    "Softsign": ("{0} / (1 + absolute({0}))", {}),
    "Sqrt": ("__builtin_elementwise_sqrt({0})", {}),
    "Sub": ("{0} - {1}", {}),
    "Tanh": ("hyperbolic_tangent({0})", {}),
    "ThresholdedRelu": ("choose({0} > {alpha}, {0}, 0.f)", {"alpha": 1.0}),
}
# These take any number of operands.
_FOLDS = {
    "Add": "{} + {}",
    "Sum": "{} + {}",
    "Mul": "{} * {}",
    "Max": "maximum({}, {})",
    "Min": "minimum({}, {})",
}
_POWERS = {2.0: "{0} * {0}", 3.0: "{0} * {0} * {0}", 0.5: "__builtin_elementwise_sqrt({0})"}
# A division by a constant beyond this stays one, since the inverse would lose precision.
_INVERTIBLE = 1e30

# A C expression, a constant, or None for an input that is left out.
Term = str | float | None


def expression(
    operator: str, terms: Sequence[Term], attributes: Mapping[str, object]
) -> str | None:
    """Write an operator on vectors, or give None if there is no way."""
    texts = [term if isinstance(term, str | None) else f"(Floats){number(term)}" for term in terms]
    second = terms[1] if len(terms) > 1 else None
    if operator in _FOLDS:
        text = str(texts[0])
        for other in texts[1:]:
            text = _FOLDS[operator].format(text, other)
        return text
    if operator == "Clip":
        text = str(texts[0])
        for function, bound in zip(("at_least", "at_most"), texts[1:], strict=False):
            text = f"{function}({text}, {bound})" if bound else text
        return text
    if operator == "Pow":
        power = _POWERS.get(second) if isinstance(second, float) else None
        return power.format(*texts) if power else None
    if operator == "Div" and isinstance(second, float):
        if 1 / _INVERTIBLE < abs(second) < _INVERTIBLE:
            return f"{texts[0]} * {number(1 / second)}"
    elif operator == "Gelu" and attributes.get("approximate") == "tanh":
        operator = "FastGelu"
    if operator not in _TEMPLATES or (operator.endswith("Gelu") and len(terms) > 1):
        return None
    template, defaults = _TEMPLATES[operator]
    given = {name: attributes.get(name, default) for name, default in defaults.items()}
    return template.format(*texts, **{name: number(float(str(v))) for name, v in given.items()})


def number(value: float) -> str:
    """Write the nearest float32 as a literal."""
    value = float(np.float32(value))
    if math.isnan(value):
        return "NAN"
    text = "INFINITY" if math.isinf(value) else f"{np.float32(abs(value))!s}f"
    return f"(-{text})" if math.copysign(1, value) < 0 else text
