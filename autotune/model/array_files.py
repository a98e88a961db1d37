"""Reading arrays as people save them: NumPy's files, and the test data of ONNX."""

from __future__ import annotations

import io
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError
from autotune.model.stored_feeds import MAX_FEED_BYTES, require_within

RAW_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".parquet", ".jpg", ".jpeg", ".png", ".wav")
_RAW = (
    " Raw files go to --samples, for a model from the hub. For any other, take the feeds from "
    "your program: autotune record -- python app.py"
)
_TENSOR_FILE = re.compile(r"input_(\d+)\.pb")
_DAMAGE = (
    ValueError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
# NumPy refuses a longer header, but only after it has read all of it.
_HEADER_BYTES = 1 << 14
_CHUNK_BYTES = 16 << 20


class Header(NamedTuple):
    """What an NPY file says of its array. The values start at `offset`."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    offset: int


class SavedArray:
    """An array in a file. Nothing of it is read or inflated until it is asked for."""

    def __init__(self, file: Path, opener: Callable[[], IO[bytes]]) -> None:
        self._file = file
        self._open = opener

    @cached_property
    def header(self) -> Header:
        """Its shape and type."""
        with _reading(self._file), self._open() as stream:
            start = io.BytesIO(stream.read(_HEADER_BYTES))
            if np.lib.format.read_magic(start) == (1, 0):
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(start)
            else:
                shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(start)
            if min(shape, default=0) < 0:
                raise ValueError(f"an array has the shape {list(shape)}")
        if dtype.hasobject:
            raise _pickled(self._file)
        return Header(shape, fortran_order, dtype, start.tell())

    def read(self) -> NDArray[Any]:
        """Return all of it."""
        with _reading(self._file), self._open() as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    def slices(self, starts: Sequence[int], count: int) -> Iterator[NDArray[Any]]:
        """Yield `count` rows from each of the rising `starts`, in one pass over the file."""
        shape, fortran_order, dtype, offset = self.header
        row = math.prod(shape[1:])
        with _reading(self._file), self._open() as stream:
            stream.seek(offset)
            if fortran_order:
                yield from self._gathered(stream, starts, count)
            else:
                for start in starts:
                    stream.seek(offset + start * row * dtype.itemsize)
                    yield self._values(stream, (count, *shape[1:]))
            # Reaching the end finds a file that is cut short, and tests an archive's checksum.
            if stream.tell() < (end := offset + shape[0] * row * dtype.itemsize):
                stream.seek(end - dtype.itemsize)
                self._values(stream, (1,))

    def _gathered(
        self, stream: IO[bytes], starts: Sequence[int], count: int
    ) -> Iterator[NDArray[Any]]:
        """In Fortran order each row is spread over the file, so all are collected at once."""
        shape, _, dtype, _ = self.header
        rows, width = np.add.outer(starts, np.arange(count)).ravel(), math.prod(shape[1:])
        advice = "Save it in C order, with np.ascontiguousarray."
        size = max(len(rows) * width, shape[0]) * dtype.itemsize
        require_within(MAX_FEED_BYTES, size, f"The Fortran-ordered samples in {self._file}", advice)
        columns = np.empty((width, len(rows)), dtype)
        step = max(_CHUNK_BYTES // (shape[0] * dtype.itemsize), 1)
        for first in range(0, width, step):
            chunk = self._values(stream, (min(step, width - first), shape[0]))
            columns[first : first + step] = chunk[:, rows]
        yield from np.split(columns.reshape(*shape[:0:-1], len(rows)).T, len(starts))

    def _values(self, stream: IO[bytes], shape: tuple[int, ...]) -> NDArray[Any]:
        size = math.prod(shape) * self.header.dtype.itemsize
        if len(data := stream.read(size)) < size:
            raise EOFError("it ends too early")
        return np.frombuffer(data, self.header.dtype).reshape(shape)


def feed_paths(path: Path) -> list[Path]:
    """List what holds one feed each: files, or folders such as test_data_set_0."""
    if not path.is_dir() or _tensor_files(path):
        return [path]
    visible = sorted(each for each in path.iterdir() if not each.name.startswith("."))
    files = [each for each in visible if each.suffix.lower() in (".npz", ".npy")]
    if found := files or [each for each in visible if each.is_dir() and _tensor_files(each)]:
        return found
    raw = _RAW * any(each.suffix.lower() in RAW_SUFFIXES for each in visible)
    raise InputError(f"The folder {path} holds no .npz or .npy file, and no test_data_set_N.{raw}")


@contextmanager
def open_arrays(path: Path, inputs: Sequence[str]) -> Iterator[dict[str, SavedArray]]:
    """List a file's arrays. Tensors that have no input's name go to the `inputs` in order."""
    if path.suffix.lower() in RAW_SUFFIXES:
        raise InputError(f"{path} is not a .npz or .npy file.{_RAW}")
    with ExitStack() as stack:
        with _reading(path):
            if path.is_dir() or path.suffix.lower() == ".pb":
                arrays = _list_tensors(path, inputs)
            else:
                arrays = _list_numpy(path, stack)
        yield arrays


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged: {error}.") from None


def _pickled(file: Path) -> InputError:
    return InputError(
        f"{file} holds pickled objects, which could run code when loaded. "
        "Save plain numeric or string arrays, with np.savez(file, **feed)."
    )


def _list_numpy(file: Path, stack: ExitStack) -> dict[str, SavedArray]:
    with file.open("rb") as stream:
        head = stream.read(6)
    if head.startswith(b"\x80"):
        raise _pickled(file)
    if head == b"versio":
        raise InputError(f"{file} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if head == b"\x93NUMPY":
        return {"arr_0": SavedArray(file, lambda: file.open("rb"))}
    if not head.startswith(b"PK"):
        raise InputError(f"{file} is not a NumPy .npz or .npy file.")
    archive = stack.enter_context(zipfile.ZipFile(file))
    if any(name.endswith(".pkl") for name in archive.namelist()):  # torch.save
        raise _pickled(file)
    return {
        name.removesuffix(".npy"): SavedArray(file, partial(archive.open, name))
        for name in archive.namelist()
    }


def _list_tensors(path: Path, inputs: Sequence[str]) -> dict[str, SavedArray]:
    files = _tensor_files(path) if path.is_dir() else [path]
    size = sum(file.stat().st_size for file in files)
    require_within(MAX_FEED_BYTES, size, f"The feed in {path}", "Give smaller feeds.")
    tensors = [*map(_read_tensor, files)]
    named = {name: array for name, array in tensors if name in inputs}
    unnamed = [array for name, array in tensors if name not in inputs]
    rest = [name for name in inputs if name not in named]
    return named | dict(zip(rest, unnamed, strict=False) if len(rest) == len(unnamed) else ())


def _tensor_files(folder: Path) -> list[Path]:
    numbered = ((_TENSOR_FILE.fullmatch(file.name), file) for file in folder.iterdir())
    return [file for _, file in sorted((int(n[1]), file) for n, file in numbered if n)]


def _read_tensor(file: Path) -> tuple[str, SavedArray]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.TensorProto.FromString(file.read_bytes())
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(f"{file} keeps its values in another file. Save them inside it.")
        array = onnx.numpy_helper.to_array(tensor)
        saved = io.BytesIO()
        np.save(saved, array.astype(str) if array.dtype == object else array, allow_pickle=False)
    except (DecodeError, KeyError, TypeError, ValueError):
        raise InputError(f"{file} is damaged, or not an ONNX tensor.") from None
    return tensor.name, SavedArray(file, partial(io.BytesIO, saved.getvalue()))
