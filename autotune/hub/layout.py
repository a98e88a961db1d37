"""A model's folder as the hub lays it out, and writing a champion back into such a folder."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from autotune.configs.json_file import read_json
from autotune.disk import write_whole
from autotune.hub.tasks import CONFIG
from autotune.model.facts import ModelFile

WRITTEN_BACK = "model"
# What describes a model and prepares its inputs. Weights in other formats stay behind.
SIDE_FILES = (
    *("config*.json", "*_config.json", "tokenizer*", "vocab.*", "merges.txt", "modules.json"),
    *("special_tokens_map.json", "added_tokens.json", "*.model", "*.jinja", "[0-9]_*/*"),
)
_WRITTEN = ".autotune.json"


def folder_of(model: Path) -> Path | None:
    """Find the config and tokenizer that belong to an ONNX file, in its folder or above `onnx`."""
    folders = [model.parent, *([model.parent.parent] * (model.parent.name == "onnx"))]
    whole = model.name.startswith("model")  # An encoder or a decoder is a part.
    return next((each for each in folders if whole and (each / CONFIG).is_file()), None)


def side_files(folder: Path) -> list[Path]:
    """List the files that a library needs beside a model."""
    return sorted({path for each in SIDE_FILES for path in folder.glob(each) if path.is_file()})


def may_write(to: Path) -> bool:
    """Tell whether a folder is free, or one that `write_back` made."""
    return not to.exists() or (to / _WRITTEN).is_file()


def write_back(source: Path, champion: ModelFile, to: Path, *, code: bool) -> None:
    """Lay a champion out as `onnx/model.onnx`, where Optimum and sentence-transformers look."""
    own = [*side_files(source), *(source.glob("*.py") if code else ())]
    copies = {path: path.relative_to(source).as_posix() for path in own}
    copies |= {champion.path.parent / name: f"onnx/{name}" for name in champion.weights}
    copies[champion.path] = "onnx/model.onnx"
    to.mkdir(exist_ok=True)
    write_whole(to / _WRITTEN, json.dumps({"files": [*copies.values()]}, indent=1).encode())
    for path, name in copies.items():
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, to / name)


def remove_written_back(to: Path) -> None:
    """Remove the files of an earlier `write_back`, whose champion may no longer stand."""
    if (to / _WRITTEN).is_file():
        written = set(read_json(to / _WRITTEN).get("files", ()))
        for path in [*to.rglob("*")]:
            if path.relative_to(to).as_posix() in written:
                path.unlink()
