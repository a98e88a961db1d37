"""The files of a bundle: their names, the lock, and reading them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from autotune.errors import InputError
from autotune.plugins.versions import require_plugins
from autotune.space.from_plugins import recipe_plugins
from autotune.space.recipe import Recipe
from autotune.spec import explain

T = TypeVar("T")

BUNDLE = "bundle"
SOURCE = "source"
NATIVE_FOLDER = "native"
SESSION = "session.json"
RECIPE = "recipe.json"
REPORT = "report.json"
PAGE = "report.html"
LOCK = "repro.lock.json"
HANDOFF = "promotion_handoff.json"
# The settings that a result rests on. Paths, and the runner, which may hold a password, stay out.
LOCKED = {
    *("ep", "ep_option", "ep_document", "threads", "context", "require_offload", "freeze_shapes"),
    *("batch_size", "shape", "distribution", "seed"),
    *("quality", "measure", "mask", "state", "objective", "criterion", "limit", "leave_out"),
    *("session", "measures_decide"),
}
_MAX_BYTES = 256 << 20


class Files(BaseModel):
    """A model by its name and hash, which covers the weight files beside it."""

    name: str
    weights: tuple[str, ...]
    sha256: str


class Evaluator(BaseModel):
    """The user's evaluator, which a bundle names but does not hold."""

    name: str
    sha256: str
    settings: dict[str, Any]


class Lock(BaseModel):
    """All that a replay needs beside the recipe. `built` is the hash before any compiling.

    `libraries` has the hashes of the user's custom operators, and `native` that of the champion's.
    `provider_library` is the name of the file of `--ep-library`.
    """

    version: Literal[1] = 1
    model: Files
    champion: Files
    built: str
    feeds: str
    made_up_feeds: bool
    evaluator: Evaluator | None
    libraries: dict[str, str] = {}
    native: dict[str, str] = {}
    provider_library: str = ""
    settings: dict[str, Any]
    toolchain: dict[str, str]
    processor: str


class _RecipePlugins(BaseModel):
    plugins: dict[str, str] = {}


def read(kind: type[T], path: Path) -> T:
    """Read one of the JSON files of a bundle."""
    try:
        with path.open("rb") as file:
            data = json.loads(file.read(_MAX_BYTES))
        if isinstance(data, dict) and data.get("version", 1) != 1:
            raise InputError(f"{path} has version {data['version']}. Upgrade autotune to read it.")
        return TypeAdapter(kind).validate_python(data)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        raise InputError(f"{path} is not as autotune writes it: {explain(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def read_recipe(path: Path) -> Recipe:
    """Read a recipe, which has to state all that its knobs come to."""
    if missing := {"knobs", "transforms", "sites", "session"} - read(dict[str, Any], path).keys():
        raise InputError(
            f"{path} is not a bundle's {RECIPE}: it has no '{min(missing)}'. To choose knobs by "
            "hand, use `autotune tune --set KNOB=VALUE --trials 1`."
        )
    require_plugins(read(_RecipePlugins, path).plugins, str(path))
    return read(Recipe, path)


def recipe_bytes(recipe: Recipe) -> bytes:
    """Write a recipe. It names the plugins that build it, since it also travels alone."""
    plugins = recipe_plugins(recipe)
    data = TypeAdapter(Recipe).dump_python(recipe, mode="json")
    return json_bytes(data | ({"plugins": plugins} if plugins else {}))


def json_bytes(data: object) -> bytes:
    """Write JSON in the same bytes on every platform."""
    return (json.dumps(data, indent=2) + "\n").encode()
