"""A study's settings. Flags, study files and `autotune.tune` all fill in this one class."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from autotune.errors import InputError, quoted, require_utf8, unknown_name, without_passwords

Value = bool | int | float | str

_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}
BYTES = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_PATHS = {
    *("model", "out", "inputs", "dataset", "config", "recipe", "evaluator_folder"),
    *("load_calibration", "save_calibration"),
}
# The first word of a runner's command, where that is a path.
_PROGRAM = re.compile(r"""'([^']*/[^']*)'(?!\S)|"([^"]*[/\\][^"]*)"(?!\S)|([\w.~-]*/\S*)""")
# How Python reads the bytes of a command line that are not UTF-8.
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_DURATION_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*")


def _duration(given: object) -> object:
    if not isinstance(given, str):
        return given
    text = given.strip().lower()
    parts = _DURATION_PART.findall(text)
    units = [unit for _, unit in parts]
    ambiguous = len(parts) > 1 and "" in units
    if not parts or ambiguous or _DURATION_PART.sub("", text) or set(units) - set(_SECONDS):
        raise ValueError("write a duration such as 90s, 5m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _bytes(given: object) -> object:
    if str(given).strip().isdecimal() and int(str(given)) >= BYTES["mb"]:
        return int(str(given))
    match = re.fullmatch(r"(\d*\.?\d+)\s*([kmg]i?)b?", str(given).strip().lower())
    if not match:
        raise ValueError("write an amount with its unit, such as 800MB or 4GB")
    return int(float(match[1]) * BYTES[f"{match[2]}b"])


def _listed(given: object) -> object:
    items = [given] if isinstance(given, str | Path) else given
    return [str(item) for item in items] if isinstance(items, list | tuple) else given


def _word(given: object) -> object:
    return given.strip().lower() if isinstance(given, str) else given


def _words(given: object) -> object:
    items = _listed(given)
    if not isinstance(items, list):
        return given
    return list(dict.fromkeys(_word(word) for item in items for word in item.split(",")))


def _assignments(given: object) -> object:
    """Accept `KEY=VALUE` strings, or a table whose dotted keys TOML has nested."""
    if isinstance(given, Mapping):
        flat: dict[str, object] = {}
        for key, value in given.items():
            nested = _assignments(value) if isinstance(value, Mapping) else {"": value}
            assert isinstance(nested, dict)
            flat |= {f"{key}.{rest}" if rest else key: item for rest, item in nested.items()}
        return flat
    items = _listed(given)
    if not isinstance(items, list):
        return given
    if not all("=" in item for item in items):
        raise ValueError("write each one as NAME=VALUE")
    pairs = (item.split("=", 1) for item in items)
    return {key.strip(): value.strip() for key, value in pairs}


def _extents(given: object) -> object:
    if isinstance(given, int):
        return (given,)
    if not isinstance(given, str):
        return given
    if not re.fullmatch(r"\d+(\s*[xX,]\s*\d+)*", given):
        raise ValueError("write a size such as 128, or a shape such as 1x3x224x224")
    return tuple(map(int, re.findall(r"\d+", given)))


def _quality(given: object) -> object:
    word = _word(given)
    if word in ("strict", "close"):
        return word
    try:
        limit = float(str(word))
    except ValueError:
        raise ValueError("choose strict, close or a number such as 0.01") from None
    if not 0 < limit < 1:
        raise ValueError("a limit is a relative error between 0 and 1, such as 0.01")
    return limit


def _factor(given: object) -> object:
    if isinstance(given, str) and (percent := re.fullmatch(r"\s*(\d+\.?\d*)\s*%\s*", given)):
        return float(percent[1]) / 100
    return given.strip().lower().removesuffix("x") if isinstance(given, str) else given


def _whole(given: object) -> object:
    if isinstance(given, bool):
        raise ValueError("write a whole number")
    return int(given) if isinstance(given, Integral) else given


def _utf8_path(_: str, path: str) -> str:
    require_utf8(path)
    return path


def _evaluator(given: object) -> object:
    if not re.fullmatch(r".+\.py:\w+", str(given)):
        raise ValueError("write FILE.py:FUNCTION")
    return given


def _drop(given: object) -> object:
    text = str(given).replace(" ", "")
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?%?", text):
        raise ValueError("write an absolute drop such as 0.005, or a relative one such as 1%")
    return text


Duration = Annotated[float, BeforeValidator(_duration), Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Paths = Annotated[tuple[Path, ...], BeforeValidator(_listed)]
Assignments = Annotated[dict[str, Value], BeforeValidator(_assignments)]
Extents = Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(_extents)]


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


class Spec(BaseModel):
    """What to tune, on what, and for how long. docs/settings.md describes each field."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Path
    out: Path | None = None
    # It may hold a password, so it is never written out.
    storage: str | None = Field(default=None, exclude=True, repr=False)
    custom_ops: Paths = ()

    ep: Annotated[str, BeforeValidator(_word)] = "cpu"
    ep_option: Assignments = {}
    ep_document: dict[str, Any] = {}
    threads: Count | None = None
    runner: Annotated[str, Field(pattern=r"\S")] | None = None
    context: Annotated[Literal["embedded", "external", "off"], BeforeValidator(_word)] = "embedded"
    require_offload: bool = False
    freeze_shapes: bool = False
    config: Imported | None = None

    inputs: Path | None = None
    dataset: Path | None = None
    batch_size: Count | None = None
    shape: Annotated[dict[str, Extents], BeforeValidator(_assignments)] = {}
    distribution: Annotated[Literal["normal", "uniform"], BeforeValidator(_word)] = "normal"

    quality: Annotated[Literal["strict", "close"] | float, BeforeValidator(_quality)] = "strict"
    measure: Assignments = {}
    mask: Assignments = {}
    state: Assignments = {}
    evaluator: Annotated[str, BeforeValidator(_evaluator)] | None = None
    evaluator_folder: Path | None = None
    max_drop: Annotated[str, BeforeValidator(_drop)] = "1%"
    lower_is_better: bool = False

    criterion: Annotated[str, BeforeValidator(_word)] = "sum"
    limit: Assignments = {}
    objective: Annotated[tuple[str, ...], BeforeValidator(_words), Field(min_length=1)] = (
        "latency",
    )

    space: Names = ()
    set: Assignments = {}
    allow: Names = ()
    exclude: Names = ()
    load_calibration: Path | None = None
    save_calibration: Path | None = None

    budget: Duration = 300
    trials: Count | None = None
    patience: Count | None = None
    goal: Annotated[float, BeforeValidator(_factor), Field(gt=0, allow_inf_nan=False)] | None = None
    trial_timeout: Duration | None = None
    memory_limit: Annotated[int, BeforeValidator(_bytes), Field(ge=10**6)] | None = None
    approve: bool = False
    max_changes: Count | None = None
    warm_start: Paths = ()
    recipe: Path | None = None
    leave_out: Annotated[tuple[Literal["model", "inputs"], ...], BeforeValidator(_words)] = ()
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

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
    for name in [name for name in result if name in _PATHS]:
        result[name] = one(name, result[name])
    for name in ("warm_start", "custom_ops"):
        if isinstance(paths := _listed(result.get(name)), list):
            result[name] = [one(name, path) for path in paths]
    if isinstance(runner := result.get("runner"), str) and (found := _PROGRAM.match(runner)):
        program = found[1] or found[2] or found[3]
        if (changed := change("runner", program)) != program:
            result["runner"] = quoted([changed]) + runner[found.end() :]
    if isinstance(evaluator := result.get("evaluator"), str) and ".py:" in evaluator:
        file, _, function = evaluator.rpartition(":")
        result["evaluator"] = f"{change('evaluator', file)}:{function}"
    if isinstance(spaces := _listed(result.get("space")), list):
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
