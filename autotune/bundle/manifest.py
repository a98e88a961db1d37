"""The manifest: the hash of every file in a bundle, and of itself."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from autotune.bundle.contents import json_bytes
from autotune.errors import InputError
from autotune.model.facts import file_hash

MANIFEST = "manifest.json"
# Importing load.py writes this.
_BYTECODE = "__pycache__/load.*.pyc"


@dataclass(frozen=True)
class Problem:
    """A file that is not as the manifest says."""

    file: str
    state: Literal["changed", "missing", "undeclared"]

    def __str__(self) -> str:
        return f"{self.file} is {self.state}"


def write_manifest(bundle: Path) -> None:
    """Declare every file that is there."""
    files = {name: file_hash(bundle / name) for name in _present(bundle)}
    (bundle / MANIFEST).write_bytes(_sealed(files))


def check_manifest(bundle: Path) -> list[Problem]:
    """Name every file that is changed, missing or undeclared."""
    if not (bundle / MANIFEST).is_file():
        return [Problem(MANIFEST, "missing")]
    declared = _declared(bundle / MANIFEST)
    if declared is None:
        return [Problem(MANIFEST, "changed")]
    present = _present(bundle)
    problems = [Problem(name, "undeclared") for name in present if name not in declared]
    for name, sha256 in declared.items():
        if name not in present:
            problems.append(Problem(name, "missing"))
        elif not (bundle / name).is_file() or file_hash(bundle / name) != sha256:
            problems.append(Problem(name, "changed"))
    return sorted(problems, key=lambda problem: problem.file)


def _present(bundle: Path) -> list[str]:
    paths = (p.relative_to(bundle) for p in bundle.rglob("*") if p.is_symlink() or not p.is_dir())
    names = (path.as_posix() for path in paths)
    return sorted(name for name in names if name != MANIFEST and not fnmatchcase(name, _BYTECODE))


def _sealed(files: dict[str, str], version: object = 1) -> bytes:
    body = {"version": version, "files": files}
    return json_bytes(body | {"sha256": hashlib.sha256(json_bytes(body)).hexdigest()})


def _declared(path: Path) -> dict[str, str] | None:
    """Return the files, unless any byte of the manifest differs from what they would give."""
    data = path.read_bytes()
    try:
        document = json.loads(data)
        files, version = dict(document["files"]), document["version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if data != _sealed(files, version):
        return None
    if version != 1:
        raise InputError(f"{path} has version {version}. Upgrade autotune to read it.")
    return files
