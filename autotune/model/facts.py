"""What is known about a model without running it. Plain data: no onnx import needed."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Axis = int | str | None
# The random operators whose noise can be held fixed.
DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
# Hashing this much takes longer than a tick of the clock that dates writes.
_SLOW_TO_HASH = 32 << 20
_HASHES: dict[tuple[int, ...], str] = {}


@dataclass(frozen=True)
class ModelFile:
    """A model on disk. The hash and the size cover its external weights too.

    Its native kernels are in a `library`, which the names of its functions determine.
    """

    path: Path
    weights: tuple[str, ...]
    sha256: str
    size: int
    library: ModelFile | None = None

    @classmethod
    def read(cls, path: Path, weights: tuple[str, ...] = ()) -> ModelFile:
        """Hash a model and its weight files, which are named relative to its folder."""
        paths = [path, *(path.parent / name for name in weights)]
        hashes = [file_hash(each) for each in paths]
        joint = hashlib.sha256("".join(hashes).encode()).hexdigest() if weights else hashes[0]
        return cls(path, weights, joint, sum(each.stat().st_size for each in paths))


@dataclass(frozen=True)
class Port:
    """One input or output, as the model declares it.

    `dtype` is a NumPy name for tensors, and the ONNX type for sequences and maps. An axis is
    a size, a name, or None when it is free and nameless; `shape` is None when rank is free.
    """

    name: str
    dtype: str
    shape: tuple[Axis, ...] | None
    tensor: bool = True

    def fits(self, other: Port) -> bool:
        """Tell whether it equals another port, except on the axes that the other leaves free."""
        return (self.name, self.dtype) == (other.name, other.dtype) and other.takes(self.shape)

    def takes(self, shape: Sequence[Axis] | None) -> bool:
        """Tell whether a shape has its rank and its fixed sizes."""
        if self.shape is None or shape is None or len(shape) != len(self.shape):
            return self.shape is None
        return all(a == b for a, b in zip(self.shape, shape, strict=True) if isinstance(a, int))

    def __str__(self) -> str:
        if not self.tensor:
            return self.dtype
        axes = ["..."] if self.shape is None else ["?" if a is None else a for a in self.shape]
        return f"{self.dtype}[{', '.join(map(str, axes))}]"


@dataclass(frozen=True)
class Layer:
    """A node with the size of the weights that it reads."""

    name: str
    op_type: str
    weight_bytes: int


@dataclass(frozen=True)
class ModelFacts:
    """The interface and operator counts of a model.

    `overridable` names the weights that are also inputs. `index_limits` gives, for an integer
    input, the rows of the smallest table that it indexes. `sampled_outputs` depend on a
    random choice that cannot be held fixed.
    """

    file: ModelFile
    opset: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: dict[str, int]
    custom_operators: tuple[str, ...]
    largest_layers: tuple[Layer, ...]
    overridable: tuple[str, ...]
    index_limits: dict[str, int]
    forks: int
    denormal_weights: int
    float16: bool
    quantized: bool
    sampled_outputs: tuple[str, ...] = ()
    oldest_runtime: str = ""


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file. A large one is read again only if it has been written to."""
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        key = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        found = _HASHES.get(key) or hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size > _SLOW_TO_HASH and stat.st_ino:
        _HASHES[key] = found
    return found
