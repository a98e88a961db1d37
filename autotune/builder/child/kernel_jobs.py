"""Builder jobs for kernel calibration."""

from __future__ import annotations

from pathlib import Path

from autotune.builder.child.build_jobs import pipeline_of
from autotune.model.case import Case
from autotune.model.facts import ModelFile
from autotune.space.arguments import Arguments
from autotune.space.evidence import Site

# What the runtime fuses into a layer, or runs in that layer's layout.
_FOLLOWERS = {
    *("Add", "Sub", "Mul", "Div", "Sum", "BatchNormalization", "Concat", "Pad", "Resize"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Transpose", "Reshape"),
}


def kernel_ladder(name: str) -> list[Site]:
    """List a kernel's typical cases, by growing size."""
    from autotune.transforms.kernels.registry import KERNELS

    kernel = KERNELS[name]
    sites = (Site(c.label, c, kernel.size(c), tuple(kernel.variants(c))) for c in kernel.ladder())
    return sorted(sites, key=lambda site: site.size)


def build_case(case: Case, destination: Path, kernel: str = "", variant: str = "") -> ModelFile:
    """Save a model of one case, computed by a kernel's variant or else by the stock operator."""
    from autotune.model.load import save
    from autotune.transforms.graph.normalize import normalize
    from autotune.transforms.kernels.cases import SITE, case_model
    from autotune.transforms.pipeline import replace_sites

    model = case_model(case)
    normalize(model)
    if kernel:
        replace_sites(model, {SITE: (kernel, variant, case.input_shape)})
    return save(model, destination)


def layer_owners(
    source: ModelFile, transforms: Arguments, groups: dict[str, str]
) -> dict[str, str]:
    """Give the names of all nodes and their outputs the group of the layer that they follow, or "".

    `groups` has the group of each layer.
    """
    owners: dict[str, str] = {}
    places: dict[str, int] = {}
    for place, node in enumerate(pipeline_of(source).staged(transforms)[0].graph.all_nodes()):
        owner = groups.get(str(node.name), "")
        if not owner and node.op_type in _FOLLOWERS:
            read = [str(x.name) for x in node.inputs if x is not None and x.name in places]
            owner = owners[max(read, key=places.__getitem__)] if read else ""
        places |= {str(y.name): place for y in node.outputs}
        owners |= dict.fromkeys([str(node.name), *(str(y.name) for y in node.outputs)], owner)
    return owners
