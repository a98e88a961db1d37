"""One operator at one size: the unit that kernel calibration times."""

from __future__ import annotations

from dataclasses import dataclass

Attribute = int | float | str | tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """A float32 node with one computed input and constant weights, at fixed shapes.

    `attributes` is sorted by name, so equal work gives equal cases in any model.
    """

    op_type: str
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    attributes: tuple[tuple[str, Attribute], ...] = ()
    bias: bool = False

    @property
    def label(self) -> str:
        """A readable, unique name, such as `Conv 1x64x56x56 * 64x64x3x3 pads=1,1,1,1`."""
        shapes = ("x".join(map(str, shape)) for shape in (self.input_shape, self.weight_shape))
        words = [self.op_type, " * ".join(filter(None, shapes))]
        for name, value in self.attributes:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else value
            words.append(f"{name}={text}")
        return " ".join([*words, "bias"] if self.bias else words)


@dataclass(frozen=True)
class Tile:
    """A variant of a tiled kernel: the outputs along each axis, and whether a Conv multiplies."""

    sizes: tuple[int, ...]
    as_conv: bool

    @classmethod
    def named(cls, variant: str) -> Tile:
        """Read the name that users and recipes give it, such as `4` or `2x4c`."""
        return cls(tuple(map(int, variant.removesuffix("c").split("x"))), variant.endswith("c"))
