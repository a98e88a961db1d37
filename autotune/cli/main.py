"""The `autotune` command. Each command imports what it needs only once it runs."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from autotune.cli import evidence, inspect, kernels, placement, programs, review, study
from autotune.cli.output import handled
from autotune.cli.process import guard_streams, stop_on_signals


class _Commands(TyperGroup):
    """Runs every command, and turns the errors that users see into messages."""

    def invoke(self, ctx: Any) -> Any:
        with handled():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    help="Find the fastest form of an ONNX model that is still right, and prove it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    *(study.init, study.tune, study.resume, study.worker, study.status),
    *(programs.record, programs.run),
    *(review.trials, review.dashboard, study.export, inspect.inspect, placement.targets),
    *(evidence.validate, study.build, evidence.replay),
):
    app.command()(command)
app.add_typer(kernels.app, name="kernels")


def _version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(metadata.version("onnx-autotune"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line."""
    stop_on_signals()
    guard_streams()
    app(prog_name="autotune")
