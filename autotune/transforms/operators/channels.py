"""Convolutions with an odd number of channels get more, so that they run in the blocked layout.

The runtime's fast 2-D kernels take only multiples of 4 channels, and pruning leaves any number.
An added channel is a copy of a real one: its filter, its bias and all that is done to it are
repeated, and the next dense Conv divides its weights among the copies. Unlike zeros, copies meet
no division by zero and no product of zero and infinity. Any other reader gets the real channels.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.nodes import (
    ELEMENTWISE,
    attributes_of,
    constant,
    is_used,
    is_weight,
    kind,
    operand,
    optional,
    rank,
    reduced_axes,
)
from autotune.transforms.graph.sweep import sweep
from autotune.transforms.operators.rule import BLOCK, all_names, fixed_size

_ALIGNMENT = 4
# A dense Conv gains little from the blocked layout by itself, so away from a depthwise one, which
# gains several times, its channels may grow only by this factor.
_MOST_GROWTH = 1.15
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
# Every input but the first has one number for each channel.
_NORMS = ("BatchNormalization", "InstanceNormalization")


@dataclass(frozen=True)
class _Wide:
    """A value whose channel i is channel `sources[i]` of the one that it stands for."""

    value: ir.Value
    sources: Array


def pad_channels(model: ir.Model, settings: Settings, /) -> Outcome:
    """Widen each such Conv, and the operators that lead from it to the next."""
    return sweep(model, "wide", _Widening(model).step, "no Conv would gain from more channels")


class _Widening:
    def __init__(self, model: ir.Model) -> None:
        self.taken = all_names(model)
        self.wide: dict[ir.Value, _Wide] = {}
        self.near_depthwise = _near_depthwise(model)
        # The values from which a Conv is reached with their channels kept apart.
        self.convolved: set[ir.Value | None] = set()
        for node in reversed(list(model.graph.all_nodes())):
            if _conv_groups(node) or (node.outputs[0] in self.convolved and _is_channelwise(node)):
                self.convolved.update(node.inputs)

    def step(self, node: ir.Node, _: Emitter) -> bool:
        emit, groups = Emitter(node, "wide", self.taken), _conv_groups(node)
        if groups:
            return self._dense(node, emit) if groups == 1 else self._depthwise(node, emit)
        given = [self.wide[x] for x in node.inputs if x in self.wide]
        if not given or node.outputs[0] not in self.convolved or not _is_channelwise(node):
            return False
        if kind(node) == "Concat":
            self._concat(node, emit)
            return True
        sources, channels = given[0].sources, fixed_size(node.outputs[0], 1)
        if sources.max() + 1 != channels:
            return False
        inputs = list(node.inputs)
        for index, x in enumerate(node.inputs):
            if x is not None and kind(node) in _NORMS and index:
                inputs[index] = emit.const(array(x)[sources], array(x).dtype)
            elif x is not None and (not index or kind(node) in ELEMENTWISE):
                inputs[index] = self._spread(emit, x, sources)
        self._replace(emit, inputs, sources)
        return True

    def _dense(self, node: ir.Node, emit: Emitter) -> bool:
        x, weight, bias = operand(node), array(node.inputs[1]), constant(optional(node, 2))
        filters, channels = weight.shape[:2]
        most = np.inf if node in self.near_depthwise else _MOST_GROWTH
        # Below one block, the runtime has a kernel that reads the plain layout.
        odd_input, odd_output = (
            n > BLOCK and n % _ALIGNMENT != 0 and len(_repeated(n)) <= most * n
            for n in (channels, filters)
        )
        odd_output &= node.outputs[0] in self.convolved
        # A lone 1x1 Conv is one matrix product in the plain layout too.
        if not (odd_output or x in self.wide or (odd_input and weight[0, 0].size > 1)):
            return False
        odd_input |= x in self.wide
        if odd_input:
            read = self.wide[x].sources if x in self.wide else _repeated(channels)
            x, copies = self._spread(emit, x, read), np.bincount(read)[read]
            weight = weight[:, read] / copies[:, None, None]
        made = _repeated(filters) if odd_output else np.arange(filters)
        weights = [emit.const(each[made]) for each in (weight, bias) if each is not None]
        self._replace(emit, [x, *weights], made)
        return True

    def _depthwise(self, node: ir.Node, emit: Emitter) -> bool:
        x, channels = operand(node), _conv_groups(node)
        if x not in self.wide and (channels < BLOCK // 2 or channels % _ALIGNMENT == 0):
            return False
        sources = self.wide[x].sources if x in self.wide else _repeated(channels)
        weights = [emit.const(array(w)[sources]) for w in node.inputs[1:] if w is not None]
        self._replace(emit, [self._spread(emit, x, sources), *weights], sources, group=len(sources))
        return True

    def _concat(self, node: ir.Node, emit: Emitter) -> None:
        inputs, sources, start = [], [], 0
        for x in filter(None, node.inputs):
            channels = fixed_size(x, 1)
            own = self.wide[x].sources if x in self.wide else _repeated(channels)
            inputs.append(self._spread(emit, x, own))
            sources.append(start + own)
            start += channels
        self._replace(emit, [*inputs], np.concatenate(sources))

    def _spread(self, emit: Emitter, x: ir.Value, sources: Array) -> ir.Value:
        """Give an operand with these channels, unless it broadcasts along them."""
        if x in self.wide and np.array_equal(self.wide[x].sources, sources):
            return self.wide[x].value
        if rank(x) < 3 or fixed_size(x, -3) in (1, len(sources)):
            return x
        if is_weight(x):
            return emit.const(array(x).take(sources, -3), array(x).dtype)
        return emit.op("Gather", x, emit.const(sources, np.int64), axis=rank(x) - 3)

    def _replace(
        self, emit: Emitter, inputs: list[ir.Value | None], sources: Array, **changed: int
    ) -> None:
        node = emit.anchor
        y = emit.op(node.op_type, *inputs, domain=node.domain, **attributes_of(node) | changed)
        real = np.unique(sources, return_index=True)[1]
        narrow = y
        if len(real) < len(sources):
            narrow = emit.op("Gather", y, emit.const(real, np.int64), axis=1)
            self.wide[narrow] = _Wide(y, sources)
        emit.replace(narrow)
        successor = y.producer()
        assert successor is not None
        # Kernels and quantization know a layer by its name.
        successor.name = node.name


def _near_depthwise(model: ir.Model) -> set[ir.Node]:
    """Find the nodes that values with odd channel counts join to a depthwise Conv."""
    pending = [n for n in model.graph.all_nodes() if (g := _conv_groups(n)) > 1 and g % _ALIGNMENT]
    found: set[ir.Node] = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            for x in filter(None, (*node.inputs, *node.outputs)):
                if rank(x) == 4 and fixed_size(x, 1) % _ALIGNMENT:
                    pending += filter(None, (x.producer(), *x.consumers()))
    return found


def _repeated(channels: int) -> Array:
    return np.arange(channels + -channels % BLOCK) % channels


def _conv_groups(node: ir.Node) -> int:
    """Count the groups of a dense or depthwise 2-D Conv with constant weights; else give 0."""
    if kind(node) != "Conv" or not all(is_weight(w) for w in node.inputs[1:] if w is not None):
        return 0
    weight, groups = operand(node, 1), node.attributes.get_int("group", 1)
    if weight.dtype != ir.DataType.FLOAT or rank(weight) != 4 or rank(operand(node)) != 4:
        return 0
    filters, depth = fixed_size(weight, 0), fixed_size(weight, 1)
    fits = fixed_size(operand(node), 1) == depth * groups
    return groups if fits and (groups == 1 or (depth == 1 and filters == groups)) else 0


def _is_channelwise(node: ir.Node) -> bool:
    """Tell whether a node treats each channel by itself, in a way that can be repeated."""
    y, op_type = node.outputs[0], kind(node)
    if rank(y) != 4 or not fixed_size(y, 1) or is_used(*node.outputs[1:]):
        return False
    given = [x for x in node.inputs if x is not None]
    if op_type in ELEMENTWISE:
        return all(0 <= rank(x) < 3 or fixed_size(x, -3) for x in given)
    if op_type == "Concat":
        joins_channels = node.attributes.get_int("axis") in (1, -3)
        return joins_channels and all(fixed_size(x, 1) > 1 for x in given)
    if op_type in _NORMS:
        return all(map(is_weight, given[1:])) and not node.attributes.get_int("training_mode")
    return op_type in _POOLS or _is_spatial(node)


def _is_spatial(node: ir.Node) -> bool:
    """Tell whether a mean, a Pad or a Resize leaves the channels alone, however many there are."""
    if kind(node) == "ReduceMean":
        return 1 not in (reduced_axes(node) or [1])
    if kind(node) == "Pad":
        pads = constant(node.inputs[1])
        return pads is not None and optional(node, 3) is None and not pads[1::4].any()
    if kind(node) != "Resize" or "axes" in node.attributes:
        return False
    scales = constant(optional(node, 2))
    mode = node.attributes.get_string("coordinate_transformation_mode")
    return scales is not None and scales[1:2].tolist() == [1] and mode != "tf_crop_and_resize"
