"""A study's validated settings. Flags, study files and `autotune.tune` all fill in this class."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from autotune.errors import InputError, quoted, require_utf8, unknown_name, without_passwords
from autotune.settings import PATHS, Count, Duration, Settings, listed
from autotune.settings import Value as Value

# The first word of a runner's command, where that is a path.
_PROGRAM = re.compile(r"""'([^']*/[^']*)'(?!\S)|"([^"]*[/\\][^"]*)"(?!\S)|([\w.~-]*/\S*)""")
# How Python reads the bytes of a command line that are not UTF-8.
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Imported(BaseModel):
    """Another tool's configuration file, as `--config` read it.

    `settings` are those of a spec that it stands for, and `notices` name what does not apply.
    Without `search`, the one recipe that it describes is built and checked.
    """

    model_config = ConfigDict(frozen=True)

    format: Literal["winml", "vitisai"]
    document: dict[str, Any]
    settings: dict[str, Any] = {}
    notices: tuple[str, ...] = ()
    search: bool = True


class OwnSession(BaseModel):
    """The options and config entries of the user's session, as `--session` read them."""

    model_config = ConfigDict(frozen=True)

    options: dict[str, Value] = {}
    config: dict[str, str] = {}
    target: str = ""


class Spec(BaseModel, Settings):
    """What to tune, on what, and for how long: the settings, validated."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # It may hold a password, so it is never written out.
    storage: str | None = Field(default=None, exclude=True, repr=False)
    config: Imported | None = None
    session: OwnSession | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.inputs and self.dataset:
            raise ValueError("give either inputs (complete feeds) or dataset (stacked samples)")
        if self.evaluator is None and (self.max_drop != "1%" or self.lower_is_better):
            raise ValueError("max_drop and lower_is_better need an evaluator")
        if self.objective[0] == "offload" and (self.goal or 0) > 1:
            raise ValueError("the goal of offload is a share of the arithmetic, such as 95%")
        return self

    @property
    def aims(self) -> tuple[str, ...]:
        """What trials have to improve: whatever has a limit, then the objectives."""
        return (*(name.lower() for name in self.limit), *self.objective)

    @property
    def lossy(self) -> bool:
        """Whether knobs that give up accuracy are searched."""
        return self.quality != "strict" or self.measures_decide

    @property
    def searches(self) -> bool:
        """Whether recipes are searched for, or the user has given the one to build."""
        return self.recipe is None and (self.config is None or self.config.search)

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Spec:
        """Validate settings as a user wrote them."""
        for name in settings:
            if name not in cls.model_fields:
                raise unknown_name("setting", name, cls.model_fields)
        map_paths(settings, _utf8_path)
        for name, value in settings.items():
            if _SURROGATE.search(json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)):
                raise InputError(f"The value of '{name}' is not UTF-8 text.")
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise InputError(explain(error)) from None


def map_paths(settings: Mapping[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """Put `change(setting, path)` in place of every path among the settings."""

    def one(name: str, path: object) -> object:
        return change(name, str(path)) if isinstance(path, str | Path) else path

    result = dict(settings)
    for name in [name for name in result if name in PATHS]:
        if not isinstance(getattr(Settings, name, None), tuple):
            result[name] = one(name, result[name])
        elif isinstance(paths := listed(result[name]), list):
            result[name] = [one(name, path) for path in paths]
    if isinstance(runner := result.get("runner"), str) and (found := _PROGRAM.match(runner)):
        program = found[1] or found[2] or found[3]
        if (changed := change("runner", program)) != program:
            result["runner"] = quoted([changed]) + runner[found.end() :]
    if isinstance(evaluator := result.get("evaluator"), str) and ".py:" in evaluator:
        file, _, function = evaluator.rpartition(":")
        result["evaluator"] = f"{change('evaluator', file)}:{function}"
    if isinstance(spaces := listed(result.get("space")), list):
        result["space"] = [one("space", s) if s.lower().endswith(".toml") else s for s in spaces]
    return result


def anchored(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths among the settings absolute, reading relative ones from `folder`."""
    return map_paths(settings, partial(_anchor, folder))


def absolute_paths(settings: Mapping[str, Any]) -> list[str]:
    """List the paths among the settings that the user wrote as absolute, as a spec holds them."""
    found = []

    def note(name: str, path: str) -> str:
        if path.startswith("~") or Path(path).is_absolute():
            found.append(_anchor(Path(), name, path))
        return path

    map_paths(settings, note)
    return found


def _utf8_path(_: str, path: str) -> str:
    require_utf8(path)
    return path


def _anchor(folder: Path, name: str, path: str) -> str:
    if "\0" in path:
        raise InputError(f"The path {path!r} holds a null character.")
    whole = folder / os.path.expanduser(path)  # noqa: PTH111 - Path raises on an unknown user
    # An environment's Python is a link to one that lacks its packages. A link to a model keeps its
    # name too: in a hub's cache, its weights are beside the link.
    if name != "runner":
        whole = whole.parent.resolve() / whole.name if whole.is_file() else whole.resolve()
    require_utf8(whole)
    return str(whole)


def as_given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the flags or keywords that are not None, with paths read from the working folder."""
    return anchored({k: v for k, v in settings.items() if v is not None}, Path.cwd())


def seconds(name: str, given: object) -> float:
    """Validate a duration that is not part of a spec."""
    return float(_checked(Duration, name, given))


def positive(name: str, given: object) -> int:
    """Validate a count that is not part of a spec."""
    return int(_checked(Count, name, given))


def _checked(kind: Any, name: str, given: object) -> Any:
    try:
        return TypeAdapter(dict[str, kind]).validate_python({name: given})[name]
    except ValidationError as error:
        raise InputError(explain(error)) from None


def explain(error: ValidationError) -> str:
    """Put the first of pydantic's complaints into one sentence."""
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ")
    name = ".".join(str(part) for part in first["loc"][:2])
    if first["type"] == "missing":
        return f"'{name}' is missing."
    if first["type"] == "path_type":
        return (
            f"'{name}' takes the path of a file or folder, not a {type(first['input']).__name__}."
        )
    if not name:
        return f"Bad settings: {message}."
    given = without_passwords(repr(first["input"]))
    return f"Bad value {given:.80} for '{name}': {message[0].lower()}{message[1:]}."
