"""`--session`: the settings of the user's own session, in the form of a bundle's session.json."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from autotune.configs.json_file import read_json
from autotune.errors import InputError, unknown_name
from autotune.spec import Value, anchored, explain
from autotune.targets.profile import target_name
from autotune.targets.target import text

# A bundle's file has these too. They follow from the target.
_DERIVED = (
    *("version", "serving", "documents", "environment", "plugin", "bind", "fixed_buffers"),
    *("behind", "provider_library", "device"),
)


class _Options(BaseModel):
    """The attributes of SessionOptions that act on speed or results, with their defaults."""

    model_config = ConfigDict(extra="forbid")

    graph_optimization_level: Literal[
        "ORT_DISABLE_ALL",
        "ORT_ENABLE_BASIC",
        "ORT_ENABLE_EXTENDED",
        "ORT_ENABLE_LAYOUT",
        "ORT_ENABLE_ALL",
    ] = "ORT_ENABLE_ALL"
    execution_mode: Literal["ORT_SEQUENTIAL", "ORT_PARALLEL"] = "ORT_SEQUENTIAL"
    execution_order: Literal["DEFAULT", "PRIORITY_BASED", "MEMORY_EFFICIENT"] = "DEFAULT"
    intra_op_num_threads: int = Field(default=0, ge=0)
    inter_op_num_threads: int = Field(default=0, ge=0)
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False


class _Session(BaseModel):
    model_config = ConfigDict(extra="forbid")

    provider: str | None = None
    provider_options: dict[str, Value] = {}
    options: _Options = _Options()
    config: dict[str, Value] = {}
    libraries: list[str] = []


def read_session(path: Path) -> dict[str, Any]:
    """Give the settings of a study that a session's file stands for."""
    document = {key: value for key, value in read_json(path).items() if key not in _DERIVED}
    try:
        session = _validated(document)
        options = session.options.model_dump(exclude_defaults=True)
        settings = {
            "ep": session.provider and target_name(session.provider),
            "ep_option": session.provider_options,
            "threads": options.pop("intra_op_num_threads", None),
            "custom_ops": session.libraries,
        }
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    config = {key: text(value) for key, value in session.config.items()}
    own = {"options": options, "config": config, "target": settings["ep"] or ""}
    return anchored({k: v for k, v in settings.items() if v}, path.parent) | {"session": own}


def _validated(document: dict[str, Any]) -> _Session:
    try:
        return _Session.model_validate(document)
    except ValidationError as error:
        if (first := error.errors()[0])["type"] != "extra_forbidden":
            raise InputError(explain(error)) from None
        *outer, name = map(str, first["loc"])
        if outer:
            raise unknown_name("session option", name, _Options.model_fields) from None
        if name in _Options.model_fields:
            raise InputError(f"'{name}' belongs inside \"options\".") from None
        raise unknown_name("field", name, _Session.model_fields) from None
