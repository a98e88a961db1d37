"""Making a champion again from nothing but its bundle's files."""

from __future__ import annotations

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from autotune.builder.cache import CHAMPION, BuildCache, Candidate
from autotune.builder.child.build_jobs import Built, build_recipe
from autotune.builder.client import Builder
from autotune.builder.processes import start_builder
from autotune.bundle.contents import LOCK, RECIPE, SESSION, SOURCE, Lock, read, read_recipe
from autotune.bundle.write import ReplayFailed
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.measure.child import HUGE_PAGES, ChildError
from autotune.model.calibration import CALIBRATION
from autotune.model.facts import ModelFile
from autotune.targets.plan import Plan
from autotune.targets.readback import plain_error


def fresh_builder(builds: BuildCache) -> closing[Builder]:
    """Start a builder process that has no stage cached, in a folder of its own."""
    processes = builds.processes
    folder = Path(tempfile.mkdtemp(dir=processes.scratch))
    return start_builder(folder, processes.target, processes.clock)


def rebuild(builds: BuildCache, bundle: Path, fresh: Builder | None = None) -> Candidate:
    """Apply the recipe in a `fresh` builder. One that is started early has done its imports."""
    lock, recipe = read(Lock, bundle / LOCK), read_recipe(bundle / RECIPE)
    processes, model, source = builds.processes, builds.model, bundle / SOURCE / lock.model.name
    if source.is_file():
        model = replace(model, file=ModelFile.read(source, lock.model.weights))
    built = Built(model.file)
    if recipe.changes_graph:
        folder = Path(tempfile.mkdtemp(dir=processes.scratch))
        ranges = bundle / CALIBRATION if recipe.calibration else None
        with closing(fresh) if fresh else fresh_builder(builds) as builder:
            built = builder.run(
                processes.clock.timeout, build_recipe, model, recipe, folder / CHAMPION, ranges
            )
    # A provider's library is loaded only from where the user says, never where a bundle does.
    plan = replace(read(Plan, bundle / SESSION), provider_library=processes.target.library)
    return Candidate(recipe, built, plan)


def as_shipped(rebuilt: Candidate, bundle: Path) -> Candidate:
    """Put the bundle's own champion.onnx in the place of the rebuilt model.

    Its native library stays the rebuilt one: no code from a bundle is loaded.
    """
    lock, library = read(Lock, bundle / LOCK), rebuilt.file.library
    file = replace(ModelFile.read(bundle / CHAMPION, lock.champion.weights), library=library)
    if lock.champion.sha256 != lock.built:
        return replace(rebuilt, compiled=file)
    return replace(rebuilt, built=replace(rebuilt.built, file=file))


def same_bytes(rebuilt: Candidate, lock: Lock) -> bool:
    """Tell whether a rebuilt model and its library are those that a lock names."""
    libraries = [each.sha256 for each in [rebuilt.file.library] if each]
    return (rebuilt.file.sha256, libraries) == (lock.built, [*lock.native.values()])


def replay_staged(evaluator: TargetEvaluator, staged: Path, fresh: Builder | None) -> None:
    """Require that the recipe gives the same bytes, and that the champion loads and is right."""
    lock = read(Lock, staged / LOCK)
    try:
        rebuilt = rebuild(evaluator.builds, staged, fresh)
        champion = as_shipped(rebuilt, staged)
        if not same_bytes(rebuilt, lock) or champion.file.sha256 != lock.champion.sha256:
            raise ReplayFailed("the recipe built other bytes than the champion's")
        if champion.fingerprint == evaluator.conditions.fingerprint:
            return  # The baseline itself, which this command has run.
        with evaluator.builds.processes.worker(allocator=HUGE_PAGES) as worker:
            worker.open(champion.file, champion.plan.data())
            errors = evaluator.checker.search(champion, worker)
    except ChildError as error:
        raise ReplayFailed(plain_error(str(error))) from None
    if breach := evaluator.conditions.limits.violation(errors):
        raise ReplayFailed(f"loaded from the bundle, the champion is wrong: {breach}")
