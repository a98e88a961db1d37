"""A plugin, and the five kinds of part that it can hold."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass

Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
ImportPath = Annotated[str, Field(pattern=r"^[\w.]+(:[\w.]+)?$")]
Count = Annotated[int, Field(ge=0)]


@dataclass(frozen=True)
class Rewrite:
    """A change to the whole graph.

    `code` is `module:function`, with the signature `(model, settings) -> Outcome`. `assumes` is
    a sentence on what it neither proves nor guards, which the report of a champion repeats.
    """

    name: Name
    code: ImportPath
    assumes: str = ""


@dataclass(frozen=True)
class Kernel:
    """Another way to compute one Conv, ConvTranspose, MatMul or Gemm.

    `code` is a module, or `module:object`, with the functions `decline`, `size`, `variants`,
    `ladder` and `replace`. `assumes` is as for a rewrite.
    """

    name: Name
    code: ImportPath
    assumes: str = ""


@dataclass(frozen=True)
class Target:
    """An execution provider. `catalog` is a TOML file with a `[target]` table and its knobs."""

    name: Name
    catalog: Path


@dataclass(frozen=True)
class Measurement:
    """What one process measured of the baseline or of a candidate, on a group of similar feeds.

    `seconds` has the time of every run. `size` (on disk) and `memory` (the peak) are in bytes,
    and `startup` and `compile` in seconds.
    """

    seconds: tuple[float, ...]
    size: int
    memory: int
    startup: float
    compile: float


@dataclass(frozen=True)
class Objective:
    """Something to minimize: `figure` gives an amount above zero, in `unit`.

    `better` completes "1.3x ...". Each side is run at least `min_runs` times, and a trial is
    measured in `fresh_pairs` new pairs of processes, as memory and startup need.
    """

    name: Name
    figure: Callable[[Measurement], float]
    about: str
    better: str
    unit: str = ""
    min_runs: Count = 0
    fresh_pairs: Count = 0


@dataclass(frozen=True)
class Sampler:
    """A search strategy: `factory(seed=...)` returns an `optuna.samplers.BaseSampler`."""

    name: Name
    factory: Callable[..., Any]


Part = Rewrite | Kernel | Target | Objective | Sampler


@dataclass(frozen=True)
class Plugin:
    """What an entry point names. `knobs` is a catalog, with the knobs of rewrites and kernels."""

    parts: tuple[Part, ...] = ()
    knobs: Path | None = None
