"""Loading and saving models. External weights stay on disk until something reads them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from autotune.errors import InputError
from autotune.model import map_types, weights
from autotune.model.array_files import RAW_SUFFIXES
from autotune.model.facts import ModelFile

# Protobuf cannot hold 2 GiB; beyond this, weights go into a file beside the model.
INLINE_LIMIT = 1800 << 20
_MAX_FILE = 2**31 - 1
_SAMPLES = "`autotune tune hf://OWNER/REPO --samples FILE_OR_FOLDER`"


def load(path: Path) -> ir.Model:
    """Load a model, or say what the file is instead."""
    return load_with_files(path)[0]


def load_with_files(path: Path) -> tuple[ir.Model, Path, tuple[str, ...]]:
    """Load a model; also give the path to open it by, and the names of its weight files."""
    proto = parse(path)
    try:
        names = weights.locations(proto)
        if path.is_symlink() and not all((path.parent / name).exists() for name in names):
            path = path.resolve()
        weights.locate(proto, path)
        weights.densify(proto)
        map_types.hide(proto)
        return ir.from_proto(proto), path, names
    except (ir.serde.SerdeError, IndexError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error.__cause__ or error}.") from None


def parse(path: Path) -> onnx.ModelProto:
    """Read the model's own file, without its external weights."""
    try:
        _refuse_others(path)
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}.") from None
    except DecodeError:
        raise InputError(
            f"{path} cannot be read as ONNX: it is truncated, damaged or another kind of file."
        ) from None
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{path} holds no complete ONNX graph: it is truncated or not a model.")
    return proto


def save(model: ir.Model, path: Path) -> ModelFile:
    """Write a model that needs nothing outside its folder. This moves the model's weights."""
    if weight_bytes(model) > INLINE_LIMIT:
        data = f"{path.name}.data"
        (path.parent / data).unlink(missing_ok=True)
        model = ir.external_data.unload_from_model(
            model, path.parent, data, size_threshold_bytes=1024
        )
    else:
        model = ir.external_data.load_to_model(model)
    proto = ir.to_proto(model)
    map_types.restore(proto)
    onnx.save(proto, path, format="protobuf")
    return ModelFile.read(path, weights.locations(proto))


def weight_bytes(model: ir.Model) -> int:
    """Add up the sizes of all stored tensors."""
    return sum(tensor.nbytes for tensor in tensors(model))


def tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Yield every stored tensor: initializers and attributes, in all subgraphs."""
    for graph in model.graphs():
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)
    for node in model.graph.all_nodes():
        attributes = node.attributes.values()
        yield from (a.as_tensor() for a in attributes if a.type == ir.AttributeType.TENSOR)


def _refuse_others(path: Path) -> None:
    if path.is_dir():
        found = sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")])
        advice = f"Name one model, such as {found[0]}" if found else f"Raw files go to {_SAMPLES}"
        raise InputError(f"{path} is a folder, not a model. {advice}.")
    if not path.exists() and path.suffix.lower() != ".onnx":
        raise InputError(f"The model {path} does not exist. For a name on the hub, use {_SAMPLES}.")
    if path.suffix.lower() == ".py":
        raise InputError(f"{path} is a program. Record it: autotune record -- python {path.name}")
    if path.suffix.lower() in RAW_SUFFIXES:
        raise InputError(f"{path} holds samples, not a model. They go to {_SAMPLES}.")
    with path.open("rb") as file:
        head = file.read(64)
    weights.refuse_pointer(path)
    export = "not an ONNX model. Export it first, for example with torch.onnx.export"
    others = {
        "empty. Download or export it again": not head,
        f"a PyTorch checkpoint or another archive, {export}": head.startswith(
            (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
        ),
        f"a safetensors file of weights, {export}": head[4:10] == b'\0\0\0\0{"',
        "in the runtime's own .ort format. Give the .onnx file that it was made from": (
            head[4:8] == b"ORTM"
        ),
        "a web page, not a model. Download the file itself": (
            head.lstrip().lower().startswith((b"<!doctype", b"<html"))
        ),
        "over 2 GiB, which no ONNX file can be. Save it with its weights as external data": (
            path.stat().st_size > _MAX_FILE
        ),
    }
    for what, holds in others.items():
        if holds:
            raise InputError(f"{path} is {what}.")
