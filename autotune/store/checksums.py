"""Checksums of a study's records: a changed digit is damage that SQLite does not see.

A record without one, as release 0.1.0 wrote them, passes. A mismatch raises ValueError.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial

CHECKSUM = "checksum"
# A checksum is written before its value, and read after it. With the last few kept, neither a kill
# between the two writes nor a reader beside the writer sees a mismatch.
_KEPT = 8


def write(storage: RDBStorage, study_id: int, name: str, data: Any) -> None:
    """Write a study attribute and its checksum."""
    key = f"{CHECKSUM}:{name}"
    earlier = storage.get_study_system_attrs(study_id).get(key)
    if earlier is None:
        earlier = [_checksum(storage.get_study_user_attrs(study_id).get(name))]
    storage.set_study_system_attr(study_id, key, [*earlier, _checksum(data)][-_KEPT:])
    storage.set_study_user_attr(study_id, name, data)


def check(attributes: Mapping[str, Any], system_attributes: Mapping[str, Any]) -> None:
    """Check a study's attributes against system attributes that were read after them."""
    for name, data in attributes.items():
        known = system_attributes.get(f"{CHECKSUM}:{name}")
        if known is not None and _checksum(data) not in known:
            raise ValueError(f"'{name}' does not match its checksum")


def check_trial(trial: FrozenTrial) -> None:
    """Check a trial, if it has ended."""
    known = trial.user_attrs.get(CHECKSUM) if trial.state.is_finished() else None
    if known is not None and known != of_trial(trial.user_attrs, trial.values):
        raise ValueError(f"trial {trial.number} does not match its checksum")


def of_trial(attributes: Mapping[str, Any], gains: Sequence[float] | None) -> int:
    """Give the checksum of a trial that ends with these attributes and gains."""
    records = [attributes[name] for name in ("recipe", "origin", "result")]
    return _checksum([records, [float(gain) for gain in gains or ()]])


def _checksum(data: Any) -> int:
    return zlib.crc32(json.dumps(data).encode())
