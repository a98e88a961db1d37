"""Where a study stands, read from its database without disturbing it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from autotune.errors import InputError
from autotune.measure import machine
from autotune.measure.host import processor
from autotune.model.facts import ModelFile, file_hash
from autotune.model.gather import load_feeds
from autotune.objective.task import Task
from autotune.plugins.versions import installed_versions
from autotune.report.schema import Report
from autotune.spec import Value
from autotune.store.membership import Membership
from autotune.store.ranking import best_trial
from autotune.store.store import Store
from autotune.study.gates import ORDER, Gate, passed
from autotune.study.state import ACTIVITY, FINALISTS, IDENTITY, MODEL, REPORT, dropped, stage_of


class Leader(BaseModel):
    """The best trial, with the search's own figure, which is not a result.

    Once it is a finalist, its `knobs` lack those that gained nothing or failed a check.
    """

    trial: int
    search_gain: float
    knobs: dict[str, Value]


class Status(BaseModel):
    """`report` is the last one published; `finished` means that nothing came after it.

    `gate` is the first that is open, and `changed` names what no longer is as the study found it.
    `missing` are files that cannot be compared, as after a move. `notices` say which files a
    study uses that was moved or copied.
    """

    version: Literal[1] = 1
    state: Literal["running", "finished", "interrupted"]
    stage: str | None
    seconds_left: float | None
    workers: int
    model: Path
    trials: dict[str, int]
    leader: Leader | None
    gate: Gate | None
    changed: tuple[str, ...]
    missing: tuple[Path, ...]
    report: Report | None
    notices: tuple[str, ...] = ()


def status(folder: Path | str) -> Status:
    """Describe the study in a folder, whether or not it is running."""
    folder = Path(folder).expanduser()
    with Store.open(folder, read_only=True) as store:
        trials, report, activity = store.trials(), store.get(REPORT), store.get(ACTIVITY)
        out, notices = dropped(store), store.located.notices()
        tested = {each.trial: each.recipe.knobs for each in store.get(FINALISTS) or ()}
        model, stage = store.spec.model, stage_of(store)
        members, now = Membership(store).others().values(), store.connection.now()
        running = activity if any(member.folder for member in members) else None
        # Hashing files would disturb the timing of a study that runs.
        paths = model, store.spec.inputs, store.spec.dataset
        missing = tuple(path for path in paths if path and not path.exists())
        changed = () if running or missing else _changed(store)
        done = {} if changed else passed(store, None if running else folder)
    best = best_trial(trial for trial in trials if trial.number not in out)
    knobs = tested.get(best.number, best.recipe.knobs) if best else {}
    return Status(
        state="running" if running else "finished" if stage == "done" else "interrupted",
        stage=running.stage if running else None,
        seconds_left=round(max(0, running.ends - now), 1) if running else None,
        workers=sum(not member.folder for member in members),
        model=model,
        trials=Counter(trial.result.status for trial in trials),
        leader=best and Leader(trial=best.number, search_gain=best.gain, knobs=knobs),
        gate=next((gate for gate in ORDER if gate not in done), None),
        changed=changed,
        missing=missing,
        report=report,
        notices=tuple(notices),
    )


def _changed(store: Store) -> tuple[str, ...]:
    """Compare the identity with today's, as far as that needs no worker."""
    spec, identity, model = store.spec, store.get(IDENTITY), store.get(MODEL)
    if identity is None or model is None:
        return ()
    local = {*machine.tools(), *([] if spec.runner else identity.toolchain)}
    checks: dict[str, Callable[[], bool]] = {
        "model": lambda: ModelFile.read(spec.model, model.file.weights).sha256 == identity.model,
        "feeds": lambda: load_feeds(spec, model).sha256 == identity.feeds,
        "toolchain": lambda: (
            installed_versions(identity.toolchain).items() <= identity.toolchain.items()
            and all(
                _version(n) in (None, identity.toolchain.get(n)) for n in local - {machine.PACKAGE}
            )
        ),
        "processor": lambda: bool(spec.runner) or identity.processor.startswith(processor()),
        "libraries": lambda: tuple(map(file_hash, spec.custom_ops)) == identity.libraries,
        "evaluator": lambda: (
            (file_hash(t.file) if (t := Task.of(spec)) else "") == identity.evaluator
        ),
    }
    return tuple(name for name, holds in checks.items() if not _holds(holds))


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except (OSError, InputError):
        return False


def _version(package: str) -> str | None:
    """The runtime may be installed under another name, such as onnxruntime-gpu."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
