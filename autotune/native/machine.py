"""The systems and instruction sets that a library can be compiled for."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class InstructionSet:
    """`cpu` is its name for the compiler, and `features` are what a processor needs for it.

    `integers` names the integer products that it has instructions for. Some processors that have
    it gain from products in `pairs`.
    """

    architecture: str
    cpu: str
    features: tuple[str, ...]
    lanes: int
    registers: int
    integers: tuple[str, ...] = ("int16", "int8")
    pairs: bool = False

    @property
    def widest(self) -> int:
        """The most vectors of columns that a tile can have."""
        return 4 if self.registers == 32 else 3


_AVX2 = ("AVX2", "FMA3")
_AVX512 = "x86_64_v4+prefer_no_gather-prefer_256_bit"
# The best first.
INSTRUCTION_SETS = {
    "avx512_vnni": InstructionSet(
        "x86_64", f"{_AVX512}+avx512vnni", ("AVX512_SKX", "AVX512VNNI"), 16, 32, pairs=True
    ),
    "avx512": InstructionSet("x86_64", _AVX512, ("AVX512_SKX",), 16, 32),
    "avx_vnni": InstructionSet("x86_64", "x86_64_v3+avxvnni", (*_AVX2, "AVX_VNNI"), 8, 16),
    "avx2": InstructionSet("x86_64", "x86_64_v3", _AVX2, 8, 16),
    "neon_dot": InstructionSet("aarch64", "generic+dotprod", ("ASIMDDP",), 4, 32, ("int8",)),
    "neon": InstructionSet("aarch64", "generic", ("ASIMD",), 4, 32, ()),
}
# For each `sys.platform`: the compiler's name for it, and the suffix of a library.
SYSTEMS = {
    "linux": ("linux-gnu", ".so"),
    "win32": ("windows-gnu", ".dll"),
    "darwin": ("macos", ".dylib"),
}


@dataclass(frozen=True)
class Machine:
    """What a library is compiled for, by the names of the two tables."""

    system: str
    instructions: str

    def __post_init__(self) -> None:
        if self.system not in SYSTEMS or self.instructions not in INSTRUCTION_SETS:
            raise ValueError(f"there are no native kernels for {self}")

    @classmethod
    def best(cls, system: str, features: Collection[str]) -> Machine | None:
        """Choose for a processor with these features, if there are kernels for it."""
        fits = (n for n, each in INSTRUCTION_SETS.items() if set(each.features) <= set(features))
        name = next(fits, None)
        return cls(system, name) if name and system in SYSTEMS else None

    @property
    def isa(self) -> InstructionSet:
        """Its instruction set."""
        return INSTRUCTION_SETS[self.instructions]

    def __str__(self) -> str:
        return f"{self.instructions} on {self.system}"
