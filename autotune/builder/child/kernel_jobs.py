"""Builder jobs for kernel calibration."""

from __future__ import annotations

from pathlib import Path

from autotune.model.case import Case
from autotune.model.facts import ModelFile
from autotune.space.evidence import Site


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
