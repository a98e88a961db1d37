"""What transforms are given, and the only place that knows how studies and bundles spell it.

The stored format holds a shape or a list as text. The keys of recipes and of their ranges are
hashes of that form, so it has to stay as it is.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, TypeAdapter

from autotune.native.settings import NATIVE
from autotune.spec import Value

FREEZE = "freeze_shapes"
PACK = "pack_tokens"
SPLIT = "split_operators"
TRIM = "trim_padding"

_STORED = TypeAdapter(dict[str, dict[str, Value]])


def shape_text(shape: Sequence[int | None]) -> str:
    """Write a shape as in `1x?x80`, where None is an axis that stays free."""
    return "x".join("?" if size is None else str(size) for size in shape)


def padding_arguments(
    trimmable: Sequence[str], ragged: Sequence[str], owners: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """Tell the transforms that skip padding their masks; `owners` has the mask of an output."""

    def ignored(masks: Sequence[str]) -> dict[str, list[str]]:
        return {mask: sorted(y for y, x in owners.items() if x == mask) for mask in masks}

    arguments: dict[str, dict[str, Any]] = {}
    if trimmable:
        arguments[TRIM] = {"masks": ignored(trimmable)}
    if ragged:
        arguments[PACK] = {"masks": ignored(ragged), "trimmed": ignored(trimmable)}
    return arguments


def to_stored(transforms: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Value]]:
    """Write the arguments of each transform as they are stored."""
    writers: dict[str, Any] = {FREEZE: shape_text, SPLIT: ",".join}
    writers |= dict.fromkeys((PACK, TRIM, NATIVE), json.dumps)
    return {
        name: {key: v if isinstance(v, Value) else writers[name](v) for key, v in own.items()}
        for name, own in transforms.items()
    }


def from_stored(stored: object) -> dict[str, dict[str, Any]]:
    """Read arguments as they are stored, or as a knob's values spell them."""
    return {
        name: {key: _read(name, key, value) for key, value in own.items()}
        for name, own in _STORED.validate_python(stored).items()
    }


def _read(transform: str, key: str, value: Value) -> Any:
    text = str(value)
    if transform == FREEZE:
        if not re.fullmatch(r"((\d+|\?)(x(\d+|\?))*)?", text):
            raise ValueError(f"'{text}' is no shape for input '{key}'; write it like 1x?x80")
        return [None if size == "?" else int(size) for size in text.split("x") if size]
    if (transform, key) == (SPLIT, "operators"):
        return text.split(",") if text else []
    listed = transform in (PACK, TRIM) and key in ("masks", "ignored", "trimmed")
    listed |= transform == NATIVE and key in ("layers", "sites", "bounds")
    return json.loads(text) if listed else value


# By transform, then by parameter.
Arguments = Annotated[
    dict[str, dict[str, Any]], BeforeValidator(from_stored), PlainSerializer(to_stored)
]
