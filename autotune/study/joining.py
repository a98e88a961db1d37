"""`autotune worker`: running trials for a study that another command is in charge of."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from autotune.errors import InputError, Stalled
from autotune.kernels.seeding import Seeds
from autotune.model.calibration import Calibration
from autotune.store.address import Address, database_at
from autotune.store.crew import Crew
from autotune.store.database import NoStudy
from autotune.store.link import Link
from autotune.store.store import Store, connected, studies
from autotune.study.budget import Budget
from autotune.study.narrator import Narrator
from autotune.study.preparation import Preparation
from autotune.study.progress import Progress
from autotune.study.search import Search
from autotune.study.state import FOOTING, IDENTITY, PROBED, REPORT, SEARCHED, SEEDS, Identity
from autotune.study.study_file import relocated
from autotune.targets.target import Target
from autotune.trial.lab import Lab, temporary_lab

_POLL = 0.5


class Shift(BaseModel):
    """What one worker did."""

    version: Literal[1] = 1
    study: str
    trials: int


def work(
    place: Path | str, name: str | None, changes: Mapping[str, Any], wait: float, progress: Progress
) -> Shift:
    """Join the study in a folder, or at a URL, and run trials until its search ends.

    `changes` say where this machine has the files. The study has `wait` seconds to turn up.
    """
    give_up = time.monotonic() + wait
    with _found(place, name, give_up) as store:
        crew = Crew(store)
        progress.say(f"Joining {store.name}")
        _await_search(store, crew, give_up)
        if store.get(PROBED) is None:
            raise _nobody_leads(store)
        progress.note(*store.located.notices(changes))
        spec = relocated(store.spec, changes)
        if spec.approve or not spec.searches:
            raise InputError(
                "A study that builds one recipe, or asks for approval, takes no workers."
            )
        with temporary_lab(Target.of(spec)) as lab, crew.joined():
            budget = Budget(crew.seconds_open(), time.monotonic())
            narrator = Narrator(progress, store, budget, in_charge=None)
            admit = partial(_require_same, store, lab)
            prepared = Preparation(lab.scratch, spec, store, lab, narrator, admit)
            footing, baseline = store.get(FOOTING), prepared.bench.baseline
            if footing and footing.baseline_runs != baseline.runs:
                here = baseline.fault or "it runs"
                raise InputError(f"Here the baseline is not as in {store.name}: {here}.")
            if spec.load_calibration:
                lab.ranges.adopt(Calibration.read(spec.load_calibration, prepared.identity.model))
            if store.get(REPORT) is None and not (crew.seconds_open() or crew.has_publisher()):
                raise _nobody_leads(store)
            probed = store.get(PROBED)
            assert probed is not None
            study = prepared.context(probed, store.get(SEEDS) or Seeds(), budget, crew)
            search = Search(study, seed=random.SystemRandom().randrange(2**30))
            search.help()
            return Shift(study=store.name, trials=search.own_trials)


@contextmanager
def _found(place: Path | str, name: str | None, give_up: float) -> Iterator[Store]:
    """A scheduler may start the workers before the command that creates their study."""
    while True:
        with ExitStack() as stack:
            try:
                if isinstance(place, Path):
                    store = stack.enter_context(Store.open(place))
                else:
                    link = stack.enter_context(connected(Address(database_at(place), "")))
                    store = Store(link, name or _only_study(link, time.monotonic() > give_up))
            except (NoStudy, Stalled) as error:
                if time.monotonic() > give_up + _POLL or "password" in str(error):
                    raise
            else:
                yield store
                return
        time.sleep(_POLL)


def _only_study(link: Link, last_try: bool) -> str:
    names = list(link.persist(lambda: studies(link.storage)))
    crews = {name: Crew(Store(link, name)) for name in names}
    running = [name for name, crew in crews.items() if crew.has_publisher() or crew.seconds_open()]
    if len(running) == 1 or (last_try and len(names) == 1):
        return (running or names)[0]
    if running:
        raise InputError(f"Several studies are running. Give --study: {', '.join(running)}.")
    raise NoStudy(f"No study is running in {link.database.url}. Start one with `autotune tune`.")


def _await_search(store: Store, crew: Crew, give_up: float) -> None:
    """Wait while the command in charge prepares, and for a while if there is none."""
    while not crew.seconds_open():
        if store.get(SEARCHED) if crew.has_publisher() else time.monotonic() > give_up:
            return
        time.sleep(_POLL)
        try:
            store.refresh()
        except NoStudy:
            raise InputError(
                f"The `tune` that began {store.name} has failed. See its message."
            ) from None


def _require_same(store: Store, lab: Lab, own: Identity) -> None:
    """Refuse what would mix measurements that do not compare."""
    theirs, footing = store.get(IDENTITY), store.get(FOOTING)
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
    if footing and min(footing.cores, used) != min(lab.runtime.cores, used):
        differences.append(f"it has {lab.runtime.cores} cores, not {footing.cores}")
    if differences:
        raise InputError(f"This worker does not match {store.name}: {'; '.join(differences)}.")


def _nobody_leads(store: Store) -> InputError:
    return InputError(f"No command is in charge of {store.name}. Start `autotune resume` first.")
