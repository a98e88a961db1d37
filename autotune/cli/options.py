"""The flags that several commands share. Their values are validated by the spec."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer


def flag(metavar: str, text: str, *names: str) -> Any:
    """Declare an option."""
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


Source = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL.onnx|STUDY.toml", help="A model, hf://OWNER/REPO/FILE.onnx or a study file."
    ),
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `tune` wrote.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on standard output.")]

Ep = Annotated[str | None, flag("NAME", "The target to tune for. Default: cpu.")]
EpOption = Annotated[
    list[str] | None, flag("KEY=VALUE", "A provider option, for the baseline too. Repeatable.")
]
Runner = Annotated[
    str | None,
    flag("CMD", "Starts the Python that runs the models, such as 'ssh board python3'."),
]
CustomOps = Annotated[
    list[Path] | None, flag("LIBRARY", "A shared library of the model's own operators. Repeatable.")
]
MemoryLimit = Annotated[
    str | None,
    flag("SIZE", "The most that one session may hold, such as 4GB. Default: 90% of all."),
]
Storage = Annotated[
    str | None, flag("URL", "A postgresql:// database that workers on other machines can join.")
]
Config = Annotated[
    Path | None, flag("FILE.json", "A winml build config or a vitisai_config.json to keep to.")
]
FreezeShapes = Annotated[
    bool | None, typer.Option("--freeze-shapes", help="Allow fixing free axes at the feeds' sizes.")
]
RequireOffload = Annotated[
    bool | None, typer.Option("--require-offload", help="Reject any node left on the CPU.")
]
Context = Annotated[
    str | None, flag("embedded|external|off", "How a compiled model is stored. Default: embedded.")
]
LeaveOut = Annotated[
    list[str] | None, flag("model|inputs", "Keep this out of the bundle. Repeatable.")
]
Out = Annotated[Path | None, flag("DIR", "The study's folder. Default: NAME.autotune.")]
Threads = Annotated[int | None, flag("N", "Threads, for the baseline too. Default: searched.")]

Inputs = Annotated[
    Path | None, flag("FILE.npz|DIR", "Complete feeds, keyed by input name. Default: made up.")
]
Dataset = Annotated[Path | None, flag("FILE.npz", "Samples stacked on axis 0.")]
BatchSize = Annotated[int | None, flag("N", "The batch size for --dataset or made-up feeds.")]
Shape = Annotated[
    list[str] | None,
    flag("NAME=...", "For made-up feeds: length=128 or pixels=1x3x224x224. Repeatable."),
]

Quality = Annotated[
    str | None,
    flag("strict|close|NUMBER", "The relative error allowed: strict 0.001 (default), close 0.05."),
]
Measure = Annotated[
    list[str] | None,
    flag("OUTPUT=RULE", "error:0.01, cosine:0.999, top5:0.98 or ignore. * is every output."),
]
Mask = Annotated[
    list[str] | None, flag("OUTPUT=INPUT", "Ignore the positions where the input is zero.")
]
State = Annotated[
    list[str] | None, flag("OUTPUT=INPUT", "An output that feeds back. Most are found by name.")
]
Evaluator = Annotated[str | None, flag("FILE.py:FUNCTION", "Scores a session on your own task.")]
MaxDrop = Annotated[
    str | None, flag("X|X%", "The loss of score allowed, absolute or relative. Default: 1%.")
]
LowerIsBetter = Annotated[
    bool | None, typer.Option("--lower-is-better", help="The evaluator returns a loss.")
]
Objective = Annotated[
    list[str] | None,
    flag("NAME", "latency (default), tail, throughput, size, memory, startup, offload or compile."),
]
Space = Annotated[
    list[str] | None,
    flag(
        "NAME|FILE.toml",
        "Search only flags, fusion, quantization, kernels or placement; or add a catalog.",
    ),
]
Set = Annotated[
    list[str] | None, flag("KNOB=VALUE", "Pin a knob in every trial. Repeatable.", "--set")
]
Allow = Annotated[
    list[str] | None, flag("KNOB", "Allow a knob that changes how the model is deployed.")
]

Budget = Annotated[
    str | None, flag("TIME", "Wall time of this whole command, such as 90s or 1h30m. Default: 5m.")
]
Seed = Annotated[int | None, flag("N", "Seeds the feeds and the sampler. Default: 0.")]
Trials = Annotated[int | None, flag("N", "Stop once the study has this many trials.")]


def settings(context: typer.Context, *own: str) -> dict[str, Any]:
    """Collect the flags that were given, but for a command's `own`. They name a spec's fields."""
    flags = {k: v for k, v in context.params.items() if k not in ("source", "json", *own)}
    return {name: value for name, value in flags.items() if value not in (None, (), [])}
