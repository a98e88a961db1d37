"""The jobs that a study gives the building child."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.errors import InputError
from autotune.model.calibration import CALIBRATION, Calibration, Ranges
from autotune.model.facts import ModelFacts, ModelFile, Port
from autotune.space.evidence import Finding, Site, Survey
from autotune.space.precision import QUANTIZE
from autotune.space.recipe import FREEZE, Recipe
from autotune.spec import Value
from autotune.trial.ranges import FeedFile

if TYPE_CHECKING:
    from autotune.transforms.pipeline import Pipeline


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


@dataclass(frozen=True)
class Census:
    """Read a model's facts."""

    path: Path

    def run(self) -> ModelFacts:
        from autotune.model.census import census

        return census(self.path)


@dataclass(frozen=True)
class Extensions:
    """Name the transforms and the kernels."""

    def run(self) -> tuple[list[str], list[str]]:
        from autotune.transforms.kernels import KERNELS
        from autotune.transforms.registry import STAGED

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


@dataclass(frozen=True)
class Build:
    """Apply a recipe, check structure and interface, and save the result."""

    source: ModelFacts
    recipe: Recipe
    destination: Path
    ranges: Path | None = None

    def run(self) -> Built:
        from autotune.model.load import save
        from autotune.model.runtimes import oldest_runtime
        from autotune.model.structure import check_structure
        from autotune.transforms.quantization.scheme import Quantized

        recipe, ranges = self.recipe, stored_ranges(self.ranges, self.source.file, self.recipe)
        model, outcomes = pipeline_of(self.source.file).build(
            recipe.transforms, recipe.choices, recipe.float_nodes, ranges
        )
        changes = {name: len(outcome.sites) for name, outcome in outcomes.items() if outcome.sites}
        if self.recipe.changes_graph and not changes:
            return Built(self.source.file, ranges=self.ranges)
        frozen = FREEZE in changes
        inputs = check_structure(model, self.source, frozen=frozen)
        quantized = outcomes.get(QUANTIZE)
        left = dict(quantized.float_nodes) if isinstance(quantized, Quantized) else {}
        needs = model.opset_imports[""], oldest_runtime(model)
        file = save(model, self.destination)
        return Built(file, changes, left, self.ranges, inputs * frozen, *needs)


@dataclass(frozen=True)
class Calibrate:
    """Collect the ranges of a recipe's float graph, into a calibration file."""

    source: ModelFile
    recipe: Recipe
    feeds: tuple[FeedFile, ...]
    threads: int | None
    destination: Path

    def run(self) -> Path:
        from autotune.trial.observer import collect

        recipe, feeds = self.recipe, [file.read() for file in self.feeds]
        assert recipe.calibration is not None
        model = pipeline_of(self.source).in_float(recipe.transforms, recipe.choices, {})[0]
        ranges = collect(model, feeds, recipe.calibration[0], self.threads)
        Calibration(self.source.sha256, {recipe.calibration_key: ranges}).write(self.destination)
        return self.destination


@dataclass(frozen=True)
class SurveyQuantization:
    """Count the nodes that could be quantized after some transforms."""

    source: ModelFile
    transforms: dict[str, dict[str, Value]]

    def run(self) -> Survey:
        from autotune.transforms.quantization.sites import refusal, weighted

        model = pipeline_of(self.source).build(self.transforms, {})[0]
        if reason := refusal(model):
            return Survey({QUANTIZE: Finding(False, reason)})
        kinds = [node.op_type for node in weighted(model)]
        tables = _counted(kinds.count("Gather"), "the model has no table")
        return Survey({QUANTIZE: _counted(len(kinds), ""), f"{QUANTIZE}.embeddings": tables})


@dataclass(frozen=True)
class SurveyTransform:
    """Find what a transform changes, after the transforms that may uncover its pattern.

    `switches` are parameters that each act on sites of their own, named `switch:node`.
    """

    source: ModelFile
    name: str
    transforms: dict[str, dict[str, Value]]
    switches: tuple[str, ...]

    def run(self) -> Survey:
        outcome = pipeline_of(self.source).build(self.transforms, {})[1][self.name]
        findings = {self.name: _counted(len(outcome.sites), outcome.declined)}
        for switch in self.switches:
            count = sum(site.startswith(f"{switch}:") for site in outcome.sites)
            findings[f"{self.name}.{switch}"] = _counted(count, "its pattern does not occur")
        return Survey(findings)


@dataclass(frozen=True)
class SurveyKernels:
    """Find each kernel's sites, given the input shape that each node had on a real feed."""

    source: ModelFile
    shapes: dict[str, tuple[int, ...]]

    def run(self) -> Survey:
        from autotune.transforms.cases import case_of
        from autotune.transforms.kernels import KERNELS, declined, none_fits

        model = pipeline_of(self.source).build({}, {})[0]
        seen = {
            str(node.name): node for node in model.graph.all_nodes() if node.name in self.shapes
        }
        cases = {site: c for site, node in seen.items() if (c := case_of(node, self.shapes[site]))}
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
