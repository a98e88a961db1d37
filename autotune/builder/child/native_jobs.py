"""Builder jobs for native kernels."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from autotune.builder.child.build_jobs import pipeline_of
from autotune.model.case import Case
from autotune.model.facts import ModelFile
from autotune.native.compiler import compile_shared, write_library
from autotune.native.layer import Layer
from autotune.native.machine import Machine
from autotune.native.settings import NATIVE
from autotune.space.arguments import Arguments


@dataclass(frozen=True)
class NativeLayers:
    """The layer at each site and the sites that should not round, or why there are none."""

    layers: dict[str, Layer] = field(default_factory=dict)
    unrounded: tuple[str, ...] = ()
    declined: str = ""


def native_layers(source: ModelFile, transforms: Arguments) -> NativeLayers:
    """Find the layers that get a kernel under some transforms. Nothing is compiled."""
    from autotune.transforms.native.stage import Native

    found = pipeline_of(source).build(transforms, {})[1][NATIVE]
    if not isinstance(found, Native):
        return NativeLayers(declined=found.declined)
    return NativeLayers(dict(found.layers), found.unrounded)


def compile_kernels(machine: Machine) -> None:
    """Compile what all models' libraries share, into the cache."""
    compile_shared(machine)


def build_native_case(case: Case, machine: Machine, destination: Path) -> ModelFile:
    """Save a model of one case in a native kernel that uses threads at every size."""
    from autotune.model.load import save
    from autotune.transforms.graph.normalize import normalize
    from autotune.transforms.kernels.cases import case_model
    from autotune.transforms.native.stage import Native, native

    normalize(model := case_model(case))
    found = native(model, asdict(machine) | {"minimum_elements": 1})
    assert isinstance(found, Native)
    library = write_library(found.source, machine, destination.parent)
    return replace(save(model, destination), library=ModelFile.read(library))
