"""`autotune worker`: running trials for a study that another command coordinates."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from autotune.builder.processes import Processes, open_processes
from autotune.errors import InputError, Unavailable
from autotune.evaluate.protocol import Evaluator
from autotune.evaluate.setup import make_evaluator
from autotune.kernels.study_calibration import KernelCalibration
from autotune.measure.clock import Clock
from autotune.objective.objective import objectives_of
from autotune.spec import Spec
from autotune.store.address import Address, database_at
from autotune.store.connection import Connection
from autotune.store.database import NoStudy, WrongPassword
from autotune.store.membership import Membership
from autotune.store.store import Store, connected, studies
from autotune.study.context import Study
from autotune.study.prepare.baseline import baseline_notices, read_inputs
from autotune.study.prepare.space import load_ranges
from autotune.study.progress import Progress
from autotune.study.search.loop import Search, proposer_for
from autotune.study.state import (
    IDENTITY,
    KERNEL_CALIBRATION,
    PROBED,
    REPORT,
    SEARCHED,
    WORKER_REQUIREMENTS,
    Identity,
    first_recipes,
    require_study_plugins,
)
from autotune.study.study_file import relocated
from autotune.targets.target import Target

_POLL = 0.5


class WorkerResult(BaseModel):
    """What one worker did."""

    version: Literal[1] = 1
    study: str
    trials: int


def work(
    place: Path | str, name: str | None, changes: Mapping[str, Any], wait: float, progress: Progress
) -> WorkerResult:
    """Join the study in a folder, or at a URL, and run trials until its search ends.

    `changes` say where this machine has the files. The study has `wait` seconds to turn up.
    """
    give_up = time.monotonic() + wait
    with _found(place, name, give_up) as store:
        membership = Membership(store)
        progress.say(f"Joining the study {store.name}")
        _await_search(store, membership, give_up)
        if store.get(PROBED) is None:
            raise _no_coordinator(store)
        require_study_plugins(store)
        progress.note(*store.located.notices(changes))
        spec = relocated(store.spec, changes)
        if spec.approve or not spec.searches:
            raise InputError(
                "A study that builds one recipe, or asks for approval, takes no workers."
            )
        clock = Clock(membership.seconds_open())
        with open_processes(Target.of(spec), clock) as processes, membership.joined():
            study = _study(store, spec, processes, progress)
            coordinated = membership.seconds_open() or membership.has_coordinator()
            if store.get(REPORT) is None and not coordinated:
                raise _no_coordinator(store)
            seed = random.SystemRandom().randrange(2**30)
            search = Search(
                study, proposer_for(study, seed, *first_recipes(store)), store, membership
            )
            search.help()
            return WorkerResult(study=store.name, trials=search.own_trials)


def _study(store: Store, spec: Spec, processes: Processes, progress: Progress) -> Study[Evaluator]:
    """Measure the baseline here, and take the rest from the coordinator."""
    progress.by_offload = spec.objective[0] == "offload"
    progress.stage("Running the reference and the baseline", processes.clock.left)
    with processes.host_worker() as host:
        builds, identity = read_inputs(processes, spec, store.get(IDENTITY))
        _require_same(store, processes, identity)
        evaluator = make_evaluator(builds, spec, host, searches=True)
    conditions, required = evaluator.conditions, store.get(WORKER_REQUIREMENTS)
    progress.note(*builds.feeds.notices, *baseline_notices(spec, conditions, processes))
    if required and required.baseline_runs != conditions.baseline.runs:
        here = conditions.baseline.fault or "it runs"
        raise InputError(f"Here the baseline is not as in {store.name}: {here}.")
    load_ranges(evaluator)
    probed, kernels = store.get(PROBED), store.get(KERNEL_CALIBRATION) or KernelCalibration()
    assert probed is not None
    known = spec, objectives_of(spec), probed.space, kernels
    return Study(*known, conditions, evaluator, processes.clock, progress)


@contextmanager
def _found(place: Path | str, name: str | None, give_up: float) -> Iterator[Store]:
    """A scheduler may start the workers before the command that creates their study."""
    while True:
        with ExitStack() as stack:
            try:
                if isinstance(place, Path):
                    store = stack.enter_context(Store.open(place))
                else:
                    connection = stack.enter_context(connected(Address(database_at(place), "")))
                    store = Store(
                        connection, name or _only_study(connection, time.monotonic() > give_up)
                    )
            except (NoStudy, Unavailable) as error:
                if time.monotonic() > give_up + _POLL or isinstance(error, WrongPassword):
                    raise
            else:
                yield store
                return
        time.sleep(_POLL)


def _only_study(connection: Connection, last_try: bool) -> str:
    names = list(connection.retry(lambda: studies(connection.storage)))
    memberships = {name: Membership(Store(connection, name)) for name in names}
    running = [
        name
        for name, membership in memberships.items()
        if membership.has_coordinator() or membership.seconds_open()
    ]
    if len(running) == 1 or (last_try and len(names) == 1):
        return (running or names)[0]
    if running:
        raise InputError(f"Several studies are running. Give --study: {', '.join(running)}.")
    raise NoStudy(
        f"No study is running in {connection.database.url}. Start one with `autotune tune`."
    )


def _await_search(store: Store, membership: Membership, give_up: float) -> None:
    """Wait while the coordinator prepares, and for a while if there is none."""
    while not membership.seconds_open():
        if store.get(SEARCHED) if membership.has_coordinator() else time.monotonic() > give_up:
            return
        time.sleep(_POLL)
        try:
            store.refresh()
        except NoStudy:
            raise InputError(
                f"The `tune` that began {store.name} has failed. See its message."
            ) from None


def _require_same(store: Store, processes: Processes, own: Identity) -> None:
    """Refuse what would mix measurements that do not compare."""
    theirs, requirements = store.get(IDENTITY), store.get(WORKER_REQUIREMENTS)
    assert theirs is not None
    tools = [
        f"{name} is {own.toolchain.get(name, 'absent')}, not {theirs.toolchain.get(name)}"
        for name in own.toolchain | theirs.toolchain
        if own.toolchain.get(name) != theirs.toolchain.get(name)
    ]
    said = {
        "model": "its model is another file",
        "feeds": "its feeds have other contents",
        "toolchain": ", ".join(tools),
        "processor": f"its hardware is {own.processor}, not {theirs.processor}",
        "evaluator": "its evaluator is another file",
        "libraries": "its custom operators are in another library",
    }
    differences = [said[part] for part in own.changed(theirs)]
    # With --threads fixed, cores that neither side uses make no difference.
    used = store.spec.threads or float("inf")
    if requirements and min(requirements.cores, used) != min(processes.runtime.cores, used):
        differences.append(f"it has {processes.runtime.cores} cores, not {requirements.cores}")
    if differences:
        raise InputError(f"This worker does not match {store.name}: {'; '.join(differences)}.")


def _no_coordinator(store: Store) -> InputError:
    return InputError(f"No command is running {store.name}. Start `autotune resume` first.")
