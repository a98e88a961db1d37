"""optuna-dashboard on loopback, over a study that it can read but not change."""

from __future__ import annotations

import csv
import io
import json
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path
from socketserver import TCPServer, ThreadingMixIn
from typing import Any, BinaryIO
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import optuna
import psutil
from optuna.study._frozen import FrozenStudy
from optuna.trial import FrozenTrial, TrialState

from autotune.apps.plan import is_program
from autotune.choice.plan import is_choice
from autotune.commands.trials import escape_formula
from autotune.errors import InputError
from autotune.report.history import history
from autotune.store.address import Address, holds_study
from autotune.store.database import disposing
from autotune.store.store import Store, parse_trial
from autotune.targets.placement import percent

HOST = "127.0.0.1"
DEFAULT_PORT = 8080
# A page elsewhere can point a name of its own at loopback; its requests then carry that name.
_OWN_NAMES = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_NUMBER = re.compile(r"-[\d.]+(e[-+]?\d+)?")
_LOWEST_PRIORITY = 19


def serve(folder: Path, port: int | None, ready: Callable[[str], None]) -> None:
    """Serve until interrupted. `ready` gets the address once it answers."""
    folder = folder.expanduser()
    _lower_priority()
    # Several studies share a database, which the first page lists.
    if whole := is_program(folder) or is_choice(folder):
        places = sorted(folder.iterdir())
        if (first := next(filter(holds_study, places), None)) is None:
            raise InputError(f"No study in {folder} has begun yet.")
        folder = first
    with Store.open(folder, read_only=True) as store:
        page = "" if whole else f"/studies/{store.study_id}"
    try:
        import optuna_dashboard  # type: ignore[import-untyped,unused-ignore]
    except ImportError:
        raise InputError(
            'The dashboard is not installed. Get it with: pip install "onnx-autotune[dashboard]"'
        ) from None
    # Its importance plot warns of every knob that few trials had.
    warnings.filterwarnings("ignore", message="Some regimes for parameter")
    with Address.of(folder).database.connect(_Readable, read_only=True) as storage:
        with disposing(storage):
            app = optuna_dashboard.wsgi(storage, artifact_store=_Recipes(storage))
        with _listening(port) as server:
            server.set_app(_Guard(app, storage))
            ready(f"http://{HOST}:{server.server_port}/dashboard{page}")
            server.serve_forever()


class _Readable(optuna.storages.RDBStorage):
    """The database as a person reads it: short attributes, and each recipe as an artifact."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._known: dict[int, list[FrozenTrial]] = {}

    def get_all_studies(self) -> list[FrozenStudy]:
        studies = super().get_all_studies()
        for study in studies:
            study.user_attrs = _study_facts(study.user_attrs)
        return studies

    def get_trial(self, trial_id: int) -> FrozenTrial:
        trial = super().get_trial(trial_id)
        if "recipe" in trial.user_attrs:
            trial.user_attrs = _trial_facts(trial)
            artifact = {
                "artifact_id": str(trial_id),
                "filename": f"recipe-{trial.number}.json",
                "mimetype": "application/json",
                "encoding": None,
            }
            trial.system_attrs[f"artifacts:{trial_id}"] = json.dumps(artifact)
        return trial

    def get_trial_system_attrs(self, trial_id: int) -> dict[str, Any]:
        return self.get_trial(trial_id).system_attrs

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        """Read a finished trial only once, since the page asks again every few seconds."""
        known = self._known.setdefault(study_id, [])
        known[:] = [t if t.state.is_finished() else self.get_trial(t._trial_id) for t in known]
        with suppress(KeyError):
            while True:
                trial_id = self.get_trial_id_from_study_id_trial_number(study_id, len(known))
                known.append(self.get_trial(trial_id))
        return [trial for trial in known if states is None or trial.state in states]


def _study_facts(attributes: dict[str, Any]) -> dict[str, str]:
    spec, report = attributes.get("spec") or {}, attributes.get("report")
    facts = {
        "model": Path(spec.get("model", "")).name,
        "target": spec.get("ep"),
        "values": "gains over the baseline in the search, which are not the result",
        "last result": report and f"{report['verdict']}: {report['summary']}",
    }
    return {name: text for name, text in facts.items() if text}


def _trial_facts(frozen: FrozenTrial) -> dict[str, str | float]:
    trial = parse_trial(frozen)
    (row,) = history([trial], ())
    facts = {
        "status": row.status,
        "reason": row.reason,
        "changes": str(trial.recipe),
        "error": None if row.error is None else float(f"{row.error:.3g}"),
        "offload": None if row.offload is None else percent(row.offload),
        "origin": row.origin,
    }
    return {name: fact for name, fact in facts.items() if fact is not None and fact != ""}


class _Recipes:
    """An artifact store with no files: an artifact's id is that of its trial."""

    def __init__(self, storage: _Readable) -> None:
        self._storage = storage

    def open_reader(self, artifact_id: str) -> BinaryIO:
        """Give a trial's recipe, as `autotune build` takes it."""
        recipe = self._storage.get_trial_user_attrs(int(artifact_id))["recipe"]
        return io.BytesIO(json.dumps(recipe, indent=2).encode())

    def write(self, artifact_id: str, content_body: BinaryIO) -> None:
        raise PermissionError

    def remove(self, artifact_id: str) -> None:
        raise PermissionError


class _Guard:
    """Lets through only reading, by this machine's own pages, one request at a time."""

    def __init__(self, app: WSGIApplication, storage: _Readable) -> None:
        self._app, self._storage, self._lock = app, storage, threading.Lock()

    def __call__(self, request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if not _OWN_NAMES.fullmatch(request.get("HTTP_HOST", "")):
            return _refuse(start, f"Open the dashboard at {HOST} or localhost.")
        if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            return _refuse(start, "autotune's dashboard is read-only.")
        exports = request["PATH_INFO"].startswith("/csv/")
        # The first would let any site read a recipe; an export's length is about to change.
        dropped = ["access-control-allow-origin", *["content-length"] * exports]

        def start_private(status: str, headers: list[tuple[str, str]], *rest: Any) -> Any:
            return start(status, [h for h in headers if h[0].lower() not in dropped], *rest)

        # Hold no connection while idle, so that a study that ends can fold its journal away.
        with self._lock, disposing(self._storage):
            body = self._app(request, start_private)
        return [_inert_csv(b"".join(body))] if exports else body


def _refuse(start: StartResponse, reason: str) -> list[bytes]:
    start("403 Forbidden", [("Content-Type", "application/json")])
    return [json.dumps({"reason": reason}).encode()]


def _inert_csv(data: bytes) -> bytes:
    rows, safe = csv.reader(io.StringIO(data.decode(), newline="")), io.StringIO()
    csv.writer(safe).writerows(
        [c if _NUMBER.fullmatch(c) else escape_formula(c) for c in r] for r in rows
    )
    return safe.getvalue().encode()


class _Server(ThreadingMixIn, WSGIServer):
    """Threaded, since a browser opens connections that it leaves idle."""

    daemon_threads = True
    # On Windows this option would let two servers share a port.
    allow_reuse_address = os.name != "nt"

    def server_bind(self) -> None:
        # HTTPServer would look up the host's name, which can take seconds.
        TCPServer.server_bind(self)
        self.server_name, self.server_port = HOST, self.server_address[1]
        self.setup_environ()


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def _listening(port: int | None) -> _Server:
    try:
        return _Server((HOST, DEFAULT_PORT if port is None else port), _Quiet)
    except OSError as error:
        if port is not None:
            raise InputError(
                f"Cannot listen on port {port}: {error.strerror}. "
                "Choose another --port, or leave it out to get a free one."
            ) from None
        return _Server((HOST, 0), _Quiet)


def _lower_priority() -> None:
    """Leave the processor to a study that is timing."""
    with suppress(psutil.Error):
        if sys.platform == "win32":
            psutil.Process().nice(psutil.IDLE_PRIORITY_CLASS)
        else:
            psutil.Process().nice(_LOWEST_PRIORITY)
