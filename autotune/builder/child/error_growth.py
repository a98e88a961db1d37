"""Following rounding errors through a graph, to where they grow."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autotune.builder.child.observer import Observer
from autotune.builder.child.sessions import open_graph
from autotune.model.feeds import Arrays
from autotune.transforms.graph.emit import Array, Emitter, names_in
from autotune.transforms.graph.kept import ancestors
from autotune.transforms.graph.nodes import reads
from autotune.transforms.graph.normalize import prune

_SWITCH = "autotune/noise"
_LAST_BITS = 2.4e-7
# The operators whose rounding a faster form changes.
_SUMS = ("Conv", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Normalization", "Attention")
_SAMPLED_VALUES = 16384
_MAX_PASSES = 5
# Before the place where errors grow, a default session is within this many times the limit.
_STILL_ROUNDING = 20


@dataclass(frozen=True)
class Growth:
    """A node that takes a relative error from `before` to `after`, which is beyond the limit."""

    node: ir.Node
    before: float
    after: float


def find_growth(
    model: ir.Model, feed: Arrays, perturbed: Arrays, outputs: Collection[str], limit: float
) -> list[list[Growth]]:
    """Find the nodes at which errors first pass the limit on their way to these outputs.

    Past such a node all values are off, which hides the next. So each further pass adds noise only
    to what lies after the nodes found so far, until the outputs stay within the limit.
    """
    passes: list[list[Growth]] = []
    while True:
        kept = ancestors(each.node for found in passes for each in found)
        errors = _errors(model, kept, feed, feed if passes else perturbed)
        wrong = [y for y in model.graph.outputs if y.name in outputs and errors.get(y, 0) > limit]
        last = [node for y in wrong if (node := y.producer()) and node not in kept]
        upstream = ancestors(last) - kept
        nodes = (node for node in model.graph if node in upstream)
        every = [Growth(n, _worst(errors, reads(n)), _worst(errors, n.outputs)) for n in nodes]
        first = [each for each in every if each.before <= limit < each.after]
        if not first:
            return passes
        if len(passes) == _MAX_PASSES:
            return [*passes, [each for each in every if each.node in last]]
        passes.append(first)


def default_is_sound(
    model: ir.Model, feed: Arrays, passes: Sequence[Sequence[Growth]], limit: float
) -> bool:
    """Tell whether the runtime's optimizations are right both before and after the growth.

    The part after it is judged on the very values that the default session passes into it.
    """
    kept = ancestors(each.node for found in passes for each in found)
    entries = {str(x.name) for each in passes[0] for x in reads(each.node) if x.producer()}
    needed = [x for node in model.graph if node not in kept for x in reads(node)]
    cut = {str(x.name) for x in needed if x.producer() in kept}
    names = [*(str(y.name) for y in model.graph.outputs), *entries, *cut]
    plain, default = (Observer(model, names, None, optimized=o).run(feed) for o in (False, True))
    if any(_error(plain[name], default[name]) > _STILL_ROUNDING * limit for name in entries):
        return False
    tail = model.clone()
    values = ir.convenience.create_value_mapping(tail.graph)
    later = [str(y.name) for y in model.graph.outputs if y.producer() not in kept]
    if not later:
        return True
    tail.graph.outputs[:] = [values[name] for name in later]
    for name in cut:
        given = ir.val(f"{name}/given", ir.DataType.from_numpy(default[name].dtype))
        values[name].replace_all_uses_with(given)
        tail.graph.inputs.append(given)
    prune(tail)
    feed = feed | {f"{name}/given": default[name] for name in cut}
    expected = Observer(tail, later, None, optimized=False).run(feed)
    return all(_error(expected[name], default[name]) <= limit for name in expected)


def _errors(
    model: ir.Model, kept: Collection[ir.Node], feed: Arrays, other: Arrays
) -> dict[ir.Value, float]:
    """Give each value's error between a plain run, and one with noise after the sums not kept."""
    observed, samples = _observed(model, {node.name for node in kept})
    session = open_graph(observed, None, optimized=False)
    runs = (
        session.run([*samples.values()], arrays | {_SWITCH: np.array(noise, np.float32)})
        for arrays, noise in ((feed, 0), (other, _LAST_BITS))
    )
    measured = {name: _error(*pair) for name, *pair in zip(samples, *runs, strict=True)}
    errors: dict[ir.Value, float] = {}
    for node in model.graph:
        inherited = _worst(errors, reads(node))
        errors |= {y: measured.get(str(y.name), inherited) for y in node.outputs}
    return errors


def _worst(errors: dict[ir.Value, float], values: Iterable[ir.Value]) -> float:
    return max((errors.get(value, 0) for value in values), default=0)


def _observed(model: ir.Model, kept: Collection[str | None]) -> tuple[ir.Model, dict[str, str]]:
    """Copy a model to return a sample of every value, since all of them may take gigabytes."""
    model, samples = model.clone(), {}
    graph, switch = model.graph, ir.val(_SWITCH, ir.DataType.FLOAT, ())
    graph.inputs.append(switch)
    nodes, taken = list(graph), names_in(graph)
    end = ir.node("Identity", [switch], outputs=[ir.val(f"{_SWITCH}/end")])
    graph.append(end)
    for node, following in zip(nodes, [*nodes[1:], end], strict=True):
        emit = Emitter(following, "observed", taken)
        for y in node.outputs:
            tensor = isinstance(y.type, ir.TensorType) and y.dtype != ir.DataType.STRING
            if not (y.name and tensor):
                continue
            uses = list(y.uses())
            flat = emit.op("Reshape", emit.op("Cast", y, to=ir.DataType.DOUBLE), emit.ints(-1))
            count = emit.op("Shape", flat)
            step = emit.op("Add", emit.op("Div", count, emit.ints(_SAMPLED_VALUES)), emit.ints(1))
            graph.outputs.append(emit.op("Slice", flat, emit.ints(0), count, emit.ints(0), step))
            samples[y.name] = str(graph.outputs[-1].name)
            sums = any(part in node.op_type for part in _SUMS)
            if sums and y.dtype == ir.DataType.FLOAT and node.name not in kept:
                noise = emit.op("Mul", emit.op("Sin", emit.op("Mul", y, emit.const(1e4))), switch)
                noisy = emit.op("Add", y, emit.op("Mul", y, noise))
                for user, index in uses:
                    user.replace_input_with(index, noisy)
    return model, samples


def _error(expected: Array, actual: Array) -> float:
    if expected.shape != actual.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return 0 if np.array_equal(expected, actual) else math.inf
    finite = np.isfinite(expected) & np.isfinite(actual)
    expected, actual = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    difference, size = float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected))
    return difference / size if size else math.inf if difference else 0
