"""How a native layer runs. c/job.h has the same fields, in this order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace

from autotune.native.layer import Layer
from autotune.native.machine import InstructionSet

# In place of a schedule: the layer stays with the runtime's own kernel.
STOCK = "stock"
FORMATS = ("float", "w16", "w8", "w4", "int16", "int8", "w12")
INTEGER_FORMATS = ("int16", "int8")
LOSSY_FORMATS = ("w8", "w4", "int8")
POINTS = (4, 6, 8, 10, 12, 14)
# Below this depth, transforming or rounding a row costs more than it saves.
MIN_DEPTH = 16
# Up to this many rows, reading the weights takes all the time. Rounding the rows too gains nothing,
# and a decoder's first tokens have outliers that suffer from it.
STEP_ROWS = 4
# The relative error of one product in blocks of 128, on normally distributed numbers. Only
# bfloat16 weights take w12.
_ERRORS = {
    "float": 1.4e-7, "w12": 5e-6, "w16": 2e-5, "int16": 1e-4,
    "w8": 6e-3, "int8": 1.2e-2, "w4": 0.11,
}  # fmt: skip
# How much a Toom-Cook transform of so many points amplifies that, along each axis.
_AMPLIFICATION = {0: 1.0, 4: 1.3, 6: 2.2, 8: 4.5, 10: 10.0, 12: 23.0, 14: 59.0}
# Raw pixels may share a large offset, whose rounding a transform spreads.
_ON_RAW_PIXELS = 5.0
# With strides, a transform along so many axes has to divide the multiplications by this much.
_STRIDED_SAVING = {1: 1.2, 2: 2.0}
# It may have this many weights.
_MOST_WEIGHTS = 1 << 22
# From this saving on, a first layer with strides takes a transform without being timed.
_CLEAR_SAVING = 4.0
# The formats that can be paired, and by how much pairing multiplies their error.
PAIRING = {"float": 1.3, "int16": 1.15}
_USUAL_BLOCK = 128
# With a smaller depth or fewer columns, 16 bits are usually no faster than float.
_WORTH_ROUNDING = 32
# The time for each column that a tile loses by being a vector narrower than the widest.
_NARROWING = 0.06
# An error up to this is that of any order of float arithmetic.
_ORDINARY_ERROR = 3e-6
# Beyond this many weights at each point, reading them takes longer than multiplying by them.
_LARGE_WEIGHTS = 128 * 128


@dataclass(frozen=True)
class Schedule:
    """All that can be chosen of a layer.

    `transform` counts the points of a Toom-Cook convolution, and is 0 for a direct one. A tile is
    `vectors` wide, and as high as the registers allow. A task takes `rows` rows through all the
    weights, so few rows make the rows the outer loop and many the weights. Rounded numbers share a
    scale in each `block` of the depth. `prefetch` is a distance in bytes, or 0 for none. The tasks
    come in multiples of `parts`. If it is `paired`, a product in float or 16 bits trades a third
    of its multiplications for additions, as c/pairs.h explains.
    """

    format: str = "float"
    transform: int = 0
    vectors: int = 2
    rows: int = 96
    block: int = _USUAL_BLOCK
    prefetch: int = 2048
    parts: int = 1
    paired: int = 0

    @classmethod
    def parse(cls, text: str) -> Schedule:
        """Read a schedule as `str` writes it."""
        format, *words = text.split() or [""]
        given = dict(word.partition("=")[::2] for word in words)
        known = {field.name for field in fields(cls)[1:]}
        if (
            format not in FORMATS
            or given.keys() - known
            or not all(map(str.isdecimal, given.values()))
        ):
            raise ValueError(f"'{text}' is no schedule; write it like 'int16 transform=4 rows=48'")
        return cls(format, **{name: int(value) for name, value in given.items()})

    def __str__(self) -> str:
        changed = (f.name for f in fields(self)[1:] if getattr(self, f.name) != f.default)
        return " ".join([self.format, *(f"{name}={getattr(self, name)}" for name in changed)])

    def numbers(self) -> list[int]:
        """Give the fields as the kernel reads them."""
        return [FORMATS.index(self.format), *astuple(self)[1:]]

    @classmethod
    def of_numbers(cls, numbers: Sequence[int]) -> Schedule:
        """Read the fields from the start of a node's attribute."""
        return cls(FORMATS[numbers[0]], *numbers[1 : len(fields(cls))])

    def fitted(self, layer: Layer) -> Schedule:
        """Drop what a layer cannot do, since a recipe may be applied to another model."""
        transform = self.transform if self.transform in transforms_of(layer) else 0
        known = layer.has_weights or self.format == "int16"
        format = short_weights(layer) if self.format == "w12" else self.format
        return replace(self, transform=transform, format=format if known else "float")

    def in_format(self, format: str) -> Schedule:
        """Change the format. Unpacking 12 bits takes registers that a wide tile does not leave."""
        vectors = min(self.vectors, 2) if format == "w12" else self.vectors
        return replace(self, format=format, vectors=vectors)

    def rounds(self, layer: Layer) -> bool:
        """Tell whether it is less exact than the runtime's own kernel, as long transforms are."""
        return self.error(layer) > _ORDINARY_ERROR

    def error(self, layer: Layer) -> float:
        """Estimate the relative error of the layer's result. Only ratios of these are used."""
        raw = _ON_RAW_PIXELS if self.transform and layer.gathers else 1
        layer = layer.without_strides() if self.transform else layer
        axes = sum(window.kernel > 1 for window in layer.windows)
        error = raw * _ERRORS[self.format] * _AMPLIFICATION[self.transform] ** axes
        error *= PAIRING.get(self.format, 1) if self.paired else 1
        if self.format == "int16":  # The norm of a block grows with the root of its length.
            depth = layer.channels // layer.groups or self.block
            depth *= layer.taps if depth < MIN_DEPTH else 1
            error *= math.sqrt(max(depth / math.ceil(depth / self.block), 24) / _USUAL_BLOCK)
        return error


def short_weights(layer: Layer) -> str:
    """Name the shortest format of weights that is as exact as 16 bits."""
    return "w12" if layer.bfloat16 else "w16"


def transforms_of(layer: Layer) -> list[int]:
    """List the numbers of points that Toom-Cook can take on a layer, and that save enough."""
    if layer.kind != "conv" or layer.groups > 1 or layer.filters < MIN_DEPTH:
        return []
    if any(w.kernel > 1 or w.stride > 1 for w in layer.windows[:-2]):
        return []
    own = layer.without_strides()
    if not (kernels := [window.kernel for window in own.windows if window.kernel > 1]):
        return []
    found = [points for points in POINTS[: 3 if kernels[1:] else None] if points > max(kernels)]
    if not layer.strided:
        return found if layer.channels >= MIN_DEPTH else []
    if own.channels < MIN_DEPTH // 2 or any(window.dilation > 1 for window in layer.windows):
        return []
    small = (p for p in found if p ** len(kernels) * own.channels * own.filters <= _MOST_WEIGHTS)
    return [points for points in small if _saving(layer, points) >= _STRIDED_SAVING[len(kernels)]]


def _saving(layer: Layer, points: int) -> float:
    """Give the multiplications of a direct convolution over those with a transform."""
    own = layer.without_strides()
    each = math.prod(points / (points - w.kernel + 1) for w in own.windows if w.kernel > 1)
    return layer.channels * layer.taps / (own.channels * each)


def usual_schedule(
    layer: Layer, isa: InstructionSet, threads: int, *, rounds: bool, decodes: bool = False
) -> Schedule:
    """Give the schedule of a layer that was not timed. With `rounds` it may be in 16 bits.

    In a model that `decodes` a token at a time, only weights are rounded.
    """
    if not layer.multiplies:
        return Schedule()
    schedule = Schedule(vectors=usual_width(layer, isa), parts=threads)
    if rounds and decodes and layer.kind == "matmul" and layer.channels >= MIN_DEPTH:
        return schedule.in_format(short_weights(layer))
    integers = rounds and not decodes and "int16" in isa.integers
    if layer.kind == "attention":
        return replace(schedule, format="int16" if integers else "float", rows=24)
    depth = layer.channels // layer.groups * layer.taps
    # Filters of raw pixels take small differences of large values, which rounding spoils.
    if (
        integers
        and not layer.gathers
        and min(depth, layer.filters // layer.groups) >= _WORTH_ROUNDING
    ):
        schedule = replace(schedule, format="int16")
    points = transforms_of(layer)
    if layer.strided:
        pays = rounds and layer.gathers and points and _saving(layer, points[-1]) >= _CLEAR_SAVING
        return replace(schedule, transform=points[-1], rows=48) if pays else schedule
    points = [
        each
        for each in points
        if not replace(schedule, format="float", transform=each).rounds(layer)
    ]
    if not points or (integers and points[0] > POINTS[0]):
        return schedule
    small = layer.channels * layer.filters <= _LARGE_WEIGHTS
    transform = points[min(1, len(points) - 1)] if small else points[0]
    format = schedule.format if transform == POINTS[0] else "float"
    return replace(schedule, format=format, transform=transform, rows=48)


def usual_width(layer: Layer, isa: InstructionSet, *, paired: bool = False) -> int:
    """Give the widest tile that does not leave many columns of the last panel empty."""
    if not layer.has_weights:
        return 2
    needed = math.ceil(layer.filters / layer.groups / isa.lanes)
    widest = min(2 if isa.registers == 16 else isa.widest - paired, needed)
    return min(
        range(min(2, widest), widest + 1),
        key=lambda width: math.ceil(needed / width) * width * (1 + _NARROWING * (widest - width)),
    )
