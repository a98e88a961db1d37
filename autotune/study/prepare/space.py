"""The stages that find a study's space, and the values to start from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from autotune.evaluate.evaluator import TargetEvaluator
from autotune.kernels.cache import Host
from autotune.kernels.study_calibration import KernelCalibration, KernelCalibrator
from autotune.model.calibration import Calibration
from autotune.space.catalog import Catalog, read_catalog
from autotune.space.precision import QUANTIZE
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.store.records import Trial
from autotune.study.budget import costs_of
from autotune.study.prepare.model_cache import ModelCache
from autotune.study.prepare.native import is_native, tuned_native
from autotune.study.prepare.probes import probe
from autotune.study.prepare.quantization import QuantizationPlanner
from autotune.study.progress import Progress
from autotune.study.search.initial_recipes import exact_values, wants_size, wants_time
from autotune.study.state import EarlierRecipes, Probed

# How many recipes of earlier studies are tried first.
EARLIER_RECIPES_TRIED = 3
# Of the time for preparation, when kernels need the rest.
_RANKING_SHARE = 0.75


def load_ranges(evaluator: TargetEvaluator) -> None:
    """Take the activation ranges of `--load-calibration`, if that is given."""
    if file := evaluator.spec.load_calibration:
        builds = evaluator.builds
        builds.ranges.adopt(Calibration.read(file, builds.model.file.sha256))


def find_space(
    evaluator: TargetEvaluator, given: Recipe | None, progress: Progress, seconds: float
) -> Probed:
    """Find the knobs that act on the model, or take those of the recipe that the user gave."""
    load_ranges(evaluator)
    catalog = read_catalog(evaluator.builds.processes.target.name, evaluator.spec.space)
    if given:
        knobs = tuple(knob for knob in catalog.knobs if knob.name in given.knobs)
        return Probed(Space(knobs, given.knobs, {}, {}), {})
    progress.stage(
        "Finding the knobs that act on this model", evaluator.builds.processes.clock.left
    )
    probed = _probe(evaluator, catalog, seconds)
    progress.notice(*probed.space.notices)
    return probed


def starts_with_rewrites(evaluator: TargetEvaluator) -> bool:
    """Tell whether a study should secure the result of its exact rewrites before all else.

    It need not where `--trials` ends it long before its budget, and cannot where the user steers.
    """
    spec, conditions = evaluator.spec, evaluator.conditions
    steered = spec.set or spec.approve or spec.max_changes or spec.warm_start or spec.limit
    plain = len(spec.objective) == 1 and needs_kernel_times(evaluator) and not conditions.offloads
    short = spec.trials and spec.trials * costs_of(evaluator).trial < spec.budget / 2
    return plain and not (steered or conditions.baseline.unfit) and (spec.quick or not short)


def find_first_space(evaluator: TargetEvaluator, progress: Progress) -> Probed:
    """Find only the knobs of the first recipe, which is much quicker."""
    processes, spec = evaluator.builds.processes, evaluator.spec
    progress.stage("Finding the rewrites that fit this model", processes.clock.left)
    catalog = read_catalog(processes.target.name, spec.space)
    first = [k for k in catalog.knobs if k.name in spec.allow or (k.first and not k.lossy)]
    actions = {knob.action.name for knob in first}
    knobs = tuple(knob for knob in catalog.knobs if knob.action.name in actions)
    return replace(_probe(evaluator, replace(catalog, knobs=knobs), math.inf), complete=False)


def _probe(evaluator: TargetEvaluator, catalog: Catalog, seconds: float) -> Probed:
    random, amplification = evaluator.conditions.random_outputs, evaluator.conditions.amplification
    return probe(evaluator.builds, evaluator.spec, catalog, random, amplification, seconds)


def plan_quantization(
    evaluator: TargetEvaluator, probed: Probed, seconds: float, progress: Progress
) -> Probed:
    """Rank the layers by their sensitivity, in a share of some seconds."""
    aims, clock = evaluator.spec.aims, evaluator.builds.processes.clock
    if wants_size(aims) or evaluator.conditions.measures("latency"):
        progress.stage("Measuring each layer's sensitivity to quantization", clock.left)
    with clock.within(seconds * (_RANKING_SHARE if wants_time(aims) else 1)):
        space = QuantizationPlanner(evaluator, probed.space).run()
    for note in space.precision_notes:
        progress.say(note)
    return replace(probed, space=space)


def needs_kernel_times(evaluator: TargetEvaluator) -> bool:
    """Tell whether a study has any use for kernel calibration."""
    spec = evaluator.spec
    return wants_time(spec.aims) and spec.searches and evaluator.conditions.measures("latency")


def calibrate_kernels(
    evaluator: TargetEvaluator, probed: Probed, trials: Sequence[Trial], progress: Progress
) -> KernelCalibration:
    """Time the kernels on this model's layers, as far as the cache lacks them."""
    space, left = probed.space, evaluator.builds.processes.clock.left
    if is_native(space):
        progress.stage("Tuning the native kernel of each layer", left)
        found = tuned_native(evaluator, space)
    else:
        progress.stage("Timing the kernels of each layer", left)
        found = _standard_kernels(evaluator, probed, trials)
    progress.notice(*found.notices)
    progress.say(f"{found.cached} timings were cached, {found.measured} are new")
    return found


def _standard_kernels(
    evaluator: TargetEvaluator, probed: Probed, trials: Sequence[Trial]
) -> KernelCalibration:
    space = probed.space
    # The exact rewrites decide which layers there are, unless they have turned out wrong.
    right = next((bool(trial.gains) for trial in trials if trial.finished), True)
    exact = space.recipe(exact_values(space) if right else {}, {})
    transforms = {name: own for name, own in exact.transforms.items() if name != QUANTIZE}
    base = Recipe(transforms=transforms, session=exact.session)
    return KernelCalibrator(evaluator, space, probed.shares, base).run()


def with_kernel_times(probed: Probed, kernels: KernelCalibration) -> Probed:
    """Give the space its schedules. A kernel's knobs count only where it has not lost."""
    space = probed.space
    own = {k.name: kernels.shares[k.kernel] for k in space.knobs if k.kernel in kernels.shares}
    shares = space.shares | own if space.shares else {}
    return replace(probed, space=replace(space, shares=shares, schedules=kernels.schedules))


def earlier_champions(evaluator: TargetEvaluator) -> ModelCache[EarlierRecipes]:
    """Give the cache's entry for the champions of this model on this machine."""
    processes, model = evaluator.builds.processes, evaluator.builds.model
    key = [model.file.sha256, str(Host.here(processes.target, processes.runtime))]
    return ModelCache(EarlierRecipes, "Inheritance", [*key, evaluator.spec.aims])


def remember_champion(evaluator: TargetEvaluator, champion: Recipe) -> None:
    """Leave a champion's knobs in the cache, for the next study of this model to try first."""
    entry = earlier_champions(evaluator)
    others = [k for k in (entry.read() or EarlierRecipes()).knobs if k != champion.knobs]
    entry.write(EarlierRecipes([champion.knobs, *others][:EARLIER_RECIPES_TRIED]))
