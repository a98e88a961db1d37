"""Writing the bundle: staged beside its place, replayed there, then renamed into it."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from autotune.builder.cache import CHAMPION, Candidate
from autotune.bundle.contents import (
    BUNDLE,
    HANDOFF,
    LOCK,
    LOCKED,
    NATIVE_FOLDER,
    PAGE,
    RECIPE,
    REPORT,
    SESSION,
    SOURCE,
    Evaluator,
    Files,
    Lock,
    json_bytes,
    read,
    recipe_bytes,
)
from autotune.bundle.loader import loader_source
from autotune.bundle.manifest import Problem, check_manifest, write_manifest
from autotune.bundle.serving import SERVING, serving_files
from autotune.errors import AutotuneError, InputError
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.evaluate.records import FinalCheck
from autotune.evaluate.workload import Workload
from autotune.model.calibration import CALIBRATION
from autotune.model.facts import ModelFile, file_hash
from autotune.model.samples import choose_samples, write_samples
from autotune.native.compiler import (
    COMPILER,
    MODEL_SOURCE,
    build_commands,
    copy_sources,
    native_tools,
)
from autotune.native.settings import NATIVE, NativeSettings
from autotune.objective.task import Task
from autotune.report.html.page import render_page
from autotune.report.schema import Report
from autotune.space.from_plugins import replay_plugins
from autotune.spec import Spec

_STAGED = ".autotune-staged"
_REPLACED = ".autotune-replaced"
_LIBRARIES = "libraries"
_FAILED = "bundle.failed"


class ReplayFailed(AutotuneError):
    """A bundle's own files do not give its champion."""


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then replaces the study's bundle.

    After `ReplayFailed` the earlier bundle stays, and the evidence so far is kept beside it.
    """
    staged = folder / _STAGED
    staged.mkdir(parents=True)
    try:
        yield staged
        write_manifest(staged)
        if problems := check_manifest(staged):
            raise ReplayFailed(f"{problems[0]} just after it was written")
        # Asked at the last moment, since someone may work in it while the new one is replayed.
        if alterations(folder):
            retire(folder)
        (folder / HANDOFF).unlink(missing_ok=True)
        if (folder / BUNDLE).exists():
            (folder / BUNDLE).rename(folder / _REPLACED)
        staged.rename(folder / BUNDLE)
    except ReplayFailed as error:
        kept = folder / _FAILED
        kept = staged.rename(_numbered(kept) if kept.exists() else kept)
        raise ReplayFailed(
            f"The replay failed, so nothing was published: {error}. "
            f"The evidence so far is in {kept}."
        ) from None
    finally:
        recover(folder)


def write_reports(staged: Path, report: Report) -> None:
    """Write the report as data and as a page."""
    (staged / REPORT).write_bytes(json_bytes(report.model_dump(mode="json")))
    (staged / PAGE).write_bytes(render_page(report).encode())


def write_champion(
    staged: Path, champion: Candidate, check: FinalCheck | None, evaluator: TargetEvaluator
) -> None:
    """Write the champion, and all that it takes to load it and to make it again."""
    spec, builds, conditions = evaluator.spec, evaluator.builds, evaluator.conditions
    original, feeds = builds.model.file, builds.feeds
    _copy(champion.file, staged / CHAMPION)
    if "model" not in spec.leave_out:
        _copy(original, staged / SOURCE / original.path.name)
    libraries = {
        f"{_LIBRARIES}/{each.path.name}": each for each in builds.processes.target.libraries
    }
    for name, library in libraries.items():
        _copy(library, staged / name)
    native = _write_native(staged, champion)
    compiler = native_tools() if native else {}
    workload = Workload.of(feeds.weights, check.seconds if check else ())
    samples = workload.reweighted(choose_samples(feeds, workload.representatives()))
    write_samples(staged, feeds, samples, with_data="inputs" not in spec.leave_out)
    if champion.built.ranges:
        shutil.copyfile(champion.built.ranges, staged / CALIBRATION)
    lock = Lock(
        model=Files(name=original.path.name, weights=original.weights, sha256=original.sha256),
        champion=Files(name=CHAMPION, weights=champion.file.weights, sha256=champion.file.sha256),
        built=champion.built.file.sha256,
        feeds=feeds.sha256,
        made_up_feeds=feeds.made_up,
        evaluator=evaluator_of(spec),
        libraries={name: library.sha256 for name, library in libraries.items()},
        native=native,
        provider_library=spec.ep_library.name if spec.ep_library else "",
        settings=spec.model_dump(mode="json", include=LOCKED),
        toolchain=conditions.toolchain | replay_plugins(spec, champion.recipe) | compiler,
        processor=conditions.processor,
    )
    (staged / LOCK).write_bytes(json_bytes(lock.model_dump(mode="json")))
    session = champion.plan.data() | {"libraries": [*libraries, *native]}
    (staged / SESSION).write_bytes(json_bytes(session))
    (staged / RECIPE).write_bytes(recipe_bytes(champion.recipe))
    (staged / "load.py").write_bytes(loader_source(native=bool(native)).encode())
    for name, text in serving_files(champion.plan, [*libraries, *native]).items():
        (staged / SERVING).mkdir(exist_ok=True)
        (staged / SERVING / name).write_bytes(text.encode())


def _write_native(staged: Path, champion: Candidate) -> dict[str, str]:
    """Write the champion's own library with its source, and give its hash by its name."""
    if (library := champion.file.library) is None:
        return {}
    name, source = f"{NATIVE_FOLDER}/{library.path.name}", staged / NATIVE_FOLDER / SOURCE
    _copy(library, staged / name)
    source.mkdir()
    copy_sources(source)
    shutil.copyfile(library.path.with_suffix(".c"), source / MODEL_SOURCE)
    machine = NativeSettings(**champion.recipe.transforms[NATIVE]).machine
    commands = build_commands(machine, f"autotune{library.path.suffix}")
    lines = (f"python -m {COMPILER} cc {' '.join(command)}\n" for command in commands)
    (source / "build.txt").write_bytes("".join(lines).encode())
    return {name: library.sha256}


def alterations(folder: Path) -> list[Problem]:
    """List what someone has changed in a folder's bundle, if it has one."""
    return check_manifest(folder / BUNDLE) if (folder / BUNDLE).exists() else []


def retire(folder: Path) -> Path | None:
    """Move a bundle aside with its handoff, since someone may have shipped or changed it."""
    if not (folder / BUNDLE).exists():
        return None
    retired = (folder / BUNDLE).rename(_numbered(folder / BUNDLE))
    with suppress(InputError):
        handoff = read(dict[str, Any], folder / HANDOFF) | {"bundle": retired.name}
        (folder / HANDOFF).with_suffix(f"{retired.suffix}.json").write_bytes(json_bytes(handoff))
    (folder / HANDOFF).unlink(missing_ok=True)
    return retired


def recover(folder: Path) -> None:
    """Clear up after a publication, and put the earlier bundle back if it was cut short."""
    if (folder / _REPLACED).exists() and not (folder / BUNDLE).exists():
        (folder / _REPLACED).rename(folder / BUNDLE)
    for leftover in (_STAGED, _REPLACED):
        shutil.rmtree(folder / leftover, ignore_errors=True)


def _numbered(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _copy(model: ModelFile, path: Path) -> None:
    copies = {model.path: path} | {model.path.parent / n: path.parent / n for n in model.weights}
    for source, destination in copies.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)


def evaluator_of(spec: Spec) -> Evaluator | None:
    """Describe the user's evaluator, if there is one."""
    if (task := Task.of(spec)) is None:
        return None
    settings = spec.model_dump(include={"max_drop", "lower_is_better"})
    name = f"{task.file.name}:{task.function}"
    return Evaluator(name=name, sha256=file_hash(task.file), settings=settings)
