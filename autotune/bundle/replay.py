"""`autotune replay`: a bundle's files, its rebuild, and its quality and speed on this machine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from autotune.builder.cache import BuildCache
from autotune.builder.child.model_jobs import read_facts
from autotune.builder.processes import open_processes
from autotune.bundle.compare import Validation, compare
from autotune.bundle.contents import BUNDLE, LOCK, REPORT, SOURCE, Lock, read
from autotune.bundle.manifest import MANIFEST, Problem, check_manifest
from autotune.bundle.rebuild import as_shipped, rebuild, same_bytes
from autotune.bundle.write import evaluator_of
from autotune.errors import InputError, quoted
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.evaluate.records import Conditions
from autotune.evaluate.setup import make_evaluator
from autotune.measure.child import ChildError
from autotune.model.gather import load_feeds
from autotune.model.samples import INPUTS_MANIFEST
from autotune.native.compiler import compiler_version, native_tools
from autotune.objective.objective import Objective
from autotune.objective.task import Task
from autotune.plugins.versions import installed_versions, require_plugins
from autotune.report.schema import Gain, Report
from autotune.spec import Spec, as_given
from autotune.targets.readback import plain_error
from autotune.targets.target import Target


class Replay(BaseModel):
    """What a replay found. `recorded` is the bundle's gain, and `validation` today's."""

    version: Literal[1] = 1
    passed: bool
    summary: str
    problems: tuple[Problem, ...] = ()
    same_bytes: bool | None = None
    differences: tuple[str, ...] = ()
    recorded: Gain | None = None
    validation: Validation | None = None
    notices: tuple[str, ...] = ()


def find_bundle(path: Path) -> Path:
    """Accept a bundle, or the study's folder that holds it."""
    is_own = (path / MANIFEST).is_file() or (path / BUNDLE).is_dir()
    if not is_own and (inner := sorted(path.glob(f"*/{BUNDLE}/{MANIFEST}"))):
        raise InputError(
            f"{path} is a folder of studies. Name one bundle, such as {inner[0].parent}."
        )
    for bundle in (path, path / BUNDLE):
        if any((bundle / name).is_file() for name in (MANIFEST, LOCK, REPORT)):
            return bundle.absolute()
    raise InputError(f"{path} is not a bundle: it has no {MANIFEST}.")


def bundle_settings(bundle: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """Give the settings that a bundle was made under, with its feeds, beneath those given."""
    if not (bundle / LOCK).is_file():
        raise InputError(f"{bundle} holds no champion, since its study found none.")
    lock = read(Lock, bundle / LOCK)
    if lock.libraries and not given.get("custom_ops"):
        flags = quoted([w for name in lock.libraries for w in ("--custom-ops", str(bundle / name))])
        raise InputError(
            "The model has custom operators, and code from a bundle runs only when you name it. "
            f"If you trust it, give {flags}."
        )
    if lock.provider_library and not given.keys() & {"ep", "ep_library"}:
        raise InputError(
            f"The study's provider came from {lock.provider_library}. Give that with --ep-library."
        )
    settings = dict(lock.settings)
    if "ep" in given and str(given["ep"]).lower() != settings["ep"]:
        settings |= {"ep_option": {}, "ep_document": {}}
    if not (lock.made_up_feeds or given.keys() & {"inputs", "dataset"}):
        settings["inputs"] = bundle
    if not lock.made_up_feeds:
        settings["shape"] = {}
        settings["batch_size"] = settings["batch_size"] if "dataset" in given else None
    if lock.evaluator and "evaluator" in given:
        settings |= lock.evaluator.settings
    return settings | dict(given)


def replay_bundle(path: Path, settings: Mapping[str, Any], *, validate_only: bool) -> Replay:
    """Check a bundle. Nothing in it is run or trusted before its hashes hold."""
    bundle = find_bundle(path.expanduser())
    if problems := check_manifest(bundle):
        summary = f"The bundle is not as it was published: {'; '.join(map(str, problems))}."
        return Replay(passed=False, summary=summary, problems=tuple(problems))
    if validate_only:
        return Replay(passed=True, summary="Every file matches the manifest.")
    given = as_given(settings)
    locked, lock = bundle_settings(bundle, given), read(Lock, bundle / LOCK)
    require_plugins(lock.toolchain, "This bundle")
    if lock.native:
        compiler_version()
    source = bundle / SOURCE / lock.model.name
    if not source.is_file() and lock.champion.sha256 == lock.model.sha256:
        source = bundle / lock.champion.name
    if "model" not in given and not source.is_file():
        raise InputError(f"The bundle was written without {lock.model.name}. Give it with --model.")
    spec = Spec.parse({"model": source} | locked)
    with open_processes(Target.of(spec)) as processes:
        model = processes.run(read_facts, spec.model)
        if model.file.sha256 != lock.model.sha256:
            raise InputError(
                f"{spec.model} is not the model of this bundle. To apply its recipe to another "
                "model, use `autotune build`."
            )
        builds = BuildCache(processes, model, load_feeds(spec, model))
        with processes.host_worker() as host:
            evaluator = make_evaluator(builds, spec, host, searches=False)
        found = _replay(evaluator, bundle, lock, read(Report, bundle / REPORT))
    found.notices += (*_other_evidence(spec, lock, builds), *evaluator.conditions.notices)
    return found


def _other_evidence(spec: Spec, lock: Lock, builds: BuildCache) -> Iterator[str]:
    """Say where quality was judged on something else than in the study."""
    own = spec.inputs and (spec.inputs / INPUTS_MANIFEST).is_file()
    if not own and builds.feeds.sha256 != lock.feeds:
        yield "These are other feeds than the study's."
    task = Task.of(spec)
    if lock.evaluator and task is None:
        yield f"The task's score was not checked: give --evaluator {lock.evaluator.name}."
    elif lock.evaluator and task and evaluator_of(spec) != lock.evaluator:
        yield f"This is another evaluator than the study's {lock.evaluator.name}."


def _replay(evaluator: TargetEvaluator, bundle: Path, lock: Lock, report: Report) -> Replay:
    differences = _differences(evaluator.conditions, lock)
    try:
        rebuilt = rebuild(evaluator.builds, bundle)
    except ChildError as error:
        summary = f"The recipe no longer builds: {plain_error(str(error))}."
        return Replay(passed=False, summary=summary, differences=differences)
    same, champion = same_bytes(rebuilt, lock), as_shipped(rebuilt, bundle)
    if lock.native and rebuilt.file.sha256 != lock.built:
        champion = rebuilt  # The rebuilt library has no kernels for other bytes.
    if evaluator.conditions.measures("latency"):
        champion = replace(champion, plan=replace(champion.plan, environment={}))
    validation = compare(
        evaluator, champion, Objective.named(report.objective.name, report.criterion)
    )
    passed, summary = _outcome(report, validation)
    notices = []
    if not same and not differences:
        passed, summary = False, "The recipe built other bytes, with the same tools and processor."
    elif not same:
        # The shipped file is what was judged; a recipe that is now wrong must not hide behind it.
        reason = evaluator.check(rebuilt).reason
        notices.append("With other tools or another processor, the recipe built other bytes.")
        if reason:
            passed, summary = False, f"Rebuilt here, the champion is wrong: {reason}."
    return Replay(
        passed=passed,
        summary=summary,
        same_bytes=same,
        differences=differences,
        recorded=report.objective,
        validation=validation,
        notices=tuple(notices),
    )


def _outcome(report: Report, validation: Validation) -> tuple[bool, str]:
    today = validation.summary.replace("candidate", "champion", 1)
    if validation.verdict == "wrong":
        return False, today
    if report.verdict != "improved" or validation.verdict == "improved":
        return True, today
    return validation.verdict == "tie", f"The recorded gain was not found here. {today}"


def _differences(conditions: Conditions, lock: Lock) -> tuple[str, ...]:
    then = lock.toolchain | {"processor": lock.processor}
    now = conditions.toolchain | installed_versions(then) | {"processor": conditions.processor}
    now |= native_tools() if lock.native else {}
    changed = (name for name in then | now if then.get(name) != now.get(name))
    return tuple(f"{n}: {then.get(n, 'none')} then, {now.get(n, 'none')} now" for n in changed)
