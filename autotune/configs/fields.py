"""Checking the fields of a configuration, with messages that name them."""

from __future__ import annotations

import difflib
import json
from collections.abc import Iterable, Sequence
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from autotune.errors import InputError

_TableT = TypeVar("_TableT", bound="Table")


class Table(BaseModel):
    """An object of a format that gains fields, so that an unknown one is not always a mistake."""

    model_config = ConfigDict(strict=True, extra="allow", protected_namespaces=())


def parsed(kind: type[_TableT], data: object, where: str = "") -> _TableT:
    """Validate an object that stands at the dotted path `where`."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
    field = ".".join(filter(None, [where, *map(str, first["loc"])]))
    if first["type"] == "missing":
        refuse_misspelt(first["input"], [str(first["loc"][-1])], field.rpartition(".")[0])
        raise InputError(f"'{field}' is missing.")
    wanted = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if first["type"] in ("model_type", "dict_type"):
        wanted = "it should be an object, {...}"
    raise bad_value(field, first["input"], wanted)


def bad_value(field: str, value: object, wanted: str) -> InputError:
    """Describe a value as the file spells it."""
    spelt = json.dumps(value, ensure_ascii=False)
    return InputError(f"Bad value {spelt:.80} for '{field}': {wanted[0].lower()}{wanted[1:]}.")


def refuse_misspelt(
    keys: Iterable[str], known: Sequence[str], where: str, likeness: float = 0.8
) -> None:
    """Refuse a key that is nearly a known one: its setting would be lost in silence."""
    names = {name.lower(): name for name in known}
    for key in keys:
        near = difflib.get_close_matches(key.strip().lower(), names, 1, likeness)
        if key not in known and near:
            field = f"{where}.{key}" if where else key
            raise InputError(f"Unknown field '{field}'. Did you mean '{names[near[0]]}'?")


def unknown_fields(table: Table, where: str = "") -> list[str]:
    """List the fields, at any depth, that are neither known nor misspelt."""
    prefix, fields = f"{where}." if where else "", type(table).model_fields
    extra = list(table.model_extra or ())
    refuse_misspelt(extra, [field.alias or name for name, field in fields.items()], where)
    found = [prefix + key for key in extra]
    for name in fields:
        value = getattr(table, name)
        if isinstance(value, Table):
            found += unknown_fields(value, prefix + name)
        for index, item in enumerate(value if isinstance(value, list) else ()):
            if isinstance(item, Table):
                found += unknown_fields(item, f"{prefix}{name}.{index}")
    return found
