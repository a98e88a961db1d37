"""What `tune` stores for several targets: which get a study, and with which settings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from autotune.bundle.contents import json_bytes, read
from autotune.disk import write_whole
from autotune.errors import InputError, unknown_name
from autotune.space.catalog import read_catalog
from autotune.spec import Spec
from autotune.study.folder import TARGETS_PLAN
from autotune.targets.listing import list_targets
from autotune.targets.profile import AUTO, library_target, profiles, target_name

DATABASE = "studies.db"
# These compare a provider with itself.
_OF_ONE_TARGET = ("offload", "compile")


class Plan(BaseModel):
    """`targets` has the settings that differ for each. The first one's session is the baseline.

    `skipped` says why a target has no study, and `budget` is that of the whole command.
    """

    version: Literal[1] = 1
    targets: dict[str, dict[str, Any]]
    skipped: dict[str, str]
    budget: float

    @classmethod
    def of(cls, spec: Spec) -> Plan:
        """Share a spec's options and knobs out among the targets that have them."""
        if own := [name for name in spec.objective if name in _OF_ONE_TARGET]:
            raise InputError(f"The objective {own[0]} cannot compare targets. Give one --ep.")
        if spec.storage:
            raise InputError("--storage is for the study of one target. Give one --ep.")
        names, skipped = _names(spec)
        options = _owners("option", spec.ep_option, {n: profiles()[n].options for n in names})
        known = {name: [k.name for k in read_catalog(name, spec.space).knobs] for name in names}
        # The runtime's optimizers have knobs only once a model has been probed.
        knobs = _owners("knob", [*spec.set, *spec.allow], known, ("optimizer.",))
        library = library_target(spec.ep_library) if spec.ep_library else ""
        targets = {
            name: {
                "ep": name,
                "ep_library": str(spec.ep_library) if name == library else None,
                "ep_option": {k: v for k, v in spec.ep_option.items() if options(k, name)},
                "set": {k: v for k, v in spec.set.items() if knobs(k, name)},
                "allow": [k for k in spec.allow if knobs(k, name)],
                "require_offload": spec.require_offload and name != "cpu",
            }
            for name in names
        }
        return cls(targets=targets, skipped=skipped, budget=spec.budget)

    @classmethod
    def read(cls, folder: Path) -> Plan:
        """Read the plan in a folder."""
        return read(cls, folder / TARGETS_PLAN)

    def write(self, folder: Path) -> None:
        """Store it."""
        write_whole(folder / TARGETS_PLAN, json_bytes(self.model_dump(mode="json")))

    @property
    def baseline(self) -> str:
        """The target whose plain session all are held against."""
        return next(iter(self.targets))

    @property
    def tuned(self) -> list[str]:
        """The targets that get a study, the baseline's first."""
        return [name for name in self.targets if name not in self.skipped]

    def spec(self, common: Spec, folder: Path, name: str, changes: Mapping[str, Any] = {}) -> Spec:
        """Make the spec of one target's study. All share a database, and so a dashboard."""
        where = {"out": folder / name, "storage": f"sqlite:///{folder / DATABASE}"}
        return Spec.parse(common.model_dump() | self.targets[name] | where | dict(changes))


def is_choice(folder: Path | str) -> bool:
    """Tell whether `tune` wrote a folder for several targets."""
    return (Path(folder).expanduser() / TARGETS_PLAN).is_file()


def _names(spec: Spec) -> tuple[list[str], dict[str, str]]:
    """List the targets, and say why others that are installed are left out."""
    words = spec.ep.split(",")
    names = [spec.session.target] if spec.session and spec.session.target else []
    names += [target_name(word) for word in words if word != AUTO]
    found = {status.name: status for status in list_targets(spec.runner).targets}
    library = [library_target(spec.ep_library)] if spec.ep_library else []
    for status in (found[name] for name in names if name in found and name not in library):
        if not status.installed:
            why = status.problem or f"to get it, {status.install}"
            raise InputError(f"The target {status.name} cannot be used: {why.removesuffix('.')}.")
    skipped = {n: f"it runs on {s.emulator} here" for n, s in found.items() if s.emulator}
    if AUTO in words:
        names += ["cpu", *(name for name, status in found.items() if status.installed)]
        skipped |= {n: s.problem.removesuffix(".") for n, s in found.items() if s.problem}
    if names[0] in skipped and names[0] not in library:
        raise InputError(
            f"{names[0]} cannot be the baseline: {skipped[names[0]]}. Name another target first."
        )
    wanted = [n for n in skipped if n not in library and (AUTO in words or n in names)]
    return [*dict.fromkeys([*names, *library])], {name: skipped[name] for name in wanted}


def _owners(
    kind: str,
    given: Collection[str],
    known: Mapping[str, Collection[str]],
    families: tuple[str, ...] = (),
) -> Callable[[str, str], bool]:
    """Refuse a name that no target has, and give the test of whether a target has one."""

    def has(name: str, target: str) -> bool:
        return name in known[target] or name.startswith(families)

    for name in given:
        if not any(has(name, target) for target in known):
            every = (each for own in known.values() for each in own)
            raise unknown_name(f"{kind} of {' or '.join(known)}", name, every)
    return has
