"""The runtime's own quantizers, run on a copy in a folder of its own."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from autotune.model.calibration import Ranges
from autotune.transforms.graph.emit import Emitter, array
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN, is_weight, operand
from autotune.transforms.graph.normalize import adopt, quiet
from autotune.transforms.quantization import grids
from autotune.transforms.quantization.bias_correction import correct_bias, means_of
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.sites import PRODUCTS, matrix_of, sharing, weight_of

_TYPES = {"int8": "QInt8", "uint8": "QUInt8", "int16": "QInt16", "uint16": "QUInt16"}
# Between two integer nodes, these save a conversion to float and back.
_ALWAYS_BETWEEN = ("Relu", "Clip", "MaxPool")
_BETWEEN = ("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu")
_LEAST_PEAK = 1e-30


class QuantizerError(Exception):
    """The runtime's quantizer cannot handle a graph."""


def static(
    model: ir.Model, nodes: Sequence[ir.Node], scheme: Scheme, ranges: Ranges, kept: Collection[str]
) -> None:
    """Give the nodes fixed ranges, as QDQ pairs or as integer operators."""
    from onnxruntime.quantization import QuantizationMode, QuantType
    from onnxruntime.quantization.calibrate import CalibrationMethod, TensorData, TensorsData
    from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
    from onnxruntime.quantization.qdq_quantizer import QDQQuantizer

    chosen = _with_neighbours(model, nodes, scheme, ranges, kept)
    limits = ranges.tensors | _smooth(nodes, scheme, ranges)
    _correct_biases(nodes, scheme, ranges)
    if scheme.mode == "static_operators":
        # The quantizer returns a result to float only for a reader in the same graph.
        for y in (y for node in chosen for y in node.outputs):
            if y.uses() and all(use.node.graph is not y.graph for use in y.uses()):
                model.graph.append(ir.node("Identity", [y]))
    data = {
        name: TensorData(lowest=np.array(low, np.float32), highest=np.array(high, np.float32))
        for name, (low, high) in limits.items()
    }
    arguments: dict[str, Any] = {
        "per_channel": scheme.per_channel,
        "reduce_range": _reduced(scheme) and not scheme.wide,
        "weight_qType": QuantType[_TYPES[scheme.weight_type]],
        "activation_qType": QuantType[_TYPES[scheme.activation_type]],
        "tensors_range": TensorsData(CalibrationMethod.MinMax, data),
        "nodes_to_quantize": [node.name for node in chosen],
        "nodes_to_exclude": [],
        "op_types_to_quantize": sorted({node.op_type for node in chosen}),
        "extra_options": {
            "ActivationSymmetric": scheme.symmetric,
            "WeightSymmetric": scheme.symmetric_weights,
            "QuantizeBias": not scheme.float_bias,
            "UseQDQContribOps": scheme.wide,
            "DefaultTensorType": int(ir.DataType.FLOAT),
        },
    }

    def quantize(source: Path, target: Path) -> None:
        proto = onnx.load(source)
        if scheme.mode == "static_qdq":
            quantizer = QDQQuantizer(proto, **arguments)
        else:
            mode = QuantizationMode.QLinearOps
            quantizer = ONNXQuantizer(proto, mode=mode, static=True, **arguments)
        quantizer.quantize_model()
        quantizer.model.save_model_to_file(str(target), True)

    _on_a_copy(model, quantize)


def dynamic(model: ir.Model, nodes: Sequence[ir.Node], scheme: Scheme) -> list[str]:
    """Quantize Attention and LSTM nodes dynamically; name those that the quantizer left."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    def quantize(source: Path, target: Path) -> None:
        quantize_dynamic(
            source,
            target,
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            weight_type=QuantType[_TYPES[scheme.weight_type.replace("16", "8")]],
            per_channel=scheme.per_channel,
            reduce_range=_reduced(scheme),
            use_external_data_format=True,
            extra_options={"EnableSubgraph": True, "DefaultTensorType": int(ir.DataType.FLOAT)},
        )

    _on_a_copy(model, quantize)
    after = {(node.name, node.op_type) for node in model.graph.all_nodes()}
    return [str(node.name) for node in nodes if (node.name, node.op_type) in after]


def _reduced(scheme: Scheme) -> bool:
    """These quantizers know nothing of pairs, so to be safe they give up the whole bit."""
    return (scheme.unpaired() if scheme.weight_type == "int8" else scheme).reduce_range == "true"


def _correct_biases(nodes: Sequence[ir.Node], scheme: Scheme, ranges: Ranges) -> None:
    """Round the weights of convolutions as the runtime's quantizer is about to."""
    from onnxruntime.quantization.quant_utils import get_qmin_qmax_for_qType

    if not scheme.corrects_biases:
        return
    top = get_qmin_qmax_for_qType(onnx.TensorProto.INT8, _reduced(scheme), symmetric=True)[1]
    for node in nodes:
        if (means := means_of(node, ranges)) is not None:
            weight = array(weight_of(node))
            axes = tuple(range(scheme.per_channel, weight.ndim))
            peaks = np.abs(weight).max(axes, keepdims=True).astype(np.float64)
            steps = np.where(peaks > _LEAST_PEAK, peaks / int(top), 1).astype(np.float32)
            correct_bias(node, np.rint(weight / steps) * steps, means)


def _with_neighbours(
    model: ir.Model, nodes: Sequence[ir.Node], scheme: Scheme, ranges: Ranges, kept: Collection[str]
) -> list[ir.Node]:
    """Add the nodes without weights that read only integer results."""
    kinds = _ALWAYS_BETWEEN + (_BETWEEN if scheme.operators == "all" else ())
    chosen = dict.fromkeys(nodes)
    for node in model.graph:
        if node.op_type in kinds and not node.domain and node.outputs[0].name in ranges.tensors:
            sources = [x.producer() for x in node.inputs if x is not None and not is_weight(x)]
            if sources and node.name not in kept and all(source in chosen for source in sources):
                chosen[node] = None
    return list(chosen)


def _smooth(
    nodes: Sequence[ir.Node], scheme: Scheme, ranges: Ranges
) -> dict[str, tuple[float, float]]:
    """Smooth the inputs of products, and return the ranges of the tensors that this adds."""
    products = [node for node in nodes if scheme.smoothing and node.op_type in PRODUCTS]
    added = {}
    for group in sharing(products, operand):
        if (channels := ranges.channels.get(str(operand(group[0]).name))) is None:
            continue
        emit = Emitter(group[0], "smooth")
        factors = grids.smoothing(channels, [matrix_of(node) for node in group], scheme.smoothing)
        x = emit.op("Mul", group[0].inputs[0], emit.const(1 / factors))
        x.dtype = ir.DataType.FLOAT
        added[str(x.name)] = float(min(channels.low / factors)), float(max(channels.high / factors))
        for node in group:
            scaled = matrix_of(node) * factors[:, None]
            transposed = node.attributes.get_int("transB", 0)
            node.replace_input_with(0, x)
            node.replace_input_with(1, emit.const(scaled.T if transposed else scaled))
    return added


def _on_a_copy(model: ir.Model, quantize: Callable[[Path, Path], None]) -> None:
    with quiet(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "integer.onnx")
        ir.save(model.clone(), source, external_data="float.data")
        try:
            quantize(source, target)
        except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise QuantizerError(f"the runtime's quantizer failed: {error!r}") from error
        result = ir.external_data.load_to_model(ir.load(target))
    model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
    adopt(model, result)
