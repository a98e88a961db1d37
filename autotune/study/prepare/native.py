"""Native kernels in a study: whether they apply, and tuning them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autotune.builder.cache import BuildCache
from autotune.builder.child.native_jobs import compile_kernels, native_layers
from autotune.builder.processes import Processes
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.kernels.cache import Cache, Host
from autotune.kernels.native_tuning import tune_native
from autotune.kernels.schema import MIN_SIZE, MIN_TASKS, NATIVE_THREADS
from autotune.kernels.study_calibration import KernelCalibration
from autotune.model.facts import ModelFacts
from autotune.model.feeds import Feed
from autotune.native.compiler import compiler_version, sources_digest
from autotune.native.machine import Machine
from autotune.native.schedule import STEP_ROWS
from autotune.native.settings import NATIVE, NativeSettings
from autotune.space.arguments import Arguments, to_stored
from autotune.space.evidence import Finding
from autotune.space.precision import QUANTIZE
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.study.prepare.model_cache import ModelCache
from autotune.study.search.initial_recipes import exact_values


def native_arguments(builds: BuildCache) -> dict[str, Any]:
    """Describe the target's machine for the transform, or give nothing if it has no kernels."""
    processes, runtime = builds.processes, builds.processes.runtime
    if (machine := Machine.best(runtime.system, runtime.features)) is None:
        return {}
    host = Host.here(processes.target, runtime)
    thresholds = Cache().read().profile(NATIVE_THREADS, host).active
    return {
        "system": machine.system,
        "instructions": machine.instructions,
        "threads": host.threads,
        "minimum_elements": thresholds[MIN_SIZE],
        "minimum_tasks": thresholds[MIN_TASKS],
        "decodes": decodes(builds.model, builds.feeds.typical),
    }


def decodes(model: ModelFacts, feed: Feed) -> bool:
    """Guess whether a feed is a step of a generator: a few tokens in, and a cache out."""
    tokens = [array.size for name, array in feed.arrays.items() if name in model.index_limits]
    return bool(tokens) and max(tokens) <= STEP_ROWS and len(model.outputs) > 1


def survey_native(builds: BuildCache, transforms: Arguments) -> Finding:
    """Find the layers that would get a kernel after some transforms."""
    if "system" not in transforms[NATIVE]:
        return Finding(False, "it needs a processor with AVX2 or NEON")
    found = builds.processes.run(native_layers, builds.model.file, transforms)
    if count := len(found.layers):  # Or every trial would find out that the compiler fails.
        builds.processes.run(compile_kernels, NativeSettings(**transforms[NATIVE]).machine)
    return Finding(count > 0, found.declined or f"{count} site{'s' * (count > 1)}")


def foreign_library(processes: Processes, recipe: Recipe) -> Iterator[str]:
    """Say if a recipe's library is for another machine than the target's."""
    if NATIVE in recipe.transforms:
        machine, runtime = NativeSettings(**recipe.transforms[NATIVE]).machine, processes.runtime
        if machine.system != runtime.system or not set(machine.isa.features) <= set(
            runtime.features
        ):
            yield (
                f"The recipe's native kernels are for {machine}, and cannot run here. Tune for "
                "this machine with --allow native."
            )


def is_native(space: Space) -> bool:
    """Tell whether a study's trials start from native kernels."""
    return bool(space.settled(exact_values(space)).get(NATIVE))


def tuned_native(evaluator: TargetEvaluator, space: Space) -> KernelCalibration:
    """Tune the native layers after the exact rewrites, unless the cache has the result."""
    builds, exact = evaluator.builds, space.recipe(exact_values(space), {})
    transforms = {name: own for name, own in exact.transforms.items() if name != QUANTIZE}
    base = Recipe(transforms=transforms | {NATIVE: space.arguments[NATIVE]}, session=exact.session)
    what = [builds.model.file.sha256, builds.feeds.sha256, to_stored(base.transforms)]
    limits = repr([evaluator.conditions.limits, evaluator.checker.rules, space.excluded])
    knobs = [(k.name, space.pinned.get(k.name)) for k in space.knobs if k.transform == NATIVE]
    tools = [builds.processes.toolchain, builds.processes.hardware, compiler_version()]
    key = [what, limits, knobs, tools, sources_digest()]
    earlier = ModelCache(KernelCalibration, "native", key)
    if (found := earlier.read()) is not None:
        return replace(found, cached=found.measured, measured=0)
    found = tune_native(evaluator, space, base)
    if found.complete and not found.notices:
        earlier.write(found)
    return found
