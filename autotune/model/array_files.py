"""Reading arrays as people save them: NumPy's files, and the test data of ONNX."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError
from autotune.model.feeds import Arrays

_TENSOR_FILE = re.compile(r"input_(\d+)\.pb")
_DAMAGE = (
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def feed_paths(path: Path) -> list[Path]:
    """List what holds one feed each: files, or folders such as test_data_set_0."""
    if not path.is_dir() or _tensor_files(path):
        return [path]
    visible = sorted(each for each in path.iterdir() if not each.name.startswith("."))
    files = [each for each in visible if each.suffix.lower() in (".npz", ".npy")]
    if found := files or [each for each in visible if each.is_dir() and _tensor_files(each)]:
        return found
    raise InputError(f"The folder {path} holds no .npz or .npy file, and no test_data_set_N.")


def read_arrays(path: Path, inputs: Sequence[str]) -> Arrays:
    """Read one feed's arrays. Tensors that bear no input's name go to the `inputs` in order."""
    try:
        if path.is_dir() or path.suffix.lower() == ".pb":
            tensors = [*map(_read_tensor, _tensor_files(path) if path.is_dir() else [path])]
            named = {name: array for name, array in tensors if name in inputs}
            unnamed = [array for name, array in tensors if name not in inputs]
            rest = [name for name in inputs if name not in named]
            return named | dict(
                zip(rest, unnamed, strict=False) if len(rest) == len(unnamed) else ()
            )
        return _read_numpy(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except MemoryError:
        raise InputError(f"{path} holds an array too large for this machine's memory.") from None


def _read_numpy(file: Path) -> Arrays:
    pickled = InputError(
        f"{file} holds pickled objects, which could run code when loaded. "
        "Save plain numeric or string arrays, with np.savez(file, **feed)."
    )
    with file.open("rb") as stream:
        head = stream.read(6)
        if head.startswith(b"\x80"):
            raise pickled
        if head == b"versio":
            raise InputError(f"{file} is a Git LFS pointer, not the file. Run `git lfs pull`.")
        if not head.startswith((b"PK", b"\x93NUMPY")):
            raise InputError(f"{file} is not a NumPy .npz or .npy file.")
        stream.seek(0)
        try:
            loaded = np.load(stream, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"arr_0": loaded}
            if any(name.endswith(".pkl") for name in loaded.files):  # torch.save
                raise pickled
            return {name: np.asarray(loaded[name]) for name in loaded.files}
        except _DAMAGE as error:
            if "allow_pickle" in str(error):
                raise pickled from None
            raise InputError(f"{file} is damaged: {error}.") from None


def _tensor_files(folder: Path) -> list[Path]:
    numbered = ((_TENSOR_FILE.fullmatch(file.name), file) for file in folder.iterdir())
    return [file for _, file in sorted((int(n[1]), file) for n, file in numbered if n)]


def _read_tensor(file: Path) -> tuple[str, NDArray[Any]]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.TensorProto.FromString(file.read_bytes())
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(f"{file} keeps its values in another file. Save them inside it.")
        array = onnx.numpy_helper.to_array(tensor)
    except (DecodeError, KeyError, TypeError, ValueError):
        raise InputError(f"{file} is damaged, or not an ONNX tensor.") from None
    return tensor.name, array.astype(str) if array.dtype == object else array
