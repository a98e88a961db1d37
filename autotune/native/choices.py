"""The schedules worth timing for a layer: first its algorithms, then the details of the best."""

from __future__ import annotations

from dataclasses import replace

from autotune.native.layer import Layer
from autotune.native.machine import InstructionSet
from autotune.native.schedule import (
    LOSSY_FORMATS,
    MIN_DEPTH,
    PAIRING,
    POINTS,
    STEP_ROWS,
    Schedule,
    short_weights,
    transforms_of,
    usual_schedule,
    usual_width,
)

# Up to this many rows, reading the weights may take longer than multiplying by them.
_FEW_ROWS = 16
_TILES_IN_A_TASK = 48
_MOST_ROUNDED_POINTS = 10


def algorithms(
    layer: Layer, rows: int, isa: InstructionSet, threads: int, *, lossy: bool
) -> list[Schedule]:
    """Pair formats with transforms, for a layer that was seen to have so many `rows` of output."""
    if not layer.multiplies:
        return []
    usual = usual_schedule(layer, isa, threads, rounds=False)
    if layer.kind == "attention":
        return [
            replace(usual, format=f) for f in ("int16", "float") if f in ("float", *isa.integers)
        ]
    deep = layer.channels // layer.groups * layer.taps >= MIN_DEPTH
    short = [*dict.fromkeys((short_weights(layer), "w16", "w8", "w4"))]
    formats = [*isa.integers * deep, "float", *short * (deep and rows <= _FEW_ROWS)]
    formats = [format for format in formats if lossy or format not in LOSSY_FORMATS]
    formats = [format for format in formats if format != "int16" or rows > STEP_ROWS]
    direct = replace(usual, transform=0, rows=Schedule.rows)
    found = [direct.in_format(format) for format in formats]
    for points in transforms_of(layer):
        # Larger transforms amplify the rounding of 8 bits beyond any limit.
        own = [
            f for f in formats if f not in LOSSY_FORMATS or (f == "int8" and points <= POINTS[1])
        ]
        found += [replace(direct, format=f, transform=points, rows=_TILES_IN_A_TASK) for f in own]
    return [
        each for each in found if each.format == "float" or each.transform <= _MOST_ROUNDED_POINTS
    ]


def paired(layer: Layer, rows: int, isa: InstructionSet, plain: Schedule) -> Schedule | None:
    """Give the paired form of a schedule, if arithmetic is what it waits for."""
    deep = layer.kind == "attention" or layer.channels // layer.groups >= MIN_DEPTH
    if not (
        isa.pairs and layer.multiplies and deep and rows > _FEW_ROWS and plain.format in PAIRING
    ):
        return None
    return replace(plain, paired=1, vectors=usual_width(layer, isa, paired=True))


def variations(layer: Layer, rows: int, isa: InstructionSet, best: Schedule) -> list[Schedule]:
    """Change one detail of a schedule at a time, the likeliest gain first."""
    rounds = best.format in isa.integers
    changes: list[dict[str, int]] = []
    if rows > best.rows // 2:
        changes += [{"rows": best.rows // 2}, {"rows": best.rows * 2}, {"rows": best.rows // 4}]
    elif layer.has_weights:
        changes += [{"prefetch": 512}, {"prefetch": 0}]
    if best.parts > 1:
        changes += [{"parts": 2 * best.parts}, {"parts": 1}]
    if (best.format != "float" or best.paired) and layer.channels // layer.groups > best.block:
        changes.append({"block": 2 * best.block})
    # Without an instruction that adds as it multiplies, the widest tile lacks a register.
    widths = range(2, isa.widest + (not rounds or isa.registers > 16))
    changes += [{"vectors": vectors} for vectors in widths if vectors != best.vectors]
    return [replace(best, **change) for change in changes]  # type: ignore[arg-type]


def more_exact(layer: Layer, best: Schedule) -> list[Schedule]:
    """Give a schedule in shorter blocks, which round less and take a little longer."""
    blocks = (64, 32) if best.format in ("int16", "int8", "w8", "w4") else ()
    depth = layer.channels // layer.groups or best.block
    return [replace(best, block=block) for block in blocks if block < depth]
