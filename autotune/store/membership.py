"""The processes that work on one study: who is alive, and which of them runs which trial.

One member publishes. It opens the search to the others, says until when, and closes it. All of
this is kept in system attributes of the Optuna study, on the database's own clock.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from autotune.errors import InputError
from autotune.measure import machine
from autotune.measure.timing_lock import between_timings
from autotune.space.recipe import Recipe
from autotune.store.database import FAILURES
from autotune.store.records import Result, Trial
from autotune.store.store import Store

_HEARTBEAT_SECONDS = 2.0
# A heartbeat is delayed by up to this many seconds while this process is timing.
_MAX_DELAY = 6.0
# A member counts as dead after this many seconds without a heartbeat.
_TIMEOUT = 20.0
_MEMBER = "member:"
_OPEN_UNTIL = "opening"
_COORDINATOR = "in_charge"


@dataclass(frozen=True)
class Member:
    """A process. `folder` is where it publishes, if it does; `building` is a recipe's key."""

    machine: str
    pid: int
    started: float
    folder: str = ""
    beat: float = 0.0
    building: str = ""

    def has_exited(self) -> bool:
        """Tell whether it ran on this machine and has ended, which needs no waiting."""
        if self.machine != machine.name():
            return False
        try:
            process = psutil.Process(self.pid)
            same = abs(process.create_time() - self.started) < 2
            return not same or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except psutil.Error:
            return False


class Membership:
    """This process's view of the others. It is a member itself within `joined`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._connection = store.connection
        self.name = secrets.token_hex(4)
        process = psutil.Process()
        self._own = Member(machine.name(), process.pid, process.create_time())

    @contextmanager
    def joined(self, folder: Path | None = None) -> Iterator[None]:
        """Send heartbeats, and leave no trial running at the end. With a `folder`, publish."""
        self._own = replace(self._own, folder=str(folder.resolve()) if folder else "")
        self.register()
        stop = threading.Event()
        heartbeats = threading.Thread(target=self._send_heartbeats, args=[stop], daemon=True)
        heartbeats.start()
        try:
            self.release_abandoned()
            yield
        except BaseException:
            self._connection.stop_waiting()
            raise
        finally:
            stop.set()
            heartbeats.join(_HEARTBEAT_SECONDS)
            with suppress(InputError):  # Others, or the next command, find out that it has gone.
                self.release("the command was interrupted")
                self._write(_MEMBER + self.name, None)
                if folder:
                    self.close()

    def register(self) -> None:
        """Register in the store's study, which may be a new one of the same name."""
        self._connection.atomically(self._register)

    def others(self) -> dict[str, Member]:
        """List the other members that are alive."""
        now = self._connection.now()
        # After an outage every heartbeat is old, until the members have reconnected.
        recovering = time.monotonic() - self._connection.last_failure < _TIMEOUT
        members = {
            key.removeprefix(_MEMBER): Member(**data)
            for key, data in self._read().items()
            if key.startswith(_MEMBER) and data and key != _MEMBER + self.name
        }
        return {
            name: member
            for name, member in members.items()
            if (recovering or now - member.beat < _TIMEOUT) and not member.has_exited()
        }

    def has_coordinator(self) -> bool:
        """Tell whether another process will publish the study."""
        return any(member.folder for member in self.others().values())

    def require_no_coordinator(self, folder: Path) -> None:
        """Refuse a second coordinator. The caller holds the lock of its folder."""
        for name, member in self.others().items():
            if (member.machine, member.folder) == (machine.name(), str(folder.resolve())):
                self._write(_MEMBER + name, None)  # It has released the lock, so it has ended.
            elif member.folder:
                raise InputError(
                    f"Another autotune command is running this study, in {member.folder} on "
                    f"{member.machine.split()[0]}. If it has died, try again in {_TIMEOUT:.0f} s."
                )

    def require_coordinator(self) -> None:
        """Stop a coordinator that another has replaced because its heartbeats had stopped."""
        if self._read().get(_COORDINATOR, self.name) != self.name:
            raise InputError("Another command took over this study while this one was stalled.")

    def open(self, seconds: float) -> None:
        """Let trials be claimed for this long."""
        self.require_coordinator()
        self._write(_OPEN_UNTIL, self._connection.now() + seconds)

    def close(self) -> None:
        """Let no further trial be claimed."""
        self.require_coordinator()
        self._connection.atomically(lambda: self._write(_OPEN_UNTIL, None))

    def seconds_open(self) -> float:
        """Say for how much longer trials can be claimed."""
        ends = self._read().get(_OPEN_UNTIL)
        return max(float(ends) - self._connection.now(), 0) if ends else 0

    def building(self, key: str) -> None:
        """Tell the others which recipe they need not build."""
        self._own = replace(self._own, building=key)
        self._connection.retry(self._heartbeat)

    def claim(
        self, recipe: Recipe, fingerprint: str, limit: int | None, record: Callable[[], int]
    ) -> int | None:
        """Have `record` write this member's trial, if it is new and the study has room."""

        def attempt() -> int | None:
            trials = [t for t in self._store.trials() if t.finished or t.running]
            own = next((t for t in trials if t.running and t.owner == self.name), None)
            others = [trial for trial in trials if trial is not own]
            repeated = any(_same(trial, recipe, fingerprint) for trial in others)
            if repeated or (limit and len(others) >= limit):
                if own:  # Optuna repeats a write that a restart cut off, without our lock.
                    self.release("another process claimed it while the database restarted")
                return None
            if own:
                return own.number  # The reply to an earlier attempt was lost.
            return record() if self.seconds_open() else None

        return self._connection.atomically(attempt)

    def release_abandoned(self) -> None:
        """End the running trials of members that have died, so that their recipes run again."""
        owners = {trial.owner for trial in self._store.trials() if trial.running} - {self.name}
        if dead := owners and owners - self.others().keys():
            self.release("its process was killed, or stopped sending heartbeats", owners=dead)

    def release(self, reason: str, *, everyone: bool = False, owners: Collection[str] = ()) -> None:
        """End as interrupted the running trials of this member, of `owners`, or of everyone."""
        for trial in self._store.trials():
            if trial.running and (everyone or trial.owner in (owners or [self.name])):
                self._store.finish(trial.number, Result("interrupted", reason))

    def _register(self) -> None:
        if self._own.folder:
            self.require_no_coordinator(Path(self._own.folder))
            self._write(_COORDINATOR, self.name)
        self._heartbeat()

    def _send_heartbeats(self, stop: threading.Event) -> None:
        while not stop.wait(_HEARTBEAT_SECONDS):
            with between_timings(_MAX_DELAY):
                try:
                    if not stop.is_set():
                        self._heartbeat()
                except FAILURES:
                    self._connection.last_failure = time.monotonic()
        self._connection.storage.remove_session()

    def _heartbeat(self) -> None:
        storage = self._connection.storage
        member = replace(self._own, beat=self._connection.database.now(storage))
        storage.set_study_system_attr(self._store.study_id, _MEMBER + self.name, asdict(member))

    def _read(self) -> dict[str, Any]:
        storage = self._connection.storage
        return self._connection.retry(storage.get_study_system_attrs, self._store.study_id)

    def _write(self, key: str, value: float | str | None) -> None:
        storage = self._connection.storage
        self._connection.retry(storage.set_study_system_attr, self._store.study_id, key, value)


def _same(trial: Trial, recipe: Recipe, fingerprint: str) -> bool:
    """A recipe that did not build has no fingerprint."""
    if fingerprint:
        return trial.result.fingerprint == fingerprint
    return not trial.result.fingerprint and trial.recipe.key == recipe.key
