"""The jobs that a study gives the builder process."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.builder.ranges import FeedFile
from autotune.errors import InputError
from autotune.model.calibration import CALIBRATION, CENTERING, Calibration, Ranges
from autotune.model.facts import ModelFacts, ModelFile, Port
from autotune.native.compiler import write_library
from autotune.native.settings import NATIVE, Schedules
from autotune.native.source import only_for
from autotune.space.arguments import Arguments
from autotune.space.evidence import Finding, Site, Survey
from autotune.space.precision import QUANTIZE
from autotune.space.recipe import FREEZE, Recipe

if TYPE_CHECKING:
    from autotune.transforms.pipeline import Pipeline

# Any longer was spent on the kernels themselves, which are cached from then on.
_COMPILE_SECONDS = 2.0


@lru_cache(maxsize=1)
def pipeline_of(source: ModelFile) -> Pipeline:
    """Return the model's pipeline, which the child keeps across jobs."""
    from autotune.transforms.pipeline import Pipeline

    return Pipeline(source.path)


def stored_ranges(path: Path | None, source: ModelFile, recipe: Recipe) -> Ranges:
    """Read a recipe's ranges from a calibration file, if it needs any."""
    if recipe.calibration is None:
        return Ranges()
    stored = Calibration.read(path, source.sha256).ranges if path else {}
    if recipe.calibration_key not in stored:
        raise InputError(
            f"The recipe needs calibration ranges of its own: its bundle's {CALIBRATION}."
        )
    return stored[recipe.calibration_key]


def list_extensions() -> tuple[list[str], list[str]]:
    """Name the transforms and the kernels."""
    from autotune.transforms.from_plugins import load_all
    from autotune.transforms.kernels.registry import KERNELS
    from autotune.transforms.registry import STAGED

    load_all()
    return [*STAGED], [*KERNELS]


@dataclass(frozen=True)
class Built:
    """A model on disk, and the number of sites that each transform and kernel changed."""

    file: ModelFile
    changes: dict[str, int] = field(default_factory=dict)
    # Why each node with weights stayed in float, and the file of the ranges that were used.
    float_nodes: dict[str, str] = field(default_factory=dict)
    ranges: Path | None = None
    # The inputs, where the recipe has fixed some of their axes.
    inputs: tuple[Port, ...] = ()
    # Of a model that was rebuilt.
    opset: int = 0
    oldest_runtime: str = ""
    # What loading the model and all stages take in a process that has nothing cached.
    cold_seconds: float = field(default=0.0, compare=False)
    # What this build took.
    seconds: float = field(default=0.0, compare=False)


def build_recipe(
    source: ModelFacts,
    recipe: Recipe,
    destination: Path,
    ranges: Path | None = None,
    shared: bool = False,
) -> Built:
    """Apply a recipe, check structure and interface, and save it, with `shared` weights or not."""
    from autotune.model.load import save
    from autotune.model.runtimes import oldest_runtime
    from autotune.model.structure import check_structure
    from autotune.model.weight_store import save_shared
    from autotune.transforms.native.stage import Native, schedules_of
    from autotune.transforms.quantization.scheme import Quantized

    began = time.monotonic()
    stored, pipeline = stored_ranges(ranges, source.file, recipe), pipeline_of(source.file)
    staged_seconds, start = pipeline.staged_seconds(recipe.transforms), time.monotonic()
    model, outcomes = pipeline.build(recipe.transforms, recipe.choices, recipe.float_nodes, stored)
    seconds = staged_seconds + time.monotonic() - start
    changes = {name: len(outcome.sites) for name, outcome in outcomes.items() if outcome.sites}
    if recipe.changes_graph and not changes:
        return Built(source.file, ranges=ranges)
    frozen = FREEZE in changes
    inputs = check_structure(model, source, frozen=frozen)
    quantized = outcomes.get(QUANTIZE)
    left = dict(quantized.float_nodes) if isinstance(quantized, Quantized) else {}
    needs = model.opset_imports[""], oldest_runtime(model)
    file = (save_shared if shared else save)(model, destination)
    if isinstance(native := outcomes.get(NATIVE), Native) and native.machine:
        start = time.monotonic()
        # Trials that share their weights share one library too, and do not wait for the compiler.
        text = native.source if shared else only_for(native.source, schedules_of(model))
        library = ModelFile.read(write_library(text, native.machine, destination.parent))
        file = replace(file, library=library, size=file.size + library.size)
        seconds += min(time.monotonic() - start, _COMPILE_SECONDS)
    times = round(seconds, 2), round(time.monotonic() - began, 2)
    return Built(file, changes, left, ranges, inputs * frozen, *needs, *times)


def share_weights(source: ModelFile, destination: Path) -> ModelFile:
    """Save the model as it is, with shared weights."""
    from autotune.model.load import load
    from autotune.model.weight_store import save_shared

    return save_shared(load(source.path), destination)


def collect_ranges(
    source: ModelFile,
    recipe: Recipe,
    feeds: tuple[FeedFile, ...],
    threads: int | None,
    destination: Path,
) -> Path:
    """Collect the ranges of a recipe's float graph, into a calibration file."""
    from autotune.builder.child.centering_job import collect_centering
    from autotune.builder.child.observer import collect
    from autotune.transforms.native.stage import Native

    pipeline, arrays = pipeline_of(source), [file.read() for file in feeds]
    ranges = Ranges(CENTERING, len(feeds))
    if recipe.quantizer_calibration:
        model = pipeline.in_float(recipe.transforms, recipe.choices, {})[0]
        ranges = collect(model, arrays, recipe.quantizer_calibration[0], threads)
    if recipe.centered:
        # All recipes with this calibration key have to see the same layers.
        exact = {name: own for name, own in recipe.transforms.items() if name != QUANTIZE}
        exact[NATIVE] = exact[NATIVE] | Schedules().model_dump() | {"join": False}
        model, outcomes = pipeline.build(exact, recipe.choices)
        if isinstance(native := outcomes[NATIVE], Native):
            ranges = replace(
                ranges, centering=collect_centering(model, native.layers, arrays, threads)
            )
    Calibration(source.sha256, {recipe.calibration_key: ranges}).write(destination)
    return destination


def survey_quantization(source: ModelFile, transforms: Arguments) -> Survey:
    """Count the nodes that could be quantized after some transforms."""
    from autotune.transforms.quantization.sites import refusal, weighted

    model = pipeline_of(source).build(transforms, {})[0]
    if reason := refusal(model):
        return Survey({QUANTIZE: Finding(False, reason)})
    kinds = [node.op_type for node in weighted(model)]
    tables = _counted(kinds.count("Gather"), "the model has no table")
    return Survey({QUANTIZE: _counted(len(kinds), ""), f"{QUANTIZE}.embeddings": tables})


def survey_transform(
    source: ModelFile, name: str, transforms: Arguments, switches: tuple[str, ...]
) -> Survey:
    """Find what a transform changes, after the transforms that may uncover its pattern.

    `switches` are parameters that each act on sites of their own.
    """
    pipeline = pipeline_of(source)
    outcome = pipeline.staged(transforms)[1][name]
    findings = {name: _counted(len(outcome.sites), outcome.declined)}
    for switch in switches:
        count = outcome.by_setting.get(switch, 0)
        findings[f"{name}.{switch}"] = _counted(count, "its pattern does not occur")
    earlier = {other: own for other, own in transforms.items() if other != name}
    before, after = (
        {str(node.name) for node in pipeline.staged(each)[0].graph.all_nodes()}
        for each in (earlier, transforms)
    )
    return Survey(findings, touched={name: tuple(sorted({*outcome.sites, *before - after}))})


def survey_kernels(source: ModelFile, shapes: dict[str, tuple[int, ...]]) -> Survey:
    """Find each kernel's sites, given the input shape that each node had on a real feed."""
    from autotune.transforms.kernels.cases import case_of
    from autotune.transforms.kernels.registry import KERNELS, declined, none_fits

    model = pipeline_of(source).staged({})[0]
    seen = {str(node.name): node for node in model.graph.all_nodes() if node.name in shapes}
    cases = {site: c for site, node in seen.items() if (c := case_of(node, shapes[site]))}
    survey = Survey()
    for name, kernel in KERNELS.items():
        reasons = {site: declined(name, model, seen[site], c) for site, c in cases.items()}
        survey.sites[name] = tuple(
            Site(site, case, kernel.size(case), tuple(kernel.variants(case)))
            for site, case in cases.items()
            if not reasons[site]
        )
        reason = none_fits(name, model, reasons)
        survey.findings[name] = _counted(len(survey.sites[name]), reason)
    return survey


def _counted(sites: int, otherwise: str) -> Finding:
    return Finding(sites > 0, f"{sites} site{'s' * (sites > 1)}" if sites else otherwise)
