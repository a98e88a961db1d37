"""The arguments that several commands share, and the options that stand for settings."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.settings import PATHS, Flag, Settings

Command = Callable[..., None]
# The settings that a command was given, by name.
Given = dict[str, Any]


def flag(metavar: str, text: str, *names: str) -> Any:
    """Declare an option."""
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


Source = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL.onnx|STUDY.toml",
        help="A model, hf://OWNER/REPO/FILE.onnx or a study file; for `tune`, also a recording or hf://OWNER/REPO.",
    ),
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `tune` wrote.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on standard output.")]


def takes(*names: str, repeats: Collection[str] = (), **helps: str) -> Callable[[Command], Command]:
    """Give a command an option for each named setting, in place of its parameter `settings`.

    That parameter receives the flags that were given, for the spec to validate. `helps` replace
    the help of settings that mean something else to this command. Those in `repeats` can be given
    several times to this command alone.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(invocation: typer.Context, **own: Any) -> None:
            # These are as they were typed, before Typer makes a `Path` of a URL.
            typed = {n: v for n, v in invocation.params.items() if n in names}
            settings = {n: v for n, v in typed.items() if v not in (None, (), [])}
            command(**{n: v for n, v in own.items() if n not in names}, settings=settings)

        parameters = [_parameter("invocation", annotation=typer.Context)]
        for own in inspect.signature(command, eval_str=True).parameters.values():
            if own.name == "settings":
                parameters += [_option(name, helps.get(name), name in repeats) for name in names]
            else:
                parameters.append(own.replace(kind=own.KEYWORD_ONLY))
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return run

    return decorate


_parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)


def _option(name: str, text: str | None, repeats: bool) -> inspect.Parameter:
    declared: Flag = Settings.__annotations__[name].__metadata__[-1]
    kind: Any = Path if name in PATHS else int if declared.metavar == "N" else str
    if isinstance(getattr(Settings, name, None), tuple | dict) or repeats:
        kind = list[kind]
    option = flag(declared.metavar, text or declared.help, f"--{name.replace('_', '-')}")
    annotation = Annotated[(kind if declared.metavar else bool) | None, option]  # type: ignore[valid-type]
    return _parameter(name, default=None, annotation=annotation)
