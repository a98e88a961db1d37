"""The ways in which a file stores weights: sparse, in other files, and behind links."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from autotune.errors import InputError


def locations(model: onnx.ModelProto) -> tuple[str, ...]:
    """Name the files that hold external weights, relative to the model's folder."""
    return tuple(sorted({_entries(tensor)["location"].value for tensor in _external(model)}))


def locate(model: onnx.ModelProto, path: Path) -> None:
    """Check each external weight as the runtime does, and give it its file's whole path.

    The runtime reads a hard link, and a link that stays beside the model's own target, as in a
    hub's cache. onnx-ir refuses both unless it is given the whole path.
    """
    files = {name: _file(name, path) for name in locations(model)}
    sizes = {name: file.stat().st_size for name, file in files.items()}
    for tensor in _external(model):
        entries = _entries(tensor)
        name, offset = entries["location"].value, entries.get("offset")
        size = math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize
        if sizes[name] < int(offset.value if offset else 0) + size:
            raise InputError(
                f"The weight file {path.parent / name} is truncated: '{tensor.name}' is cut off."
            )
        entries["location"].value = str(files[name])


def refuse_pointer(path: Path) -> None:
    """Refuse the few lines that a clone without Git LFS has in place of a large file."""
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")


def refuse_outside(name: str, path: Path) -> None:
    """Refuse a location that leads out of the model's folder."""
    if Path(name).anchor or ".." in Path(name).parts:
        raise _outside(name, path)


def densify(model: onnx.ModelProto) -> None:
    """Expand sparse weights, as the runtime does when it loads them. onnx-ir would drop them."""
    for body in _bodies(model):
        if isinstance(body, onnx.GraphProto):
            body.initializer.extend(map(_dense, body.sparse_initializer))
            body.ClearField("sparse_initializer")
        for attribute in (each for node in body.node for each in node.attribute):
            if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
                dense = _dense(attribute.sparse_tensor)
                attribute.CopyFrom(onnx.helper.make_attribute("value", dense))


def _file(name: str, path: Path) -> Path:
    refuse_outside(name, path)
    file = path.parent / name
    if not file.is_file():
        raise InputError(f"{path} keeps its weights in {file}, which is missing.")
    real = file.resolve()
    if not any(map(real.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
        raise _outside(f"{name}, a link to {real}", path)
    refuse_pointer(file)
    return real


def _outside(name: str, path: Path) -> InputError:
    return InputError(
        f"{path} keeps its weights in {name}, outside its own folder, which the runtime refuses. "
        "Save the model again with its weights beside it."
    )


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
    dense.reshape(-1)[flat] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _entries(tensor: onnx.TensorProto) -> dict[str, onnx.StringStringEntryProto]:
    return {entry.key: entry for entry in tensor.external_data}


def _external(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for body in _bodies(model):
        stored = [*body.initializer] if isinstance(body, onnx.GraphProto) else []
        for attribute in (each for node in body.node for each in node.attribute):
            stored += [attribute.t, *attribute.tensors]
        yield from (each for each in stored if each.data_location == onnx.TensorProto.EXTERNAL)


def _bodies(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while pending:
        yield (body := pending.pop())
        for attribute in (each for node in body.node for each in node.attribute):
            pending += [*[attribute.g] * attribute.HasField("g"), *attribute.graphs]
