"""The quantization stage: choose the sites, and hand each to the writer of its form."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from autotune.errors import InputError
from autotune.model.calibration import Ranges
from autotune.transforms.base import Settings
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN
from autotune.transforms.graph.normalize import prune
from autotune.transforms.quantization import blocks, dynamic, half, pointwise, rotated, stock
from autotune.transforms.quantization.scheme import Quantized, Scheme
from autotune.transforms.quantization.shared import store_once
from autotune.transforms.quantization.sites import PRODUCTS, has_ranges, refusal, select

_FUSED = ("Attention", "LSTM")


def quantize(
    model: ir.Model,
    settings: Settings,
    /,
    kept: Mapping[str, str] | None = None,
    ranges: Ranges | None = None,
) -> Quantized:
    """Quantize a model in place. `kept` gives the reason for each node that must stay in float."""
    scheme, ranges = Scheme.of(settings), ranges or Ranges()
    _check(scheme)
    if reason := refusal(model):
        return Quantized(declined=reason)
    nodes, reasons = select(model, scheme, kept or {})
    if scheme.static:
        unranged = (str(node.name) for node in nodes if not has_ranges(node, ranges))
        reasons |= dict.fromkeys(unranged, "range calibration gave it no finite range")
        nodes = [node for node in nodes if node.name not in reasons]
    names = [str(node.name) for node in nodes]
    left = write(model, nodes, scheme, ranges, kept or {})
    reasons |= dict.fromkeys(left, "it has no integer form")
    prune(model)
    if scheme.store_once:
        store_once(model)
    if not any(node.domain == RUNTIME_DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports.pop(RUNTIME_DOMAIN, None)
    sites = tuple(name for name in names if name not in reasons)
    declined = "" if sites else f"every node stays in float: {next(iter(reasons.values()))}"
    return Quantized(sites, declined, reasons)


def write(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    scheme: Scheme,
    ranges: Ranges,
    kept: Collection[str] = (),
) -> list[str]:
    """Replace the nodes by their quantized forms, and name any that were left after all."""
    if scheme.mode == "float16":
        halved: dict[tuple[int, ir.Value], ir.Value] = {}
        for node in nodes:
            half.halve(node, halved)
        return []
    # A table has no arithmetic to speed up, so in every integer mode it is stored in blocks.
    stored = [n for n in nodes if scheme.mode == "weight_only" or n.op_type == "Gather"]
    computed = [node for node in nodes if node not in stored]
    blocks.weights(stored, scheme, ranges)
    if scheme.accuracy_level and stored:
        model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
    if scheme.static:
        if computed:
            stock.static(model, computed, scheme, ranges, kept)
        return []
    flat = [node for node in computed if scheme.pointwise and pointwise.is_pointwise(node)]
    products, ranges = pointwise.as_products(flat, ranges)
    products += [node for node in computed if node.op_type in PRODUCTS]
    if scheme.rotation and products:
        model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
    (rotated if scheme.rotation else dynamic).products(products, scheme, ranges)
    for node in computed:
        if node.op_type == "Conv" and node not in flat:
            dynamic.convolution(node, scheme)
    fused = [node for node in computed if node.op_type in _FUSED]
    return stock.dynamic(model, fused, scheme) if fused else []


def _check(scheme: Scheme) -> None:
    """An int knob takes any number from `--set`."""
    if scheme.bits not in (4, 8):
        raise InputError(f"quantize.bits is 4 or 8, not {scheme.bits}.")
    if scheme.block_size not in (16, 32, 64, 128, 256):
        raise InputError(f"quantize.block_size is 16, 32, 64, 128 or 256, not {scheme.block_size}.")
    if scheme.accuracy_level > 4:
        raise InputError(f"quantize.accuracy_level is 0 to 4, not {scheme.accuracy_level}.")
    if scheme.rotation & (scheme.rotation - 1):
        raise InputError(f"quantize.rotation is 0 or a power of two, not {scheme.rotation}.")
    if scheme.smoothing > 100:
        raise InputError(f"quantize.smoothing is a percentage, not {scheme.smoothing}.")
    if scheme.lacks_16_bits:
        raise stock.QuantizerError(f"{scheme.mode} quantization has no 16-bit form; use static_qdq")
