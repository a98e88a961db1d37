"""The study database: the one record that status, resume and reports read."""

from __future__ import annotations

import re
import secrets
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState, create_trial
from pydantic import TypeAdapter

from autotune.errors import InputError, unknown_name
from autotune.model.facts import ModelFacts
from autotune.objective.objective import Objective
from autotune.space.recipe import Recipe
from autotune.spec import Spec, Value
from autotune.store import checksums
from autotune.store.address import DATABASE, OWN_NAME, POINTER, Address, database_at
from autotune.store.connection import Connection
from autotune.store.database import UNREADABLE, Damaged, NoStudy, cause
from autotune.store.location import Located, locate
from autotune.store.records import QUEUED, Result, Trial
from autotune.store.sqlite import SQLite

FORMAT = 1

T = TypeVar("T")
_RECIPE = TypeAdapter(Recipe)
_RESULT = TypeAdapter(Result)
# Every key that has been declared, so that a study can be read in full before it is changed.
_KEYS: dict[str, Key[Any]] = {}


@dataclass(frozen=True)
class Key(Generic[T]):
    """A study attribute and the type of its value."""

    name: str
    type: type[T]

    def __post_init__(self) -> None:
        _KEYS[self.name] = self

    @cached_property
    def adapter(self) -> TypeAdapter[T]:
        """Converts the value to and from JSON data."""
        return TypeAdapter(self.type)

    def entry(self, value: T | None) -> dict[str, Any]:
        """Give the attribute as Optuna stores it."""
        return {self.name: None if value is None else self.adapter.dump_python(value, mode="json")}


SPEC = Key("spec", Spec)
# The paths in the spec that the user wrote as absolute.
ABSOLUTE = Key("absolute_paths", list[str])
_MODEL = Key("model", ModelFacts)


class Store:
    """The newest Optuna study of one name. Older ones had another identity.

    `folder` is where the study is, which tells whether its files have moved.
    """

    def __init__(self, connection: Connection, name: str, folder: Path | None = None) -> None:
        self.connection = connection
        self.name = name
        self._folder = folder
        self._located: tuple[Spec, Located] | None = None
        self.refresh()

    @classmethod
    def create(cls, folder: Path, spec: Spec, attributes: Mapping[str, Any] | None = None) -> None:
        """Begin a folder's study, whole or not at all. `attributes` are entries of keys."""
        spec = spec.model_copy(update={"out": folder.resolve()})
        draft = folder / f"{DATABASE}.new"
        for stale in folder.glob(f"{draft.name}*"):
            stale.unlink()
        address = Address(SQLite(draft), OWN_NAME)
        if spec.storage:
            stem = re.sub(r"[^\w.]+", "_", folder.name)[:40]
            address = Address(database_at(spec.storage), f"{stem}_{secrets.token_hex(3)}")
        with connected(address, create=True) as connection:
            connection.retry(_begin, connection.storage, address.name, spec, attributes or {})
        if spec.storage:
            address.point(folder)
        else:
            draft.replace(folder / DATABASE)

    @classmethod
    @contextmanager
    def open(
        cls, folder: Path, url: str | None = None, *, read_only: bool = False
    ) -> Iterator[Store]:
        """Open a folder's study, at `url` if that is given."""
        address = Address.of(folder, url)
        with connected(address, read_only=read_only) as connection:
            try:
                store = cls(connection, address.name, folder)
                store._read_all()
            except UNREADABLE as error:
                problem = f"a record cannot be read ({cause(error)})"
                raise Damaged(connection.database.url.removeprefix("sqlite:///"), problem) from None
            yield store

    @classmethod
    def discard(cls, folder: Path, url: str | None) -> None:
        """Remove a study that has no trial."""
        if (folder / POINTER).exists():
            with suppress(InputError), cls.open(folder, url) as store:
                store.connection.retry(store.connection.storage.delete_study, store.study_id)
        for name in (DATABASE, f".{DATABASE}-lock", POINTER):
            (folder / name).unlink(missing_ok=True)

    @property
    def spec(self) -> Spec:
        """The study's settings."""
        return self.located.spec

    @property
    def located(self) -> Located:
        """Its settings, with the paths that hold from its folder."""
        stored = self.get(SPEC)
        assert stored is not None
        if self._folder is None:
            return Located(stored)
        if self._located is None or self._located[0] != stored:
            absolute, model = self.get(ABSOLUTE) or (), self.get(_MODEL)
            measured = model.file if model else None
            self._located = stored, locate(stored, self._folder, absolute, measured)
        return self._located[1]

    def refresh(self) -> None:
        """Move on to the newest study of this name."""
        storage = self.connection.storage
        known = self.connection.retry(studies, storage)
        if self.name not in known:
            raise NoStudy(
                f"{self.connection.database.url}: {unknown_name('study', self.name, known)}"
                if known
                else f"{self.connection.database.url} holds no study made by autotune."
            )
        newest = known[self.name]
        self.study_id = self.connection.retry(storage.get_study_id_from_name, newest)
        self._study = self.connection.retry(optuna.load_study, study_name=newest, storage=storage)
        self._ended: dict[int, Trial] = {}
        if (found := self._attributes()["format"]) > FORMAT:
            raise InputError(f"The study has format {found}. Upgrade autotune to open it.")

    def begin_again(self, attributes: Mapping[str, Any]) -> None:
        """Start an empty study with the same settings; the old one stays in the storage."""
        spec, kept = self.spec, {**ABSOLUTE.entry(self.get(ABSOLUTE)), **attributes}
        self.connection.retry(_begin, self.connection.storage, self.name, spec, kept)
        self.refresh()

    def get(self, key: Key[T]) -> T | None:
        """Read a study attribute."""
        data = self.stored(key)
        return None if data is None else key.adapter.validate_python(data)

    def stored(self, key: Key[Any]) -> Any:
        """Read a study attribute as JSON data, without the fields that later releases added."""
        return self._attributes().get(key.name)

    def put(self, key: Key[T], value: T | None) -> None:
        """Write a study attribute."""
        data = key.entry(value)[key.name]
        self.connection.retry(
            checksums.write, self.connection.storage, self.study_id, key.name, data
        )

    def trials(self) -> list[Trial]:
        """Return every trial, in order."""
        trials = []
        for frozen in self.connection.retry(self._study.get_trials, deepcopy=False):
            trial = self._ended.get(frozen.number) or parse_trial(frozen)
            if frozen.state.is_finished():
                self._ended[frozen.number] = trial
            trials.append(trial)
        return trials

    def claim(
        self,
        recipe: Recipe,
        origin: str,
        params: Mapping[str, Value],
        distributions: Mapping[str, BaseDistribution],
        owner: str = "",
        fingerprint: str = "",
    ) -> int:
        """Record a running trial with all its parameters at once, and return its number."""
        attributes = {"origin": origin, "owner": owner, "fingerprint": fingerprint}
        template = create_trial(
            state=TrialState.RUNNING,
            params=dict(params),
            distributions={name: distributions[name] for name in params},
            user_attrs=attributes | {"recipe": _RECIPE.dump_python(recipe, mode="json")},
            system_attrs={"fixed_params": dict(params)} if origin == QUEUED else {},
        )
        storage = self.connection.storage
        return self.connection.retry(
            lambda: storage.get_trial_number_from_id(
                storage.create_new_trial(self.study_id, template)
            )
        )

    def finish(self, number: int, result: Result, gains: Sequence[float] | None = None) -> None:
        """End a trial, unless another process has. Its state is written last, so it is whole."""

        def write() -> None:
            storage = self.connection.storage
            own = storage.get_trial_id_from_study_id_trial_number(self.study_id, number)
            if (claimed := storage.get_trial(own)).state.is_finished():
                return
            trial, data = optuna.Trial(self._study, own), _RESULT.dump_python(result, mode="json")
            trial.set_user_attr("result", data)
            checksum = checksums.of_trial(claimed.user_attrs | {"result": data}, gains)
            trial.set_user_attr(checksums.CHECKSUM, checksum)
            if result.reason:
                trial.set_user_attr("reason", result.reason)
            tell(trial, result, gains or ())

        self.connection.atomically(write)

    def add_layer_study(self, label: str, speedups: Mapping[str, float]) -> None:
        """Record how each choice did on one kind of layer, as a study beside this one."""

        def write() -> None:
            name, storage = f"{self._study.study_name}/{label}", self.connection.storage
            study = optuna.create_study(
                storage=storage, study_name=name, direction="maximize", load_if_exists=True
            )
            if not study.get_trials(deepcopy=False):
                choices: dict[str, BaseDistribution] = {
                    "choice": CategoricalDistribution([*speedups])
                }
                for choice, speedup in speedups.items():
                    params = {"choice": choice}
                    study.add_trial(
                        create_trial(value=speedup, params=params, distributions=choices)
                    )

        self.connection.retry(write)

    def _read_all(self) -> None:
        """Find damage now, before anything is shown or written."""
        attributes, storage = self._attributes(), self.connection.storage
        system = self.connection.retry(storage.get_study_system_attrs, self.study_id)
        checksums.check(attributes, system)
        for name, data in attributes.items():
            if name in _KEYS and data is not None:
                _KEYS[name].adapter.validate_python(data)
        for frozen in self.connection.retry(self._study.get_trials, deepcopy=False):
            checksums.check_trial(frozen)
        self.trials()

    def _attributes(self) -> dict[str, Any]:
        return self.connection.retry(self.connection.storage.get_study_user_attrs, self.study_id)


def tell(trial: optuna.Trial, result: Result, gains: Sequence[float]) -> None:
    """End an Optuna trial with its constraint. Only one that can be the best is `COMPLETE`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A trial that was killed while it ended has these already.
        trial.set_constraint("quality", result.excess)
        if result.pruned and gains:
            trial.report(gains[0], 0)
    if gains and not result.pruned:
        trial.study.tell(trial, gains)
    else:
        judged = result.status in ("measured", "rejected")
        trial.study.tell(trial, state=TrialState.PRUNED if judged else TrialState.FAIL)


@contextmanager
def connected(
    address: Address, *, create: bool = False, read_only: bool = False
) -> Iterator[Connection]:
    """Open the database of an address."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # It would warn of a failed query with all its text, just before the error that we report.
    optuna.logging.get_logger(RDBStorage.__module__).setLevel(optuna.logging.ERROR)
    with address.database.connect(RDBStorage, create=create, read_only=read_only) as storage:
        yield Connection(address.database, storage)


def studies(storage: RDBStorage) -> dict[str, str]:
    """Give the newest Optuna study of each name. One without settings was never whole."""
    ours = (each.study_name for each in storage.get_all_studies() if SPEC.name in each.user_attrs)
    return {name.partition("-")[0]: name for name in ours}


def _begin(storage: RDBStorage, name: str, spec: Spec, attributes: Mapping[str, Any]) -> None:
    names = (each.study_name for each in storage.get_all_studies() if "/" not in each.study_name)
    earlier = sum(each.partition("-")[0] == name for each in names)
    study = optuna.create_study(
        storage=storage,
        study_name=f"{name}-{earlier + 1}" if earlier else name,
        directions=["maximize"] * len(spec.objective),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        study.set_metric_names([f"times {Objective.named(n).better}" for n in spec.objective])
    study_id = storage.get_study_id_from_name(study.study_name)
    study.set_user_attr("format", FORMAT)
    for key, value in {**attributes, **SPEC.entry(spec)}.items():
        checksums.write(storage, study_id, key, value)


def parse_trial(frozen: FrozenTrial) -> Trial:
    """Read what `Store` keeps in an Optuna trial."""
    attributes: dict[str, Any] = frozen.user_attrs
    result = Result("running", fingerprint=attributes.get("fingerprint", ""))
    if frozen.state.is_finished():
        result = _RESULT.validate_python(attributes["result"])
    return Trial(
        number=frozen.number,
        recipe=_RECIPE.validate_python(attributes["recipe"]),
        origin=attributes["origin"],
        result=result,
        gains=tuple(frozen.values or ()),
        owner=attributes.get("owner", ""),
    )
