"""The stages that find a study's space, and the values to start from."""

from __future__ import annotations

from dataclasses import replace

from autotune.evaluate.evaluator import TargetEvaluator
from autotune.kernels.cache import Host
from autotune.kernels.study_calibration import KernelCalibration, KernelCalibrator
from autotune.model.calibration import Calibration
from autotune.space.catalog import read_catalog
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.study.prepare.model_cache import ModelCache
from autotune.study.prepare.probes import probe
from autotune.study.prepare.quantization import QuantizationPlanner
from autotune.study.progress import Progress
from autotune.study.search.initial_recipes import wants_size, wants_time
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


def find_space(evaluator: TargetEvaluator, given: Recipe | None, progress: Progress) -> Probed:
    """Find the knobs that act on the model, or take those of the recipe that the user gave."""
    spec, builds, conditions = evaluator.spec, evaluator.builds, evaluator.conditions
    load_ranges(evaluator)
    catalog = read_catalog(builds.processes.target.name, spec.space)
    if given:
        knobs = tuple(knob for knob in catalog.knobs if knob.name in given.knobs)
        return Probed(Space(knobs, given.knobs, {}, {}), {})
    progress.stage("Finding the knobs that act on this model", builds.processes.clock.left)
    probed = probe(builds, spec, catalog, conditions.random_outputs, conditions.amplification)
    progress.notice(*probed.space.notices)
    return probed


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
    evaluator: TargetEvaluator, probed: Probed, progress: Progress
) -> KernelCalibration:
    """Time the kernels on this model's layers, as far as the cache lacks them."""
    processes = evaluator.builds.processes
    progress.stage("Calibrating kernels", processes.clock.left)
    host = Host.here(processes.target, processes.runtime)
    found = KernelCalibrator(processes, probed.space, probed.shares, host).run()
    progress.notice(*found.notices)
    progress.say(f"{found.cached} timings were cached, {found.measured} are new")
    return found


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
