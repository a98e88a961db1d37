"""The four gates between a search and a result, each bound to the hash of its evidence.

A gate is passed while the hash that was stored for it is that of the evidence as it stands. Each
hash covers the one before it, so new evidence opens every later gate too.
"""

from __future__ import annotations

from itertools import takewhile
from pathlib import Path
from typing import Literal

from autotune.bundle.contents import BUNDLE, HANDOFF
from autotune.bundle.manifest import MANIFEST, check_manifest
from autotune.model.facts import file_hash
from autotune.space.recipe import digest
from autotune.store.store import Store
from autotune.study.state import FINALISTS, GATES, IDENTITY, ORIGINAL, REPLAYED

Gate = Literal["correctness", "performance", "replay", "publication"]
ORDER: tuple[Gate, ...] = ("correctness", "performance", "replay", "publication")


def seal(store: Store, gate: Gate, folder: Path | None = None) -> None:
    """Record that a gate is passed on the evidence of this moment."""
    store.put(GATES, (store.get(GATES) or {}) | {gate: _evidence(store, folder)[gate]})


def passed(store: Store, folder: Path | None = None) -> dict[str, str]:
    """Give the hashes of the gates before the first open one. Publication needs the folder."""
    stored = store.get(GATES) or {}
    evidence = _evidence(store, folder).items()
    return dict(takewhile(lambda gate: stored.get(gate[0]) == gate[1], evidence))


def _evidence(store: Store, folder: Path | None) -> dict[Gate, str]:
    finalists = store.stored(FINALISTS) or []
    trials = [trial.result.fingerprint for trial in store.trials() if trial.finished]
    checks = [(f["fingerprint"], f["compiled"], f["vetting"], f["breach"]) for f in finalists]
    parts: dict[Gate, object] = {
        "correctness": [store.stored(IDENTITY), trials, checks, store.stored(ORIGINAL)],
        "performance": [finalist["confirmation"] for finalist in finalists],
        "replay": store.get(REPLAYED),
        "publication": _published(folder) if folder else None,
    }
    hashes, before = {}, ""
    for gate in ORDER:
        hashes[gate] = before = digest([before, parts[gate]])
    return hashes


def _published(folder: Path) -> list[str] | None:
    if not (folder / HANDOFF).is_file() or check_manifest(folder / BUNDLE):
        return None
    return [file_hash(folder / BUNDLE / MANIFEST), file_hash(folder / HANDOFF)]
