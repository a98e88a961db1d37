"""Saving a model as its graph alone, beside files that each hold one weight under its hash.

Candidates of one model share most weights, so a build writes and hashes only what is new.
"""

from __future__ import annotations

import hashlib
from pathlib import Path

import onnx
import onnx_ir as ir

from autotune.model import map_types
from autotune.model.facts import ModelFile, file_hash

# Smaller tensors stay in the graph, where the runtime's shape inference can read them.
_MIN_BYTES = 16 << 10
_DIGEST = "autotune.digest"


def save_shared(model: ir.Model, path: Path) -> ModelFile:
    """Write a model into a folder of weights. This moves the model's weights.

    The graph names each weight by its hash, so its own hash stands for the whole model.
    """
    names, size = set(), 0
    for value in (v for graph in model.graphs() for v in graph.initializers.values()):
        tensor = value.const_value
        if tensor is None or tensor.dtype == ir.DataType.STRING:
            continue
        if tensor.nbytes >= _MIN_BYTES:
            names.add(name := _stored(tensor, path.parent))
            size += tensor.nbytes
            where = name, 0, tensor.nbytes, tensor.dtype
            value.const_value = ir.ExternalTensor(
                *where, shape=ir.Shape(tensor.shape.numpy()), name=str(value.name)
            )
        elif isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.external_data.convert_tensors_from_external([tensor])[0]
    proto = ir.to_proto(model)
    map_types.restore(proto)
    onnx.save(proto, path, format="protobuf")
    return ModelFile(path, tuple(sorted(names)), file_hash(path), size + path.stat().st_size)


def _stored(tensor: ir.TensorProtocol, folder: Path) -> str:
    """Give the name of a tensor's file. The tensor remembers it, for the next build."""
    name: str | None = tensor.meta.get(_DIGEST)
    if name and (folder / name).exists():
        return name
    data = tensor.tobytes()
    name = tensor.meta[_DIGEST] = name or hashlib.sha256(data).hexdigest()[:32]
    if not (folder / name).exists():
        (draft := folder / "draft").write_bytes(data)  # A build may be killed at any moment.
        draft.replace(folder / name)
    return name
