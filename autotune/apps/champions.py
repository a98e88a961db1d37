"""The champions in a folder that `tune` wrote, as the hook that swaps them in takes them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.apps.hooks import swap
from autotune.bundle.contents import BUNDLE, LOCK, REPORT, SESSION, SOURCE, Files, Lock, read
from autotune.bundle.manifest import check_manifest
from autotune.errors import InputError

_CHANGED = ("improved", "corrected", "built")


def use(folder: Path | str) -> list[str]:
    """Make every session that this process opens from now on use the champions in a folder.

    `folder` is what `tune` wrote for a recording or for one model, or a bundle. A champion takes
    the place of the very model that it was made from, and other models are left alone.
    The champions' names are returned.
    """
    champions = read_champions(Path(folder))
    import onnxruntime

    swap.install(onnxruntime, champions)
    return [champion["name"] for champion in champions]


def read_champions(folder: Path) -> list[dict[str, Any]]:
    """List the champions that are not just their originals, once their files are checked."""
    folder = folder.expanduser().absolute()
    places = [folder, folder / BUNDLE, *sorted(folder.glob(f"*/{BUNDLE}"))]
    if not (
        bundles := [place for place in places if (place / REPORT).is_file() and _is_bundle(place)]
    ):
        raise InputError(f"{folder} holds no bundle. Give the --out folder of `autotune tune`.")
    return [champion for bundle in bundles for champion in _champion(bundle)]


def _is_bundle(folder: Path) -> bool:
    return folder.name == BUNDLE or (folder / LOCK).is_file()


def _champion(bundle: Path) -> Iterator[dict[str, Any]]:
    if read(dict[str, Any], bundle / REPORT).get("verdict") not in _CHANGED:
        return
    if problems := check_manifest(bundle):
        raise InputError(f"In the bundle {bundle}, {problems[0]}. Tune again, or restore it.")
    lock = read(Lock, bundle / LOCK)
    yield {
        "name": (bundle.parent if bundle.name == BUNDLE else bundle).name,
        "bundle": str(bundle),
        "provider": read(dict[str, Any], bundle / SESSION)["provider"],
        # A program that opens a copy of the champion gets its settings and its library too.
        "files": [_file(lock.model, bundle / SOURCE), _file(lock.champion, bundle)],
    }


def _file(files: Files, folder: Path) -> dict[str, Any]:
    path = folder / files.name
    size = path.stat().st_size if path.is_file() else None
    return {"size": size, "weights": files.weights, "sha256": files.sha256}
