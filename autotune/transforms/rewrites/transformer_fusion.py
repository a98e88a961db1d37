"""The runtime's offline transformer fusions, which match more than those it applies at load.

The sites are the fused nodes. Attention and embedding are only recognized around fused
normalizations, so those are fused with them, as the runtime would at load.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import onnx
import onnx_ir as ir

from autotune.model.load import weight_bytes
from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN, operand, optional, same_shape
from autotune.transforms.graph.normalize import adopt, quiet
from autotune.transforms.graph.proved import proved_copy, sizes
from autotune.transforms.graph.sweep import sweep

# For each setting: the operators it makes, and those of which the model needs one to match.
_FUSIONS = {
    "attention": (("Attention", "MultiHeadAttention"), ("Softmax",)),
    "embedding": (("EmbedLayerNormalization",), ("Gather",)),
    "skip_layer_norm": (
        ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
        ("LayerNormalization", "SimplifiedLayerNormalization", "ReduceMean"),
    ),
    "gelu": (("Gelu", "BiasGelu", "FastGelu"), ("Erf", "Tanh", "Gelu")),
}
# The fusions hold the whole model in one protobuf message.
_MAX_BYTES = 1_900_000_000
# Beyond this the fusions' own symbolic shape inference takes tens of seconds.
_MAX_INFERRED_NODES = 1500


def transformer_fusion(model: ir.Model, settings: Settings, /) -> Outcome:
    """Apply the fusions whose settings are true, if any of them matches."""
    present = {node.op_type for node in model.graph.all_nodes()}
    chosen = [k for k, (_, needs) in _FUSIONS.items() if settings.get(k) and present & set(needs)]
    if not chosen or "MatMul" not in present:
        return Outcome(declined="the model has none of the operators that these fusions start from")
    if weight_bytes(model) > _MAX_BYTES:
        return Outcome(declined="the runtime's transformer fusion cannot hold a model near 2 GB")
    with quiet():
        try:
            proto = _fuse(ir.to_proto(ir.external_data.load_to_model(proved_copy(model))), chosen)
        except Exception as error:  # noqa: BLE001 - the matchers fail in any way on other graphs
            return Outcome(declined=f"the runtime's transformer fusion failed: {error!r}")
    result = ir.from_proto(proto)
    outputs = result.graph.outputs
    if not all(y.producer() or y.is_graph_input() or y.is_initializer() for y in outputs):
        return Outcome(declined="the runtime's transformer fusion would drop one of the outputs")
    before = {(node.name, node.op_type) for node in model.graph.all_nodes()}
    made = [
        (setting, node)
        for setting in chosen
        for node in result.graph.all_nodes()
        if node.op_type in _FUSIONS[setting][0] and (node.name, node.op_type) not in before
    ]
    if not made:
        return Outcome(declined=f"no pattern of the runtime matches for {', '.join(chosen)}")
    result.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
    adopt(model, result)
    _guard_fusions(model, {str(node.name) for _, node in made})
    sites = tuple(str(node.name) for _, node in made)
    return Outcome(sites, by_setting=Counter(setting for setting, _ in made))


def _fuse(proto: onnx.ModelProto, chosen: list[str]) -> onnx.ModelProto:
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.onnx_model_bert import BertOnnxModel

    options = FusionOptions("bert")
    options.enable_attention = "attention" in chosen
    options.enable_embed_layer_norm = "embedding" in chosen
    options.enable_skip_layer_norm = chosen != ["gelu"]
    options.enable_bias_skip_layer_norm = "skip_layer_norm" in chosen
    options.enable_gelu = options.enable_bias_gelu = "gelu" in chosen
    options.enable_shape_inference = len(proto.graph.node) <= _MAX_INFERRED_NODES
    options.enable_rotary_embeddings = options.enable_qordered_matmul = False
    # The other mask formats are right only when all padding is at the end.
    options.use_raw_attention_mask(True)
    fuser = BertOnnxModel(proto)
    fuser.optimize(options)
    fused: onnx.ModelProto = fuser.model
    return fused


def _guard_fusions(model: ir.Model, fused: Collection[str]) -> None:
    """Expand the inputs of these fused nodes, wherever the graph does not prove their axes equal.

    The fusions take two axes for equal where they only broadcast, which fused operators do not.
    """
    masks: dict[tuple[object, ...], ir.Value] = {}

    def step(node: ir.Node, emit: Emitter) -> bool:
        if node.name not in fused:
            return False
        if node.op_type.startswith("Skip"):
            return _guard_residual(node, emit)
        return node.op_type == "Attention" and _guard_mask(node, emit, masks)

    sweep(model, "broadcast", step, "")


def _guard_residual(node: ir.Node, emit: Emitter) -> bool:
    x, skip = operand(node), operand(node, 1)
    if same_shape(x, skip):
        return False
    x = emit.op("Expand", x, emit.op("Shape", skip))
    node.replace_input_with(0, x)
    node.replace_input_with(1, emit.op("Expand", skip, emit.op("Shape", x)))
    return True


def _guard_mask(node: ir.Node, emit: Emitter, made: dict[tuple[object, ...], ir.Value]) -> bool:
    mask, rows = optional(node, 3), (sizes(node.inputs[0]) or [None])[:2]
    shape = sizes(mask) or []
    # With a past, the mask is longer than the input.
    if len(shape) != 2 or optional(node, 4) is not None or (shape == rows and None not in rows):
        return False
    key = (node.graph, mask, *rows) if None not in rows else (node,)
    if key not in made:
        made[key] = emit.op("Expand", mask, emit.op("Shape", node.inputs[0], end=2))
    node.replace_input_with(3, made[key])
    return True
