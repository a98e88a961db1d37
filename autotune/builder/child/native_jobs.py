"""Builder jobs for native kernels."""

from __future__ import annotations

from dataclasses import dataclass, field

from autotune.builder.child.build_jobs import pipeline_of
from autotune.model.facts import ModelFile
from autotune.native.layer import Layer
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
