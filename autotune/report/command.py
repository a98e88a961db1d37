"""The command that a study's settings come to, as its report shows it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePath

from autotune.disk import cache_folder
from autotune.errors import quoted
from autotune.objective.rules import replaces_limit
from autotune.settings import BUILD_SETTINGS
from autotune.space.recipe import show
from autotune.spec import Spec

# Settings with no flag of their own, or that say nothing of the result.
_LEFT_OUT = {"model", "out", "storage", "ep_document", "evaluator_folder"}
_LEFT_OUT |= {"hub_folder", "measures_decide"}
# Their values may be private, or are not kept.
_HIDDEN = {"runner": "COMMAND", "config": "FILE.json", "session": "FILE.json"}


def command_line(spec: Spec) -> str:
    """Write the settings that differ from their defaults as flags. Files have only their names."""
    hidden = dict(_HIDDEN)
    if "inputs" in spec.leave_out:
        hidden |= {"inputs": "FEEDS", "dataset": "FEEDS", "samples": "SAMPLES"}
    words = ["autotune", "build" if spec.recipe else "tune", _model(spec)]
    # Beside such a measure, leaving the default quality out would allow lossy recipes.
    stated = {"quality"} if replaces_limit(spec.measure) and not spec.measures_decide else set()
    for name, field in Spec.model_fields.items():
        if name == "inputs" and spec.samples:  # They were made from the samples.
            continue
        if name in _LEFT_OUT or (spec.recipe and name not in ("recipe", *BUILD_SETTINGS)):
            continue
        if (value := getattr(spec, name)) != field.default or name in stated:
            flag = f"--{name.replace('_', '-')}"
            for text in [hidden[name]] if name in hidden else _values(name, value):
                words += [flag, text] if text else [flag]
    return quoted(words)


def _model(spec: Spec) -> str:
    """Name a model as the user did: an export by its folder, and one from the hub by address."""
    folder = spec.hub_folder
    source = folder if folder and not spec.model.is_relative_to(folder) else spec.model
    if not source.is_relative_to(hub := cache_folder() / "hub"):
        return source.name
    owner, name, revision, *file = source.relative_to(hub).parts
    return "/".join([f"hf://{owner}/{name}" + f"@{revision}" * (revision != "main"), *file])


def _values(name: str, value: object) -> Iterator[str]:
    match value:
        case True:
            yield ""
        case dict():
            for key, item in value.items():
                yield f"{key}={'x'.join(map(str, item)) if isinstance(item, tuple) else show(item)}"
        case tuple():
            yield from (text for item in value for text in _values(name, item))
        case Path():
            yield value.name
        case str() if name in ("evaluator", "space", "samples"):
            yield PurePath(value).name
        case float() if name in ("budget", "trial_timeout"):
            yield f"{value:g}s"
        case int() if name == "memory_limit":
            yield f"{value / 1e6:g}MB"
        case _:
            yield str(value)
