"""From what the user gave, a model or a study file with overrides, to a spec."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.configs.session_file import read_session
from autotune.documents import read_toml
from autotune.errors import InputError
from autotune.hub.fetch import fetch
from autotune.hub.source import exports, from_samples
from autotune.model.calibration import CALIBRATION
from autotune.model.facts import ModelFile
from autotune.objective.rules import replaces_limit
from autotune.spec import Spec, absolute_paths, anchored, as_given
from autotune.study.folder import require_unused
from autotune.targets.profile import is_several, library_target, target_name

_TABLES = ("set", "shape", "ep_option", "measure", "mask", "state", "limit")
_FEED_SOURCES = ("inputs", "dataset")


def make_spec(
    source: Path | str,
    settings: Mapping[str, Any],
    say: Callable[[str], None] = lambda _: None,
    *,
    new_study: bool = False,
) -> Spec:
    """Combine a model or study file with settings, which win over the file's, and a config's.

    Paths in a file are relative to the file, and the others to the working folder. For a
    `new_study`, a folder that is in use is refused before an export, which takes minutes.
    """
    path, folder = Path(source).expanduser(), Path.cwd()
    given, own = _samples_anchored(as_given(settings), folder), {}
    if path.suffix.lower() == ".toml":
        written, folder = _keys_unified(read_toml(path), path), path.absolute().parent
        own = _samples_anchored(anchored(written, folder), folder)
        try:
            _combined(own, {})
        except InputError as error:
            raise InputError(f"In {path}: {error}") from None
        if given.keys() & {*_FEED_SOURCES, "samples"}:
            own = {k: v for k, v in own.items() if k not in (*_FEED_SOURCES, "samples")}
        source = written["model"]
    address, local = _address(source), Path(anchored({"model": source}, folder)["model"])
    if exports(address, local) or "samples" in own | given:
        spec = _combined(own | {"model": local}, given, exporting=True)
        if new_study and spec.out:
            require_unused(spec.out)
        return spec.model_copy(update=from_samples(spec, address, say))
    return _combined(own | {"model": find_model(source, folder)}, given)


def _samples_anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`samples` is a path if there is such a file or folder, and otherwise a data set's name."""
    if isinstance(samples := settings.get("samples"), str | Path):
        path = anchored({"inputs": samples}, folder)["inputs"]
        return settings | {"samples": path if os.path.lexists(path) else str(samples)}
    return settings


def given_as_absolute(source: Path | str, settings: Mapping[str, Any]) -> list[str]:
    """List the absolute paths among the arguments of `make_spec`. A copied study keeps those."""
    path = Path(source).expanduser()
    own = _keys_unified(read_toml(path), path) if path.suffix.lower() == ".toml" else None
    given = {name: value for name, value in settings.items() if value is not None}
    return absolute_paths((own or {"model": source}) | given)


def find_model(source: Path | str, folder: Path) -> Path:
    """Give a model's whole path, fetching it first if it is on the hub."""
    if (address := _address(source)).startswith("hf:/"):
        return fetch(address)
    return Path(anchored({"model": source}, folder)["model"])


def _address(source: Path | str) -> str:
    """Give back the second slash of hf://, which a Path drops."""
    return re.sub("^hf:/+", "hf://", Path(source).as_posix())


def relocated(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    """Replace a stored study's settings with those that are not None, and require its files."""
    given = as_given(changes)
    if "model" in given:
        given["model"] = find_model(changes["model"], Path.cwd())
    if given.keys() & set(_FEED_SOURCES):
        given = dict.fromkeys(_FEED_SOURCES) | given
    spec = Spec.parse(spec.model_dump() | given)
    files = [("model", spec.model), ("inputs", spec.inputs), ("dataset", spec.dataset)]
    for flag, path in (*files, *(("custom-ops", each) for each in spec.custom_ops)):
        if path and not path.exists():
            raise InputError(f"{path} is missing. If it is elsewhere, give it with --{flag}.")
    return spec


def build_spec(model: Path | str, recipe: Path | str, settings: Mapping[str, Any]) -> Spec:
    """Make the spec of a build. A recipe that lies in a bundle brings that bundle's settings."""
    from autotune.bundle.contents import LOCK, RECIPE, Lock, read
    from autotune.bundle.manifest import check_manifest
    from autotune.bundle.replay import bundle_settings, find_bundle

    path = Path(recipe).expanduser().absolute()
    path = find_bundle(path) / RECIPE if path.is_dir() else path
    given = {name: value for name, value in settings.items() if value is not None}
    if path.name == RECIPE and (path.parent / LOCK).is_file():
        if problems := check_manifest(path.parent):
            raise InputError(
                f"In the bundle {path.parent}, {'; '.join(map(str, problems))}. To build from a "
                f"changed {RECIPE}, copy it out of the bundle."
            )
        lock = read(Lock, path.parent / LOCK)
        # Such a study's limit may be loose, because the evaluator was what decided.
        if lock.evaluator and not given.keys() & {"evaluator", "quality"}:
            raise InputError(
                f"The bundle was judged by {lock.evaluator.name}. Give that to --evaluator, or "
                "give --quality to build without it."
            )
        given, original = bundle_settings(path.parent, given), lock.model
        with suppress(OSError):
            same = ModelFile.read(Path(model), original.weights).sha256 == original.sha256
            if same and (path.parent / CALIBRATION).is_file():
                given.setdefault("load_calibration", path.parent / CALIBRATION)
    return make_spec(model, given | {"recipe": path})


def _combined(*layers: Mapping[str, Any], exporting: bool = False) -> Spec:
    """Let each layer win over those before it; in a table, key by key."""
    merged = {key: value for layer in layers for key, value in layer.items()}
    if isinstance(merged.get("session"), str):
        own = read_session(Path(merged["session"]))
        merged, layers = own | merged | {"session": own["session"]}, (own, *layers)
    if "config" in merged:
        from autotune.configs.exchange import read_config

        if not isinstance(merged["config"], str):
            raise InputError("'config' takes the path of a JSON file.")
        config = merged["config"] = read_config(Path(merged["config"]), exporting=exporting)
        own = dict(config.settings)
        if "ep" in own and target_name(_named_target(merged, own["ep"])) != own["ep"]:
            own |= {"ep_option": {}, "ep_document": {}}  # They are for the config's provider.
        merged, layers = own | merged, (own, *layers)
    if merged.get("evaluator"):
        merged.setdefault("evaluator_folder", Path.cwd())
    spec = Spec.parse(merged)
    if spec.ep_library and not is_several(spec.ep) and not ("ep" in merged and _known(spec.ep)):
        spec = spec.model_copy(update={"ep": library_target(spec.ep_library)})
    tables: dict[str, dict[str, Any]] = {key: {} for key in _TABLES}
    for layer in layers:
        part = Spec.parse({"model": spec.model} | {k: layer[k] for k in layer.keys() & tables})
        tables = {key: table | getattr(part, key) for key, table in tables.items()}
    decide = spec.measures_decide or ("quality" not in merged and replaces_limit(tables["measure"]))
    return spec.model_copy(update=tables | {"measures_decide": decide})


def _named_target(settings: Mapping[str, Any], default: str) -> str:
    return Spec.parse({"model": settings["model"], "ep": settings.get("ep", default)}).ep


def _known(target: str) -> bool:
    with suppress(InputError):
        return bool(target_name(target))
    return False


def _keys_unified(document: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Read `Batch-Size` as `batch_size`."""
    unified: dict[str, Any] = {}
    for key, value in document.items():
        if (name := key.strip().lower().replace("-", "_")) in unified:
            raise InputError(f"In {path}: '{name}' is given twice. Keep one.")
        unified[name] = value
    return unified
