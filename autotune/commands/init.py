"""`autotune init`: a study file for a model, with the common settings as comments."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path

from autotune.builder.child.model_jobs import read_facts
from autotune.builder.processes import open_processes
from autotune.errors import InputError
from autotune.model.facts import ModelFacts
from autotune.study.study_file import find_model
from autotune.targets.profile import profiles
from autotune.targets.target import Target

_SHOWN_PORTS = 12
_SETTINGS = """
# The target, one of: {targets}.
ep = "cpu"
# The threads that you deploy with. Left out, their number is searched.
# threads = 1

# "strict" allows only rounding. "close" allows a 5% error, and with it quantization.
quality = "strict"
# Or: tail, throughput, size, memory, startup.
objective = "latency"
# The whole command's wall time, such as "90s" or "1h30m".
budget = "5m"

# The folder for the study and its bundle.
out = "study"
"""
_PINS = """
# Pin knobs. `autotune inspect` lists those that act on this model.
# [set]
# toom_cook = false
"""


def write_template(source: Path | str, destination: Path) -> None:
    """Write a study file that runs as it is. An existing file is never replaced."""
    if destination.suffix.lower() != ".toml":
        raise InputError(f"The name of a study file ends in .toml, and {destination} does not.")
    if blocker := next(filter(Path.is_file, destination.parents), None):
        raise InputError(f"{blocker} is a file, so it cannot hold {destination.name}.")
    if destination.exists():
        raise InputError(f"{destination} exists. Choose another name with --out.")
    path = find_model(source, Path.cwd())
    with open_processes(Target.named("cpu", {}, None)) as processes:
        model = processes.run(read_facts, path)
    folder = destination.absolute().parent.resolve()
    written = Path(source).as_posix().replace("hf:/", "hf://", 1)
    if not written.startswith("hf://"):
        same_drive = path.drive == folder.drive
        written = Path(os.path.relpath(path, folder) if same_drive else path).as_posix()
    folder.mkdir(parents=True, exist_ok=True)
    with destination.open("x", encoding="utf-8") as file:
        file.write("\n".join(_lines(written, model)))


def _lines(written: str, model: ModelFacts) -> Iterator[str]:
    yield "# Run this with `autotune tune FILE`. Paths are relative to it, and flags win over it."
    yield f"model = {_text(written)}"
    if model.custom_operators:
        yield f"# It has custom operators ({_text(', '.join(model.custom_operators))})."
        yield '# custom_ops = ["operators.so"]'
    yield "\n# Real feeds, one np.savez(file, **feed) each. Without them quality is provisional."
    yield from (f"#   {_text(p.name)}: {_text(str(p))[1:-1]}" for p in model.inputs[:_SHOWN_PORTS])
    if len(model.inputs) > _SHOWN_PORTS:
        yield f"#   and {len(model.inputs) - _SHOWN_PORTS} more"
    yield '# inputs = "feeds"'
    yield "# Or samples stacked on axis 0:"
    yield '# dataset = "samples.npz"'
    yield _SETTINGS.format(targets=", ".join(profiles())).rstrip()
    if sizes := _free_sizes(model):
        yield "\n# If the feeds are made up, give the sizes that you deploy with.\n# [shape]"
        yield from (f"# {_text(name)} = {size}" for name, size in sizes.items())
    yield _PINS


def _free_sizes(model: ModelFacts) -> dict[str, object]:
    """Give an example for each named axis, and for each input that has a nameless one."""
    sizes: dict[str, object] = {}
    for port in model.inputs:
        axes = [(axis, 64 if index else 1) for index, axis in enumerate(port.shape or ())]
        sizes |= {axis: size for axis, size in axes if isinstance(axis, str)}
        if None in (port.shape or ()):
            sizes[port.name] = _text("x".join(str(a if isinstance(a, int) else n) for a, n in axes))
    return sizes


def _text(words: str) -> str:
    """JSON's escapes are TOML's too."""
    return json.dumps(words, ensure_ascii=False).replace("\x7f", "\\u007f")
