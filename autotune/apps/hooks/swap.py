"""Opening a champion wherever the program opens its original."""

from __future__ import annotations

import functools
import hashlib
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from .session_arguments import SessionArguments, watch_options

# The attribute of a session that holds the name of its champion.
CHAMPION = "_autotune_champion"
_CHUNK = 1 << 20
# Each has a `name`, a `bundle`, a `provider`, and the `files` that it stands for: each of those has
# a `size` if that is known, the names of its `weights`, and a `sha256` of them all.
_champions: list[dict[str, Any]] = []
_thread = threading.local()


def install(runtime: ModuleType, champions: list[dict[str, Any]]) -> None:
    """Swap these in from now on, before any that were given earlier."""
    _champions[:0] = champions
    _wrap(runtime)


def loading() -> bool:
    """Tell whether this thread is opening a champion, whose own session is not the program's."""
    return getattr(_thread, "loading", False)


@functools.cache
def _wrap(runtime: ModuleType) -> None:
    watch_options(runtime)
    session = runtime.InferenceSession
    own_init, own_set_providers = session.__init__, session.set_providers

    @functools.wraps(own_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if loading() or not _swapped(self, SessionArguments.of(*args, **kwargs), runtime):
            own_init(self, *args, **kwargs)

    @functools.wraps(own_set_providers)
    def set_providers(self: Any, providers: Any = None, *args: Any, **kwargs: Any) -> None:
        # It opens the original again, which is right only for another provider or other options.
        given = SessionArguments.of(None, None, providers, *args, **kwargs)
        wanted = given.settings(runtime.get_available_providers())
        same = wanted["provider"] == self.get_providers()[0] and not wanted["provider_options"]
        if not (CHAMPION in vars(self) and same):
            vars(self).pop(CHAMPION, None)
            own_set_providers(self, providers, *args, **kwargs)

    session.__init__, session.set_providers = init, set_providers


def _swapped(session: Any, arguments: SessionArguments, runtime: ModuleType) -> bool:
    if (model := arguments.model) is None or not (found := _find(model)):
        return False
    wanted = arguments.provider(runtime.get_available_providers())
    champion = next((each for each in found if each["provider"] == wanted), found[0])
    try:
        if arguments.override:
            raise RuntimeError(f"the program calls {arguments.override}")
        if arguments.writes_files:
            raise RuntimeError("the program has its session write a profile or an optimized model")
        if wanted != champion["provider"]:
            raise RuntimeError(f"it is for {champion['provider']}, and the program uses {wanted}")
        vars(session).update(vars(_load(Path(champion["bundle"]), arguments, wanted)))
    except Exception as error:  # noqa: BLE001 - whatever it is, the program goes on as it did
        print(f"autotune: the champion of {champion['name']} is not used: {error}", file=sys.stderr)
        return False
    # Libraries look for a model's other files beside this path.
    session._model_path = str(model) if isinstance(model, Path) else None
    session._model_bytes = None if isinstance(model, Path) else model
    session._sess_options_initial = arguments.options
    setattr(session, CHAMPION, champion["name"])
    return True


def _load(bundle: Path, arguments: SessionArguments, provider: str) -> Any:
    script = bundle / "load.py"
    names: dict[str, Any] = {"__file__": str(script), "__name__": "load"}
    exec(compile(script.read_bytes(), script, "exec"), names)
    # The program knows which threads and which device this session may use.
    if arguments.threads:
        names["PLAN"]["options"]["intra_op_num_threads"] = arguments.threads
    if arguments.options:
        names["PLAN"]["options"]["log_severity_level"] = arguments.options.log_severity_level
    names["PLAN"]["provider_options"] |= arguments.settings([provider])["provider_options"]
    _thread.loading = True
    try:
        return names["load"]()
    finally:
        _thread.loading = False


def _find(model: Path | bytes) -> list[dict[str, Any]]:
    """Find the champions of a model. Only a file of the right size is hashed."""
    own, champions = functools.cache(lambda: _hash(model)), []
    for champion in _champions:
        for file in champion["files"]:
            try:
                size = len(model) if isinstance(model, bytes) else model.stat().st_size
                if file["size"] not in (size, None):
                    continue
                if not file["weights"]:
                    found = own()
                elif isinstance(model, Path):
                    weights = [_hash(model.parent / name) for name in file["weights"]]
                    found = _hash("".join([own(), *weights]).encode())
                else:
                    continue
            except OSError:
                continue
            if found == file["sha256"]:
                champions.append(champion)
    return champions


def _hash(source: Path | bytes) -> str:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    digest = hashlib.sha256()
    with source.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()
